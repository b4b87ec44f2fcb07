"""How the epilogue's reductions are cut among warps, and where their partial results are kept.

A warp folds its own results, in registers and by shuffles, into one state for each part of the reduced axis.
The parts of a block meet in a table in shared memory. Those of a whole row, column or product go to the
workspace, where a finishing kernel combines them. Both combine in a fixed order.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from gemmgen.dtypes import DTYPES
from gemmgen.language.integers import INT32_LIMIT
from gemmgen.language.numerics import compute_type, integer_parts
from gemmgen.language.schedule import Types
from gemmgen.language.tree import (
    ELEMENTS,
    POSITIONS,
    Accumulator,
    Epilogue,
    Extent,
    Line,
    Read,
    Reduce,
    Result,
    walk,
)
from gemmgen.lowering.design import Design
from gemmgen.lowering.tiling import CHUNK, Tiling, ceil_div

_PAIRED = ("logsumexp", *POSITIONS)  # whose state is the extreme value, and a sum or an index


@dataclass(frozen=True)
class Reduction:
    number: int
    node: Reduce
    term: str  # the type that it folds: the epilogue's own, "int32" or "i64"

    @property
    def extent(self) -> Extent:
        return self.node.extent

    @property
    def gives_index(self) -> bool:
        return self.node.operation in POSITIONS

    @property
    def state_bytes(self) -> int:
        size = 8 if self.term == "i64" else DTYPES[self.term].size
        return 2 * size if self.node.operation in _PAIRED else size

    @property
    def depends_on_order(self) -> bool:
        return self.node.operation in ("sum", "logsumexp") and self.term in ("fp32", "fp64")


@lru_cache(maxsize=256)
def list_reductions(types: Types, epilogue: Epilogue) -> tuple[Reduction, ...]:
    integers = integer_parts(types, epilogue)

    def term(node: Reduce) -> str:
        if node not in integers or node.argument not in integers:
            return compute_type(types, epilogue)
        fits = integers[node.argument] < INT32_LIMIT or isinstance(node.argument, Accumulator | Read)
        return "int32" if fits and node.operation != "sum" else "i64"

    return tuple(Reduction(number, node, term(node)) for number, node in enumerate(epilogue.reductions))


def kept_line(design: Design) -> str | None:
    """Finds the last line that precedes every block and through which alone the outputs depend on the sums.

    Such a line's values can replace the sums in their registers, so later passes need not compute them again.
    """
    epilogue, integers = design.epilogue, integer_parts(design.dtype, design.epilogue)

    def needs_sums(cut: Line) -> bool:
        needed = {line.name for line in epilogue.outputs}
        for line in reversed(epilogue.lines):
            for node in walk(line.root) if line.name in needed and line != cut else ():
                if isinstance(node, Accumulator):
                    return True
                needed |= {node.name} if isinstance(node, Result) else set()
        return False

    early = takewhile(lambda line: not line.extent.block, epilogue.lines if epilogue.blocks else ())
    cuts = [x.name for x in early if x.extent == ELEMENTS and x.root not in integers and not needs_sums(x)]
    return cuts[-1] if cuts else None


@dataclass(frozen=True)
class BlockTable:
    """Holds a state for each of a tile's rows of A, and each `part` columns of B."""

    reduction: Reduction
    part: int
    parts: int
    step: int  # columns after which a thread's block values may change, as other blocks may be narrower
    height: int
    teams: int
    is_private: bool  # whether each block lies within one warp's results

    @property
    def name(self) -> str:
        return f"BLOCK_TABLE_{self.reduction.number}"

    @property
    def bytes(self) -> int:
        return ceil_div(self.teams * self.parts * self.height * self.reduction.state_bytes, CHUNK) * CHUNK


def block_tables(design: Design, tiling: Tiling) -> list[BlockTable]:
    fragment_rows = tiling.microtile.rows
    # A wgmma may overhang the tile, and a warpgroup's warps take its rows in turn.
    height, width = design.oriented(
        (tiling.warps_down * tiling.out_fragments * fragment_rows, tiling.out_columns)
    )
    adjacent_rows = fragment_rows * (tiling.out_fragments if design.family.warps_per_mma == 1 else 1)
    adjacent = adjacent_rows if design.swap_ab else tiling.out_warp_columns
    tables = []
    for each in list_reductions(design.dtype, design.epilogue) if design.epilogue.blocks else ():
        if block := each.extent.block:
            part = fragment_rows if design.swap_ab else math.gcd(block, adjacent)
            parts = ceil_div(width, block) * ceil_div(block, part)
            step = min(part, *design.epilogue.blocks)
            tables.append(BlockTable(each, part, parts, step, height, tiling.teams, adjacent % block == 0))
    return tables
