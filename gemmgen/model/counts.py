"""What a launch does, counted for each outline and each M. Nothing here is fitted."""

from typing import NamedTuple

import numpy as np

from gemmgen.dtypes import DTYPES
from gemmgen.language.tree import ELEMENTS, Apply, Epilogue, Node, Reduce
from gemmgen.lowering.arithmetic import MMA_BYTES
from gemmgen.lowering.families import FAMILIES
from gemmgen.lowering.tiling import CHUNK, FRAGMENT_ROWS, MMA_ROWS, WARP
from gemmgen.lowering.weights import choose_decoder
from gemmgen.manifest.format import SCALE_BLOCK
from gemmgen.manifest.signature import schedule_signature
from gemmgen.model.streams import LINE, Stream, is_multiple, matrix_stream, weight_stream
from gemmgen.model.table import Numbers, Table
from gemmgen.model.waves import Grid, ceil_div, lay_grid, oriented, sm_count
from gemmgen.model.workload import Workload, arithmetic_of
from gemmgen.quantized.packing import Quantization
from gemmgen.targets import DEFAULT_ARCH, TARGETS

# The kinds of arithmetic that have weights of their own.
KINDS = ("wgmma", "wgmma_fp8", "wgmma_int8", "wgmma_tf32", "mma_sync", "mma_sync_fp64", "simt")
_KIND_SUFFIXES = {"e4m3": "_fp8", "e5m2": "_fp8", "int8": "_int8", "tf32": "_tf32", "fp64": "_fp64"}
_FOLLOWERS = 8  # with this many readers of a line, half find it in L2 already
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
_SHARED_TILE = (128, 64)  # the largest with which two decoding blocks fit an SM
_LEAST_BATCH = 128 * 128 * 16  # products that take as long as loading a batch of tf32 into registers
_VECTOR_COLUMNS = 2  # that a thin tile's one real column costs, with the left operand's loads and widening
_GATHER = 6  # operations for each element
_L2_SHARE = 0.5  # that an operand can count on: each half of L2 keeps a copy of its own


class Counts(NamedTuple):
    """Times are nanoseconds at datasheet rates. A line is 128 bytes."""

    # A launch.
    waves: Numbers
    blocks: Numbers
    mean_blocks: Numbers  # over all the SMs
    busy: Numbers  # SMs
    occupancy: Numbers  # the same, as a share
    fill: Numbers  # the same, on average over the waves
    last_share: Numbers  # of the tiles, that the last wave has
    is_clustered: Numbers
    is_multicast: Numbers
    is_pingpong: Numbers
    is_balanced: Numbers
    is_grouped: Numbers
    # A K block.
    kind: Numbers  # an index into KINDS
    arithmetic: Numbers
    decoding: Numbers  # instructions that each of an SM's schedulers issues for a quantized weight
    decoders: Numbers  # warps that it takes them from
    sharers: Numbers  # blocks on the SM. Waves count them as if they ran in turn
    residents: Numbers  # the same, where they hide one another's waits between tiles too
    edge: Numbers
    read_lines: Numbers
    short_sums: Numbers
    is_lone: Numbers
    scales: Numbers
    stage_lines: Numbers
    copied_lines: Numbers  # by simt's threads
    gathered_runs: Numbers
    k_group_requests: Numbers
    overhang_lines: Numbers
    requests: Numbers
    misses: Numbers  # of those, the ones that wait for DRAM
    # The requests for lines of B, times the share of the SMs beyond two raster groups that want them.
    common_requests: Numbers
    straddlers: Numbers
    stages: Numbers
    # A tile.
    results: Numbers  # of the product
    operations: Numbers
    operand_lines: Numbers  # of per-element operands, beyond those of one 16-bit residual
    stored_lines: Numbers
    copied_results: Numbers
    prompt_results: Numbers
    narrow_subtiles: Numbers
    cluster_sums: Numbers
    workspace_sums: Numbers
    sums_apart: Numbers
    apart_results: Numbers  # of all the slices, for each SM
    parts: Numbers
    skewed: Numbers
    # Memory, over the whole launch.
    read: Numbers
    shared_read: Numbers
    read_runs: Numbers  # the time of a byte, for each run
    hot_reads: Numbers  # requests for the one line of L2 that gets the most
    reload: Numbers
    write: Numbers
    write_runs: Numbers
    repack: Numbers
    repack_launches: Numbers
    # The warps of mma_sync that load and store for themselves.
    copying_warps: Numbers
    copies: Numbers  # their instructions that start a cp.async, in a K block
    held_loads: Numbers  # and that load into registers
    filled_requests: Numbers  # they ask for nothing outside the matrices
    filled_straddlers: Numbers
    lane_stores: Numbers  # their instructions that store a tile


_WARP_WORK = Counts._fields[Counts._fields.index("copying_warps") :]


def unit_rate(workload: Workload, own_rates: bool) -> float:
    """Returns one SM's FLOP/s. No chip's mma_sync is taken to be faster than Hopper's tensor cores."""
    unit, hopper = arithmetic_of(workload.schedule).unit, TARGETS[DEFAULT_ARCH].part
    target, family = TARGETS[str(workload.schedule.arch)], FAMILIES[str(workload.schedule.mma)]
    part = workload.gpu if own_rates and target.runs_on(workload.gpu.capability) else target.part
    rate = part.rate(unit) / part.sm_count
    is_capped = family.uses_tensor_cores and not family.is_asynchronous
    return min(rate, hopper.flops[unit] / hopper.sm_count) if is_capped else rate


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


def _sharers(t: Table, grid: Grid) -> Numbers:
    return 1.0 + (t.rows <= _SHARED_TILE[0]) * (t.columns <= _SHARED_TILE[1]) * (grid.waves > 1)


def _scales(t: Table) -> Numbers:
    """Counts a thread's scales in a K block. A warp that straddles blocks of B needs one for each part."""
    columns = t.columns / t.cuts
    along = np.where(t.is_swapped, columns / 4, columns / np.gcd(columns.astype(np.int64), SCALE_BLOCK))
    return along * ceil_div(t.depth, SCALE_BLOCK)


def _warp_work(
    t: Table, g: Grid, sides: tuple[Stream, Stream], along_k: Numbers, stores: Numbers
) -> dict[str, Numbers]:
    """The matrices fill a share of the tiles' rows, of their columns, and `along_k` of their depth."""
    left, right = sides
    rows, columns = g.rows * g.batch / (g.panels * t.rows), g.columns * g.panels / (g.tiles * t.columns)
    filled = left.requests * rows * along_k, right.requests * columns * along_k
    held = left.copies * left.is_held + right.copies * right.is_held
    straddlers = filled[0] * left.straddles + filled[1] * right.straddles
    work = t.warps, left.copies + right.copies - held, held, filled[0] + filled[1], straddlers, stores * rows
    return dict(zip(_WARP_WORK, work, strict=True))


def count(table: Table, workload: Workload, m: Numbers, own_rates: bool = True) -> Counts:
    """Counts for each row of the table and each of the sizes in `m`, which is a single row.

    Without `own_rates`, an SM counts as fast as one of the arch's part, whatever the GPU is.
    """
    t, g, schedule = table, lay_grid(table, workload, m), workload.schedule
    arithmetic, layout, sms = arithmetic_of(schedule), schedule.layout, sm_count(workload)
    stored, out_size = arithmetic.size * arithmetic.planes, DTYPES[str(schedule.dtype.out)].size
    quantization, right = schedule.quantization, matrix_stream(t, workload, g, 1)
    left = weight_stream(t, workload, g, quantization) if quantization else matrix_stream(t, workload, g, 0)
    busy = np.minimum(g.turns, g.room) * g.cluster

    lines, none = t.depth * stored / LINE, np.zeros_like(t.rows)
    stage_lines = left.lines + right.lines
    residents = np.minimum(t.residents, ceil_div(g.turns, g.room)) if t.residents.max() > 1 else t.residents
    sharers = _sharers(t, g) if quantization else residents
    left_requests, right_requests = left.requests / t.across, right.requests / t.down  # of one block
    gathered_runs = none
    if schedule.gather:
        gathers = oriented(t, (schedule.gather == "a", schedule.gather == "b"))
        gathered_runs = gathers[0] * left.lines / left.run + gathers[1] * right.lines / right.run
    rows, read_lines, short_sums = t.rows, t.read_elements * lines, none
    family = FAMILIES[str(schedule.mma)]
    if family.is_asynchronous:
        fragments = ceil_div(t.rows, MMA_ROWS)
        instructions = fragments * t.depth / arithmetic.depth * len(arithmetic.products)
        rows = fragments * MMA_ROWS
        left_rows = MMA_ROWS * (quantization.bytes_per_weight / stored if quantization else 1)
        read_lines = instructions * (MMA_BYTES / LINE) * (left_rows * t.cuts + g.width)
        if arithmetic.promotion:  # a warpgroup with two fragments hides one wait behind the second
            sums = fragments * t.cuts
            short_sums = sums * ceil_div(t.depth, arithmetic.promotion) - (sums >= 4)
    is_warp_fed = t.is_copied * family.uses_tensor_cores
    kind = f"{family.name}{_KIND_SUFFIXES.get(arithmetic.unit, '')}"
    products = rows * t.depth * len(arithmetic.products)
    if t.transposes_left.any():
        batches = np.maximum(2, t.depth / (4 * arithmetic.depth)) * t.transposes_left * left.is_mn_major
        products = np.maximum(products, batches * _LEAST_BATCH / g.width)
    if t.lanes_share_k.any():  # such a kernel skips the padding beside a single column
        products = products * np.where(t.lanes_share_k * (g.columns == 1), _VECTOR_COLUMNS / t.columns, 1)

    # A tile that overhangs holds up a single wave; later waves even it out.
    panels, across = g.panels / g.batch, g.tiles / g.panels
    overhang = left.overhang / (np.minimum(panels, g.waves) * t.across)
    overhang += right.overhang / (np.minimum(across, g.waves) * t.down)
    past_k = 1 - workload.depth / (g.k_blocks * t.depth)

    # Without a cluster, the two SMs on one port take tiles one above the other, and their requests merge.
    pairs = t.down + (g.cluster == 1) * (panels > 1)

    epilogue = schedule.epilogue
    signature = schedule_signature(schedule)
    halves = signature.halves
    results = t.rows * t.columns / halves
    result_size = sum(
        DTYPES[each.dtype].size for each in signature.with_role("output") if not each.is_reduced
    )
    is_transposed = t.is_swapped == (layout.out == "row")
    out_stride = (workload.n // halves if layout.out == "row" else m) * out_size
    in_chunks = out_stride % CHUNK == 0
    out_line = np.where(is_transposed, min(LINE, FRAGMENT_ROWS * out_size), LINE)
    out_width = g.width / np.where(t.is_swapped, 1, halves)
    operand_sizes = [DTYPES[each.dtype].size for each in signature.with_role("operand") if each.is_matrix]
    matrices = len(operand_sizes)

    # A wave is as high as a raster group. What L2 cannot keep is read again by each wave, or by each group.
    height, kept = np.minimum(t.raster_group, panels), workload.gpu.l2_bytes * _L2_SHARE
    readers = np.minimum(panels, g.room / across)
    left_loads = np.where(left.bytes / g.panels * height > kept, np.maximum(1, across * height / g.room), 1)
    right_loads = np.where((right.bytes / g.batch > kept) & (g.waves > 1), ceil_div(panels, height), 1)
    byte = 1e9 / workload.gpu.bandwidth
    write = g.rows * g.columns * (g.batch * (result_size + out_size * matrices) / halves * byte)
    warp_work = dict.fromkeys(_WARP_WORK, none)
    if is_warp_fed.any():
        store_bytes = np.where(in_chunks, CHUNK, np.where(out_stride % 4 == 0, 4, out_size))
        stores = results * result_size / (WARP * store_bytes)
        warp_work = {
            name: is_warp_fed * x for name, x in _warp_work(t, g, (left, right), 1 - past_k, stores).items()
        }
    return Counts(
        waves=g.waves,
        blocks=g.blocks,
        mean_blocks=g.tiles * t.down * t.across * g.k_blocks / workload.gpu.sm_count,
        busy=busy,
        occupancy=busy / sms,
        fill=np.minimum(g.turns, g.waves * g.room) * g.cluster / (g.waves * sms),
        last_share=np.maximum(0, 1 - (g.waves - 1) * g.room / g.turns),
        is_clustered=1.0 * (g.cluster > 1),
        is_multicast=1.0 * (t.down * t.across > 1),
        is_pingpong=t.is_pingpong,
        is_balanced=t.is_balanced,
        is_grouped=none + bool(schedule.grouped),
        kind=none + KINDS.index(kind if kind in KINDS else family.name),
        arithmetic=products * (2e9 / unit_rate(workload, own_rates)) * g.width,
        decoding=_decoding(t, rows, quantization, schedule.dtype.a) if quantization else none,
        decoders=ceil_div(rows, MMA_ROWS) * sharers,
        sharers=sharers,
        residents=none + 1 if quantization and family.is_asynchronous else residents,
        edge=t.edge,
        read_lines=read_lines,
        short_sums=short_sums,
        is_lone=t.is_lone * family.is_asynchronous,
        scales=_scales(t) if schedule.scaling else none,
        stage_lines=stage_lines,
        copied_lines=(t.is_copied - is_warp_fed) * stage_lines,
        gathered_runs=(1 - t.is_copied) * gathered_runs * LINE,
        k_group_requests=left_requests + right_requests if schedule.cut == "k" else none,
        overhang_lines=overhang * lines + past_k * stage_lines,
        requests=left_requests + right_requests,
        misses=left_requests / (1 + across * t.across / _FOLLOWERS)
        + right.requests / pairs / (1 + panels * t.down / _FOLLOWERS),
        common_requests=right_requests * (1 - t.is_swapped) * np.maximum(0, readers - 2 * height) / g.room,
        straddlers=left_requests * left.straddles + right_requests * right.straddles,
        stages=(t.stages - 1) * sharers + 1,
        results=results * halves,
        operations=results * _operations(epilogue, t, matrices * is_transposed),
        operand_lines=results * (max(0, sum(operand_sizes) - 2) * family.is_asynchronous) / out_line,
        stored_lines=results * result_size / out_line * in_chunks,
        copied_results=results * np.logical_not(in_chunks),
        prompt_results=results if schedule.backend == "cute" else none,
        narrow_subtiles=t.rows / MMA_ROWS * ~is_multiple(out_width, LINE / out_size),
        cluster_sums=t.sums_in_cluster * ceil_div(g.waves, sharers),
        workspace_sums=np.where(
            t.slices > 1, g.waves * (1 - t.sums_in_cluster), t.is_streamed - g.sums_apart
        ),
        sums_apart=1.0 * g.sums_apart,
        apart_results=g.sums_apart * g.turns * g.cluster * results / sms,
        parts=g.parts,
        skewed=g.skewed,
        read=(left.bytes + right.bytes) * byte,
        shared_read=(left.bytes * (1 - 1 / across) + right.bytes * (1 - 1 / panels)) * byte,
        read_runs=(left.bytes / left.run + right.bytes / right.run) * byte,
        hot_reads=np.maximum(left.line_reads * across, right.line_reads * panels),
        reload=(left.bytes * (left_loads - 1) + right.bytes * (right_loads - 1)) * byte,
        write=write,
        write_runs=write
        / np.where(out_stride < LINE, 2 * LINE, np.where(is_transposed, t.rows, t.columns) * out_size),
        repack=(left.repacked_bytes + right.repacked_bytes) * byte,
        repack_launches=1.0 * (left.repacked_bytes > 0) + (right.repacked_bytes > 0),
        **warp_work,
    )
