"""What a launch does, counted for each outline and each M. Nothing here is fitted."""

from typing import NamedTuple

import numpy as np

from gemmgen.dtypes import DTYPES
from gemmgen.lowering.families import FAMILIES
from gemmgen.lowering.tiling import CHUNK, MMA_ROWS, WARP
from gemmgen.model.streams import LINE, Stream, is_multiple, matrix_stream, weight_stream
from gemmgen.model.table import ZERO, Numbers, Table
from gemmgen.model.tiles import block_work, epilogue_work
from gemmgen.model.waves import Grid, ceil_div, lay_grid, oriented, sm_count
from gemmgen.model.workload import Workload
from gemmgen.targets import DEFAULT_ARCH, TARGETS

_FOLLOWERS = 8  # with this many readers of a line, half find it in L2 already
_SHARED_TILE = (128, 64)  # the largest with which two decoding blocks fit an SM
_LEAST_BATCH = 128 * 128 * 16  # products that take as long as loading a batch of tf32 into registers
_VECTOR_COLUMNS = 2  # that a thin tile's one real column costs, with the left operand's loads and widening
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
    unit, hopper = workload.arithmetic.unit, TARGETS[DEFAULT_ARCH].part
    target, family = TARGETS[str(workload.schedule.arch)], FAMILIES[str(workload.schedule.mma)]
    part = workload.gpu if own_rates and target.runs_on(workload.gpu.capability) else target.part
    rate = part.rate(unit) / part.sm_count
    is_capped = family.uses_tensor_cores and not family.is_asynchronous
    return min(rate, hopper.flops[unit] / hopper.sm_count) if is_capped else rate


def _sharers(t: Table, grid: Grid) -> Numbers:
    return 1.0 + (t.rows <= _SHARED_TILE[0]) * (t.columns <= _SHARED_TILE[1]) * (grid.waves > 1)


def _warp_work(
    t: Table, g: Grid, n: int, streams: tuple[Stream, Stream], along_k: Numbers, stores: Numbers
) -> dict[str, Numbers]:
    """The matrices fill a share of the tiles' rows, of their columns, and `along_k` of their depth."""
    (a, b), (rows, columns) = streams, oriented(t, (g.m, n))
    rows, columns = rows / (g.down * t.rows), columns / (g.across * t.columns)
    along_m, along_n = oriented(t, (rows, columns))
    filled = a.requests * along_m * along_k, b.requests * along_n * along_k
    held = a.copies * a.is_held + b.copies * b.is_held
    straddlers = filled[0] * a.straddles + filled[1] * b.straddles
    work = t.warps, a.copies + b.copies - held, held, filled[0] + filled[1], straddlers, stores * rows
    return dict(zip(_WARP_WORK, work, strict=True))


def _reload(t: Table, g: Grid, sizes: tuple[Numbers, Numbers], height: Numbers, kept: float) -> Numbers:
    """Counts the bytes that are read again, by each wave or each raster group, as L2 cannot keep them.

    `sizes` are A's and B's bytes, and a wave is `height` panels high.
    """
    left, right = oriented(t, sizes)
    reload: Numbers = ZERO
    if np.count_nonzero(is_lost := left / g.panels * height > kept):
        reload = is_lost * left * np.maximum(0, g.across * height / g.room - 1)
    if np.count_nonzero(is_lost := (right > kept * g.batch) & (g.waves > 1)):
        reload = reload + is_lost * right * (ceil_div(g.down, height) - 1)
    return reload


def count(table: Table, workload: Workload, m: Numbers, own_rates: bool = True) -> Counts:
    """Counts for each row of the table and each of the sizes in `m`, which is a single row.

    Without `own_rates`, an SM counts as fast as one of the arch's part, whatever the GPU is.

    What does not depend on M is a single column, or a number. Such factors are cheaper, so brackets make
    them meet one another first.
    """
    t, g, schedule = table, lay_grid(table, workload, m), workload.schedule
    block, epilogue = block_work(t, schedule), epilogue_work(t, schedule)
    family, sms = FAMILIES[str(schedule.mma)], sm_count(workload)
    quantization, a = schedule.quantization, matrix_stream(t, workload, g, 0)
    b = weight_stream(t, workload, g, quantization) if quantization else matrix_stream(t, workload, g, 1)
    busy, multicast = np.minimum(g.turns, g.room) * g.cluster, t.down * t.across
    places = g.waves * g.room  # for turns

    residents = np.minimum(t.residents, ceil_div(g.turns, g.room)) if t.residents.max() > 1 else t.residents
    sharers = _sharers(t, g) if quantization else residents
    cluster_m, cluster_n = oriented(t, (t.down, t.across))
    tiles_m, tiles_n = oriented(t, (g.down, g.across))
    a_requests, b_requests = a.requests / cluster_n, b.requests / cluster_m  # of one block
    stage_lines, requests = a.lines + b.lines, a_requests + b_requests
    straddlers = gathered_runs = ZERO
    if np.count_nonzero(a.straddles) or np.count_nonzero(b.straddles):
        straddlers = a_requests * a.straddles + b_requests * b.straddles
    if gathered := {"a": a, "b": b}.get(str(schedule.gather)):
        gathered_runs = (1 - t.is_copied) * (gathered.lines / gathered.run) * LINE
    products = block.products
    if np.count_nonzero(t.transposes_left):
        is_turned = t.transposes_left * oriented(t, (a.is_mn_major, b.is_mn_major))[0]
        batches = np.maximum(2, t.depth / (4 * workload.arithmetic.depth)) * is_turned
        products = np.maximum(products, batches * _LEAST_BATCH / g.width)
    if np.count_nonzero(t.lanes_share_k):  # such a kernel skips the padding beside a single column
        is_vector = oriented(t, (g.m, workload.n))[1] == 1
        products = products * np.where(t.lanes_share_k * is_vector, _VECTOR_COLUMNS / t.columns, 1)

    # A tile that overhangs holds up a single wave; later waves even it out.
    past_k = 1 - workload.depth / (g.k_blocks * t.depth)
    overhang_lines = past_k * stage_lines
    for overhang, tiles, loaders in ((a.overhang, tiles_m, cluster_n), (b.overhang, tiles_n, cluster_m)):
        if np.count_nonzero(overhang):
            overhang_lines = overhang_lines + overhang * (block.lines / loaders) / np.minimum(tiles, g.waves)

    # Without a cluster, the two SMs on one port take tiles one above the other, and their requests merge.
    left_requests, right_requests = oriented(t, (a_requests, b_requests))
    pairs = 1.0 + ((g.cluster == 1) & (g.down > 1))
    misses = left_requests / (1 + g.across * (t.across / _FOLLOWERS))
    misses += right_requests / (pairs * (1 + g.down * (t.down / _FOLLOWERS)))

    outputs, out_size = epilogue.outputs, DTYPES[str(schedule.dtype.out)].size
    out_stride = (workload.n // epilogue.halves if schedule.layout.out == "row" else m) * out_size
    in_chunks = out_stride % CHUNK == 0
    warp_work = dict.fromkeys(_WARP_WORK, ZERO)
    if family.uses_tensor_cores and np.count_nonzero(t.is_copied):
        store_bytes = np.where(in_chunks, CHUNK, np.where(out_stride % 4 == 0, 4, out_size))
        stores = outputs * epilogue.result_size / (WARP * store_bytes)
        work = _warp_work(t, g, workload.n, (a, b), 1 - past_k, stores)
        warp_work = {name: t.is_copied * x for name, x in work.items()}

    height, readers = np.minimum(t.raster_group, g.down), np.minimum(g.down, g.room / g.across)  # in a wave
    byte = 1e9 / workload.gpu.bandwidth
    a_read, b_read = a.bytes * byte, b.bytes * byte
    read, written_size = a_read + b_read, epilogue.result_size + out_size * epilogue.matrices
    write = g.m * (workload.n * g.batch * written_size / epilogue.halves * byte)
    sums_apart = g.sums_apart.astype(np.float64) if np.count_nonzero(g.sums_apart) else ZERO
    return Counts(
        waves=g.waves,
        blocks=g.blocks,
        mean_blocks=g.tiles * (multicast * g.k_blocks / workload.gpu.sm_count),
        busy=busy,
        occupancy=busy / sms,
        fill=np.minimum(g.turns, places) / g.waves * (g.cluster / sms),
        last_share=np.maximum(0, 1 - (places - g.room) / g.turns),
        is_clustered=1.0 * (g.cluster > 1),
        is_multicast=1.0 * (multicast > 1),
        is_pingpong=t.is_pingpong,
        is_balanced=t.is_balanced,
        is_grouped=ZERO + bool(schedule.grouped),
        kind=block.kind,
        arithmetic=products * (2e9 / unit_rate(workload, own_rates)) * g.width,
        decoding=block.decoding,
        decoders=block.fragments * sharers,
        sharers=sharers,
        residents=ZERO + 1 if quantization and family.is_asynchronous else residents,
        edge=t.edge,
        read_lines=block.read_lines + block.column_read_lines * g.width,
        short_sums=block.short_sums,
        is_lone=t.is_lone if family.is_asynchronous else ZERO,
        scales=block.scales,
        stage_lines=stage_lines,
        copied_lines=ZERO if family.uses_tensor_cores else t.is_copied * stage_lines,
        gathered_runs=gathered_runs,
        k_group_requests=requests if schedule.cut == "k" else ZERO,
        overhang_lines=overhang_lines,
        requests=requests,
        misses=misses,
        common_requests=b_requests * (1 - t.is_swapped) / g.room * np.maximum(0, readers - 2 * height),
        straddlers=straddlers,
        stages=(t.stages - 1) * sharers + 1,
        results=outputs * epilogue.halves,
        operations=epilogue.operations,
        operand_lines=epilogue.operand_lines,
        stored_lines=epilogue.output_lines * in_chunks,
        copied_results=outputs * (1 - in_chunks),
        prompt_results=outputs if schedule.backend == "cute" else ZERO,
        narrow_subtiles=t.rows / MMA_ROWS * ~is_multiple(g.width, epilogue.subtile_width),
        cluster_sums=t.sums_in_cluster * ceil_div(g.waves, sharers),
        workspace_sums=g.waves * ((t.slices > 1) - t.sums_in_cluster) + (t.is_streamed - sums_apart),
        sums_apart=sums_apart,
        apart_results=sums_apart * (g.cluster * outputs / sms) * g.turns,
        parts=g.parts,
        skewed=g.skewed,
        read=read,
        shared_read=read - (a_read / tiles_n + b_read / tiles_m),
        read_runs=a_read / a.run + b_read / b.run,
        hot_reads=np.maximum(a.line_reads * tiles_n, b.line_reads * tiles_m),
        reload=_reload(t, g, (a.bytes, b.bytes), height, workload.gpu.l2_bytes * _L2_SHARE) * byte,
        write=write,
        write_runs=write / np.where(out_stride < LINE, 2 * LINE, epilogue.run),
        repack=(a.repacked_bytes + b.repacked_bytes) * byte,
        repack_launches=1.0 * (a.repacked_bytes > 0) + (b.repacked_bytes > 0),
        **warp_work,
    )
