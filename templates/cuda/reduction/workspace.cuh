// Only a whole tile is sure to be finished here: a shared one is finished by whoever comes last.
DEVICE bool will_finish(const Arguments& args, const Work& work, Warp warp) {
  return has_results(args, work, warp) && work.blocks == args.k_blocks;
}

constexpr u32 CLUSTER_WARPS = CLUSTER_SIZE * TILE_WARPS, SLOT = CLUSTER_WARPS * PARTIAL_CHUNKS;

// Returns this thread's first chunk in a slot, which holds one part of a cluster's tile.
DEVICE Chunk* slot_of(void* workspace, u32 slot, Warp warp) {
  const u32 chunk = slot * SLOT + (rank() * TILE_WARPS + warp.in_tile()) * PARTIAL_CHUNKS + lane();
  return static_cast<Chunk*>(workspace) + COUNTER_BYTES / sizeof(Chunk) + chunk;
}

// Warps that share a tile leave their sums in the workspace and count themselves in. The last to arrive adds
// them up and clears the counter. Nobody depends on a wait, so the blocks need not be resident together.
{% if plan.summer %}
// With `slices_apart` nobody counts, and the next kernel adds them up.
{% endif %}
// Returns whether this warp now holds a whole sum.
DEVICE bool combine(const Arguments& args, Sums& acc, const Work& work, Warp warp) {
  if (!has_results(args, work, warp)) return false;
  if (work.blocks == args.k_blocks) return true;

  const u32 first = share_holding(args, work.shared_tile * args.k_blocks);
  const u32 parts = share_holding(args, (work.shared_tile + 1) * args.k_blocks - 1) - first + 1;

  // Tile and share numbers rise together, so their sum gives each part a slot of its own.
  const u32 in_cluster = rank() * TILE_WARPS + warp.in_tile();
  u32* const counter = static_cast<u32*>(args.workspace) + work.shared_tile * CLUSTER_WARPS + in_cluster;
  Chunk* const slots = slot_of(args.workspace, work.shared_tile + first, warp);
  const auto slot = [&](u32 part) { return slots + part * SLOT; };

  // Left alone, the slowest block would be last for every warp, and read all the parts through one SM. So each
  // block holds part 0 for some of the warps, and if it has no other work it lingers a while to be their last.
  constexpr int PATIENCE = 24;  // looks at the counter, which take some 10 microseconds
  const u32 own = (work.sharer - first + in_cluster) % parts;
  const int looks = {{ "args.slices_apart ? 0 : " if plan.summer }}own == 0 && work.is_last ? PATIENCE : starts_from_registers(own);
  u32 arrived = 0;
  if (lane() == 0) {
#pragma unroll 1
    for (int look = 0; look < looks && arrived != parts - 1; ++look) arrived = ptx::load_acquire(counter);
  }
  if (ptx::shuffle(arrived, 0) != parts - 1) {
    write_partial(acc, [&](int chunk, Chunk sums) { ptx::store_global(slot(own) + chunk, sums); });
    ptx::sync_warp();
    if (lane() == 0{{ " && !args.slices_apart" if plan.summer }}) arrived = ptx::increment(counter);
    if (ptx::shuffle(arrived, 0) != parts - 1) return false;
  }
  ptx::sync_warp();  // extends lane 0's acquire to the others
  if (lane() == 0) ptx::store_global(counter, 0u);
  sum_partials(acc, own, parts, [&](u32 part, int chunk) { return ptx::load_coherent(slot(part) + chunk); });
  return true;
}
