"""This module runs PyTorch's own `mm` and `addmm` on gemmgen's kernels, within a patched layer only.

The kernels are registered under a dispatch key that no tensor carries, and a thread switches that key on for
one layer's call or one step of the backward pass. The key comes after autocast, autograd and Python's modes,
and before CUDA. So those, and every tool that is built on them, see the ops of an unpatched model.

PyTorch counts the key as a backend, so while it is on, an op that has a generic kernel as well as a CUDA one
takes the generic one. That is why it is kept off while dispatch modes and the user's hooks run.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling

from gemmgen.torch import warm
from gemmgen.torch.private import (
    PRODUCT_NODES,
    DispatchMode,
    count_dispatch_modes,
    dispatch_key,
    dispatch_modes,
    has_key,
    keep_dynamo_out,
    pop_mode,
    push_mode,
    switch_key,
    top_saved_tensors_hooks,
    without_function_modes,
)
from gemmgen.torch.product import aligned
from gemmgen.torch.support import REAL, fits, has_its_values, objection

# PyTorch keeps this key for out-of-tree random number generators, and has no `mm` or `addmm` under it.
_KEY_NAME = "CustomRNGKeyId"
_KEY = dispatch_key(_KEY_NAME)
_switch_key = functools.partial(switch_key, _KEY)

_PRODUCTS = (torch.ops.aten.addmm.default, torch.ops.aten.mm.default)
_MOST_NODES = 3  # from a layer's result to its product: the bias's addition, a view, and the product

Formula = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in REAL and tensor.layout is torch.strided


class _LastMode(DispatchMode):  # type: ignore[misc]
    """This lies under the user's dispatch modes, and switches the key on once all have seen a product."""

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        # The modes that may still follow are PyTorch's own, which trace or fake the op.
        _switch_key(op in _PRODUCTS and not count_dispatch_modes())
        try:
            return op(*arguments, **(keywords or {}))
        finally:
            _switch_key(False)


_LAST_MODE = _LastMode()


def _switch(on: bool) -> None:
    """Start or stop intercepting this thread's products."""
    count = count_dispatch_modes()
    _switch_key(on and not count)
    if count:
        modes = [mode for _ in range(count) if (mode := pop_mode()) is not _LAST_MODE]
        for mode in reversed([*modes, _LAST_MODE] if on else modes):
            push_mode(mode)


def _give_back(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call an op or a hook without intercepting it."""
    was_on = has_key(_KEY) or _LAST_MODE in dispatch_modes()
    _switch(False)
    try:
        return function(*arguments, **keywords)
    finally:
        _switch(was_on)


def _multiply(bias: Tensor | None, a: Tensor, b: Tensor, factors: dict[str, Any]) -> Tensor:
    """Check and run a product that has no shortcut. A mode may send any operands here."""
    dtype = b.dtype
    if factors or not (
        _is_dense(a)
        and _is_dense(b)
        and a.dtype is dtype
        and (bias is None or (_is_dense(bias) and bias.dtype is dtype))
        and a.ndim == 2
        and fits(a, b, bias, 0)
    ):
        return _give_back(torch.mm, a, b) if bias is None else _give_back(torch.addmm, bias, a, b, **factors)
    return warm.launch_first(warm.AS_GIVEN, a, b, bias)


def _mm(a: Tensor, b: Tensor) -> Tensor:
    result = warm.launch_again(warm.AS_GIVEN, a, b, None)
    return _multiply(None, a, b, {}) if result is None else result


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    result = None if factors else warm.launch_again(warm.AS_GIVEN, a, b, bias)
    return _multiply(bias, a, b, factors) if result is None else result


# A registration lasts as long as its library object.
_every_op, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every_op.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
_aten.impl("mm", _mm, _KEY_NAME)
_aten.impl("addmm", _addmm, _KEY_NAME)


def _before_backward(gradient: Tensor | None) -> Tensor | None:
    """Start intercepting. If the step then fails or is left out, autograd restores the thread's state."""
    if is_compiling() or gradient is None or not has_its_values(gradient):
        return None
    if count_dispatch_modes():  # A mode would see the copy, which an unpatched model does not make.
        _switch(True)
        return None
    rows = aligned(gradient)
    _switch_key(True)
    return None if rows is gradient else rows


def _before_node(gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
    rows = _before_backward(gradients[0])
    return None if rows is None else (rows,)


def _after_backward(results: tuple[Tensor | None, ...], gradients: object) -> None:
    if not is_compiling():
        _switch(False)


# PyTorch calls these, perhaps inside a compiled function.
keep_dynamo_out(_mm, _addmm, _before_backward, _before_node, _after_backward)

# Any node can share this tensor's hooks, at a tenth of the cost of registering one.
_HOOKED = torch.empty(0, device="cpu")
_HOOKED._backward_hooks = {0: _before_backward}


def _follow_backward(last: Any) -> None:
    """Find the product behind a layer's result, and intercept its step of the backward pass."""
    node = last
    for _ in range(_MOST_NODES):
        if type(node) in PRODUCT_NODES:
            if node is last:  # The user may hook this very result, and a node's hook runs after a tensor's.
                node.register_prehook(_before_node)
            else:
                node._register_hook_dict(_HOOKED)
            node.register_hook(_after_backward)
            return
        if node is None or not (edges := node.next_functions):
            return
        node = edges[0][0]


def _evaluate(formula: Formula, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _switch(True)
    try:
        hooks = top_saved_tensors_hooks(False)
        if hooks is None:
            return formula(x, weight, bias)
        # Checkpointing recomputes a whole block, unpatched layers included, when a tensor is unpacked.
        pack, unpack = hooks
        with saved_tensors_hooks(functools.partial(_give_back, pack), functools.partial(_give_back, unpack)):
            return formula(x, weight, bias)
    finally:
        _switch(False)


def _takes(x: Tensor, weight: Tensor) -> bool:
    is_strided = x.layout is weight.layout is torch.strided and not (x.is_nested or weight.is_nested)
    return is_strided and not objection(weight.device, weight.dtype)


def _as_one_matrix(x: Tensor) -> Tensor:
    """PyTorch would add the bias apart, or make a batched product, for any other input."""
    return x if x.is_contiguous() or x.ndim == 2 else x.contiguous()


def run_under_modes(formula: Formula, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with without_function_modes():  # A function mode would see every attribute that is read.
        if (is_taken := _takes(x, weight)) and not count_dispatch_modes():
            x = _as_one_matrix(x)
    if not is_taken:
        return formula(x, weight, bias)
    result = _evaluate(formula, x, weight, bias)
    with without_function_modes():
        _follow_backward(result.grad_fn)
    return result


def run_intercepted(formula: Formula, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Evaluate a layer's formula so that gemmgen runs its product, and later those of its gradients."""
    if not _takes(x, weight):
        return formula(x, weight, bias)
    result = _evaluate(formula, _as_one_matrix(x), weight, bias)
    _follow_backward(result.grad_fn)
    return result


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """Call PyTorch's `mm`, and run it on gemmgen's kernel."""
    _switch(True)
    try:
        return torch.mm(a, b)
    finally:
        _switch(False)
