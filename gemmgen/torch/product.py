"""This module computes `activation(x @ b + bias)` and its gradients by the cheapest route that is allowed.

A traced call is a torch.library op. Any other skips the dispatcher: it is an autograd.Function if it needs
gradients, and else a bare launch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmgen.torch.activations import ACTIVATIONS
from gemmgen.torch.launch import as_matrix, launch, launch_gradients, launch_with_pre
from gemmgen.torch.private import count_dispatch_modes, is_transformed
from gemmgen.torch.support import has_its_values, is_plain

_ALIGNMENT = 16  # bytes; a kernel first copies a matrix whose stride is no multiple of it
_LINE = 128  # bytes of a cache line


def _needs_dispatcher(first: Tensor, second: Tensor, third: Tensor | None) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or count_dispatch_modes()
        or not (has_its_values(first) and has_its_values(second) and (third is None or has_its_values(third)))
    )


def needs_gradients(x: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    return bool(x.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad))


def product(x: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """Multiply operands that `support.accept` has passed."""
    tracked = torch.is_grad_enabled() and needs_gradients(x, b, bias)
    with_pre = tracked and activation is not None and ACTIVATIONS[activation].needs_pre
    if _needs_dispatcher(x, b, bias):
        if with_pre:
            return torch.ops.gemmgen.product_with_pre.default(x, b, bias, activation)[0]
        return torch.ops.gemmgen.product.default(x, b, bias, activation)
    if not tracked:
        return launch(x, b, bias, activation)
    result = _Product.apply(x, b, bias, activation, with_pre)
    return result[0] if with_pre else result


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, b, bias, activation = inputs
    ctx.set_materialize_grads(False)
    ctx.activation, ctx.x_shape, ctx.b_is_transposed = activation, x.shape, b.stride(1) != 1
    if isinstance(output, tuple):
        point = output[1]
    elif activation and ACTIVATIONS[activation].needs_pre:
        # Only a graph that was traced without gradients comes here. The pre-activation is computed again.
        ctx.save_for_backward(x, b, bias, None)
        return
    else:
        point = output if activation else None
    # A frozen weight's layer must not keep its input alive.
    wanted = ctx.needs_input_grad
    ctx.save_for_backward(x if wanted[1] else None, b if wanted[0] else None, None, point)


def padded(columns: int, size: int) -> int:
    """Return the length of a row of so many elements of `size` bytes, in whole cache lines."""
    line = _LINE // size
    return (columns + line - 1) // line * line


def aligned(matrix: Tensor) -> Tensor:
    """Copy an unaligned matrix once, not once for each product. Inductor fuses the copy into its writer."""
    size, (first, second) = matrix.element_size(), matrix.stride()
    if (second == 1 and first * size % _ALIGNMENT == 0) or (first == 1 and second * size % _ALIGNMENT == 0):
        return matrix
    shape, strides = matrix.shape, (padded(matrix.shape[1], size), 1)
    # Without `as_strided`, Inductor would choose the strides itself.
    return matrix.new_empty_strided(shape, strides).copy_(matrix).as_strided(shape, strides)


def _backward(ctx: Any, gradient: Tensor | None, pre_gradient: Tensor | None = None) -> tuple[Any, ...]:
    """Compute the gradients in differentiable steps, so that they can be differentiated again."""
    x, b, bias, point = ctx.saved_tensors
    if gradient is None:
        gradient = pre_gradient
    elif ctx.activation:
        point = product(x, b, bias) if point is None else point
        gradient = ACTIVATIONS[ctx.activation].backward(gradient, point)
        if pre_gradient is not None:
            gradient = gradient + pre_gradient
    if gradient is None:
        return None, None, None, None
    wanted, rows = ctx.needs_input_grad, as_matrix(gradient)
    bias_gradient = rows.sum(0) if wanted[2] else None
    multiply = product if is_plain(rows) and not is_transformed() else torch.mm
    if wanted[0] and wanted[1] and multiply is product:
        rows = aligned(rows)
        if not torch.is_grad_enabled():
            # One op computes both, since Inductor would write `rows` once for each.
            both = torch.ops.gemmgen.gradients.default if _needs_dispatcher(rows, x, b) else launch_gradients
            of_x, of_b = both(rows, as_matrix(x), b, ctx.b_is_transposed)
            return of_x.view(ctx.x_shape), of_b.t() if ctx.b_is_transposed else of_b, bias_gradient, None
    x_gradient = multiply(rows, b.t()).view(ctx.x_shape) if wanted[0] else None
    b_gradient = None
    if wanted[1]:
        # It is computed in the weight's own layout, or autograd would copy it into that.
        x = as_matrix(x)
        b_gradient = multiply(rows.t(), x).t() if ctx.b_is_transposed else multiply(x.t(), rows)
    return x_gradient, b_gradient, bias_gradient, None


class _Product(torch.autograd.Function):  # type: ignore[misc]
    # This takes `ctx` itself, because a `setup_context` would make each `apply` inspect this signature.
    @staticmethod
    def forward(ctx: Any, x: Tensor, b: Tensor, bias: Tensor | None, activation: Any, with_pre: bool) -> Any:
        output = (launch_with_pre if with_pre else launch)(x, b, bias, activation)
        _save(ctx, (x, b, bias, activation), output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        return *_backward(ctx, *gradients), None


def _fake(x: Tensor, b: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    gated = activation is not None and ACTIVATIONS[activation].gated
    return x.new_empty((*x.shape[:-1], b.shape[1] // 2 if gated else b.shape[1]))


def _fake_with_pre(x: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> tuple[Tensor, Tensor]:
    return _fake(x, b, bias, activation), _fake(x, b, bias, None)


def _fake_gradients(rows: Tensor, x: Tensor, b: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), b.new_empty(b.shape[::-1] if transposed else b.shape)


def define_op(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Define an op without `custom_op`, whose wrappers a compiled model would pay for at every call."""
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, "default", torch.compiler.disable(real))
    torch.library.register_fake(name, fake)


_OPERANDS = "(Tensor x, Tensor b, Tensor? bias, str? activation)"
define_op("gemmgen::product", f"{_OPERANDS} -> Tensor", launch, _fake)
define_op("gemmgen::product_with_pre", f"{_OPERANDS} -> (Tensor, Tensor)", launch_with_pre, _fake_with_pre)
define_op(
    "gemmgen::gradients",
    "(Tensor rows, Tensor x, Tensor b, bool transposed) -> (Tensor, Tensor)",
    launch_gradients,
    _fake_gradients,
)
for _name in ("gemmgen::product", "gemmgen::product_with_pre"):
    torch.library.register_autograd(_name, _backward, setup_context=_save)


@register_flop_formula([torch.ops.gemmgen.product, torch.ops.gemmgen.product_with_pre])  # type: ignore[untyped-decorator]
def _product_flops(x: torch.Size, b: torch.Size, *others: Any, **keywords: Any) -> int:
    return int(2 * math.prod(x) * b[1])


@register_flop_formula(torch.ops.gemmgen.gradients)  # type: ignore[untyped-decorator]
def _gradients_flops(rows: torch.Size, x: torch.Size, b: torch.Size, *others: Any, **keywords: Any) -> int:
    return int(4 * math.prod(x) * b[1])
