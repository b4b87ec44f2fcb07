// The CLUSTER_K blocks that share a tile take its warps in turn to finish.
DEVICE bool will_finish(const Arguments& args, const Work& work, Warp warp) {
  return has_results(args, work, warp) && warp.index % CLUSTER_K == rank_k();
}

// Exchanges the blocks' sums through the idle ring. Returns whether this warp now holds a whole sum.
DEVICE bool combine(const Arguments& args, Sums& acc, const Work& work, Warp warp) {
  // If the registers hold only some of the parts, a few sums are still best read with no loop and no conditions, the
  // owner's among them. ptxas then starts each load as soon as it has room for it.
  constexpr bool IS_UNROLLED = CLUSTER_K > 2 && PARTS_IN_FLIGHT < CLUSTER_K && OWN_SUMS <= 16;
  const bool owner = will_finish(args, work, warp);
  const u32 partial = shared((warp.index * PARTIAL_CHUNKS + lane()) * sizeof(Chunk));

  ptx::sync_threads<1, CONSUMER_WARPS * 32>();  // no MMA reads the ring any more
  if (has_results(args, work, warp) && (IS_UNROLLED || !(owner && starts_from_registers(rank_k()))))
    write_partial(acc, [&](int chunk, Chunk sums) { ptx::store_shared(partial + chunk * sizeof(Chunk), sums); });
  ptx::cluster_arrive_after_writes();
  ptx::cluster_wait();
  const auto load = [&](u32 part, int chunk) {
    return ptx::load_peer(partial + chunk * sizeof(Chunk), rank() + (part - rank_k()) * CLUSTER_DOWN * CLUSTER_ACROSS);
  };
  if (owner && IS_UNROLLED) {
    acc.fill(Sum(-0.0));
#pragma unroll
    for (u32 part = 0; part < CLUSTER_K; ++part) add_partial(acc, [&](int chunk) { return load(part, chunk); });
  } else if (owner) {
    sum_partials(acc, rank_k(), CLUSTER_K, load);
  }
  ptx::cluster_arrive_after_reads();  // awaited before the block exits, since peers read its shared memory
  return owner;
}

// Cluster barriers count every thread, so the producer passes both of them too.
DEVICE void attend_combine() {
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
  ptx::cluster_arrive_relaxed();
}
