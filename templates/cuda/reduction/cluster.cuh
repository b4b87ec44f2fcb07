// The CLUSTER_K blocks that share a tile take its warps in turn to finish.
DEVICE bool will_finish(const Arguments& args, const Work& work, Warp warp) {
  return has_results(args, work, warp) && warp.index % CLUSTER_K == rank_k();
}

// Exchanges the blocks' sums through the idle ring. Returns whether this warp now holds a whole sum.
DEVICE bool combine(const Arguments& args, Sums& acc, const Work& work, Warp warp) {
  const bool owner = will_finish(args, work, warp);
  const u32 partial = shared((warp.index * PARTIAL_CHUNKS + lane()) * sizeof(Chunk));

  ptx::sync_threads<1, CONSUMER_WARPS * 32>();  // no MMA reads the ring any more
  if (has_results(args, work, warp) && !(owner && starts_from_registers(rank_k())))
    write_partial(acc, [&](int chunk, Chunk sums) { ptx::store_shared(partial + chunk * sizeof(Chunk), sums); });
  ptx::cluster_arrive_after_writes();
  ptx::cluster_wait();
  if (owner)
    sum_partials(acc, rank_k(), CLUSTER_K, [&](u32 part, int chunk) {
      return ptx::load_peer(partial + chunk * sizeof(Chunk),
                            rank() + (part - rank_k()) * CLUSTER_DOWN * CLUSTER_ACROSS);
    });
  ptx::cluster_arrive_after_reads();  // awaited before the block exits, since peers read its shared memory
  return owner;
}

// Cluster barriers count every thread, so the producer passes both of them too.
DEVICE void attend_combine() {
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
  ptx::cluster_arrive_relaxed();
}
