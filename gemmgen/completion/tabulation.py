"""Describes outlines to the cost model."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gemmgen.completion.candidates import ENOUGH_STAGES, RASTER, deepest_ring, loads_itself, stage_bytes
from gemmgen.completion.outlines import Outline
from gemmgen.language.schedule import DEFAULT_LOAD_BYTES, Schedule
from gemmgen.lowering.arithmetic import Arithmetic
from gemmgen.lowering.families import FAMILIES
from gemmgen.lowering.families.simt import THIN_COLUMNS
from gemmgen.lowering.families.wgmma import NARROWEST_BALANCED_TRANSPOSE
from gemmgen.lowering.registers import RESERVED_BYTES, THREAD_LIMIT
from gemmgen.lowering.shared_arrays import BARRIER_BYTES
from gemmgen.lowering.tiling import (
    CHUNK,
    FRAGMENT_ROWS,
    MAX_MMA_COLUMNS,
    MMA_ROWS,
    WARP,
    WIDEST_LINE,
    ceil_div,
)
from gemmgen.model.table import Table
from gemmgen.model.tiles import element_sizes
from gemmgen.model.workload import arithmetic_of
from gemmgen.targets import TARGETS, Target

_WIDEST_PROMOTED = 192  # whose short sum and total both fit in registers
_LEAST_REGISTERS, _BASE_REGISTERS, _PER_SUM, _SHARING_REGISTERS = 80, 64, 1.3, 24
_SQUEEZE = 0.25  # of a block: launch bounds make ptxas take a little less, if one more then fits
_STAGING_BYTES = 128  # of the epilogue's buffers, for each thread


def _residents(
    target: Target, arithmetic: Arithmetic, outline: Outline, threads: int, ring_bytes: float
) -> int:
    """Guesses how many blocks an SM holds at once, from the registers that ptxas usually takes."""
    m, n, depth = outline.tile
    widths = outline.load_bytes or DEFAULT_LOAD_BYTES
    loads = loads_itself(outline) * depth * arithmetic.size * (m / widths[0] + n / widths[1])
    registers = _BASE_REGISTERS + (_PER_SUM * m * n * arithmetic.words + loads) / threads
    registers += _SHARING_REGISTERS * (outline.scheduler == "stream_k")
    registers = min(THREAD_LIMIT, max(_LEAST_REGISTERS, registers))
    threads += WARP * (outline.warp_specialization != "none")
    shared_bytes = ring_bytes + min(m * n * 2, threads * _STAGING_BYTES) + 2 * RESERVED_BYTES
    by_registers = target.registers / (threads * registers) + _SQUEEZE
    return max(1, int(min(by_registers, target.sm_shared_bytes / shared_bytes, target.max_threads / threads)))


def _buffer_bytes(schedule: Schedule, outline: Outline, rows: int, columns: int) -> int:
    """Returns the least that the epilogue's buffers take beside a ring of more than `ENOUGH_STAGES`.

    It follows lowering for the usual warps of wgmma and the usual epilogues. Elsewhere it is 0.
    """
    is_usual = schedule.backend == "cuda" and not (schedule.epilogue.is_gated or schedule.epilogue.blocks)
    if outline.warps or not (is_usual and FAMILIES[outline.mma].is_asynchronous):
        return 0
    output_sizes, operand_sizes = element_sizes(schedule)
    out_size, mmas = max(output_sizes, default=0), ceil_div(rows, MMA_ROWS)
    groups = next(each for each in (2, 3, 1) if mmas % each == 0)
    if groups == 3 and (schedule.scaling or schedule.epilogue.operands or schedule.epilogue.reductions):
        return 0  # three warpgroups may then lack registers, and give way to two
    groups, fragments = (2, mmas) if outline.warp_specialization == "pingpong" else (groups, mmas // groups)
    width = min(WIDEST_LINE // max(2, out_size, *operand_sizes), 1 << (columns.bit_length() - 1))
    subtiles = ceil_div(columns, width) * fragments
    return groups * MMA_ROWS * width * (min(2, subtiles) * out_size + subtiles * sum(operand_sizes))


def _row(schedule: Schedule, arithmetic: Arithmetic, outline: Outline) -> tuple[float, ...]:
    """Fields that follow by rule from the outline are guessed, unless they are given.

    The stages are an upper bound, which is usually exact. `ranking` replaces them.
    """
    target, family = TARGETS[str(schedule.arch)], FAMILIES[outline.mma]
    turn = -1 if outline.swap_ab else 1
    m, n, depth = outline.tile
    rows, columns = (m, n)[::turn]
    down, across = outline.cluster[::turn]
    kind, scheduler, is_copied = outline.warp_specialization, outline.scheduler, loads_itself(outline)
    slices = outline.split_k if scheduler == "split_k" else 1

    size, stage = arithmetic.size * arithmetic.planes, stage_bytes(schedule, arithmetic, outline)
    stages = deepest = deepest_ring(target, outline, stage)
    if deepest > ENOUGH_STAGES and not outline.stages:
        room = target.shared_bytes - _buffer_bytes(schedule, outline, rows, columns)
        stages = min(deepest, max(ENOUGH_STAGES, int(room // (stage + 2 * BARRIER_BYTES))))
    threads = 32 * math.prod(outline.warps) if outline.warps else family.usual_threads(m * n)
    if family.uses_tensor_cores and is_copied and not outline.warps:
        threads = min(threads, WARP * ceil_div(m, FRAGMENT_ROWS) * ceil_div(n, FRAGMENT_ROWS))
    if schedule.thread_tile:
        threads = max(32, m * n // math.prod(schedule.thread_tile))
    side = math.sqrt(m * n * 32 / threads)
    warp_edge = (
        outline.warps[0] / m + outline.warps[1] / n
        if outline.warps
        else 1 / min(m, side) + min(m, side) / side**2
    )
    thread_edge = sum(1 / own for own in schedule.thread_tile or [side / math.sqrt(32)] * 2)
    is_thin = not family.uses_tensor_cores and columns == THIN_COLUMNS and depth * size % (WARP * CHUNK) == 0
    if is_thin:
        thread_edge = min(thread_edge, 4 / min(rows, WARP) + 1 / columns)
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
        outline.warps[::turn][1] if outline.warps else ceil_div(columns, widest),
        *(outline.swap_ab, kind == "pingpong", is_copied, scheduler == "balanced", scheduler == "stream_k"),
        kind == "pingpong" or (math.prod(outline.warps) == 4 if outline.warps else rows <= lone_rows),
        in_cluster and kind != "pingpong" and not is_copied,
        list(FAMILIES).index(outline.mma),
        *(outline.load_bytes or DEFAULT_LOAD_BYTES),
        4 * arithmetic.words * m * n / stage,
        threads / WARP,
        _residents(target, arithmetic, outline, threads, deepest * stage) if family.uses_tensor_cores else 1,
        is_transposing and rows <= MMA_ROWS * (1 + (kind != "pingpong")),
        is_thin,
    )


@lru_cache(maxsize=16)
def _known_rows(schedule: Schedule) -> dict[Outline, tuple[float, ...]]:
    """Keeps a schedule's rows, since its regions share most of their outlines."""
    return {}


def tabulate(schedule: Schedule, outlines: Sequence[Outline]) -> Table:
    known = _known_rows(schedule)
    arithmetics = {mma: arithmetic_of(schedule, mma) for mma in {each.mma for each in outlines}}
    known |= {each: _row(schedule, arithmetics[each.mma], each) for each in outlines if each not in known}
    numbers = np.array([known[each] for each in outlines], dtype=np.float64)
    return Table(*np.ascontiguousarray(numbers.T)[:, :, np.newaxis])
