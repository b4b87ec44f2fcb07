"""These are the ops by which autograd and torch.compile know the layer.

Each step of the backward pass is an op of its own, so that an array is freed after its last reader.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmgen.errors import UsageError
from gemmgen.torch.moe import passes
from gemmgen.torch.product import define_op


def _forward(x: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    out, pre, routing = passes.forward(x, *others)
    if pre is None:
        return out, x.new_empty(0), *routing[:3], x.new_empty(0, dtype=torch.float32)
    return out, pre, *routing


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, gate_up, down, _, _, _, down_bias, ctx.activation, ctx.has_pre = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.are_transposed = gate_up.stride(2) != 1, down.stride(2) != 1
    wanted = ctx.needs_input_grad
    # Frozen experts must not keep their input alive.
    ctx.save_for_backward(
        x if wanted[1] else None, gate_up if wanted[0] else None, down, down_bias, *output[1:]
    )


def _of_weight(
    outputs: tuple[Tensor, Tensor | None],
    inputs: tuple[Tensor, Tensor | None],
    offsets: Tensor,
    transposed: bool,
) -> Tensor:
    """The gradient gets the weight's own layout, or autograd would copy it into that."""
    multiply = torch.ops.gemmgen.experts_weight_gradient.default
    return multiply(*inputs, *outputs, offsets).mT if transposed else multiply(*outputs, *inputs, offsets)


def _of_bias(outputs: tuple[Tensor, Tensor | None], factors: Tensor, offsets: Tensor) -> Tensor:
    """A bias is a weight whose input is one number for each slot."""
    return _of_weight(outputs, (factors[:, None], None), offsets, False).squeeze(2)


def _backward(ctx: Any, gradient: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise UsageError("experts has no second derivative, so it cannot be used with create_graph=True")
    if not ctx.has_pre:
        raise UsageError("this call of experts was traced without gradients; trace it with them")
    results: list[Tensor | None] = [None] * 9
    if gradient is None:
        return tuple(results)
    x, gate_up, down, down_bias, pre, offsets, tokens, slots, shares = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `del` now frees them
    of_x, of_gate_up, of_down, _, of_weights, of_gate_up_bias, of_down_bias = ctx.needs_input_grad[:7]
    gradient, ops = gradient.contiguous(), torch.ops.gemmgen

    of_pre, weighted, of_shares = ops.experts_slot_gradients.default(
        gradient, down, down_bias, pre, offsets, tokens, slots, shares, ctx.activation, of_down
    )
    del pre
    # The weights' gradients are the largest arrays, so they come last.
    if of_x:
        results[0] = ops.experts_input_gradient.default(of_pre, gate_up, offsets, slots)
    if of_weights:
        results[4] = of_shares
    if of_gate_up_bias:
        results[5] = _of_bias((of_pre, None), of_pre.new_ones(shares.shape), offsets)
    if of_down_bias:
        results[6] = _of_bias((gradient, tokens), shares.to(gradient.dtype), offsets)
    if of_down:
        results[2] = _of_weight((gradient, tokens), (weighted, None), offsets, ctx.are_transposed[1])
    del weighted
    if of_gate_up:
        results[1] = _of_weight((of_pre, None), (x.contiguous(), tokens), offsets, ctx.are_transposed[0])
    return tuple(results)


def _fake_forward(
    x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    slots, for_backward = index.numel(), others[-1]
    return (
        x.new_empty(x.shape),
        x.new_empty((slots, gate_up.shape[1]) if for_backward else 0),
        *(x.new_empty(shape, dtype=torch.int32) for shape in (down.shape[:1], (slots,), index.shape)),
        x.new_empty(slots if for_backward else 0, dtype=torch.float32),
    )


def _fake_slot_gradients(
    gradient: Tensor, down: Tensor, down_bias: Tensor | None, pre: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    _, _, slots, shares, _, with_weighted = others
    weighted = pre.new_empty((pre.shape[0], down.shape[2]) if with_weighted else 0)
    return pre.new_empty(pre.shape), weighted, shares.new_empty(slots.shape)


def _fake_input_gradient(of_pre: Tensor, gate_up: Tensor, offsets: Tensor, slots: Tensor) -> Tensor:
    return of_pre.new_empty(slots.shape[0], gate_up.shape[2])


def _fake_weight_gradient(left: Tensor, _: Any, right: Tensor, __: Any, offsets: Tensor) -> Tensor:
    return left.new_empty(offsets.shape[0], left.shape[1], right.shape[1])


_KEPT = "Tensor pre, Tensor offsets, Tensor tokens, Tensor slots, Tensor shares"
define_op(
    "gemmgen::experts",
    "(Tensor x, Tensor gate_up, Tensor down, Tensor index, Tensor weights, Tensor? gate_up_bias, "
    f"Tensor? down_bias, str activation, bool for_backward) -> (Tensor out, {_KEPT})",
    _forward,
    _fake_forward,
)
define_op(
    "gemmgen::experts_slot_gradients",
    f"(Tensor gradient, Tensor down, Tensor? down_bias, {_KEPT}, str activation, bool with_weighted) "
    "-> (Tensor, Tensor, Tensor)",
    passes.slot_gradients,
    _fake_slot_gradients,
)
define_op(
    "gemmgen::experts_input_gradient",
    "(Tensor of_pre, Tensor gate_up, Tensor offsets, Tensor slots) -> Tensor",
    passes.input_gradient,
    _fake_input_gradient,
)
define_op(
    "gemmgen::experts_weight_gradient",
    "(Tensor left, Tensor? left_tokens, Tensor right, Tensor? right_tokens, Tensor offsets) -> Tensor",
    passes.weight_gradient,
    _fake_weight_gradient,
)
torch.library.register_autograd("gemmgen::experts", _backward, setup_context=_save)


@register_flop_formula(torch.ops.gemmgen.experts)  # type: ignore[untyped-decorator]
def _forward_flops(x: Any, gate_up: Any, down: Any, index: Any, *others: Any, **keywords: Any) -> int:
    """Like the others, this counts every choice, since only the GPU knows which ones name no expert."""
    return int(2 * math.prod(index) * (math.prod(gate_up[1:]) + math.prod(down[1:])))


@register_flop_formula(torch.ops.gemmgen.experts_slot_gradients)  # type: ignore[untyped-decorator]
def _slot_flops(gradient: Any, down: Any, down_bias: Any, pre: Any, *others: Any, **keywords: Any) -> int:
    return int(2 * pre[0] * math.prod(down[1:]))


@register_flop_formula(torch.ops.gemmgen.experts_input_gradient)  # type: ignore[untyped-decorator]
def _input_flops(of_pre: Any, gate_up: Any, *others: Any, **keywords: Any) -> int:
    return int(2 * math.prod(of_pre) * gate_up[2])


@register_flop_formula(torch.ops.gemmgen.experts_weight_gradient)  # type: ignore[untyped-decorator]
def _weight_flops(left: Any, left_tokens: Any, right: Any, *others: Any, **keywords: Any) -> int:
    return int(2 * (left_tokens or left)[0] * left[1] * right[1])


def run(*arguments: Any) -> Tensor:
    return torch.ops.gemmgen.experts.default(*arguments)[0]
