// Only a whole tile is sure to be finished here: a shared one is finished by whoever comes last.
DEVICE bool will_finish(const Arguments& args, const Work& work, Warp warp) {
  return has_results(args, work, warp) && work.blocks == args.k_blocks;
}

// The holders of `parts` partial sums leave them in their slots, which are `step` chunks apart, and count themselves
// in. The last to arrive adds them up, clears the counter and returns true. Nobody depends on a wait, so the blocks
// need not be resident together.
DEVICE bool meet(Sums& acc, u32 own, u32 parts, u32* counter, Chunk* slots, u32 step, bool may_linger) {
  // Left alone, the slowest block would be last for every warp, and read all the parts through one SM. So each
  // block holds part 0 for some of the warps, and if it has no other work it lingers a while to be their last.
  constexpr int PATIENCE = 24;  // looks at the counter, which take some 10 microseconds
  const int looks = own == 0 && may_linger ? PATIENCE : starts_from_registers(own);
  u32 arrived = 0;
  if (lane() == 0) {
#pragma unroll 1
    for (int look = 0; look < looks && arrived != parts - 1; ++look) arrived = ptx::load_acquire(counter);
  }
  if (ptx::shuffle(arrived, 0) != parts - 1) {
    write_partial(acc, [&](int chunk, Chunk sums) { ptx::store_global(slots + own * step + chunk, sums); });
    ptx::sync_warp();
    if (lane() == 0) arrived = ptx::increment(counter);
    if (ptx::shuffle(arrived, 0) != parts - 1) return false;
  }
  ptx::sync_warp();  // extends lane 0's acquire to the others
  if (lane() == 0) ptx::store_global(counter, 0u);
  sum_partials(acc, own, parts, [&](u32 part, int chunk) { return ptx::load_coherent(slots + part * step + chunk); });
  return true;
}

// Adds up the sums of the warps that share a tile, in the workspace. Returns whether this warp now holds a whole sum.
DEVICE bool combine(const Arguments& args, Sums& acc, const Work& work, Warp warp) {
  if (!has_results(args, work, warp)) return false;
  if (work.blocks == args.k_blocks) return true;

  const u32 first = share_holding(args, work.shared_tile * args.k_blocks);
  const u32 parts = share_holding(args, (work.shared_tile + 1) * args.k_blocks - 1) - first + 1;

  // Tile and share numbers rise together, so their sum gives each part a slot of its own.
  constexpr u32 WARPS = CLUSTER_SIZE * TILE_WARPS, SLOT = WARPS * PARTIAL_CHUNKS;
  const u32 in_cluster = rank() * TILE_WARPS + warp.in_tile();
  u32* const counters = static_cast<u32*>(args.workspace) + in_cluster;
  Chunk* const slots = static_cast<Chunk*>(args.workspace) + COUNTER_BYTES / sizeof(Chunk) +
                       (work.shared_tile + first) * SLOT + in_cluster * PARTIAL_CHUNKS + lane();
  u32 own = (work.sharer - first + in_cluster) % parts;
{% if plan.summing.is_tree %}

  // The parts meet in a tree, FAN_IN at a time, and each meeting's sum takes the slot of its first part. The root
  // has the tile's counter, and any other meeting that of the share with which its second part starts.
#pragma unroll 1
  for (u32 left = parts, gap = 1; left > 1; left = (left + FAN_IN - 1) / FAN_IN, own /= FAN_IN, gap *= FAN_IN) {
    const u32 start = own - own % FAN_IN, met = smaller(FAN_IN, left - start);
    const u32 counter = left <= FAN_IN ? work.shared_tile : args.shared_tiles + first + (start + 1) * gap;
    if (met > 1 && !meet(acc, own - start, met, counters + counter * WARPS, slots + start * gap * SLOT, gap * SLOT, work.is_last))
      return false;
  }
  return true;
{% else %}
  return meet(acc, own, parts, counters + work.shared_tile * WARPS, slots, SLOT, work.is_last);
{% endif %}
}
