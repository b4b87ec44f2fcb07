// Writes a block-scaled FP8 weight as ordinary rows, for the products of a backward pass. A thread makes eight weights.

{% include "cuda/small_kernel.cuh" %}

using Element = {{ element }};

constexpr int BLOCK = 128, BLOCK_RUNS = BLOCK / 8;

// The rows of all the matrices are numbered together. A matrix is n rows of codes, and then its scales.
extern "C" __global__ void __launch_bounds__(THREADS) decode_blocks(
    i64 rows, const u8* matrices, Vector<Element, 8>* out, i64 n, i64 runs, i64 matrix_bytes) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  for (u32 number = ptx::block_index(); number < rows; number += ptx::block_count()) {
    const u32 row = number % u32(n);
    const auto* const codes = reinterpret_cast<const Vector<e4m3, 8>*>(matrices + number / u32(n) * matrix_bytes);
    const float* const scales = reinterpret_cast<const float*>(codes + n * runs) + row / BLOCK * ((runs + BLOCK_RUNS - 1) / BLOCK_RUNS);
    for (u32 run = ptx::thread_index(); run < runs; run += THREADS) {
      const Vector<e4m3, 8> eight = ptx::load_global(codes + row * runs + run);
      const float scale = ptx::load_global(scales + run / BLOCK_RUNS);
      float weights[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i] = widen(eight.at[i]) * scale;
      ptx::store_global(out + number * runs + run, narrow_all<Element>(weights));
    }
  }
}
