"""What each of a block's warps does, in words, for the map at the top of the generated source."""

from dataclasses import dataclass

from gemmgen.lowering.design import Design
from gemmgen.lowering.spare_warps import SpareRole
from gemmgen.lowering.tiling import Tiling


@dataclass(frozen=True)
class WarpRole:
    warps: str  # as in "warps 4-7"
    summary: str


def _warps(first: int, count: int) -> str:
    return f"warps {first}-{first + count - 1}" if count > 1 else f"warp {first}"


def _consumers(design: Design, tiling: Tiling) -> list[WarpRole]:
    share = "every other tile" if tiling.teams > 1 else "the stages"
    decode = "decode Left, " if design.quantization else ""
    summary = f"consume {share}: they {decode}multiply with {design.family.name}, and then run the epilogue"
    firsts = range(0, tiling.consumer_warps, tiling.tile_warps)
    return [WarpRole(_warps(first, tiling.tile_warps), summary) for first in firsts]


def _loader(design: Design, tiling: Tiling) -> WarpRole:
    if design.loader == "copy":
        return WarpRole("every warp", "also copies its share of each stage from global memory")
    if not design.has_producer:
        return WarpRole(_warps(0, 1), "also fills the stages by TMA, from one of its threads")
    if not design.gather:
        summary = "produces: one of its threads fills the stages by TMA"
        return WarpRole(_warps(tiling.consumer_warps, 1), summary)
    one, other = ("Left", "Right") if design.gathers[0] else ("Right", "Left")
    summary = f"produce: they gather {one} into the stages, and one of their threads loads {other} by TMA"
    return WarpRole(_warps(tiling.consumer_warps, design.loading_warps), summary)


def warp_roles(design: Design, tiling: Tiling, spare: SpareRole | None) -> list[WarpRole]:
    roles = [*_consumers(design, tiling), _loader(design, tiling)]
    if spare:
        roles.append(WarpRole(_warps(tiling.consumer_warps + 1, spare.warps), spare.summary))
    return roles
