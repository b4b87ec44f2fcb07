"""A block-scaled FP8 weight runs on the FP8 tensor cores, so each product first quantizes its activations."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmgen.manifest.signature import A_SCALES, B_SCALES
from gemmgen.quantized.formats import FORMATS
from gemmgen.quantized.weight import PlainWeight, group_count
from gemmgen.runtime.libraries import torch_dtype_name
from gemmgen.runtime.taken import Taken
from gemmgen.torch.small_kernel import SmallKernel

BLOCK = 128  # the rows, and the columns, that share a scale
ALIGNMENT = 16  # bytes; K is a multiple of it
_THREADS, _RUN = 256, 8


class BlockForm(NamedTuple):
    n: int
    k: int


@dataclass(frozen=True, eq=False)
class BlockWeight:
    """This stands in for a `PackedWeight`. Its bytes are N rows of codes, and then rows that hold the scales.

    The scales are fp32, and being bytes keeps them so when a model changes its type.
    """

    data: Tensor
    form: BlockForm
    is_transposed: bool = False

    @classmethod
    def of(cls, plain: PlainWeight) -> "BlockWeight":
        """The plain weight is e4m3, and each block's rows have the same scales."""
        *experts, n, k = plain.shape
        scale_rows = group_count(group_count(n, BLOCK) * group_count(k, BLOCK) * 4, k)
        weight = cls(plain.codes.new_zeros((*experts, n + scale_rows, k), dtype=torch.int8), BlockForm(n, k))
        weight.data[..., :n, :] = plain.codes.view(torch.int8)
        weight.operands()[1].mT.copy_(plain.scales[..., ::BLOCK, :])
        return weight

    @property
    def mT(self) -> "BlockWeight":
        return BlockWeight(self.data, self.form, not self.is_transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-2], *(self.form[::-1] if self.is_transposed else self.form))

    def operands(self) -> tuple[Tensor, Tensor]:
        """Return views of the codes and of the scales as a product's B has them, with K before N."""
        (n, k), data = self.form, self.data.contiguous()
        experts, steps, words = data.shape[:-2], data.stride()[:-2], data.view(torch.float32)
        shape = (*experts, group_count(k, BLOCK), group_count(n, BLOCK))
        scales = words.as_strided(
            shape, (*words.stride()[:-2], 1, shape[-2]), words.storage_offset() + n * k // 4
        )
        return data.view(torch.float8_e4m3fn).as_strided((*experts, k, n), (*steps, 1, k)), scales

    def plain(self) -> PlainWeight:
        codes, scales = self.operands()
        of_rows = scales.mT.repeat_interleave(BLOCK, -2)[..., : self.form.n, :]
        return PlainWeight(FORMATS["e4m3"], BLOCK, codes.mT.view(torch.uint8), of_rows, None, None)


@functools.cache
def quantizing_kernel(dtype: torch.dtype) -> SmallKernel:
    element = torch_dtype_name(dtype)
    return SmallKernel(
        "weights/quantize_rows", "quantize_rows", _THREADS, 0, [element, "e4m3"], element=element
    )


def quantize_rows(a: Tensor | Taken) -> tuple[Tensor, Tensor]:
    """Return a 16-bit matrix's e4m3 codes and its scales. Rows are taken by the experts' int32 tokens."""
    (rows, k), (x, tokens) = a.shape, (a.array, a.index) if isinstance(a, Taken) else (a, None)
    if not x.is_contiguous() or x.data_ptr() % ALIGNMENT:
        x = x.clone(memory_format=torch.contiguous_format)
    codes, groups = x.new_empty((rows, k), dtype=torch.float8_e4m3fn), group_count(k, BLOCK)
    scales = x.new_empty_strided((rows, groups), (1, rows), dtype=torch.float32)
    if blocks := group_count(rows * groups, _THREADS * _RUN // BLOCK):
        quantizing_kernel(x.dtype).launch(blocks, rows, x, tokens, codes, scales, k // _RUN)
    return codes, scales


def with_block_scales(a: Any, b: Any, named: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Return a product's operands, which are in FP8 and have their scales if `b` is a `BlockWeight`."""
    if not isinstance(b, BlockWeight):
        return a, b, named
    (a, a_scales), (b, b_scales) = quantize_rows(a), b.operands()
    return a, b, {**named, A_SCALES: a_scales, B_SCALES: b_scales}
