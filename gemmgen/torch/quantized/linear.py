"""This module computes `x @ w.T + bias` for a packed weight, and the gradients of `x` and of the bias."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmgen.api.selection import complete_for
from gemmgen.errors import Error
from gemmgen.language.reader import read_schedule
from gemmgen.runtime.weights import PackedWeight
from gemmgen.torch import support
from gemmgen.torch.launch import as_matrix, launch_into, with_axes_of
from gemmgen.torch.layers import linear
from gemmgen.torch.product import define_op
from gemmgen.torch.quantized.decoding import decode
from gemmgen.torch.quantized.forms import read_form

_INPUTS = (torch.bfloat16, torch.float16)
_has_tensor_cores: dict[torch.device, bool] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether a product with such activations can read a packed weight."""
    if dtype not in _INPUTS or support.objection(device, dtype):
        return False
    if device not in _has_tensor_cores:
        try:
            complete_for(read_schedule("decode_int4"), device=device.index or 0)
            _has_tensor_cores[device] = True
        except Error:
            _has_tensor_cores[device] = False
    return _has_tensor_cores[device]


def computing_type(x: Tensor) -> torch.dtype:
    is_cast = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast and x.dtype is not torch.float64 else x.dtype


def can_launch_directly(tensors: list[Tensor]) -> bool:
    """Return whether nothing needs to see an op: no tracer, no mode and no autograd."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return not is_tracked and all(map(support.has_its_values, tensors))


def _launch(x: Tensor, data: Tensor, bias: Tensor | None, form: str) -> Tensor:
    rows, weight = as_matrix(x), PackedWeight(data, read_form(form), is_transposed=True)
    out = rows.new_empty(len(rows), weight.form.n)
    launch_into("acc" if bias is None else "acc + bias[n]", rows, weight, out, bias=bias)
    return with_axes_of(x, out)


def _fake(x: Tensor, data: Tensor, bias: Tensor | None, form: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], read_form(form).n))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, _, ctx.form = inputs
    ctx.save_for_backward(data)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The tensor cores cannot read a packed weight along N, so this decodes it first."""
    (data,), (of_x, _, of_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
    x_gradient = linear(gradient, decode(data, ctx.form, gradient.dtype).t()) if of_x else None
    return x_gradient, None, as_matrix(gradient).sum(0) if of_bias else None, None


define_op(
    "gemmgen::quantized_linear", "(Tensor x, Tensor data, Tensor? bias, str form) -> Tensor", _launch, _fake
)
torch.library.register_autograd("gemmgen::quantized_linear", _backward, setup_context=_save)
support.keep_dynamo_out(_launch)


@register_flop_formula(torch.ops.gemmgen.quantized_linear)  # type: ignore[untyped-decorator]
def _flops(x: torch.Size, data: Any, bias: Any, form: str, **keywords: Any) -> int:
    return 2 * math.prod(x) * read_form(form).n


def quantized_linear(x: Tensor, data: Tensor, bias: Tensor | None, form: str) -> Tensor:
    """Where there is no kernel, as on a CPU or for fp32, the weight is decoded for the call."""
    dtype = computing_type(x)
    x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    if not (has_kernels(x.device, dtype) and support.is_plain(x)) or support.is_transformed():
        return torch.nn.functional.linear(x, decode(data, form, dtype), bias)
    if can_launch_directly([x, data] if bias is None else [x, data, bias]):
        return _launch(x, data, bias, form)
    return torch.ops.gemmgen.quantized_linear.default(x, data, bias, form)
