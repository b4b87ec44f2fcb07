"""This module holds `experts`: its checks, its choice of a route, and the same layer in PyTorch's ops."""

import torch
from torch import Tensor
from torch.nn import functional

from gemmgen.errors import UsageError
from gemmgen.language.messages import listed
from gemmgen.runtime.weights import PackedWeight
from gemmgen.torch.moe import ops, passes
from gemmgen.torch.moe.activations import ACTIVATIONS
from gemmgen.torch.moe.slots import MOST_EXPERTS
from gemmgen.torch.private import count_dispatch_modes, is_transformed, keep_dynamo_out
from gemmgen.torch.support import (
    INDEX_TYPES,
    autocast_type,
    check_beside,
    has_its_values,
    is_exporting,
    is_plain,
    objection,
)

_NAMES = ("x", "gate_up", "down", "top_k_index", "top_k_weights", "gate_up_bias", "down_bias")
_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_MOST_CHOICES = 2**31 - 1

# These are in the order of `_NAMES`. Only the biases may be None.
Tensors = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


def _check_shapes(tensors: Tensors, activation: str) -> None:
    x, gate_up, down, index, weights, gate_up_bias, down_bias = tensors
    if x.ndim != 2 or down.ndim != 3 or down.shape[1] != x.shape[1]:
        need = "x must have shape (tokens, hidden) and down (experts, hidden, inner)"
        raise UsageError(f"{need}, but they have {tuple(x.shape)} and {tuple(down.shape)}")
    count, hidden, width = down.shape
    columns = width * ACTIVATIONS[activation].halves
    if gate_up.shape != (count, columns, hidden):
        need = f"for {activation} and down of shape {tuple(down.shape)}, gate_up must have shape"
        raise UsageError(f"{need} {(count, columns, hidden)}, but has {tuple(gate_up.shape)}")
    if index.ndim != 2 or index.shape[0] != x.shape[0] or weights.shape != index.shape:
        need = f"top_k_index and top_k_weights must both have shape ({x.shape[0]}, top_k)"
        raise UsageError(f"{need}, but have {tuple(index.shape)} and {tuple(weights.shape)}")
    for name, bias, length in (("gate_up_bias", gate_up_bias, columns), ("down_bias", down_bias, hidden)):
        if bias is not None and bias.shape != (count, length):
            raise UsageError(f"{name} must have shape {(count, length)}, but has {tuple(bias.shape)}")


def check(tensors: Tensors, activation: str) -> None:
    x, _, _, index, weights, _, _ = tensors
    if not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise UsageError(f"activation must be {listed(ACTIVATIONS)}, not {activation!r}")
    for name, value in zip(_NAMES, tensors, strict=True):
        if value is None and name.endswith("bias"):
            continue
        if not isinstance(value, Tensor):
            raise UsageError(f"{name} must be a tensor, not a {type(value).__name__}")
        check_beside(x, name, value, is_factor=not name.startswith("top_k"))
    if index.dtype not in INDEX_TYPES:
        raise UsageError(f"top_k_index must hold the experts' indices as integers, but is {index.dtype}")
    if not weights.is_floating_point():
        raise UsageError(f"top_k_weights must have a floating-point type, but is {weights.dtype}")
    _check_shapes(tensors, activation)


def experts_objection(down: Tensor, dtype: torch.dtype) -> str:
    """Return why there are no kernels for such experts in that type, or an empty string if there are."""
    if dtype not in _TYPES:
        return f"it is {dtype}, and the experts' kernels take bfloat16, float16 and float32"
    if down.shape[0] > MOST_EXPERTS:
        return f"it has more than {MOST_EXPERTS} experts"
    return str(objection(down.device, dtype)) if down.numel() else "it has no weights"


def accept(tensors: Tensors) -> Tensors | None:
    """Return the tensors in the types that the kernels take, after autocast, or None if they take none."""
    x, gate_up, down, index, weights, gate_up_bias, down_bias = tensors
    if is_transformed() or not all([each is None or is_plain(each) for each in tensors]):
        return None
    factors = [x, gate_up, down, gate_up_bias, down_bias]
    if not all([each is None or each.dtype in _TYPES for each in factors]):
        return None
    lower = autocast_type(x)
    dtype = x.dtype if lower is None else lower
    if experts_objection(down, dtype) or not index.shape[1] or index.numel() > _MOST_CHOICES:
        return None
    if lower is not None:
        x, gate_up, down, gate_up_bias, down_bias = [
            each if each is None else each.to(dtype) for each in factors
        ]
    elif any([each is not None and each.dtype is not dtype for each in factors]):
        return None
    index = index if index.dtype in INDEX_TYPES[:2] else index.int()
    weights = weights if weights.dtype in _TYPES else weights.float()
    return x, gate_up, down, index, weights, gate_up_bias, down_bias


def run_kernels(tensors: Tensors, activation: str) -> Tensor | None:
    """Return the layer's result, or None if gemmgen has no kernels for these tensors."""
    check(tensors, activation)
    if (accepted := accept(tensors)) is None:
        return None
    given = [each for each in accepted if each is not None]
    is_tracked = torch.is_grad_enabled() and any([each.requires_grad for each in given])
    if torch.compiler.is_compiling():
        return ops.run(*accepted, activation, is_tracked or is_exporting())
    if is_tracked or count_dispatch_modes() or not all(map(has_its_values, given)):
        return ops.run(*accepted, activation, is_tracked)
    return passes.forward(*accepted, activation, False)[0]  # which saves the dispatcher's time


# Once Dynamo has given up on `run_kernels`, it would start again in this.
keep_dynamo_out(passes.forward)


def _run_in_pytorch(tensors: Tensors, activation: str) -> Tensor:
    x, gate_up, down, index, weights, gate_up_bias, down_bias = tensors
    total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    results, index = x, index.long()
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, choices = torch.nonzero(index == expert, as_tuple=True)
        biases = [None if each is None else each[expert] for each in (gate_up_bias, down_bias)]
        inner = ACTIVATIONS[activation].in_pytorch(functional.linear(x[tokens], first, biases[0]))
        results = functional.linear(inner, second, biases[1])
        shares = weights[tokens, choices, None].to(total.dtype)
        total = total.index_put((tokens,), shares * results, accumulate=True)
    return total.to(results.dtype)


def experts(
    x: Tensor,
    gate_up: Tensor | PackedWeight,
    down: Tensor | PackedWeight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Run each token through its chosen experts, and sum their results times the routing weights.

    `x` is tokens x hidden, `gate_up` is experts x 2 inner x hidden with the gate's rows first, and `down` is
    experts x hidden x inner. An index that is no expert adds nothing. PyTorch computes whatever gemmgen has
    no kernel for.
    """
    tensors = x, gate_up, down, top_k_index, top_k_weights, gate_up_bias, down_bias
    if isinstance(gate_up, PackedWeight) or isinstance(down, PackedWeight):
        from gemmgen.torch.quantized.experts import quantized_experts, stored  # which imports this module

        return quantized_experts(x, stored("gate_up", gate_up), stored("down", down), tensors[3:], activation)
    result = run_kernels(tensors, activation)
    return _run_in_pytorch(tensors, activation) if result is None else result
