"""These functions launch `activation(x @ b + bias)` without autograd. A result is contiguous and no view."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gemmgen.api.selection import Selector
from gemmgen.language.reader import read_schedule
from gemmgen.runtime import dispatch
from gemmgen.torch.activations import ACTIVATIONS
from gemmgen.torch.rehearsal import run_or_rehearse
from gemmgen.torch.support import uses_tf32


class _QuietSelector(Selector):
    warns_of_repack = False  # a model's sizes are not its caller's to change
    heeds_gradients = False  # this package records them itself


def _epilogue(activation: str | None, biased: bool, with_pre: bool) -> str | dict[str, str]:
    if activation == "swiglu":
        return "silu(gate + bias[gate]) * (up + bias[up])" if biased else "swiglu"
    pre = "acc + bias[n]" if biased else "acc"
    if with_pre:
        return {"pre": pre, "out": f"{activation}(pre)"}
    return f"{activation}({pre})" if activation else pre


@functools.cache
def _selector(
    dtype: torch.dtype, tf32: bool, activation: str | None, biased: bool, with_pre: bool
) -> Selector:
    fields = {"dtype": "tf32" if tf32 else str(dtype), "epilogue": _epilogue(activation, biased, with_pre)}
    return _QuietSelector(read_schedule(fields), out_types={})


def as_matrix(x: Tensor) -> Tensor:
    if x.ndim == 2:
        return x
    *leading, columns = x.shape
    return x.reshape(math.prod(leading), columns)


def launch_matrices(
    x: Tensor, b: Tensor, bias: Tensor | None, activation: str | None = None, with_pre: bool = False
) -> Any:
    dtype = x.dtype
    tf32 = dtype is torch.float32 and uses_tf32(x.device)
    selector = _selector(dtype, tf32, activation, bias is not None, with_pre)
    return dispatch.run(selector, x, b, None, {} if bias is None else {"bias": bias}, None, None)


def plain_selector(x: Tensor, is_tf32_allowed: bool, biased: bool) -> Selector:
    """Return what `launch_matrices` chooses its kernel with, if there is no activation."""
    return _selector(x.dtype, is_tf32_allowed and uses_tf32(x.device), None, biased, False)


@functools.cache
def epilogue_selector(epilogue: str, tf32: bool) -> Selector:
    fields = {"epilogue": epilogue, "precision": "tf32" if tf32 else "full"}
    return _QuietSelector(read_schedule(fields, needs_types=False), out_types={})


def launch_into(epilogue: str, a: Tensor, b: Tensor, out: Tensor | None = None, **operands: Any) -> Any:
    """Launch a product with any epilogue. Its outputs are among the operands, and None is left out."""
    selector = epilogue_selector(epilogue, a.dtype is torch.float32 and uses_tf32(a.device))
    return run_or_rehearse(selector, a, b, out, operands)


def with_axes_of(x: Tensor, result: Tensor) -> Tensor:
    # Autograd would forbid writing in place to a view that was made inside a Function.
    return result if x.dim() == 2 else result.resize_(*x.shape[:-1], result.shape[1])


def launch(x: Tensor, b: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return with_axes_of(x, launch_matrices(as_matrix(x), b, bias, activation))


def launch_with_pre(x: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> tuple[Tensor, Tensor]:
    """Return the result, and what the activation was applied to."""
    if ACTIVATIONS[activation].gated:  # a kernel's outputs all have one shape
        pre = launch(x, b, bias, None)
        return ACTIVATIONS[activation].forward(pre), pre
    results = launch_matrices(as_matrix(x), b, bias, activation, True)
    return with_axes_of(x, results.out), with_axes_of(x, results.pre)


def launch_gradients(rows: Tensor, x: Tensor, b: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `b`, the second `transposed` if asked. `rows` is that of `x @ b`."""
    second = (rows.t(), x) if transposed else (x.t(), rows)
    return launch_matrices(rows, b.t(), None), launch_matrices(*second, None)
