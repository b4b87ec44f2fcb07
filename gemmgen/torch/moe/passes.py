"""These functions launch the layer and the steps of its backward pass, without autograd.

Rows after the last expert's belong to choices that name no expert. Nothing writes them or reads them.
"""

from torch import Tensor

from gemmgen.torch.moe.activations import ACTIVATIONS
from gemmgen.torch.moe.products import by_slot, launch_biased, launch_grouped
from gemmgen.torch.moe.slots import Routing, combine, sort


def forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None, Routing]:
    """Return the result, the pre-activation if it is for a backward pass, and the routing."""
    (experts, hidden, width), slots, weights = down.shape, index.numel(), weights.contiguous()
    routing = sort(index.contiguous(), weights, experts, for_backward)
    offsets, inner = routing.offsets, x.new_empty(slots, width)
    pre = x.new_empty(slots, gate_up.shape[1]) if for_backward else None
    ACTIVATIONS[activation].forward(
        by_slot(x.contiguous(), routing.tokens), gate_up, gate_up_bias, offsets, inner, pre
    )
    results = launch_biased(inner, down.mT, down_bias, offsets, x.new_empty(slots, hidden))
    del inner
    return combine(results, routing.slots, weights), pre, routing


def slot_gradients(
    gradient: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    pre: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    slots: Tensor,
    shares: Tensor,
    activation: str,
    with_weighted: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pre-activation's gradient, the weighted inner activations and the routing weights' gradient.

    The second is empty unless it is asked for. A routing weight's gradient is the dot product of the token's
    gradient with the expert's result. It is taken on the inner side of `down`, so no result need be kept.
    """
    rows = by_slot(gradient, tokens)
    of_pre, weighted, of_shares = ACTIVATIONS[activation].backward(
        rows, down, pre, offsets, shares, with_weighted
    )
    weighted = pre.new_empty(0) if weighted is None else weighted
    column = of_shares[:, None]
    if down_bias is not None:
        launch_grouped("acc + others[m, n]", rows, down_bias[:, :, None], offsets, column, others=column)
    return of_pre, weighted, combine(column, slots.view(-1, 1), None).view(slots.shape)


def input_gradient(of_pre: Tensor, gate_up: Tensor, offsets: Tensor, slots: Tensor) -> Tensor:
    rows = of_pre.new_empty(len(of_pre), gate_up.shape[2])
    return combine(launch_biased(of_pre, gate_up, None, offsets, rows), slots, None)


def weight_gradient(
    left: Tensor, left_tokens: Tensor | None, right: Tensor, right_tokens: Tensor | None, offsets: Tensor
) -> Tensor:
    """Return `left.T @ right` over each expert's slots. A matrix that has `tokens` is gathered by them."""
    out = left.new_empty(len(offsets), left.shape[1], right.shape[1])
    return launch_grouped("acc", by_slot(left, left_tokens).T, by_slot(right, right_tokens), offsets, out)
