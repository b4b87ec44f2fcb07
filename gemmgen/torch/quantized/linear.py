"""This module computes `x @ w.T + bias` for a packed weight, and the gradients of `x` and of the bias."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from gemmgen.errors import UsageError
from gemmgen.runtime import dispatch
from gemmgen.torch import support, warm
from gemmgen.torch.launch import as_matrix, epilogue_selector, launch_into, with_axes_of
from gemmgen.torch.layers import linear
from gemmgen.torch.private import count_dispatch_modes, is_transformed, keep_dynamo_out
from gemmgen.torch.product import define_op
from gemmgen.torch.quantized.blocks import BlockWeight, with_block_scales
from gemmgen.torch.quantized.decoding import decode
from gemmgen.torch.quantized.forms import as_weight, has_kernels, read_form
from gemmgen.torch.support import autocast_type


def computing_type(x: Tensor) -> torch.dtype:
    if not x.is_floating_point():
        raise UsageError(
            f"a quantized layer takes floating-point numbers, not {x.dtype}; "
            "if the model casts its input to the weight's type, leave the layer unquantized"
        )
    lower = autocast_type(x)
    return x.dtype if lower is None or x.dtype is torch.float64 else lower


def check_bytes(data: Tensor) -> None:
    if data.dtype is not torch.int8:
        raise UsageError(
            f"a quantized layer's weight is packed int8, but has been replaced or converted to {data.dtype}, "
            "as by tie_weights() or type(); load the model again"
        )


def can_launch_directly(tensors: list[Tensor]) -> bool:
    """Return whether nothing needs to see an op: no tracer, no mode and no autograd."""
    if torch.compiler.is_compiling() or count_dispatch_modes():
        return False
    is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return not is_tracked and all(map(support.has_its_values, tensors))


def _epilogue(bias: Tensor | None) -> str:
    return "acc" if bias is None else "acc + bias[n]"


def remember(form: str, x: Tensor, data: Tensor, bias: Tensor | None, result: Tensor) -> None:
    """Let `warm.launch_again` repeat a product, with the form as its layout."""
    if x.ndim == 2 or x.is_contiguous():  # any other was copied
        others = {} if bias is None else {"bias": bias}
        arrays = {"a": as_matrix(x), "b": as_weight(data, form, is_transposed=True), **others}
        selector = epilogue_selector(_epilogue(bias), False)
        dispatch.teach((form, False), (x, data, *others.values()), selector, arrays, result)


def _launch(x: Tensor, data: Tensor, bias: Tensor | None, form: str) -> Tensor:
    """Where there is no kernel, as on a CPU or for fp32, the weight is decoded for the call."""
    if (result := warm.launch_again(form, x, data, bias)) is not None:
        return result
    rows, weight = as_matrix(x), as_weight(data, form, is_transposed=True)
    if rows.shape[1] != weight.form.k or x.device != data.device:
        raise UsageError(
            f"this quantized layer takes {weight.form.k} features on {data.device}, "
            f"but its input has the shape {list(x.shape)} and is on {x.device}"
        )
    if not has_kernels(x.device, x.dtype, form):
        return with_axes_of(x, functional.linear(rows, decode(data, form, x.dtype), bias))
    if isinstance(weight, BlockWeight):
        a, b, named = with_block_scales(rows, weight, {"bias": bias})
        launch_into(_epilogue(bias), a, b, out := rows.new_empty(rows.shape[0], weight.form.n), **named)
        return with_axes_of(x, out)
    result = with_axes_of(x, launch_into(_epilogue(bias), rows, weight, bias=bias))
    remember(form, x, data, bias, result)
    return result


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
keep_dynamo_out(_launch)


@register_flop_formula(torch.ops.gemmgen.quantized_linear)  # type: ignore[untyped-decorator]
def _flops(x: torch.Size, data: Any, bias: Any, form: str, **keywords: Any) -> int:
    return 2 * math.prod(x) * read_form(form).n


def quantized_linear(x: Tensor, data: Tensor, bias: Tensor | None, form: str) -> Tensor:
    check_bytes(data)
    dtype = computing_type(x)
    x = x if x.dtype is dtype else x.to(dtype)
    bias = bias if bias is None or bias.dtype is dtype else bias.to(dtype)
    if not support.is_plain(x) or is_transformed():
        return functional.linear(x, decode(data, form, dtype), bias)
    if can_launch_directly([x, data] if bias is None else [x, data, bias]):
        return _launch(x, data, bias, form)
    return torch.ops.gemmgen.quantized_linear.default(x, data, bias, form)
