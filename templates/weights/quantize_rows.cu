// Rounds activations to FP8, with a scale for each 128 elements of a row. Half a warp takes one such group, and a
// thread one run of eight elements.

{% include "cuda/small_kernel.cuh" %}

using Element = {{ element }};

constexpr int GROUP_LANES = 16;
constexpr float LARGEST_CODE = 448, LEAST_SCALE = 0x1p-126f;  // a group of zeros needs a scale with a finite reciprocal

// With `tokens`, row i is made from row tokens[i] of x, or from zeros if that is negative. `scales` is column-major.
extern "C" __global__ void __launch_bounds__(THREADS) quantize_rows(
    i64 rows, const Vector<Element, 8>* x, const i32* tokens, Vector<e4m3, 8>* codes, float* scales, i64 runs) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const u32 number = ptx::block_index() * (THREADS / GROUP_LANES) + ptx::thread_index() / GROUP_LANES;
  const u32 groups = u32(runs + GROUP_LANES - 1) / GROUP_LANES, row = number / groups, group = number % groups;
  const u32 run = group * GROUP_LANES + lane() % GROUP_LANES;
  const bool inside = row < rows && run < runs;
  const i64 source = !inside ? -1 : tokens ? i64(ptx::load_global(tokens + row)) : i64(row);
  const Chunk chunk = source < 0 ? Chunk{} : ptx::load_global(reinterpret_cast<const Chunk*>(x + source * runs + run));
  const Vector<Element, 8> elements = bit_cast<Vector<Element, 8>>(chunk);

  // A NaN or an infinity spoils its group's scale, and so the whole row of the product.
  float values[8], largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = ptx::max(largest, fabsf(values[i] = widen(elements.at[i])));
#pragma unroll
  for (int bit = 1; bit < GROUP_LANES; bit *= 2) largest = ptx::max(largest, ptx::shuffle(largest, lane() ^ bit));
  const float scale = ptx::max(largest * (1 / LARGEST_CODE), LEAST_SCALE), factor = 1 / scale;
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= factor;

  if (!inside) return;
  ptx::store_global(codes + row * runs + run, narrow_all<e4m3>(values));
  if (lane() % GROUP_LANES == 0) ptx::store_global(scales + group * rows + row, scale);
}
