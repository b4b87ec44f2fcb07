"""This module runs a patched layer by the cheapest route that no tool can tell from PyTorch's ops.

While a mode, the profiler, autocast or a saved-tensor hook watches, the layer calls those ops, and
`interception` supplies their kernels. Otherwise it launches directly, and autograd gets one node for the
whole layer. That saves the host the layer's views and their nodes, which cost more than its launches.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gemmgen.torch import warm
from gemmgen.torch.interception import Formula, multiply, run_intercepted, run_under_modes
from gemmgen.torch.launch import as_matrix
from gemmgen.torch.private import (
    count_dispatch_modes,
    has_autocast,
    has_function_mode,
    is_profiling,
    is_transformed,
    keep_dynamo_out,
    top_saved_tensors_hooks,
    wants_every_gradient,
    will_execute,
)
from gemmgen.torch.product import aligned, needs_gradients, product
from gemmgen.torch.support import REAL, accept, has_its_values, is_exporting, is_plain

_grad_enabled = torch.is_grad_enabled  # Every call of a layer asks this.


def _is_awaited(node: Any) -> bool:
    try:
        return node is not None and will_execute(node)
    except RuntimeError:  # It refuses to answer for a leaf whose gradient `autograd.grad` will return.
        return True


def _wanted(ctx: Any) -> tuple[bool, ...]:
    """Say which gradients this backward pass needs, if it was asked for only some."""
    return *(_is_awaited(node) for node, _ in ctx.next_functions), False


def _backward_by_ops(ctx: Any, gradient: Tensor, wanted: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
    """Call the ops that PyTorch's own nodes would, so that tools see them and autograd can derive them."""
    x, weight = ctx.saved_tensors
    is_ours = not is_compiling() and _is_launchable(gradient)
    mm, rows, of_x, of_weight = multiply if is_ours else torch.mm, as_matrix(gradient), None, None
    if wanted[1]:
        of_weight = mm(rows.t(), as_matrix(x)) if ctx.k_axis else mm(as_matrix(x).t(), rows)
    if wanted[0]:
        of_x = mm(rows, weight if ctx.k_axis else weight.t())
        of_x = of_x.view(*gradient.shape[:-1], of_x.shape[1])
    return of_x, of_weight, rows.sum(0) if wanted[2] else None, None


def _is_launchable(gradient: Tensor) -> bool:
    return is_plain(gradient) and has_its_values(gradient)


def _multiply(layout: warm.Layout, first: Tensor, second: Tensor) -> Tensor:
    result = warm.launch_again(layout, first, second, None)
    return warm.launch_first(layout, first, second, None) if result is None else result


class PatchedLinear(torch.autograd.Function):  # type: ignore[misc]
    """This records a product that has already been launched."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, launched: Any) -> Any:
        result, ctx.k_axis = launched
        # A frozen weight's layer must not keep its input alive.
        ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if is_compiling():
            return _backward_by_ops(ctx, gradient, ctx.needs_input_grad)
        wanted = ctx.needs_input_grad if wants_every_gradient() else _wanted(ctx)
        is_watched = count_dispatch_modes() or has_function_mode() or is_profiling() or has_autocast()
        if is_watched or _grad_enabled() or is_transformed() or not _is_launchable(gradient):
            return _backward_by_ops(ctx, gradient, wanted)
        (x, weight), k_axis, of_x, of_weight = ctx.saved_tensors, ctx.k_axis, None, None
        if gradient.shape[-1] & 7 or not gradient.is_contiguous():  # One copy serves both products.
            gradient = aligned(as_matrix(gradient)).view(gradient.shape)
        if wanted[0]:
            of_x = _multiply(1 - k_axis, gradient, weight)
        if wanted[1]:
            first, second = (gradient, x) if k_axis else (x, gradient)
            of_weight = _multiply(warm.FIRST_TRANSPOSED, first, second)
        # Autograd sums a gradient down to its input's shape, which is cheaper than doing so from Python.
        return of_x, of_weight, gradient if wanted[2] else None, None


# The wrapper of `Function.apply` serves only torch.func, which never comes here.
_record = super(torch.autograd.Function, PatchedLinear).apply


def _launch_first(k_axis: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    with torch.no_grad():
        tensors = (x, weight) if bias is None else (x, weight, bias)
        if accept(x, weight, bias, k_axis) is None or not all(map(has_its_values, tensors)):
            return None
        return warm.launch_first(k_axis, x, weight, bias)


def _run_traced(formula: Formula, k_axis: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Inductor never calls the dispatcher's `mm`, so a compiled graph needs an op of gemmgen's own."""
    operands = None if is_exporting() else accept(x, weight, bias, k_axis)
    return formula(x, weight, bias) if operands is None else product(*operands)


# Once Dynamo has given up on `run_layer`, it would start again in these. PyTorch calls the last.
keep_dynamo_out(warm.launch_again, _launch_first, PatchedLinear.forward, PatchedLinear.backward)


def run_layer(formula: Formula, k_axis: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_compiling():
        return _run_traced(formula, k_axis, x, weight, bias)
    is_real = type(x) in REAL and type(weight) in REAL and (bias is None or type(bias) in REAL)
    if not is_real or is_transformed():
        return formula(x, weight, bias)
    if count_dispatch_modes() or has_function_mode():
        return run_under_modes(formula, x, weight, bias)
    is_tracked = _grad_enabled() and needs_gradients(x, weight, bias)
    if is_profiling() or has_autocast() or (is_tracked and top_saved_tensors_hooks(False)):
        return run_intercepted(formula, x, weight, bias)
    result = warm.launch_again(k_axis, x, weight, bias)
    if result is None and (result := _launch_first(k_axis, x, weight, bias)) is None:
        return run_intercepted(formula, x, weight, bias)
    return _record(x, weight, bias, (result, k_axis)) if is_tracked else result
