// cp.async: starts to copy `bytes` bytes of a piece of WIDTH, and fills the rest of it with zeros.
// Only a whole chunk can bypass L1.
template <int WIDTH>
DEVICE void copy_piece(u32 target, const void* source, u32 bytes) {
  if constexpr (WIDTH == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(target), "l"(source), "r"(bytes));
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" :: "r"(target), "l"(source), "r"(bytes), "n"(WIDTH));
}

// Likewise for all of a piece or none of it, which takes fewer instructions. It does nothing unless it is wanted.
template <int WIDTH>
DEVICE void copy_or_clear_piece(u32 target, const void* source, bool is_cleared, bool is_wanted = true) {
  if constexpr (WIDTH == 16)
    asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %2, 0; setp.ne.u32 q, %3, 0;"
                 "  @q cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
                 :: "r"(target), "l"(source), "r"(u32(is_cleared)), "r"(u32(is_wanted)));
  else
    asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %2, 0; setp.ne.u32 q, %3, 0;"
                 "  @q cp.async.ca.shared.global.L2::128B [%0], [%1], %4, p; }"
                 :: "r"(target), "l"(source), "r"(u32(is_cleared)), "r"(u32(is_wanted)), "n"(WIDTH));
}

// Arrives at an mbarrier once this thread's copies so far have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but this thread's last PENDING groups of copies have landed.
template <int PENDING>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
