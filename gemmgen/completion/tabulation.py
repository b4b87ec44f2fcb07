"""Describes outlines to the cost model."""

import math
from collections.abc import Sequence

import numpy as np

from gemmgen.completion.candidates import RASTER, stage_limit
from gemmgen.completion.outlines import Outline
from gemmgen.language.schedule import Schedule
from gemmgen.lowering.families import FAMILIES
from gemmgen.lowering.families.wgmma import NARROWEST_BALANCED_TRANSPOSE
from gemmgen.lowering.tiling import MAX_MMA_COLUMNS, MMA_ROWS, ceil_div
from gemmgen.model.table import Table
from gemmgen.model.workload import arithmetic_of
from gemmgen.targets import TARGETS

_WIDEST_PROMOTED = 192  # whose short sum and total both fit in registers


def _row(schedule: Schedule, outline: Outline) -> tuple[float, ...]:
    """Fields that follow by rule from the outline are guessed, unless they are given.

    The stages are an upper bound, as if the ring had all the shared memory. `ranking` replaces them.
    """
    target, family = TARGETS[str(schedule.arch)], FAMILIES[str(schedule.mma)]
    arithmetic = arithmetic_of(schedule)
    turn = -1 if outline.swap_ab else 1
    m, n, depth = outline.tile
    rows, columns = (m, n)[::turn]
    down, across = outline.cluster[::turn]
    kind, scheduler = outline.warp_specialization, outline.scheduler
    is_copied = kind == "none" and not family.is_asynchronous
    slices = outline.split_k if scheduler == "split_k" else 1

    size, quantization = arithmetic.size * arithmetic.planes, schedule.quantization
    of_b = quantization.weight_format.bits / 8 if quantization else size
    fitting = int(target.shared_bytes // ((m * size + n * of_b) * depth))
    stages = schedule.stages or max(1, min(fitting, stage_limit(target, is_copied)))
    threads = 32 * math.prod(schedule.warps) if schedule.warps else family.usual_threads(m * n)
    if schedule.thread_tile:
        threads = max(32, m * n // math.prod(schedule.thread_tile))
    side = math.sqrt(m * n * 32 / threads)
    warp_edge = (
        schedule.warps[0] / m + schedule.warps[1] / n
        if schedule.warps
        else 1 / min(m, side) + min(m, side) / side**2
    )
    thread_edge = sum(1 / own for own in schedule.thread_tile or [side / math.sqrt(32)] * 2)
    widest = _WIDEST_PROMOTED if arithmetic.promotion else MAX_MMA_COLUMNS
    lone_rows = MMA_ROWS * (1 + (outline.swap_ab and schedule.epilogue.is_gated))
    in_cluster = 1 < slices <= target.max_cluster // (down * across) and not schedule.max_sms
    is_transposing = arithmetic.unit == "tf32" and schedule.backend == "cuda" and lone_rows == MMA_ROWS
    is_transposing &= scheduler != "balanced" or columns >= NARROWEST_BALANCED_TRANSPOSE
    return (
        *(rows, columns, depth, down, across, slices, stages),
        ceil_div(schedule.raster or RASTER, down),
        warp_edge if family.uses_tensor_cores else thread_edge,
        warp_edge * m * n,
        schedule.warps[::turn][1] if schedule.warps else ceil_div(columns, widest),
        *(outline.swap_ab, kind == "pingpong", is_copied, scheduler == "balanced", scheduler == "stream_k"),
        kind == "pingpong" or (math.prod(schedule.warps) == 4 if schedule.warps else rows <= lone_rows),
        in_cluster and kind != "pingpong" and not is_copied,
        is_transposing and rows <= MMA_ROWS * (1 + (kind != "pingpong")),
    )


def tabulate(schedule: Schedule, outlines: Sequence[Outline]) -> Table:
    numbers = np.array([_row(schedule, outline) for outline in outlines], dtype=np.float64)
    return Table(*np.ascontiguousarray(numbers.T)[:, :, np.newaxis])
