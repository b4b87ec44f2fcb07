"""Turns counts and weights into a time.

A K block takes as long as the slowest of the arithmetic, shared memory, the loads and the latency that the
ring must cover. The last wave, and those before it, take as long as the slower of their blocks and their
memory. If a launch would draw more than the power limit, the clock falls, and the blocks take longer.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from gemmgen.model.counts import Counts
from gemmgen.model.table import Numbers
from gemmgen.model.tiles import KINDS
from gemmgen.model.weights import Weights

# These were fitted to int4 kernels on an H200. They are no Weights, since calibration races no such kernel.
_DECODING_INSTRUCTION = 0.69  # nanoseconds
_LONE_DECODER = 0.22  # further, as a share, for a warp that has its scheduler to itself
_SHOWN_MMAS = 0.31  # the share of the MMAs' time that adds to the decoder's
_DECODING_BLOCK = 32  # nanoseconds
_DECODING_ENERGY = 1.0  # of an instruction; set so that large tiles rank as they raced


class Breakdown(NamedTuple):
    """Times are in nanoseconds. Most of them overlap, so they do not add up to the total."""

    arithmetic: Numbers
    shared_memory: Numbers
    loads: Numbers
    latency: Numbers
    memory: Numbers
    epilogue: Numbers
    sums: Numbers
    repacking: Numbers
    launch: Numbers
    slowdown: Numbers  # a factor on the waves' time, from the power limit


class Estimate(NamedTuple):
    total: Numbers  # nanoseconds
    parts: Callable[[], Breakdown]  # which only `explain` needs


def _powers(*times: Numbers) -> Numbers:
    """Returns the sum of the times' eighth powers."""
    return reduce(operator.add, (np.square(np.square(np.square(time))) for time in times))


def _root(powers: Numbers) -> Numbers:
    return np.sqrt(np.sqrt(np.sqrt(powers)))


def _slowest(*times: Numbers) -> Numbers:
    """Returns the times' 8-norm, which is the largest, or a little more if others come close to it."""
    return _root(_powers(*times))


def _by_kind(c: Counts, *values: float) -> Numbers:
    return np.array(values).take(c.kind.astype(int))


def _arithmetic(c: Counts, w: Weights) -> Numbers:
    """Returns the time of one K block's arithmetic."""
    pace = _by_kind(c, *[w.wgmma] * 4, w.mma_sync, w.mma_sync_fp64, w.simt)
    pace = pace + c.edge * _by_kind(c, 0, 0, 0, 0, w.mma_sync_edge, w.mma_sync_edge, w.simt_edge)
    overhead = _by_kind(c, 0, 0, 0, 0, *[w.synchronous_block] * 3) * (c.copying_warps == 0)
    overhead = overhead + w.promotion * c.short_sums
    overhead = overhead + w.scale * c.scales + w.promotion_wait * (c.short_sums > 0) * c.is_lone
    time = c.arithmetic * pace + (overhead + w.copied_line * c.copied_lines)
    if not np.count_nonzero(c.decoding):
        return np.asarray(time)
    decoding = c.decoding * _DECODING_INSTRUCTION + _DECODING_BLOCK + _SHOWN_MMAS * time
    return _slowest(time, decoding * (1 + _LONE_DECODER * (c.decoders == 1)))


def _loads(c: Counts, w: Weights, requests: Numbers, is_crowded: Numbers) -> tuple[Numbers, Numbers]:
    """Returns the `_powers` of the times in which a K block's lines flow in, and its share of latency."""
    flow = _powers(
        w.k_group_request * c.k_group_requests,
        w.gathered_run * c.gathered_runs,
        (w.intake + w.multicast_intake * c.is_multicast) * c.stage_lines
        + w.overhang * c.overhang_lines
        + w.common_request * c.common_requests,
        requests * (w.request + w.crowded_request * is_crowded),
        c.misses * (w.miss + w.crowded_miss * is_crowded + w.balanced_miss * c.is_balanced * (c.waves > 1)),
        requests * c.busy * w.l2,
    )
    latency = w.latency + w.multicast_latency * c.is_multicast + w.grouped_latency * c.is_grouped
    latency = latency / np.maximum(c.stages - 1, 1)
    return flow, np.maximum(latency, np.where(c.scales > 0, w.scale_latency, w.handover))


def _epilogues(c: Counts, w: Weights, main: Numbers) -> tuple[Numbers, Numbers]:
    """Returns the epilogue's time that is not hidden between two tiles, and its time after the last tile.

    In ping-pong half as many warps do the work, behind the other half's main loop.
    """
    store = w.store * c.stored_lines + w.copy * c.copied_results
    store = store + w.balanced_store * c.is_balanced * c.results + w.narrow_piece * c.narrow_subtiles
    compute = w.result * c.results + w.operation * c.operations
    busy = w.tile + compute + w.operand * c.operand_lines
    hidden = c.is_pingpong * (main / 2 + busy) + store
    shown = busy + w.prompt_store * c.prompt_results + w.shown_store * store
    last = (compute + store) * np.where(c.is_pingpong, w.last_pingpong, 1)
    last += (w.last_result + w.lone_result * c.is_lone * (1 - c.is_pingpong)) * c.results
    between = _slowest(main, hidden) - main + (1 - c.is_pingpong) * shown
    return between / c.residents, last


def _sums(c: Counts, w: Weights, requests: Numbers) -> Numbers:
    in_cluster = w.cluster_sum + w.cluster_sum_result * c.results + w.cluster_part * c.parts
    each_part = w.workspace_sum_result * c.results
    in_workspace = w.workspace_sum + each_part + (w.workspace_part + each_part) * c.parts
    time = c.cluster_sums * in_cluster + c.workspace_sums * in_workspace + w.skew * c.skewed * requests
    if not c.sums_apart.any():
        return time
    apart = w.summing_launch + w.summing_part * c.parts
    apart = apart + w.sliced_line * (1 - c.is_multicast) * c.blocks * c.stage_lines
    traffic = (w.summing_result + w.summing_output / c.parts) * c.apart_results
    return np.asarray(time + c.sums_apart * apart + traffic)


def _warp_fed(c: Counts, w: Weights) -> Estimate:
    """Several blocks of mma_sync that load for themselves share an SM, and each waits while others work."""
    warps = np.maximum(1, c.copying_warps)
    arithmetic = c.blocks * _arithmetic(c, w) * np.maximum(1, w.enough_warps / (warps * c.residents))
    arithmetic = arithmetic * (1 + w.warp_sharing * (c.workspace_sums + c.sums_apart > 0))
    copying = c.blocks * (w.warp_block * warps + w.warp_copy * c.copies + w.warp_load * c.held_loads)
    storing = w.warp_tile * warps + w.warp_result * c.results + w.warp_store * c.lane_stores
    storing = c.waves * (storing + w.operation * c.operations)
    # Registers hold one K block, where cp.async keeps the rest of the ring in flight.
    ahead = np.where(c.held_loads, 1, np.maximum(1, (c.stages - 1) / c.sharers))
    latency = c.blocks * w.warp_latency / (ahead * c.residents)
    loads = c.blocks * (w.warp_request * c.filled_requests + w.warp_straddle * c.filled_straddlers)
    memory = w.warp_read * c.read + w.warp_write * c.write + c.reload
    memory = memory * (1 + w.warp_stream * (1 / c.occupancy - 1)) + w.warp_hot_read * c.hot_reads
    shared_memory = c.blocks * w.mma_read * c.read_lines
    busy = _slowest(arithmetic, shared_memory) + copying + storing
    overlapped = sum(time**w.warp_overlap for time in (busy, latency, loads, memory)) ** (1 / w.warp_overlap)
    overlapped = overlapped + (c.stages == 1) * (c.blocks * w.latency + loads)  # nothing then loads ahead
    launch = w.warp_launch + w.cold_copy * (c.copies + c.held_loads) / warps
    sums, repacking = _sums(c, w, c.filled_requests), _repacking(c, w)
    total = repacking + launch + overlapped + sums
    parts = arithmetic, shared_memory, loads + copying, latency, memory, storing, sums, repacking, launch
    return Estimate(total, lambda: Breakdown(*parts, slowdown=np.ones_like(total)))


def _repacking(c: Counts, w: Weights) -> Numbers:
    return w.repack * c.repack + w.repack_launch * c.repack_launches


def estimate(c: Counts, w: Weights) -> Estimate:
    if c.copying_warps.all():
        return _warp_fed(c, w)
    usual = _in_waves(c, w)
    if not c.copying_warps.any():
        return usual
    fed = _warp_fed(c, w)

    def choose(if_fed: Numbers, if_usual: Numbers) -> Numbers:
        return np.where(c.copying_warps, if_fed, if_usual)

    return Estimate(
        choose(fed.total, usual.total), lambda: Breakdown(*map(choose, fed.parts(), usual.parts()))
    )


def _in_waves(c: Counts, w: Weights) -> Estimate:
    is_crowded, requests = (c.occupancy > 0.5).astype(float), c.requests + w.straddle * c.straddlers
    arithmetic, shared_memory = _arithmetic(c, w), w.mma_read * c.read_lines
    flow, latency = _loads(c, w, requests, is_crowded)
    block = _root(_powers(latency, arithmetic, shared_memory) + flow) + latency * (c.stages == 1)
    blocks = c.blocks * block
    main = blocks / c.waves
    between, last = _epilogues(c, w, main)
    sums, last = _sums(c, w, requests), last * (1 - c.sums_apart)

    memory = w.shared_read * c.shared_read + w.memory_read * c.read + w.read_run * c.read_runs
    memory += w.memory_write * c.write + w.write_run * c.write_runs
    memory *= 1 + w.memory_stream * (1 - c.fill) + w.uneven_stream * is_crowded * (1 / c.occupancy - 1)
    memory += c.reload + w.shown_blocks * blocks + w.hot_read * c.hot_reads
    repacking = _repacking(c, w)
    launch = w.launch + w.cluster_launch * c.is_clustered
    launch = launch + w.first_stage * c.stage_lines + w.crowded_launch * is_crowded

    energy = c.arithmetic * _by_kind(c, *(getattr(w, f"{name}_energy") for name in KINDS))
    energy = energy + _DECODING_ENERGY * c.decoding + w.mma_read_energy * c.read_lines
    energy = energy + w.intake_energy * c.stage_lines + w.request_energy * requests
    energy = c.mean_blocks * energy + w.memory_energy * (c.read + c.reload + c.write)
    earlier, ends = (c.waves - 1) * (main + between), launch + last + sums
    unthrottled = _slowest(earlier + main, memory) + ends
    slowdown = (1 + _powers(energy / unthrottled)) ** (w.throttling / 8)
    last_memory = memory * c.last_share
    waves = _slowest(earlier * slowdown, memory - last_memory) + _slowest(main * slowdown, last_memory)

    def parts() -> Breakdown:
        return Breakdown(
            arithmetic=c.blocks * arithmetic,
            shared_memory=c.blocks * shared_memory,
            loads=c.blocks * _root(flow),
            latency=c.blocks * latency,
            memory=memory,
            epilogue=(c.waves - 1) * between + last,
            sums=sums,
            repacking=repacking,
            launch=launch,
            slowdown=slowdown,
        )

    return Estimate(repacking + waves + ends, parts)
