"""No tensor cores: each thread computes a `thread_tile` of results with plain multiply-adds."""

import math
from dataclasses import replace

from gemmgen.dtypes import DTYPES
from gemmgen.language.messages import Objections
from gemmgen.language.schedule import Schedule, Types
from gemmgen.lowering.design import Design
from gemmgen.lowering.families import base
from gemmgen.lowering.memory import MAX_BOX
from gemmgen.lowering.tiling import CHUNK, WARP, Microtile, Tiling
from gemmgen.targets import Target

_VECTOR_ELEMENTS = 4  # the most that a thread loads at once
_UNROLLED_PRODUCTS = 1024  # more in the inner loop would outgrow the instruction cache
_TRANSPOSED_SQUARE = 32  # lines, and values of each, that a warp transposes at a time
_MIDDLING_THREAD_TILE = 64  # results
_MOST_TRANSPOSED_WARPS = 8  # more consumers would leave the transposing warps too few registers
THIN_COLUMNS = 8
_THIN_THREAD_TILES = ((1, 1), (2, 1))  # a lane keeps 32 times as many sums
_MAX_THREADS = base.MAX_WARPS * WARP
_THREAD_TILES = ((8, 16), (16, 8), (8, 8), (8, 4), (4, 8), (4, 4), (4, 2), (2, 2), (2, 1), (1, 1))


class Simt(base.Family):
    name = "simt"
    uses_tensor_cores = False

    def obstacle(self, types: Types, precision: str, target: Target) -> str | None:
        if precision != "full":
            return f"precision: {precision} needs tensor cores"
        if types.is_quantized:
            return f"b: {types.b} is decoded for tensor cores"
        return "acc: fp16 needs tensor cores" if types.acc == "fp16" else None

    def instruction(self, dtype: str) -> tuple[int, str]:
        return min(_VECTOR_ELEMENTS, CHUNK // DTYPES[dtype].size), "fp64" if dtype == "fp64" else "fp32"

    def transposes(self, size: int) -> bool:
        return True

    def transposed_in_stage(self, design: Design) -> tuple[bool, bool]:
        """If an operand is read along K, a quarter of the products find two inputs in one register bank.

        Transposing it pays from a middling thread tile on, or from half of that if both operands need it.
        """
        suits = (
            design.has_producer
            and not design.gather
            and design.dtype.a == "fp32"
            and design.tile[2] % _TRANSPOSED_SQUARE == 0
            and math.prod(_own(design)) >= _MIDDLING_THREAD_TILE // (1 + all(design.k_major))
            and math.prod(design.warps) <= _MOST_TRANSPOSED_WARPS
        )
        sides = zip(design.k_major, design.oriented(design.tile), strict=False)
        left, right = (suits and along_k and extent % _TRANSPOSED_SQUARE == 0 for along_k, extent in sides)
        return left, right

    def lanes_share_k(self, design: Design) -> bool:
        """That changes the order of a sum, which `batch_invariant` keeps the same for every tile."""
        size = design.arithmetic.size
        return (
            (size == 4 or (size == 2 and all(design.k_major)))
            and design.oriented(design.tile)[1] == THIN_COLUMNS
            and design.oriented(design.warps)[1] == 1
            and design.oriented(_own(design)) in _THIN_THREAD_TILES
            and design.tile[2] * size % (WARP * CHUNK) == 0
            and not design.batch_invariant
        )

    def microtile(self, design: Design) -> Microtile:
        if design.lanes_share_k:
            return Microtile(WARP // THIN_COLUMNS, THIN_COLUMNS, 1, 1)
        sides = zip(design.tile, design.warps, _own(design), strict=False)
        lanes = design.oriented([size // (warps * own) for size, warps, own in sides])
        owns = zip(design.oriented(_own(design)), design.halves, strict=True)
        high, wide = (math.gcd(own // halves, design.arithmetic.depth) for own, halves in owns)
        return Microtile(lanes[0] * high, lanes[1] * wide, high, wide)

    def main_loop(self, design: Design, tiling: Tiling) -> base.MainLoop:
        """The inner loop covers at least the 8 lines after which a swizzle repeats.

        Where tiles are shared, ptxas issues a middling thread tile's loads too late unless they come a depth
        ahead. Other kernels gain nothing from that, and the largest would spill.
        """
        most = _UNROLLED_PRODUCTS // math.prod(_own(design))
        fitting = [k for k in (16, 32) if design.tile[2] % k == 0 and k <= most]
        loads_ahead = (
            design.transposing_warps > 0
            and design.transposed == design.k_major
            and tiling.scheduler == "shared"
            and math.prod(_own(design)) == _MIDDLING_THREAD_TILE
        )
        return base.MainLoop(loads_ahead=loads_ahead, unrolled_depth=max(fitting, default=8))

    def registers(self, design: Design, tiling: Tiling) -> tuple[int, int]:
        owns, arithmetic = design.oriented(_own(design)), design.arithmetic
        if design.lanes_share_k:
            more_sums, lines = owns[0] * (WARP - 1), owns[0] * WARP // THIN_COLUMNS + THIN_COLUMNS
            return more_sums + lines, more_sums + lines * arithmetic.depth
        sides = zip(owns, design.k_major, design.transposed, strict=True)
        step = sum(
            own * (arithmetic.depth if along_k and not turned else 1) for own, along_k, turned in sides
        )
        return sum(owns) * arithmetic.words, step * arithmetic.words

    def check_tile(self, design: Design) -> Objections:
        yield from base.check_depth(design)
        sides = [
            x for side in (0, 1) for x in base.check_side(design, side, base.least_side(design), MAX_BOX)
        ]
        yield from sides or _check_lanes(design)
        if design.epilogue.is_gated:
            yield from _check_gate(design)

    def warp_options(self, design: Design, schedule: Schedule) -> list[Design]:
        m, n = design.tile[:2]
        owns = [schedule.thread_tile] if schedule.thread_tile else list(map(design.oriented, _THREAD_TILES))
        owns.sort(key=lambda own: abs(math.log(m * own[1] / (n * own[0]))))  # by the tile's proportions
        owns.sort(key=lambda own: abs(math.log(m * n / (own[0] * own[1] * self.usual_threads(m * n)))))
        options: list[Design] = []
        for own in owns:
            coverings = _warps_covering(m // own[0], n // own[1])
            ways = [replace(design, thread_tile=own, warps=schedule.warps or warps) for warps in coverings]
            options += sorted(ways, key=_keeps_lanes_apart)[:1]
        options.sort(key=_keeps_lanes_apart)
        return options or [replace(design, thread_tile=owns[0], warps=schedule.warps or (1, 1))]


def _own(design: Design) -> tuple[int, int]:
    assert design.thread_tile
    return design.thread_tile


def _keeps_lanes_apart(design: Design) -> bool:
    return not design.lanes_share_k


def _warps_covering(down: int, across: int) -> list[tuple[int, int]]:
    """Lists the ways to group so many threads into one block's warps, the squarest first."""
    lanes = [(rows, WARP // rows) for rows in (4, 8, 2, 16, 1, 32)] * (0 < down * across <= _MAX_THREADS)
    return [(down // x, across // y) for x, y in lanes if down % x == 0 and across % y == 0]


def _check_lanes(design: Design) -> Objections:
    """A warp's 32 lanes, each with its thread tile, must cover the warp's share of the tile exactly."""
    (m, n), (own_m, own_n), (warps_m, warps_n) = design.tile[:2], _own(design), design.warps
    if m % own_m or n % own_n:
        legal = [math.gcd(m, own_m), math.gcd(n, own_n)]
        yield "thread_tile", f"{own_m}x{own_n} does not divide the tile of {m}x{n}; {legal} would work"
        return
    down, across = m // own_m, n // own_n
    need = f"a tile of {m}x{n} at {own_m}x{own_n} a thread takes {down}x{across} threads"
    if not (ways := _warps_covering(down, across)):
        fault = "are no whole warps" if down * across <= _MAX_THREADS else f"exceed {_MAX_THREADS:,}"
        yield "thread_tile", f"{need}, which {fault}; tile: [128, 128, 16] with [8, 8] would work"
    elif (warps_m, warps_n) not in ways:
        yield "warps", f"{need}, which {warps_m}x{warps_n} warps do not cover; {list(ways[0])} would work"
    elif cause := base.wrong_warp_count(design):  # the tile and the thread tile fix that count
        yield "warp_specialization", f"{need}, but {cause}; use none"


def _check_gate(design: Design) -> Objections:
    """Each thread must hold both gate and up, and the loader must be able to take them apart."""
    own_m, own_n = _own(design)
    share, least = design.tile[1] // design.warps[1], 2 * base.least_side(design)
    if own_n % 2:
        need = f"gate and up need an even number along N, not {own_n}"
        yield "thread_tile", f"{need}; {[own_m, 2 * own_n]} would work"
    elif share % least:
        need = f"gate and up need a multiple of {least} along N for each warp, not {share}"
        yield "warps", f"{need}; tile: [128, 128, 16] with [4, 2] would work"
    # Groups along K read B as row-major, whatever its layout.
    if design.loader == "tma" and not design.oriented(design.k_major)[1]:
        yield "warp_specialization", "TMA cannot fetch gate and up from a row-major B for simt; use none"
