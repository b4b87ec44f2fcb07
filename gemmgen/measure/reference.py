"""The float64 sums of a problem, by one launch for each half of a gated product and each group."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from gemmgen.language.tree import HALVES
from gemmgen.lowering.tiling import ceil_div
from gemmgen.manifest.format import SCALE_BLOCK
from gemmgen.manifest.signature import A_SCALES, B_SCALES
from gemmgen.measure.kernels import (
    REFERENCE_THREADS,
    REFERENCE_TILE,
    Argument,
    ArrayExtent,
    Queue,
    ScaleView,
    support_source,
)
from gemmgen.measure.operands import OperandSet, Placed
from gemmgen.measure.problem import Problem


def columns_of(problem: Problem, half: str | None) -> range:
    """Returns the columns of B that one of the HALVES takes, or else `acc`."""
    first = problem.width * HALVES.index(half) if half else 0
    return range(first, first + problem.width)


def half_stride(problem: Problem) -> int:
    """The sums of `up` follow those of `gate`."""
    return problem.results * problem.shape[0] * problem.width


def compute_reference(
    queue: Queue, operands: OperandSet, ends: Sequence[int], sums: int, magnitudes: int
) -> None:
    """The sums are dense and in the output's own order, so that the comparison reads both alike.

    `ends` are those of the groups, or M alone.
    """
    problem, arrays = operands.problem, operands.arrays
    order = 1 if problem.layout.out == "row" else -1
    for group, rows, columns, depths, first in _parts(problem, ends):
        a, b = arrays["a"].part(None, rows, depths), arrays["b"].part(group, depths, columns)
        extent = ArrayExtent(problem.batch, *(len(rows), len(columns))[::order])
        arguments: list[Argument] = [*(a.view("row"), b.view("col"))[::order], extent, len(depths)]
        arguments += problem.precision == "tf32", sums + 8 * first, magnitudes + 4 * first
        if problem.is_block_scaled:
            blocks = range(columns.start // SCALE_BLOCK, ceil_div(columns.stop, SCALE_BLOCK))
            a_scales = ScaleView(arrays[A_SCALES].part(rows=rows).view("row"), 1)
            b_scales = ScaleView(arrays[B_SCALES].part(group, columns=blocks).view("col"), SCALE_BLOCK)
            arguments += (a_scales, b_scales)[::order]
        tiles = (
            extent.batch * ceil_div(extent.lines, REFERENCE_TILE) * ceil_div(extent.length, REFERENCE_TILE)
        )
        source = support_source(problem.is_block_scaled)
        queue.launch("reference", tiles, *arguments, threads=REFERENCE_THREADS, source=source)


def gather_factor(queue: Queue, operands: OperandSet, lines: int, address: int) -> OperandSet:
    """Replaces the gathered factor with a copy at `address`, of the lines that `lines` lists as int32."""
    name = str(operands.problem.gather)
    source = operands.arrays[name]
    array = source.array
    copy = Placed(array, address, array.length, array.lines * array.length)
    views = source.view(array.layout), copy.view(array.layout)
    queue.launch_over("gather_lines", array.lines * array.length, *views, copy.extent, lines)
    return OperandSet(operands.problem, {**operands.arrays, name: copy})


def _parts(problem: Problem, ends: Sequence[int]) -> Iterator[tuple[range | None, range, range, range, int]]:
    """Yields each part's matrices of B, its rows, columns and K, and its first sum's index.

    Groups of rows have row-major outputs.
    """
    m, _, k = problem.shape
    for place, half in enumerate(HALVES if problem.epilogue.is_gated else (None,)):
        columns, first = columns_of(problem, half), place * half_stride(problem)
        for index, (start, end) in enumerate(pairwise((0, *ends))):
            if problem.cuts_k:
                yield None, range(m), columns, range(start, end), first + index * m * problem.width
            elif start < end:
                group = range(index, index + 1) if problem.groups else None
                yield group, range(start, end), columns, range(k), first + start * problem.width
