// Only a whole tile is sure to be finished here: a shared one is finished by whoever comes last.
DEVICE bool will_finish(const Arguments& args, const Work& work, Warp warp) {
  return has_results(args, work, warp) && work.blocks == args.k_blocks;
}

constexpr u32 CLUSTER_WARPS = CLUSTER_SIZE * TILE_WARPS, SLOT = CLUSTER_WARPS * PARTIAL_CHUNKS;

// Looks at a counter until it says `count`, but only so often. Nobody depends on such a wait, so the blocks need not be
// resident together.
DEVICE bool reaches(const u32* counter, u32 count, int looks) {
#pragma unroll 1
  for (int look = 0; look < looks; ++look)
    if (ptx::load_acquire(counter) == count) return true;
  return false;
}

// The holders of `parts` partial sums leave them in their slots, and count themselves in. The last to arrive adds them
// up, clears the counter and returns true.
DEVICE bool meet(Sums& acc, u32 own, u32 parts, u32* counter, Chunk* slots, bool may_linger) {
  // Left alone, the slowest block would be last for every warp, and read all the parts through one SM. So each
  // block holds part 0 for some of the warps, and if it has no other work it lingers a while to be their last.
  constexpr int PATIENCE = 24;  // looks at the counter, which take some 10 microseconds
  u32 is_last = lane() == 0 && reaches(counter, parts - 1, own == 0 && may_linger ? PATIENCE : starts_from_registers(own));
  slots += lane();
  if (!ptx::shuffle(is_last, 0)) {
    write_partial(acc, [&](int chunk, Chunk sums) { ptx::store_global(slots + own * SLOT + chunk, sums); });
    ptx::sync_warp();
    if (lane() == 0) is_last = ptx::increment(counter) == parts - 1;
    if (!ptx::shuffle(is_last, 0)) return false;
  }
  ptx::sync_warp();  // extends lane 0's acquire to the others
  if (lane() == 0) ptx::store_global(counter, 0u);
  sum_partials(acc, own, parts, [&](u32 part, int chunk) { return ptx::load_coherent(slots + part * SLOT + chunk); });
  return true;
}
{% if plan.summing.most_for_one %}

{% include "cuda/reduction/bands.cuh" %}
{% endif %}

// Adds up the sums of the warps that share a tile, in the workspace. Returns whether this warp now holds a whole sum.
DEVICE bool combine(const Arguments& args, Sums& acc, const Work& work, Warp warp) {
  if (!has_results(args, work, warp)) return false;
  if (work.blocks == args.k_blocks) return true;

  const u32 first = share_holding(args, work.shared_tile * args.k_blocks);
  const u32 parts = share_holding(args, (work.shared_tile + 1) * args.k_blocks - 1) - first + 1;

  // Tile and share numbers rise together, so their sum gives each part a slot of its own.
  const u32 in_cluster = rank() * TILE_WARPS + warp.in_tile(), own = (work.sharer - first + in_cluster) % parts;
  u32* const counters = static_cast<u32*>(args.workspace);
  u32* const counter = counters + work.shared_tile * CLUSTER_WARPS + in_cluster;
  Chunk* const slots = static_cast<Chunk*>(args.workspace) + COUNTER_BYTES / sizeof(Chunk) +
                       (work.shared_tile + first) * SLOT + in_cluster * PARTIAL_CHUNKS;
{% if plan.summing.most_for_one %}
  if (parts > {{ plan.summing.most_for_one }})  // then no share spans two tiles, and each has counters of its own
    return meet_in_bands(acc, own, parts, counter, counters + (args.shared_tiles + first) * CLUSTER_WARPS + in_cluster * parts, slots);
{% endif %}
  return meet(acc, own, parts, counter, slots, work.is_last);
}
