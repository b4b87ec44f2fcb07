DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }

template <int ID, int COUNT>
DEVICE void sync_threads() { asm volatile("bar.sync %0, %1;" :: "n"(ID), "n"(COUNT) : "memory"); }

template <typename T>
DEVICE T shuffle(T value, int lane) { return __shfl_sync(0xffffffff, value, lane); }

// Likewise within each run of WIDTH lanes.
template <int WIDTH>
DEVICE u32 shuffle_within(u32 value, int lane) { return __shfl_sync(0xffffffff, value, lane, WIDTH); }

// Counts the lanes of the warp in which the condition holds.
DEVICE u32 count_lanes(bool holds) { return __popc(__ballot_sync(0xffffffff, holds)); }

DEVICE u32 sum_lanes(u32 value) {
  if constexpr (ARCH >= 80) asm volatile("redux.sync.add.u32 %0, %0, 0xffffffff;" : "+r"(value));
  else for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(0xffffffff, value, bit);
  return value;
}

DEVICE void wait_for_previous_kernel() {
  if constexpr (STARTS_EARLY) asm volatile("griddepcontrol.wait;" ::: "memory");
}
DEVICE void let_next_kernel_start() {
  if constexpr (STARTS_EARLY) asm volatile("griddepcontrol.launch_dependents;");
}

template <typename T>
DEVICE T load_global(const T* address) { return *address; }
template <typename T>
DEVICE void store_global(T* address, T value) { *address = value; }
DEVICE void prefetch_global(const void* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }

// Bypasses L1, which does not see other SMs' writes.
DEVICE Chunk load_coherent(const Chunk* address) {
  Chunk c;
  asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.words[0]), "=r"(c.words[1]), "=r"(c.words[2]), "=r"(c.words[3]) : "l"(address));
  return c;
}

DEVICE u32 load_acquire(const u32* counter) {
  u32 value;
  if constexpr (ARCH >= 70)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  else asm volatile("ld.volatile.global.u32 %0, [%1]; membar.gl;" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Returns the old value, with acquire and release ordering.
DEVICE u32 increment(u32* counter) {
  u32 old;
  if constexpr (ARCH >= 70)
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(old) : "l"(counter) : "memory");
  else asm volatile("membar.gl; atom.global.add.u32 %0, [%1], 1; membar.gl;" : "=r"(old) : "l"(counter) : "memory");
  return old;
}

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return u32(__cvta_generic_to_shared(memory));
}

// A constant `offset` becomes part of the instruction.
template <typename T>
DEVICE T load_shared(u32 address, u32 offset = 0) {
  return *reinterpret_cast<const T*>(static_cast<const u8*>(__cvta_shared_to_generic(address)) + offset);
}
template <typename T>
DEVICE void store_shared(u32 address, T value, u32 offset = 0) {
  *reinterpret_cast<T*>(static_cast<u8*>(__cvta_shared_to_generic(address)) + offset) = value;
}

DEVICE float to_float(fp16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

DEVICE u32 pack_fp16(float low, float high) {
  u32 pair;
  if constexpr (ARCH >= 80) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("{ .reg .b16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h}; }"
           : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u16 pack_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u16 pack_e5m2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE i32 round_to_integer(float x) { return __float2int_rn(x); }  // saturates, and makes NaN 0

// These are never fused with a product.
DEVICE float add(float x, float y) { return __fadd_rn(x, y); }
DEVICE double add(double x, double y) { return __dadd_rn(x, y); }

DEVICE float exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

DEVICE float max(float x, float y) {  // keeps NaN
  if constexpr (ARCH >= 80) asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return ARCH >= 80 || x != x || x > y ? x : y;
}
DEVICE float min(float x, float y) {  // keeps NaN
  if constexpr (ARCH >= 80) asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return ARCH >= 80 || x != x || x < y ? x : y;
}

// ldmatrix: the warp loads four matrices of 8 lines of 16 bytes. Lane 8i + j addresses line j of matrix i.
// A constant `offset` becomes part of the instruction, since only ptxas sees the addition.
template <bool TRANSPOSE>
DEVICE void load_matrices(u32 (&words)[4], u32 address, u32 offset = 0) {
  if constexpr (TRANSPOSE)
    asm volatile("{ .reg .u32 at; add.u32 at, %4, %5; ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [at]; }"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address), "r"(offset) : "memory");
  else
    asm volatile("{ .reg .u32 at; add.u32 at, %4, %5; ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [at]; }"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address), "r"(offset) : "memory");
}
