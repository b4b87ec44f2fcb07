"""What each outline does for one tile and one K block, whatever the problem's sizes are."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmgen.dtypes import DTYPES
from gemmgen.language.schedule import Schedule
from gemmgen.language.tree import ELEMENTS, Apply, Epilogue, Node, Reduce
from gemmgen.lowering.arithmetic import MMA_BYTES
from gemmgen.lowering.families import FAMILIES
from gemmgen.lowering.tiling import FRAGMENT_ROWS, MMA_ROWS
from gemmgen.lowering.weights import choose_decoder
from gemmgen.manifest.format import SCALE_BLOCK
from gemmgen.manifest.signature import schedule_signature
from gemmgen.model.streams import LINE
from gemmgen.model.table import KEPT_TABLES, ZERO, Numbers, Table
from gemmgen.model.waves import ceil_div
from gemmgen.model.workload import arithmetic_of
from gemmgen.quantized.packing import Quantization

# The kinds of arithmetic that have weights of their own.
KINDS = ("wgmma", "wgmma_fp8", "wgmma_int8", "wgmma_tf32", "mma_sync", "mma_sync_fp64", "simt")
_KIND_SUFFIXES = {"e4m3": "_fp8", "e5m2": "_fp8", "int8": "_int8", "tf32": "_tf32", "fp64": "_fp64"}
_FOLDS = {"sum": 2, "max": 2, "min": 2, "logsumexp": 10, "argmax": 4, "argmin": 4}  # operations for each term
# A main loop's instructions for each MMA's left operand, by decoder and by the bits of a code.
_DECODING = {
    "subnormal": {4: 14, 8: 17},
    "integer": {4: 20, 8: 24},
    "float": {4: 23, 8: 36},
    "table": {4: 41},
}
# The model credits no shorter loop than it was fitted to. The deepest K block shares out the loop's overhead.
_LEAST_DECODING, _LEAST_DEEP_DECODING, _DEEP = 22, 19, 256
_GATHER = 6  # operations for each element


class BlockWork(NamedTuple):
    """Describes a K block. The fields without a comment go into `Counts` under their names."""

    kind: Numbers
    products: Numbers  # for each column of the tile
    fragments: Numbers  # of 64 rows
    lines: Numbers  # for each row or column of the tile
    read_lines: Numbers  # that the MMAs read from shared memory, whatever the tile's width
    column_read_lines: Numbers  # further, for each column
    decoding: Numbers
    short_sums: Numbers
    scales: Numbers


class EpilogueWork(NamedTuple):
    """Describes a tile's epilogue. The fields without a comment go into `Counts` under their names."""

    halves: int  # of the product, for each output: 2 with gate and up
    result_size: int  # bytes of all the MxN outputs, for each element
    matrices: int  # per-element operands
    outputs: Numbers  # elements of each MxN output
    output_lines: Numbers  # of all of them
    run: Numbers  # adjacent bytes of a tile of output
    subtile_width: Numbers  # columns of the MMA that make one line of output
    operations: Numbers
    operand_lines: Numbers


def _operations(epilogue: Epilogue, t: Table, gathers: Numbers) -> Numbers:
    """Counts for one result, of which `gathers` operands are read across their lines.

    A reduction across the MMA's rows takes about twice as many, for its shuffles. Gathers are counted only
    beside a reduction, since the weights were fitted to other epilogues without that count.
    """
    own = sum(operation_count(x.root) for x in epilogue.lines if x.extent == ELEMENTS)
    total = np.full_like(t.rows, own + sum(map(operation_count, epilogue.reductions)))
    for each in epilogue.reductions:
        if each.extent.kind != "single":
            total += (t.is_swapped != (each.extent.kind == "column")) * _FOLDS[each.operation]
    return total + _GATHER * gathers if epilogue.reductions else total


def operation_count(node: Node) -> int:
    """Counts an epilogue's operations on one result. A function such as `exp` counts as several."""
    if isinstance(node, Reduce):
        return _FOLDS[node.operation] + operation_count(node.argument)
    if not isinstance(node, Apply):
        return 0
    cheap = len(node.arguments) > 1 or node.operation in ("relu", "abs", "negate")
    return (1 if cheap else 8) + sum(map(operation_count, node.arguments))


def _decoding(t: Table, rows: Numbers, quantization: Quantization, input_type: str) -> Numbers:
    """Each wgmma across decodes the weights anew."""
    instructions = _DECODING[choose_decoder(quantization, input_type)[0]][quantization.weight_format.bits]
    operands = rows / MMA_ROWS * t.depth * (DTYPES[input_type].size / MMA_BYTES) * t.cuts
    least = np.where(t.depth >= _DEEP, _LEAST_DEEP_DECODING, _LEAST_DECODING)
    return np.asarray(operands * np.maximum(instructions, least))


def _scales(t: Table) -> Numbers:
    """Counts a thread's scales in a K block. A warp that straddles blocks of B needs one for each part."""
    columns = t.columns / t.cuts
    along = np.where(t.is_swapped, columns / 4, columns / np.gcd(columns.astype(np.int64), SCALE_BLOCK))
    return along * ceil_div(t.depth, SCALE_BLOCK)


@lru_cache(maxsize=KEPT_TABLES)
def block_work(t: Table, schedule: Schedule) -> BlockWork:
    arithmetic, family = arithmetic_of(schedule), FAMILIES[str(schedule.mma)]
    stored, quantization = arithmetic.size * arithmetic.planes, schedule.quantization
    lines, fragments = t.depth * (stored / LINE), ceil_div(t.rows, MMA_ROWS)
    rows, read_lines, column_read_lines, short_sums = t.rows, t.read_elements * lines, ZERO, ZERO
    if family.is_asynchronous:
        instructions = fragments * t.depth / arithmetic.depth * len(arithmetic.products)
        rows, column_read_lines = fragments * MMA_ROWS, instructions * (MMA_BYTES / LINE)
        left_rows = MMA_ROWS * (quantization.bytes_per_weight / stored if quantization else 1)
        read_lines = column_read_lines * left_rows * t.cuts
        if arithmetic.promotion:  # a warpgroup with two fragments hides one wait behind the second
            sums = fragments * t.cuts
            short_sums = sums * ceil_div(t.depth, arithmetic.promotion) - (sums >= 4)
    kind = f"{family.name}{_KIND_SUFFIXES.get(arithmetic.unit, '')}"
    return BlockWork(
        kind=ZERO + KINDS.index(kind if kind in KINDS else family.name),
        products=rows * t.depth * len(arithmetic.products),
        fragments=fragments,
        lines=lines,
        read_lines=read_lines,
        column_read_lines=column_read_lines,
        decoding=_decoding(t, rows, quantization, schedule.dtype.a) if quantization else ZERO,
        short_sums=short_sums,
        scales=_scales(t) if schedule.scaling else ZERO,
    )


@lru_cache(maxsize=256)
def element_sizes(schedule: Schedule) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the bytes of an element of each MxN output, and of each per-element operand."""
    signature = schedule_signature(schedule)
    outputs = (DTYPES[each.dtype].size for each in signature.with_role("output") if not each.is_reduced)
    operands = (DTYPES[each.dtype].size for each in signature.with_role("operand") if each.is_matrix)
    return tuple(outputs), tuple(operands)


@lru_cache(maxsize=KEPT_TABLES)
def epilogue_work(t: Table, schedule: Schedule) -> EpilogueWork:
    signature, out_size = schedule_signature(schedule), DTYPES[str(schedule.dtype.out)].size
    outputs = t.rows * t.columns / signature.halves
    output_sizes, operand_sizes = element_sizes(schedule)
    result_size = sum(output_sizes)
    further_size = max(0, sum(operand_sizes) - 2) * FAMILIES[str(schedule.mma)].is_asynchronous
    is_transposed = t.is_swapped == (schedule.layout.out == "row")
    line = np.where(is_transposed, min(LINE, FRAGMENT_ROWS * out_size), LINE)
    return EpilogueWork(
        halves=signature.halves,
        result_size=result_size,
        matrices=len(operand_sizes),
        outputs=outputs,
        output_lines=outputs * result_size / line,
        run=np.where(is_transposed, t.rows, t.columns) * out_size,
        subtile_width=np.where(t.is_swapped, 1, signature.halves) * (LINE / out_size),
        operations=outputs * _operations(schedule.epilogue, t, len(operand_sizes) * is_transposed),
        operand_lines=outputs * further_size / line,
    )
