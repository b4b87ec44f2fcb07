"""Rules on what a design comes to: whether the chip has room for it."""

from dataclasses import replace

from gemmgen.language.messages import Objections
from gemmgen.lowering.design import Design
from gemmgen.lowering.plan import derive
from gemmgen.lowering.rules.fields import check_fields
from gemmgen.lowering.rules.reductions import reachable_blocks
from gemmgen.lowering.tiling import FRAGMENT_ROWS, WARP


def _most_stages(design: Design) -> int:
    """Returns the most stages that fit, which may be 0."""
    stages = design.target.shared_bytes // derive(design).memory.stage_bytes
    while stages and derive(replace(design, stages=stages)).memory.total > design.target.shared_bytes:
        stages -= 1
    return stages


def _shared_memory(design: Design) -> Objections:
    memory, limit = derive(design).memory, design.target.shared_bytes
    if memory.total <= limit:
        return
    ring, fit = design.stages * memory.stage_bytes, _most_stages(design)
    need = (
        f"{design.stages} stages of {memory.stage_bytes:,} B need {ring:,} B of shared memory"
        f" ({memory.total:,} B with the epilogue's buffers), against a limit of {limit:,} B"
    )
    if fit:
        yield "stages", f"{need}; stages: {fit} would work"
    else:
        yield "tile", f"{need}; not one stage fits: use a smaller tile, such as [64, 64, 32]"


def _register_excess(design: Design) -> tuple[int, int, int] | None:
    """Returns the need, the accumulators' part of it, and the limit that it breaks."""
    tiling, registers = derive(design).tiling, derive(design).registers
    demands = [
        (registers.least, tiling.accumulators, registers.consumer),
        (design.family.launch_registers(tiling), tiling.fragment_values, registers.at_launch),
    ]
    return next((demand for demand in demands if demand[0] > demand[2]), None)


def _registers(design: Design) -> Objections:
    if not (excess := _register_excess(design)):
        return
    tiling = derive(design).tiling
    need, accumulators, limit = excess
    if design.thread_tile:
        cause = (
            f"{list(design.thread_tile)} needs {need} registers a thread ({accumulators} for accumulators)"
        )
        against = f"against a limit of {limit} for {tiling.tile_warps * WARP} threads"
        yield "thread_tile", f"{cause}, {against}; tile: [64, 128, 16] with [4, 8] would work"
        return
    smaller = (
        replace(design, tile=(*design.oriented((rows, columns * tiling.warps_across)), design.tile[2]))
        for rows in (tiling.rows, FRAGMENT_ROWS * tiling.warps_down)
        for columns in (192, 128, 64, 32, 16)
    )
    legal = next((each for each in smaller if not check_fields(each) and not _register_excess(each)), None)
    message = (
        f"{design.tile[0]}x{design.tile[1]} on {tiling.tile_warps} warps needs {need} registers a thread"
        f" ({accumulators} for accumulators), against a limit of {limit}"
    )
    yield "tile", f"{message}; {list(legal.tile) if legal else 'fewer epilogue operands'} would work"


def _multicast(design: Design) -> Objections:
    """A block that sent its peers nothing could fall a lap behind them unnoticed."""
    memory = derive(design).memory
    for name, tile in zip(design.oriented("AB"), (memory.left, memory.right), strict=True):
        if tile.boxes < tile.sharers:
            yield (
                "cluster",
                f"{name}'s tile is too small to share among {tile.sharers} blocks; [1, 1] would work",
            )


STRUCTURE_RULES = (reachable_blocks, _shared_memory, _registers, _multicast)
