"""How many tiles and waves a launch has, for each outline and each M."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmgen.lowering.grid import FEWEST_APART, SLICE_LOADS, STREAM_FEWEST_BLOCKS, STREAM_MOST_PARTS
from gemmgen.lowering.summing import can_sum_apart
from gemmgen.lowering.tiling import BALANCED_RANGE, MICROTILE_COLUMNS
from gemmgen.model.table import Numbers, Table
from gemmgen.model.workload import CLUSTER_REACH, Workload


class Grid(NamedTuple):
    """A tile here is a whole cluster's."""

    batch: Numbers | int  # products, or groups that have rows
    m: Numbers  # of each
    down: Numbers  # tiles along the MMA's rows, in each
    across: Numbers  # and along its columns, on average
    panels: Numbers  # rows of tiles, in all the products
    tiles: Numbers
    room: Numbers  # clusters that run at once
    cluster: Numbers  # blocks
    turns: Numbers  # tiles, and parts of tiles
    waves: Numbers
    k_blocks: Numbers  # of a tile
    blocks: Numbers  # of K, that the busiest cluster runs
    width: Numbers  # of a block's tile, on average
    parts: Numbers  # that a shared tile is summed from
    skewed: Numbers  # K blocks that start elsewhere than at a tile's beginning
    sums_apart: Numbers  # a kernel of its own adds up the parts


def ceil_div(value: Numbers | float, divisor: Numbers | float) -> Numbers:
    return np.ceil(np.divide(value, divisor))


def oriented(table: Table, pair: Sequence[Numbers | float]) -> tuple[Numbers, Numbers]:
    """Turns a pair for M and N, or for A and B, into one for the MMA's rows and columns, or back."""
    return np.where(table.is_swapped, pair[1], pair[0]), np.where(table.is_swapped, pair[0], pair[1])


def sm_count(workload: Workload) -> int:
    return min(workload.gpu.sm_count, workload.schedule.max_sms or workload.gpu.sm_count)


def _cuts(workload: Workload, size: Numbers, extent: Numbers, is_m: Numbers) -> Numbers:
    """Counts the tiles along one side. A group of unknown length leaves half a tile empty on average."""
    whole = ceil_div(size, extent)
    return (
        np.where(is_m, np.maximum(1, size / extent + 0.5), whole) if workload.schedule.cut == "m" else whole
    )


def _k_blocks(workload: Workload, depth: Numbers) -> Numbers:
    """Likewise, a group along K leaves half a K block empty. The shortest still take one."""
    if workload.schedule.cut == "k":
        return np.maximum(1, workload.depth / depth + 0.5)
    return ceil_div(workload.k, depth)


def lay_grid(table: Table, workload: Workload, m: Numbers) -> Grid:
    t = table
    batch: Numbers | int = workload.batch
    if workload.schedule.cut == "m":  # each row goes to any group alike
        batch = workload.batch * (1 - (1 - 1 / workload.batch) ** m)
        m = m / batch
    rows, columns = oriented(t, (m, workload.n))
    cluster = t.down * t.across * np.where(t.sums_in_cluster, t.slices, 1)
    reach = np.take(CLUSTER_REACH, cluster.astype(int), mode="clip")
    room = np.maximum(1, np.floor(sm_count(workload) * reach) // cluster)
    down = _cuts(workload, rows, t.rows * t.down, 1 - t.is_swapped)
    across = _cuts(workload, columns, t.columns * t.across, t.is_swapped)
    panels, k_blocks = down * batch, _k_blocks(workload, t.depth)
    tiles, tile_turns = panels * across, np.where(t.sums_in_cluster, 1, t.slices)
    turns = most_turns = tiles * tile_turns
    if workload.schedule.cut == "m" and workload.batch > 1:  # which may have more tiles than on average
        excess = turns * np.sqrt(batch / 12) / np.where(t.is_swapped, batch * across, panels)
        most_turns = turns + excess
    waves = ceil_div(most_turns, room)
    blocks = waves * np.where(t.slices > 1, ceil_div(k_blocks, t.slices), k_blocks)

    # `balanced` cuts more and narrower tiles.
    width = t.columns
    if np.count_nonzero(t.is_balanced):
        narrowest = np.maximum(t.columns - BALANCED_RANGE, MICROTILE_COLUMNS)
        cuts = waves * room / panels
        cuts = np.maximum(1, np.where(waves > 1, cuts, np.floor(cuts)))
        width = columns / (cuts * t.across) + MICROTILE_COLUMNS / 2 / waves
        width = np.minimum(np.maximum(width, np.where(t.is_balanced, narrowest, t.columns)), t.columns)
        across = np.where(t.is_balanced, np.minimum(cuts, ceil_div(columns, narrowest * t.across)), across)
        tiles = panels * across
        turns = tiles * tile_turns

    # `stream_k` shares the last wave's tiles. The other schedulers leave them in one part here.
    rest = np.maximum(1, tiles - (waves - 1) * room)
    most_parts = t.is_streamed * np.minimum(STREAM_MOST_PARTS, k_blocks / STREAM_FEWEST_BLOCKS)
    parts = np.maximum(1, np.minimum(room / rest, most_parts))
    streamed_blocks = t.is_streamed * k_blocks
    skewed = streamed_blocks / parts
    turns, blocks = turns + rest * (parts - 1), blocks + skewed - streamed_blocks
    parts = np.where(t.is_streamed, parts, t.slices)

    # It cuts a few tiles into equal slices.
    fewest = np.maximum(2, np.ceil(SLICE_LOADS * t.sum_stages))
    most_slices = streamed_blocks * can_sum_apart(workload.schedule) / fewest
    slices = np.floor(np.minimum(room * t.residents / tiles, most_slices))
    if np.count_nonzero(sums_apart := slices >= FEWEST_APART):
        np.copyto(turns, tiles * slices, where=sums_apart)
        np.copyto(parts, slices, where=sums_apart)
        np.copyto(blocks, ceil_div(turns, room) * ceil_div(k_blocks, parts), where=sums_apart)
        np.copyto(skewed, 0, where=sums_apart)
    return Grid(
        *(batch, m, down, across, panels, tiles, room, cluster),
        turns=turns,
        waves=waves,
        k_blocks=k_blocks,
        blocks=blocks,
        width=width,
        parts=parts,
        skewed=skewed,
        sums_apart=sums_apart,
    )
