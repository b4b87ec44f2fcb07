// cp.async: starts to copy `bytes` bytes of a chunk, and fills the rest of it with zeros.
DEVICE void copy_chunk(u32 target, const void* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(target), "l"(source), "r"(bytes));
}

// Likewise for all of a chunk or none of it, which takes fewer instructions.
DEVICE void copy_or_clear_chunk(u32 target, const void* source, bool is_cleared) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
               :: "r"(target), "l"(source), "r"(u32(is_cleared)));
}

// Starts to copy four bytes.
DEVICE void copy_word(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(target), "l"(source) : "memory");
}

// Arrives at an mbarrier once this thread's copies so far have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but this thread's last PENDING groups of copies have landed.
template <int PENDING>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
