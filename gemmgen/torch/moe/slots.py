"""These functions sort the tokens' choices by expert, and combine the experts' results for each token.

A choice is one of a token's `top_k` experts. Its place in the sorted order is its slot.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from gemmgen.manifest.format import PLAIN_SHARED_BYTES
from gemmgen.runtime.libraries import torch_dtype_name
from gemmgen.torch.small_kernel import SmallKernel

MOST_EXPERTS = 4096  # the sort counts each in shared memory
VECTOR_BYTES = 16

_MOST_WARPS, _ROUNDS = 16, 4  # of a block of the sort, in each of which a lane takes one choice
_COMBINE_THREADS = 256


class Routing(NamedTuple):
    offsets: Tensor  # for each expert, the end of its slots
    tokens: Tensor  # for each slot, its token; -1 after the last expert's
    slots: Tensor  # for each choice, its slot; -1 if it names no expert
    shares: Tensor | None  # for each slot, its routing weight in fp32


@functools.cache
def sort_kernels(experts: int, top_k: int, index: torch.dtype, weight: torch.dtype) -> list[SmallKernel]:
    # A bucket takes two 32-bit sums, and a 16-bit count for each warp.
    buckets, name = experts + 1, torch_dtype_name(weight)
    warps = min(_MOST_WARPS, (PLAIN_SHARED_BYTES // buckets - 8) // 2)
    constants = {"experts": experts, "top_k": top_k, "rounds": _ROUNDS, "weight": name}
    constants["index"] = f"i{8 * index.itemsize}"
    return [
        SmallKernel("experts/sort", symbol, 32 * warps, buckets * (8 + 2 * warps), [name], **constants)
        for symbol in ("experts_count", "experts_sort")
    ]


def sort(index: Tensor, weights: Tensor, experts: int, with_shares: bool) -> Routing:
    """Both tensors are contiguous. Each expert's slots keep the order of the choices."""
    count, place = sort_kernels(experts, index.shape[1], index.dtype, weights.dtype)
    choices, counts = index.numel(), None
    blocks = max(1, -(-choices // (place.threads * _ROUNDS)))
    offsets = index.new_empty(experts, dtype=torch.int32)
    shares = offsets.new_empty(choices, dtype=torch.float32) if with_shares else None
    routing = Routing(offsets, offsets.new_empty(choices), offsets.new_empty(index.shape), shares)
    if blocks > 1:
        counts = offsets.new_empty(blocks, experts + 1)
        count.launch(blocks, choices, index, counts)
    place.launch(blocks, choices, index, counts, weights, *routing)
    return routing


@functools.cache
def combine_kernel(
    width: int, top_k: int, element: torch.dtype, weight: torch.dtype
) -> tuple[SmallKernel, int]:
    """Return the kernel, and its threads for each token."""
    length = math.gcd(width, VECTOR_BYTES // element.itemsize)
    types = {"element": torch_dtype_name(element), "weight": torch_dtype_name(weight)}
    sizes = {"top_k": top_k, "length": length, "vectors": width // length}
    constants = {**types, **sizes, "word": "u32" if length * element.itemsize >= 4 else "u16"}
    kernel = SmallKernel(
        "experts/combine", "experts_combine", _COMBINE_THREADS, 0, types.values(), **constants
    )
    return kernel, sizes["vectors"]


def combine(rows: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    """Sum each token's rows, times their weights if there are any. `rows` is a whole new matrix."""
    (tokens, top_k), width = slots.shape, rows.shape[1]
    kernel, vectors = combine_kernel(width, top_k, rows.dtype, (rows if weights is None else weights).dtype)
    out = rows.new_empty(tokens, width)
    if tokens:
        kernel.launch(-(-tokens * vectors // _COMBINE_THREADS), tokens, rows, slots, weights, out)
    return out
