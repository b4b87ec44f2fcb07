"""`activation(x @ b + bias)` by the cheapest route that autograd and tracing allow, and its gradients.

A traced call is a torch.library op. Any other skips the dispatcher: it is an autograd.Function if it needs
gradients, and else a bare launch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmgen.torch.activations import ACTIVATIONS
from gemmgen.torch.launch import as_matrix, launch, launch_gradients, launch_with_pre
from gemmgen.torch.support import REAL, is_plain, is_transformed

_ALIGNMENT = 16  # bytes; a kernel first copies a matrix whose stride is no multiple of it
_LINE = 128  # bytes of a cache line


def _has_its_values(tensor: Tensor) -> bool:
    """Whether its memory can be read as it is. The dispatcher resolves the others."""
    return (
        type(tensor) in REAL
        and torch._C._has_storage(tensor)
        and not (tensor.is_neg() or tensor._is_zerotensor())
    )


def _needs_dispatcher(first: Tensor, second: Tensor, third: Tensor | None) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or not (
            _has_its_values(first) and _has_its_values(second) and (third is None or _has_its_values(third))
        )
    )


def product(x: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """For operands that `support.accept` has passed."""
    tracked = torch.is_grad_enabled() and (
        x.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    )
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


def _aligned(matrix: Tensor) -> Tensor:
    """One copy in place of one by each product that reads it. Inductor fuses it into what wrote `matrix`."""
    size, (first, second) = matrix.element_size(), matrix.stride()
    if (second == 1 and first * size % _ALIGNMENT == 0) or (first == 1 and second * size % _ALIGNMENT == 0):
        return matrix
    line = _LINE // size
    shape, strides = matrix.shape, ((matrix.shape[1] + line - 1) // line * line, 1)
    # Without `as_strided`, Inductor would choose the strides itself.
    return matrix.new_empty_strided(shape, strides).copy_(matrix).as_strided(shape, strides)


def _backward(ctx: Any, gradient: Tensor | None, pre_gradient: Tensor | None = None) -> tuple[Any, ...]:
    """Made of differentiable steps, so that it can itself be differentiated."""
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
        rows = _aligned(rows)
        if not torch.is_grad_enabled():
            # One op for both, since Inductor would write `rows` once for each.
            both = torch.ops.gemmgen.gradients.default if _needs_dispatcher(rows, x, b) else launch_gradients
            of_x, of_b = both(rows, as_matrix(x), b, ctx.b_is_transposed)
            return of_x.view(ctx.x_shape), of_b.t() if ctx.b_is_transposed else of_b, bias_gradient, None
    x_gradient = multiply(rows, b.t()).view(ctx.x_shape) if wanted[0] else None
    b_gradient = None
    if wanted[1]:
        # In the weight's own layout, or autograd would copy it into that.
        x = as_matrix(x)
        b_gradient = multiply(rows.t(), x).t() if ctx.b_is_transposed else multiply(x.t(), rows)
    return x_gradient, b_gradient, bias_gradient, None


class _Product(torch.autograd.Function):  # type: ignore[misc]
    # With `ctx` here and no `setup_context`, which would make each `apply` inspect this signature.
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


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Not by `custom_op`, whose wrappers a compiled model would pay for at every call."""
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, "default", torch.compiler.disable(real))
    torch.library.register_fake(name, fake)


_OPERANDS = "(Tensor x, Tensor b, Tensor? bias, str? activation)"
_define("gemmgen::product", f"{_OPERANDS} -> Tensor", launch, _fake)
_define("gemmgen::product_with_pre", f"{_OPERANDS} -> (Tensor, Tensor)", launch_with_pre, _fake_with_pre)
_define(
    "gemmgen::gradients",
    "(Tensor rows, Tensor x, Tensor b, bool transposed) -> (Tensor, Tensor)",
    launch_gradients,
    _fake_gradients,
)
for _name in ("gemmgen::product", "gemmgen::product_with_pre"):
    torch.library.register_autograd(_name, _backward, setup_context=_save)
