"""Counts and weights to a time.

A K block takes as long as the slowest of the arithmetic, shared memory, the loads and the latency that the
ring must cover. A launch takes as long as the slower of its waves and the memory. If it would draw more than
the power limit, the clock falls, and the waves take longer.
"""

from typing import NamedTuple

import numpy as np

from gemmgen.model.counts import KINDS, Counts
from gemmgen.model.table import Numbers
from gemmgen.model.weights import Weights


class Estimate(NamedTuple):
    """In nanoseconds. Most of the parts overlap, so they do not add up to the total."""

    total: Numbers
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


def _slowest(*times: Numbers) -> Numbers:
    """The largest, and a little more where others come close to it: their 8-norm."""
    return np.sqrt(np.sqrt(np.sqrt(sum(np.square(np.square(np.square(time))) for time in times))))


def estimate(c: Counts, w: Weights) -> Estimate:
    kind = c.kind.astype(int)

    def by_kind(*values: float) -> Numbers:
        return np.array(values).take(kind)

    # One K block.
    pace = by_kind(*[w.wgmma] * 4, w.mma_sync, w.mma_sync_fp64, w.simt)
    pace = pace + c.edge * by_kind(0, 0, 0, 0, w.mma_sync_edge, w.mma_sync_edge, w.simt_edge)
    overhead = by_kind(0, 0, 0, 0, *[w.synchronous_block] * 3) + w.copied_line * c.copied_lines
    overhead += w.promotion * c.short_sums + w.scale * c.scales
    overhead += c.is_lone * np.where(c.short_sums > 0, w.promotion_wait, w.lone_block * (1 - c.is_pingpong))
    arithmetic = c.arithmetic * pace + overhead
    shared_memory = w.mma_read * c.read_lines
    is_crowded = c.occupancy > 0.5
    requests = c.requests + w.straddle * c.straddlers
    loads = _slowest(
        w.intake * c.stage_lines + w.overhang * c.overhang_lines,
        requests * (w.request + w.crowded_request * is_crowded)
        + c.first_requests * (w.miss + w.crowded_miss * is_crowded),
        requests * c.busy * w.l2,
    )
    latency = np.maximum(
        w.latency / np.maximum(c.stages - 1, 1), np.where(c.scales > 0, w.scale_latency, w.handover)
    )
    block = _slowest(arithmetic, shared_memory, loads, latency) + latency * (c.stages == 1)

    # One tile's epilogue. In ping-pong half as many warps do the work, behind the other half's main loop.
    store = w.store * c.stored_lines + w.copy * c.copied_results + w.narrow_piece * c.narrow_pieces
    compute = w.result * c.results + w.operation * c.operations
    main = c.blocks * block / c.waves
    hidden = np.where(c.is_pingpong, main / 2 + w.tile + compute + store, store)
    between = (
        _slowest(main, hidden)
        - main
        + (1 - c.is_pingpong) * (w.tile + compute + w.shown_store * store + w.prompt_store * c.prompt_results)
    )
    last = (compute + store) * np.where(c.is_pingpong, w.last_pingpong, 1) + w.last_result * c.results
    sums = (
        c.cluster_sums * (w.cluster_sum + w.cluster_part * c.parts + w.cluster_sum_result * c.results)
        + w.skew * c.skewed * requests
    )
    sums += c.workspace_sums * (
        w.workspace_sum + w.workspace_part * c.parts + w.workspace_sum_result * c.results * (c.parts + 1)
    )

    memory = w.memory_read * c.read + w.shared_read * c.shared_read + w.read_run * c.read_runs
    memory += w.memory_write * c.write + w.write_run * c.write_runs
    memory *= 1 + w.memory_stream * (1 - c.fill)
    repacking = w.repack * c.repack + w.repack_launch * c.repack_launches
    launch = w.launch + w.first_stage * c.stage_lines + w.cluster_launch * c.is_clustered
    launch = launch + w.crowded_launch * is_crowded + w.stage_setup * c.stages

    energy = c.arithmetic * by_kind(*(getattr(w, f"{name}_energy") for name in KINDS))
    energy += w.mma_read_energy * c.read_lines + w.intake_energy * c.stage_lines + w.request_energy * requests
    energy = c.mean_blocks * energy + w.memory_energy * (c.read + c.reload + c.write)
    waves, memory, ends = c.waves * main + (c.waves - 1) * between, memory + c.reload, launch + last + sums
    unthrottled = _slowest(waves, memory) + ends
    slowdown = _slowest(np.ones_like(energy), energy / unthrottled) ** w.throttling
    return Estimate(
        total=repacking
        + _slowest((waves - main) * slowdown, memory * (1 - c.last_share))
        + _slowest(main * slowdown, memory * c.last_share)
        + ends,
        arithmetic=c.blocks * arithmetic,
        shared_memory=c.blocks * shared_memory,
        loads=c.blocks * loads,
        latency=c.blocks * latency,
        memory=memory,
        epilogue=(c.waves - 1) * between + last,
        sums=sums,
        repacking=repacking,
        launch=launch,
        slowdown=slowdown,
    )
