"""These functions launch the kernels of templates/loss/, which do the loss's work on each token's row.

PyTorch's own ops would take 40 launches for the same, and widen their operands one element at a time.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from gemmgen.lowering.tiling import ceil_div
from gemmgen.runtime.libraries import torch_dtype_name
from gemmgen.torch.small_kernel import SmallKernel

_WARPS = 8  # of a block
_VECTOR = 4  # elements, which take 16 bytes in fp32
_ADDING_WARPS = 8192  # about as many as a GPU holds at once. Each reads all the indices.


class Targets(NamedTuple):
    """Each array has an entry for each token."""

    index: Tensor  # its class; any class if it has none
    counted: Tensor  # 0 if it is ignored, as int8
    rows: Tensor  # the weight's row of that class
    own: Tensor  # that class's logit; infinite if it is ignored, and NaN if its target is no class


@functools.cache
def token_kernel(name: str, dtype: torch.dtype, length: int) -> SmallKernel:
    element = torch_dtype_name(dtype)
    types = [element, "fp32"]
    return SmallKernel("loss/tokens", f"loss_{name}", 32 * _WARPS, 0, types, element=element, length=length)


def _length(*matrices: Tensor) -> int:
    """Return how many elements of a row can move together."""
    for each in matrices:
        line, step = each.stride()
        if step != 1 or (line | each.shape[1]) % _VECTOR or each.data_ptr() % 16:
            return 1
    return _VECTOR


def find_targets(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignored: int) -> Targets:
    """Here and below, the elements of each row of `x` are adjacent, as are those of every vector."""
    (tokens, width), length = x.shape, _length(x, weight)
    index, counted = x.new_empty(tokens, dtype=torch.int32), x.new_empty(tokens, dtype=torch.int8)
    found = Targets(index, counted, x.new_empty(tokens, width), x.new_empty(tokens, dtype=torch.float32))
    sizes = ignored, len(weight), width // length
    factors = x, x.stride(0) // length, weight, weight.stride(0) // length, weight.stride(1), bias
    kernel = token_kernel("find_targets", x.dtype, length)
    kernel.launch(ceil_div(tokens, _WARPS), tokens, target, *sizes, *factors, *found)
    return found


def add_targets(sums: Tensor, index: Tensor, x: Tensor, factors: Tensor) -> None:
    """Add each row of `x`, times its factor, to the row of `sums` that `index` names, in a fixed order."""
    (tokens, width), length = x.shape, _length(x, sums)
    across = ceil_div(width, 32 * length)
    buckets = 1 << (max(min(_ADDING_WARPS // across, tokens), _WARPS).bit_length() - 1)
    arguments = buckets, width // length, x, x.stride(0) // length, factors, sums
    token_kernel("add_targets", x.dtype, length).launch(across * buckets // _WARPS, tokens, index, *arguments)


def scale_rows(x: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    """Round `x` times its rows' factors, or times one for all rows, into `out`. `x` may be fp32."""
    (tokens, width), length = x.shape, _length(x, out)
    if tokens:
        kernel = token_kernel(f"scale_{torch_dtype_name(x.dtype)}", out.dtype, length)
        arguments = factors.ndim, width // length, x, x.stride(0) // length, out
        kernel.launch(ceil_div(tokens, _WARPS), tokens, factors, *arguments)
    return out
