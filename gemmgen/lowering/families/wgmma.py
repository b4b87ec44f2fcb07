"""Hopper's wgmma: a warpgroup multiplies 64 rows by up to 256 columns, straight from shared memory."""

import math
from dataclasses import dataclass, replace

from gemmgen.language.messages import Objections
from gemmgen.language.schedule import Schedule, Types
from gemmgen.lowering.design import Design
from gemmgen.lowering.families import base
from gemmgen.lowering.registers import GRANULE
from gemmgen.lowering.scaling import can_stage_scales
from gemmgen.lowering.tiling import (
    FRAGMENT_ROWS,
    GROUP_WARPS,
    MICROTILE_COLUMNS,
    MMA_ROWS,
    WARP,
    Tiling,
    ceil_div,
)
from gemmgen.lowering.weights import FRAGMENT_REGISTERS, weight_tile
from gemmgen.targets import Target

NARROWEST_BALANCED_TRANSPOSE = 192  # columns: narrower MMAs hide neither the loads nor the choice of a width
_LAUNCH_OVERHEAD = 26  # registers that ptxas demands beside one instruction's accumulators
_SHORT_SUM_REGISTERS = 64
_FEW_SUMS, _MANY_SUMS = 32, 128  # of a thread
# Warpgroups along the MMA's rows and columns, in order of preference.
_GROUPS = ((2, 1), (3, 1), (1, 1), (1, 2), (2, 2), (4, 1), (1, 3), (1, 4))


@dataclass(frozen=True)
class AsmOperands:
    """Numbers the operands of the inline PTX for a wgmma that is `columns` wide."""

    columns: int
    sums: range
    left: range  # a descriptor, or the registers that hold a fragment
    right: int
    add: int  # the flag that keeps the earlier sums


class Wgmma(base.Family):
    name = "wgmma"
    is_asynchronous = True
    warps_per_mma = GROUP_WARPS
    varies_width = True
    scale_depths = 2

    def obstacle(self, types: Types, precision: str, target: Target) -> str | None:
        cause = super().obstacle(types, precision, target)
        return cause or ("wgmma has no fp64" if types.a == "fp64" else None)

    def loading_obstacle(self, schedule: Schedule) -> str | None:
        if schedule.gathered and schedule.precision == "tf32":
            return "wgmma would truncate a gathered operand, which does not pass TMA's rounding to tf32"
        return super().loading_obstacle(schedule)

    def transposes(self, size: int) -> bool:
        return size == 2

    def can_transpose_left(self, design: Design) -> bool:
        """tf32 can pass through registers, in two batches for each K block.

        That beats a repack where each warpgroup has one fragment. More than two have too few registers.
        """
        (rows, columns), down = design.oriented(design.tile), design.oriented(design.warps)[0]
        return (
            design.arithmetic.unit == "tf32"
            and design.backend == "cuda"
            and design.tile[2] % (2 * design.arithmetic.depth) == 0
            and rows <= FRAGMENT_ROWS * down
            and math.prod(design.warps) <= 2 * GROUP_WARPS
            and (design.scheduler != "balanced" or columns >= NARROWEST_BALANCED_TRANSPOSE)
        )

    def column_step(self, design: Design) -> int:
        doubled = (
            not design.k_major[1]  # the narrowest swizzle spans 16 elements
            or design.dtype.a == "int8"
            or (min(design.subtile_sizes) == 1 and not design.out_transposed)  # a subtile starts on a chunk
        )
        return MICROTILE_COLUMNS * (1 + doubled) * design.halves[1]

    def main_loop(self, design: Design, tiling: Tiling) -> base.MainLoop:
        if design.quantization or design.transposes_left:
            return base.MainLoop(
                overlaps_blocks=design.stages > 1, decoded_steps=_decoded_steps(design, tiling)
            )
        if not design.arithmetic.promotion:
            return base.MainLoop(overlaps_blocks=design.stages > 1)
        # Narrow MMAs take less time than the wait for them, so several share one wait.
        count = ceil_div(design.tile[2], design.arithmetic.promotion) * tiling.fragments
        fitting = range(1, _SHORT_SUM_REGISTERS // tiling.fragment_values + 1)
        together = max((each for each in fitting if count % each == 0), default=1)
        # Looking ahead gains up to 7% where fragments are promoted in turn, and up to 10% where it lets wide
        # warpgroups read their scales early. It loses as much elsewhere.
        is_wide = tiling.fragment_values >= _SHORT_SUM_REGISTERS and tiling.tile_warps > GROUP_WARPS
        gains = together < tiling.fragments or (is_wide and can_stage_scales(design))
        looks_ahead = gains and design.stages > 2
        releases_late = looks_ahead and bool(design.scaling)
        return base.MainLoop(short_sums=together, looks_ahead=looks_ahead, releases_late=releases_late)

    def asm_operands(self, design: Design, tiling: Tiling) -> list[AsmOperands]:
        """Lists them for each width of instruction that the kernel holds."""
        left_count = FRAGMENT_REGISTERS if self.main_loop(design, tiling).decoded_steps else 1
        found = []
        for columns in tiling.widths:
            sums = range(FRAGMENT_ROWS * columns // WARP // design.arithmetic.packing)
            left = range(sums.stop, sums.stop + left_count)
            found.append(AsmOperands(columns, sums, left, right=left.stop, add=left.stop + 1))
        return found

    def registers(self, design: Design, tiling: Tiling) -> tuple[int, int]:
        if design.quantization or design.transposes_left:
            return _decoding_registers(design, tiling)
        recent = self.main_loop(design, tiling).short_sums * tiling.fragment_values
        return recent + GRANULE * bool(recent), recent  # with fewer, ptxas serializes the MMAs

    def launch_registers(self, tiling: Tiling) -> int:
        return tiling.fragment_values + _LAUNCH_OVERHEAD

    def check_tile(self, design: Design) -> Objections:
        yield from base.check_depth(design)
        yield from _check_warpgroups(design)
        if design.halves[0] == 1:  # the last MMA may overhang the tile
            yield from base.check_side(design, 0, FRAGMENT_ROWS, base.MAX_TILE)
        else:
            yield from base.check_rows(design)
        is_doubled = self.column_step(design) > MICROTILE_COLUMNS * design.halves[1]
        cause = "8-bit types" if design.k_major[1] else design.mn_major_right
        yield from base.check_columns(design, *[cause] * is_doubled)

    def warp_options(self, design: Design, schedule: Schedule) -> list[Design]:
        if schedule.warps:
            return [design]
        mmas = ceil_div(design.oriented(design.tile)[0], MMA_ROWS)
        even = [(down, across) for down, across in _GROUPS if mmas % down == 0]
        groups = [(1, 1)] if design.warp_specialization == "pingpong" else even
        return [replace(design, warps=design.oriented((GROUP_WARPS * x, y))) for x, y in groups]


def _decoded_steps(design: Design, tiling: Tiling) -> int:
    """Two sets of registers take turns, so a K block has at least two batches of MMAs.

    Batches are shorter where registers are scarce: beside many sums, and in large blocks that share an SM.
    """
    is_crowded = tiling.accumulators <= _FEW_SUMS and tiling.consumer_warps > GROUP_WARPS * tiling.fragments
    most = (2 if is_crowded or tiling.accumulators > _MANY_SUMS else 4) // tiling.fragments
    if tiling.consumer_warps == 3 * GROUP_WARPS and _FEW_SUMS // 4 < tiling.accumulators <= _FEW_SUMS // 2:
        most = 1  # or the block would take just over half the registers, and keep the next kernel's out
    return math.gcd(max(1, most), design.tile[2] // (2 * design.arithmetic.depth))


def _decoding_registers(design: Design, tiling: Tiling) -> tuple[int, int]:
    batch = FRAGMENT_REGISTERS * _decoded_steps(design, tiling) * tiling.fragments
    needed = 2 * batch
    if design.quantization:
        needed += tiling.fragments * weight_tile(design, tiling).registers
    # ptxas decodes up to two batches ahead, and serializes the MMAs if it then runs short. With a few sums,
    # the epilogue's registers cover short batches.
    is_thin = tiling.accumulators <= _FEW_SUMS and batch <= 2 * FRAGMENT_REGISTERS
    return needed, needed + GRANULE * (2 * (tiling.scheduler == "balanced") - 2 * is_thin)


def _check_warpgroups(design: Design) -> Objections:
    (down, across), most = design.oriented(design.warps), base.MAX_CONSUMER_WARPS
    rows, axis = design.oriented(design.tile)[0], design.oriented("MN")[0]
    two_groups = rows > MMA_ROWS and design.warp_specialization != "pingpong"
    usual = list(design.oriented((GROUP_WARPS * (1 + two_groups), 1)))
    if down % GROUP_WARPS:
        yield "warps", f"wgmma needs a multiple of 4 warps along {axis}, not {down}; {usual} would work"
    elif down * across > most:
        yield "warps", f"{down * across} compute warps exceed the limit of {most}; {usual} would work"
    elif design.warp_specialization == "pingpong" and down * across != GROUP_WARPS:
        yield "warps", f"pingpong gives each tile to 4 warps, not {down * across}; use {usual}"
    elif (busy := GROUP_WARPS * ceil_div(rows, MMA_ROWS * ceil_div(rows, FRAGMENT_ROWS * down))) < down:
        legal = list(design.oriented((busy, across)))
        yield "warps", f"a tile of {rows} along {axis} leaves some of {down} warps idle; {legal} would work"
