"""How each operand of a launch reaches the SMs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmgen.dtypes import DTYPES
from gemmgen.lowering.memory import NARROWEST_COPY
from gemmgen.lowering.tiling import CHUNK, WARP, WIDEST_LINE
from gemmgen.model.table import Numbers, Table
from gemmgen.model.waves import Grid, ceil_div, oriented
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


def matrix_stream(table: Table, workload: Workload, grid: Grid, side: int) -> Stream:
    """Describes the MMA's left (0) or right (1) operand, which is dense, and laid out as groups need it.

    Irregular tiles, those of groups and of `balanced`, overhang into the next group, or hardly at all.
    """
    schedule, cut = workload.schedule, workload.schedule.cut
    arithmetic, given = arithmetic_of(schedule), DTYPES[schedule.dtype.a].size
    layout = replace(schedule.layout, **_GROUPED_LAYOUTS[cut]) if cut else schedule.layout
    always_repacked = [bool(cause) for cause in arithmetic.repack_causes(layout, cut)]
    along_k, is_forced = oriented(table, layout.along_k)[side], oriented(table, always_repacked)[side]
    if side == 0:
        turned = [bool(cause) for cause in arithmetic.repack_causes(layout, cut, (True, True))]
        is_forced = np.where(table.transposes_left, oriented(table, turned)[side], is_forced)
    is_regular = oriented(table, (int(cut != "m"), 1))[side] * (1 - side * table.is_balanced)
    size, extent = (grid.columns, table.columns) if side else (grid.rows, table.rows)
    stored = arithmetic.size * arithmetic.planes
    unit = oriented(table, (table.a_bytes, table.b_bytes))[side]
    stride = np.where(along_k, workload.k, size) * given
    stride = np.where(np.where(along_k, size, workload.k) * grid.batch > 1, stride, LINE)  # of a lone line
    is_repacked, is_k_major = ~is_multiple(stride, unit) | is_forced, along_k | is_forced
    run = np.where(is_k_major, table.depth, extent) * stored
    line = np.gcd(run.astype(np.int64), LINE)
    meets_edge = is_regular * (1 - table.is_copied)  # by TMA
    is_clipped = meets_edge * is_k_major * (schedule.backend == "cuda")
    box = np.where(is_k_major, extent, line / stored)
    fetched = np.where(is_clipped, np.minimum(size, extent), extent) * (table.depth * stored)
    elements = size * (workload.depth * grid.batch)
    straddles = ~(is_multiple(stride, line) | is_repacked)  # a copy starts on cache lines
    return Stream(
        bytes=elements * stored,
        lines=fetched / LINE,
        overhang=(ceil_div(size, box) * box - size) * (meets_edge - is_clipped),
        run=run,
        requests=fetched / line,
        straddles=straddles,
        repacked_bytes=is_repacked * elements * (given + stored),
        copies=extent * table.depth * stored / (WARP * unit),
        is_held=unit < NARROWEST_COPY,
        line_reads=(1 + straddles) * np.where(table.is_copied, 1, LINE / np.minimum(stride, line)) - 1,
        is_mn_major=np.logical_not(is_k_major),
    )


def weight_stream(t: Table, workload: Workload, grid: Grid, quantization: Quantization) -> Stream:
    """Describes a packed weight, which is the left operand. Each strip of a tile has one run of codes."""
    size, none = quantization.bytes_per_weight, np.zeros_like(t.rows)
    lines = t.rows * t.depth * size / LINE
    total = grid.rows * (workload.depth * grid.batch * size)
    run, requests = STRIP_ROWS * t.depth * size, lines + t.rows / STRIP_ROWS
    return Stream(total, lines, none, run, requests, none, none, lines * LINE / (WARP * CHUNK), *[none] * 3)
