"""mma.sync: a warp loads its operands into registers, and multiplies 16 rows by 8 columns at a time."""

from dataclasses import replace

from gemmgen.dtypes import FP8
from gemmgen.language.messages import Objections
from gemmgen.language.schedule import Schedule
from gemmgen.lowering.design import Design
from gemmgen.lowering.families import base
from gemmgen.lowering.tiling import CHUNK, FRAGMENT_ROWS, Tiling
from gemmgen.lowering.weights import weight_tile

_CONVERSION_OVERHEAD = 48  # registers to widen the operands, or to promote the sums
_ROUNDING_OVERHEAD = 32  # to round them to tf32
_FP64_RUN = 16  # fp64 takes each run of so many along K in an order of its own
_LARGE_SIDE = 4  # in 16s: a share of 64x64 sums, or 32x64 in fp64, takes half of a thread's registers
_LARGE_WARPS = 8  # with such shares, that an SM has registers for
_USUAL_WARPS = ((4, 2), (2, 2), (4, 1), (1, 4), (2, 1), (1, 2), (1, 1))


class MmaSync(base.Family):
    name = "mma_sync"

    def transposes(self, size: int) -> bool:
        return size > 1  # ldmatrix transposes 16-bit elements, and wider ones are gathered one by one

    def main_loop(self, design: Design, tiling: Tiling) -> base.MainLoop:
        # Given several such steps at once, ptxas starts more of them than the registers hold.
        is_rolled = design.arithmetic.promotion or design.arithmetic.left in FP8
        if not is_rolled and (pairs := _early_pairs(design, tiling)):
            return base.MainLoop(looks_ahead=True, early_pairs=pairs)
        return base.MainLoop(unrolled_depth=design.arithmetic.depth if is_rolled else 0)

    def registers(self, design: Design, tiling: Tiling) -> tuple[int, int]:
        arithmetic, sides = design.arithmetic, (tiling.fragments, tiling.warp_columns // FRAGMENT_ROWS)
        operand = 4 * arithmetic.planes * arithmetic.words
        if design.quantization:
            needed = tiling.fragments * (weight_tile(design, tiling).registers + operand)
            return needed + operand, needed + sides[1] * operand
        converts = arithmetic.promotion or arithmetic.unit in FP8
        overhead = _CONVERSION_OVERHEAD if converts else _ROUNDING_OVERHEAD * (arithmetic.unit == "tf32")
        return (min(sides) + 1) * operand, sum(sides) * operand + overhead

    def check_tile(self, design: Design) -> Objections:
        yield from base.check_depth(design, _FP64_RUN if design.dtype.a == "fp64" else None)
        if cause := base.wrong_warp_count(design):
            options = (replace(design, warps=warps) for warps in _USUAL_WARPS)
            legal = (list(x.warps) for x in options if not (base.wrong_warp_count(x) or _check_sides(x)))
            yield "warps", f"{cause}; {next(legal, 'tile: [128, 128, 32] with [4, 2]')} would work"
        yield from _check_sides(design)

    def warp_options(self, design: Design, schedule: Schedule) -> list[Design]:
        """The squarer and larger a warp's share, the less it reads from shared memory."""
        if schedule.warps:
            return [design]
        m, n = design.tile[:2]
        is_large = m * n * design.arithmetic.words >= base.LARGE_TILE or design.has_producer
        counts = (8, 4, 16, 2, 1) if is_large else (4, 8, 2, 1, 16)
        grids = [(down, count // down) for count in counts for down in (16, 8, 4, 2, 1) if down <= count]
        grids.sort(key=lambda grid: (counts.index(grid[0] * grid[1]), m / grid[0] + n / grid[1]))
        return [replace(design, warps=grid) for grid in grids]


def _early_pairs(design: Design, tiling: Tiling) -> int:
    """Returns how many pairs of microtiles have their operands loaded a step early, or 0 for no look-ahead.

    It pays where the sums leave room for only two warps on each scheduler. Smaller shares hide a wait behind
    other warps, and only lose by waiting for each stage sooner.
    """
    arithmetic, pairs = design.arithmetic, tiling.warp_columns // FRAGMENT_ROWS
    is_large = tiling.fragments * arithmetic.words == pairs == _LARGE_SIDE
    is_deep = design.stages > 2 and design.tile[2] > arithmetic.depth
    if not (is_large and is_deep) or tiling.tile_warps > _LARGE_WARPS or design.quantization or design.gather:
        return 0
    if arithmetic.unit == "fp64":  # whose operands take twice the registers, and leave none for a loader
        return pairs // 2 if design.loader == "tma" else 0
    # TMA's warps do not wait for one another. Groups, shared tiles and narrow loads need the registers.
    is_short = design.grouped or tiling.scheduler == "shared" or min(design.load_widths) < CHUNK
    if design.loader == "tma" or is_short:
        return 0
    return pairs // 2 if arithmetic.unit == "tf32" else pairs


def _check_sides(design: Design) -> list[tuple[str, str]]:
    return [*base.check_rows(design), *base.check_columns(design)]
