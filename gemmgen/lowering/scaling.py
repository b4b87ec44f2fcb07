"""Works out which block scales a thread needs for one K block."""

import math
from dataclasses import dataclass

from gemmgen.dtypes import DTYPES
from gemmgen.lowering.design import Design
from gemmgen.lowering.tiling import WARP, Tiling, ceil_div
from gemmgen.manifest.format import SCALE_BLOCK

_COPIED_TYPE = "fp32"  # cp.async moves no less than four bytes


@dataclass(frozen=True)
class ThreadScales:
    """A has a scale for each row, and B one for each SCALE_BLOCK columns. Rows and columns are the MMA's."""

    dtypes: tuple[str, str]  # of the rows' scales and the columns'
    row_block: int  # rows that share a scale
    column_block: int  # columns that share a scale
    depths: int  # blocks of scales along the tile's K
    fragments: int
    rows: int  # scales that a thread needs for the rows of one fragment
    columns: int  # scales that it needs for its columns
    column_step: int  # columns of a warp that are sure to share one of B's, though it may straddle B's blocks
    loads: int  # that each lane makes for one depth, if it fetches them from global memory

    k_block = SCALE_BLOCK

    @property
    def products(self) -> int:
        return self.depths * self.fragments * self.rows * self.columns

    @property
    def registers(self) -> int:
        """Counts the fetched scales, their addresses, and the products of scales that ptxas keeps."""
        return 2 * (self.depths + 1) * self.loads + self.products


@dataclass(frozen=True)
class ScaleTile:
    """Counts the scales that a stage holds: first those of the tile's rows, and then of its columns."""

    rows: int
    columns: int

    @property
    def bytes(self) -> int:
        return (self.rows + self.columns) * DTYPES[_COPIED_TYPE].size


def block_scales(design: Design, tiling: Tiling) -> ThreadScales | None:
    if not design.scaling:
        return None
    step, microtile = math.gcd(tiling.out_warp_columns, SCALE_BLOCK), tiling.microtile
    rows_of_a = tiling.warp_columns if design.swap_ab else tiling.fragments * microtile.rows
    return ThreadScales(
        design.oriented(design.signature.scale_dtypes),
        *design.oriented((1, SCALE_BLOCK)),
        depths=ceil_div(design.tile[2], SCALE_BLOCK),
        fragments=tiling.fragments,
        rows=1 if design.swap_ab else microtile.high,
        columns=tiling.fragment_values // microtile.high if design.swap_ab else tiling.warp_columns // step,
        column_step=step,
        loads=ceil_div(rows_of_a, WARP) + 1,  # one serves for all of B's
    )


def can_stage_scales(design: Design) -> bool:
    """Says whether a spare warp of the producer can copy the scales into the stages.

    They are read a K block early, and with `swap_ab` a thread has too many to hold those of two blocks.
    """
    if not design.scaling or not design.has_producer or design.gather or design.swap_ab:
        return False
    return set(design.signature.scale_dtypes) == {_COPIED_TYPE} and design.tile[2] == SCALE_BLOCK


def scale_tile(design: Design, tiling: Tiling) -> ScaleTile | None:
    """Staged scales gain only in a main loop that looks ahead."""
    scales = block_scales(design, tiling)
    if not scales or not can_stage_scales(design) or not design.family.main_loop(design, tiling).looks_ahead:
        return None
    return ScaleTile(tiling.covered_rows, tiling.columns // scales.column_step)
