"""This module runs a layer of experts whose weights are packed."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gemmgen.errors import UsageError
from gemmgen.quantized.packing import STRIP_ROWS
from gemmgen.runtime.weights import PackedWeight
from gemmgen.torch.moe import layer, passes
from gemmgen.torch.moe.activations import ACTIVATIONS, Gated
from gemmgen.torch.private import keep_dynamo_out
from gemmgen.torch.product import define_op
from gemmgen.torch.quantized.decoding import decode
from gemmgen.torch.quantized.forms import as_weight, form_text, has_kernels
from gemmgen.torch.quantized.linear import can_launch_directly, check_bytes, computing_type


class StoredWeight(NamedTuple):
    data: Tensor
    form: str  # empty if the data is an ordinary tensor
    shape: tuple[int, ...]


def stored(name: str, weight: Any) -> StoredWeight:
    if isinstance(weight, Tensor):
        return StoredWeight(weight, "", tuple(weight.shape))
    if not (isinstance(weight, PackedWeight) and isinstance(weight.data, Tensor)) or weight.is_transposed:
        raise UsageError(
            f"{name} must be a tensor, or a PackedWeight that was made from one and not transposed"
        )
    return StoredWeight(weight.data, form_text(weight.form), weight.shape)


def _launch(x: Tensor, gate_up: Any, down: Any, *others: Any) -> Tensor:
    index, weights, gate_up_bias, down_bias, activation, gate_up_form, down_form = others
    gate_up = as_weight(gate_up, gate_up_form) if gate_up_form else gate_up
    down = as_weight(down, down_form) if down_form else down
    return passes.forward(x, gate_up, down, index, weights, gate_up_bias, down_bias, activation, False)[0]


define_op(
    "gemmgen::quantized_experts",
    "(Tensor x, Tensor gate_up, Tensor down, Tensor index, Tensor weights, Tensor? gate_up_bias, "
    "Tensor? down_bias, str activation, str gate_up_form, str down_form) -> Tensor",
    _launch,
    lambda x, *_: x.new_empty(x.shape),
)
keep_dynamo_out(_launch)


def _run_decoded(
    activation: str, forms: tuple[str, str], x: Tensor, gate_up: Tensor, down: Tensor, *others: Any
) -> Tensor:
    index, weights, gate_up_bias, down_bias = others
    gate_up = decode(gate_up, forms[0], x.dtype) if forms[0] else gate_up
    down = decode(down, forms[1], x.dtype) if forms[1] else down
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return layer.experts(x, gate_up, down, index, weights, activation=activation, **biases)


def quantized_experts(
    x: Tensor, gate_up: StoredWeight, down: StoredWeight, others: tuple[Any, ...], activation: str
) -> Tensor:
    """`others` are the index, the routing weights and the two biases.

    A call that needs gradients, or has no kernels, decodes the weights. Its backward pass does so again, so
    that only one layer's are ever in memory.
    """
    if not isinstance(x, Tensor):
        raise UsageError(f"x must be a tensor, not a {type(x).__name__}")
    for weight in (gate_up, down):
        if weight.form:
            check_bytes(weight.data)
    dtype = computing_type(x)
    # The checks see a tensor of each packed weight's shape, which takes no memory.
    shaped = [
        w.data.new_empty((), dtype=dtype).expand(w.shape) if w.form else w.data for w in (gate_up, down)
    ]
    tensors: Any = (x, *shaped, *others)
    layer.check(tensors, activation)
    forms, arrays = (gate_up.form, down.form), (x, gate_up.data, down.data, *others)
    given = [each for each in arrays if each is not None]
    if torch.is_grad_enabled() and any([each.requires_grad for each in given]):
        return checkpoint(functools.partial(_run_decoded, activation, forms), *arrays, use_reentrant=False)
    is_cut = isinstance(ACTIVATIONS[activation], Gated) and down.shape[2] % STRIP_ROWS != 0
    accepted = None if is_cut else layer.accept(tensors)
    if accepted is None or not all([has_kernels(x.device, dtype, form) for form in forms if form]):
        return _run_decoded(activation, forms, *arrays)
    launch = _launch if can_launch_directly(given) else torch.ops.gemmgen.quantized_experts.default
    first, second = gate_up.data if forms[0] else accepted[1], down.data if forms[1] else accepted[2]
    return launch(accepted[0], first, second, *accepted[3:], activation, *forms)
