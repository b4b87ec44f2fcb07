"""How each operand of a launch reaches the SMs."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmgen.dtypes import DTYPES
from gemmgen.language.schedule import Layout, Schedule
from gemmgen.lowering.memory import NARROWEST_COPY
from gemmgen.lowering.tiling import CHUNK, WARP, WIDEST_LINE
from gemmgen.model.table import KEPT_TABLES, ZERO, Numbers, Table
from gemmgen.model.waves import Grid, ceil_div
from gemmgen.model.workload import Workload, arithmetic_of
from gemmgen.quantized.packing import STRIP_ROWS, Quantization

LINE = WIDEST_LINE
_GROUPED_LAYOUTS = {"m": {"a": "row"}, "k": {"a": "col", "b": "row"}}  # by the axis that is cut


def is_multiple(value: Numbers, divisor: Numbers | float) -> Numbers:
    """This is far faster than `%` on floats."""
    return np.equal(ceil_div(value, divisor) * divisor, value)


class Stream(NamedTuple):
    """Describes how one operand reaches the SMs."""

    bytes: Numbers
    lines: Numbers  # that a block's stage receives
    overhang: Numbers  # rows or columns of the last tile that TMA has to fill
    run: Numbers  # adjacent bytes of a tile
    requests: Numbers  # for a block's tile
    straddles: Numbers
    repacked_bytes: Numbers  # read and written
    copies: Numbers  # a warp's instructions that load a tile without TMA
    is_held: Numbers  # they are too narrow for cp.async
    line_reads: Numbers  # further requests for each cache line, in one pass over the operand
    is_mn_major: Numbers


class _Loads(NamedTuple):
    """Describes how a kernel loads its tiles of A or of B, whatever the sizes are."""

    extent: Numbers  # rows or columns
    least_extent: Numbers  # that is fetched; less only where TMA stops at the matrix's edge
    lines: Numbers  # for each row or column
    requests: Numbers  # likewise
    is_forced: Numbers  # to be repacked, however well it is aligned
    is_mn_major: Numbers
    is_filled: Numbers  # by TMA, beyond the matrix
    box: Numbers  # rows or columns
    run: Numbers
    line: Numbers  # bytes of one request
    line_reads: Numbers  # if the stride is whole cache lines
    unit: Numbers  # bytes that are loaded at once
    copies: Numbers


def _layout(schedule: Schedule) -> Layout:
    return replace(schedule.layout, **_GROUPED_LAYOUTS[schedule.cut]) if schedule.cut else schedule.layout


def _line_reads(t: Table, piece: Numbers, straddles: Numbers) -> Numbers:
    return np.asarray((1 + straddles) * np.where(t.is_copied, 1, LINE / piece) - 1)


@lru_cache(maxsize=2 * KEPT_TABLES)
def _loads(t: Table, schedule: Schedule, matrix: int) -> _Loads:
    """Irregular tiles, those of groups and of `balanced`, overhang into the next group, or hardly at all."""
    arithmetic, layout, cut = arithmetic_of(schedule), _layout(schedule), schedule.cut
    is_left, stored = t.is_swapped == matrix, arithmetic.size * arithmetic.planes
    as_given, turned = (arithmetic.repack_causes(layout, cut, (each, each))[matrix] for each in (False, True))
    is_forced = np.where(is_left * t.transposes_left, bool(turned), bool(as_given))
    is_k_major = is_forced | layout.along_k[matrix]
    extent, unit = np.where(is_left, t.rows, t.columns), t.b_bytes if matrix else t.a_bytes
    run, depth_bytes = np.where(is_k_major, t.depth, extent) * stored, t.depth * stored
    line = 1.0 * np.gcd(run.astype(np.int64), LINE)
    is_regular = np.where(is_left, 1, 1 - t.is_balanced) * (matrix == 1 or cut != "m")
    meets_edge = is_regular * (1 - t.is_copied)  # by TMA
    is_clipped = meets_edge * is_k_major * (schedule.backend == "cuda")
    return _Loads(
        extent=extent,
        least_extent=extent * (1 - is_clipped),
        lines=depth_bytes / LINE,
        requests=depth_bytes / line,
        is_forced=is_forced,
        is_mn_major=~is_k_major,
        is_filled=meets_edge - is_clipped,
        box=np.where(is_k_major, extent, line / stored),
        run=run,
        line=line,
        line_reads=_line_reads(t, line, ZERO),
        unit=unit,
        copies=extent * depth_bytes / (WARP * unit),
    )


def matrix_stream(t: Table, workload: Workload, grid: Grid, matrix: int) -> Stream:
    """Describes A (0) or B (1), which is dense, and laid out as groups need it."""
    schedule, arithmetic = workload.schedule, workload.arithmetic
    own = _loads(t, schedule, matrix)
    size: Numbers = np.array(workload.n, np.float64) if matrix else grid.m
    given, stored = DTYPES[schedule.dtype.a].size, arithmetic.size * arithmetic.planes
    lines, length = (size, workload.k) if _layout(schedule).along_k[matrix] else (workload.k, size)
    stride = np.multiply(length, given, dtype=np.float64)
    is_repacked, straddles, line_reads = own.is_forced, ZERO, own.line_reads
    if np.count_nonzero(~is_multiple(stride, LINE)):
        stride = np.where(lines * grid.batch > 1, stride, LINE)  # a lone line has no stride
        is_repacked = ~is_multiple(stride, own.unit) | own.is_forced
        straddles = ~(is_multiple(stride, own.line) | is_repacked)  # a copy starts on cache lines
        line_reads = _line_reads(t, np.minimum(stride, own.line), straddles)
    fetched = np.minimum(np.maximum(size, own.least_extent), own.extent)
    elements, overhang = size * (workload.depth * grid.batch), ZERO
    if np.count_nonzero(own.is_filled):
        overhang = (ceil_div(size, own.box) * own.box - size) * own.is_filled
    return Stream(
        bytes=elements * stored,
        lines=fetched * own.lines,
        overhang=overhang,
        run=own.run,
        requests=fetched * own.requests,
        straddles=straddles,
        repacked_bytes=is_repacked * (given + stored) * elements if np.count_nonzero(is_repacked) else ZERO,
        copies=own.copies,
        is_held=own.unit < NARROWEST_COPY,
        line_reads=line_reads,
        is_mn_major=own.is_mn_major,
    )


def weight_stream(t: Table, workload: Workload, grid: Grid, quantization: Quantization) -> Stream:
    """Describes a packed B, which is the left operand. Each strip of a tile has one run of codes."""
    size = quantization.bytes_per_weight
    lines = t.rows * t.depth * size / LINE
    total = np.asarray(workload.n * (workload.depth * grid.batch * size))
    run, requests = STRIP_ROWS * t.depth * size, lines + t.rows / STRIP_ROWS
    return Stream(total, lines, ZERO, run, requests, ZERO, ZERO, lines * LINE / (WARP * CHUNK), *[ZERO] * 3)
