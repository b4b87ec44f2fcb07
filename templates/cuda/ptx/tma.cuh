// Is true in one lane of the warp, always the same one.
DEVICE bool elect() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Arrives once this thread's writes to its own shared memory are complete. A plain arrival would also order its
// writes to global memory, at the cost of a trip to L2.
DEVICE void cluster_arrive_after_writes() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

// Arrives once this thread's reads of its peers' shared memory are complete, likewise.
DEVICE void cluster_arrive_after_reads() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }

// Reads the shared memory of block `rank` of the cluster.
DEVICE Chunk load_peer(u32 address, u32 rank) {
  Chunk c;
  asm volatile("{ .reg .u32 a; mapa.shared::cluster.u32 a, %4, %5;"
               "  ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [a]; }"
               : "=r"(c.words[0]), "=r"(c.words[1]), "=r"(c.words[2]), "=r"(c.words[3])
               : "r"(address), "r"(rank));
  return c;
}

// stmatrix: the warp stores 8x8 matrices of 16-bit elements. Lane 8i + j addresses line j of matrix i.
template <bool TRANSPOSE>
DEVICE void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
  if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

template <bool TRANSPOSE>
DEVICE void store_two_matrices(u32 address, u32 a, u32 b) {
  if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 :: "r"(address), "r"(a), "r"(b) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                 :: "r"(address), "r"(a), "r"(b) : "memory");
}

// Orders this thread's shared-memory accesses before TMA's.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// A barrier at which other blocks' threads arrive needs cluster scope at both ends. Both are relaxed, since an arrival
// only says that reads are complete. NVRTC before 12.8 lacks that form, and gets the default scope.
DEVICE void arrive_at_peer(u32 barrier, u32 rank) {
  asm volatile("{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, %1;"
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
               "  mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [a]; }"
#else
               "  mbarrier.arrive.shared::cluster.b64 _, [a]; }"
#endif
               :: "r"(barrier), "r"(rank) : "memory");
}

DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

// Returns once the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
DEVICE void wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               :: "r"(barrier), "r"(parity) : "memory");
}

DEVICE void wait_for_peers(u32 barrier, u32 parity) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%0], %1;"
               "  @!p bra again; }" :: "r"(barrier), "r"(parity) : "memory");
#else
  wait(barrier, parity);
#endif
}

DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" :: "l"(map)); }

DEVICE void tma_prefetch(const TensorMap* map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :: "l"(map), "r"(x), "r"(y), "r"(z));
}

// TMA's coordinates run from the innermost dimension outwards.
DEVICE void tma_load(u32 target, const TensorMap* map, int x, int y, int z, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(target), "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier) : "memory");
}

// Writes the box, and signals the barrier, at the same addresses in every block of the mask.
DEVICE void tma_multicast(u32 target, const TensorMap* map, int x, int y, int z, u32 barrier, u16 ranks) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               :: "r"(target), "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier), "h"(ranks) : "memory");
}

DEVICE void tma_store(u32 source, const TensorMap* map, int x, int y, int z, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%1, {%2, %3, %4}], [%0], %5;"
               :: "r"(source), "l"(map), "r"(x), "r"(y), "r"(z), "l"(policy) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;"); }

// Returns once all but this thread's last PENDING groups of stores have read their shared memory.
template <int PENDING>
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory"); }
