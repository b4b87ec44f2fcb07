"""How a family of MMA multiplies a problem's types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from gemmgen.dtypes import DTYPES, FP8
from gemmgen.language.numerics import compute_type
from gemmgen.language.schedule import Layout, Types
from gemmgen.language.tree import Epilogue

if TYPE_CHECKING:
    from gemmgen.lowering.families import Family

MMA_BYTES = 32  # of each line, for one tensor-core instruction
FP64_DEPTH = 8

# The K after which the tensor cores' sums are added to fp32 totals.
FP8_PROMOTION, SPLIT_PROMOTION = 128, 32
# Which of A's and B's three terms are multiplied, the smallest product first.
SPLIT_PRODUCTS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))
SPLIT_TERMS = 1 + max(map(max, SPLIT_PRODUCTS))


@dataclass(frozen=True)
class Arithmetic:
    left: str  # the operands' types as the MMA reads them
    right: str
    unit: str  # the key of `Target.flops`
    sum: str
    compute: str  # the epilogue's type
    depth: int  # the K of one instruction, or of one vector
    packing: int  # sums in a register
    promotion: int | None  # the K after which a short sum is added to its fp32 total
    products: tuple[tuple[int, int], ...]  # of the left and the right operand's terms
    needs_k_major: bool

    @property
    def size(self) -> int:
        return DTYPES[self.left].size

    @property
    def planes(self) -> int:
        """Counts the terms that each number is stored as."""
        return SPLIT_TERMS if len(self.products) > 1 else 1

    @property
    def is_packed(self) -> bool:
        return self.packing > 1

    @property
    def words(self) -> int:
        """Counts the registers that one sum takes."""
        return DTYPES[self.sum].size // 4

    def repack_causes(
        self, layout: Layout, cut: str | None, transposable: tuple[bool, bool] = (False, False)
    ) -> tuple[str | None, ...]:
        """Says why A, and why B, is copied however well aligned: "split", "groups" or "type".

        A group starts anywhere on the axis that is `cut`, and a load along it could start only on a chunk.
        A factor that is `transposable` reaches the MMA in any layout.
        """
        if cut == "k":
            return tuple("groups" if along_k else None for along_k in layout.along_k)
        of_a, of_b = ("type" if self.needs_k_major and not each else None for each in transposable)
        causes = zip(layout.along_k, ("groups" if cut else of_a, of_b), strict=True)
        return tuple("split" if self.planes > 1 else None if along_k else cause for along_k, cause in causes)


@cache
def choose_arithmetic(
    family: Family, types: Types, precision: str, epilogue: Epilogue, swap: bool
) -> Arithmetic:
    turn, split = -1 if swap else 1, precision == "split"
    b = types.a if types.is_quantized else types.b  # a weight is decoded to A's type
    left, right = ("bf16", "bf16") if split else (types.a, b)[::turn]
    depth, unit = family.instruction(left)
    promotes_fp8 = left in FP8 and precision == "full" and family.uses_tensor_cores
    assert types.acc
    return Arithmetic(
        left=left,
        right=right,
        unit=unit,
        sum="fp32" if types.acc == "fp16" else types.acc,
        compute=compute_type(types, epilogue),
        depth=depth,
        packing=2 if types.acc == "fp16" else 1,
        promotion=SPLIT_PROMOTION if split else FP8_PROMOTION if promotes_fp8 else None,
        products=tuple((j, i) if swap else (i, j) for i, j in SPLIT_PRODUCTS) if split else ((0, 0),),
        needs_k_major=split or not family.transposes(DTYPES[left].size),
    )
