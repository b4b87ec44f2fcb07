// The loss's work on each token's row, before and between its products.

{% include "cuda/small_kernel.cuh" %}

using Element = {{ element }};

constexpr int LENGTH = {{ length }};  // the elements of a vector
constexpr int WARPS = THREADS / 32;

using Elements = Vector<Element, LENGTH>;
using Floats = Vector<float, LENGTH>;

// Returns the warp's number in the grid.
DEVICE i64 start() {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  return i64(ptx::block_index()) * WARPS + warp();
}

// A warp copies the weight's row of its token's target, and computes that one logit. A token that has no class gets
// any row. Its logit is infinite if it is ignored, so that all its exponentials are 0, and otherwise NaN.
extern "C" __global__ void __launch_bounds__(THREADS) loss_find_targets(
    i64 tokens, const i64* targets, i64 ignored, i64 classes, i64 vectors, const Elements* x, i64 x_line,
    const Elements* weight, i64 weight_line, i64 weight_step, const Element* bias, i32* index, int8* counted,
    Elements* rows, float* own) {
  const i64 token = start();
  if (token >= tokens) return;
  const i64 target = ptx::load_global(targets + token);
  const bool has_class = target != ignored && 0 <= target && target < classes;
  const i64 row = has_class ? target : token % classes;
  float sum = 0;
#pragma unroll 4
  for (i64 vector = lane(); vector < vectors; vector += 32) {
    const Elements left = ptx::load_global(x + token * x_line + vector);
    const Elements right = ptx::load_global(weight + row * weight_line + vector * weight_step);
    ptx::store_global(rows + token * vectors + vector, right);
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) sum = fmaf(widen(left.at[i]), widen(right.at[i]), sum);
  }
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += ptx::shuffle(sum, lane() ^ distance);
  if (lane()) return;
  if (bias) sum += widen(ptx::load_global(bias + row));
  ptx::store_global(index + token, i32(row));
  ptx::store_global(counted + token, int8(target != ignored));
  ptx::store_global(own + token, has_class ? sum : bit_cast<float>(target == ignored ? 0x7f800000 : 0x7fffffff));
}

// Adds factors[token] * x[token] to sums[index[token]]. A warp owns 32 vectors of each class that falls in its bucket,
// and meets the tokens in order, so the bits are always the same. `buckets` is a power of two.
extern "C" __global__ void __launch_bounds__(THREADS) loss_add_targets(
    i64 tokens, const i32* index, i64 buckets, i64 vectors, const Elements* x, i64 x_line, const float* factors,
    Floats* sums) {
  const i64 number = start(), vector = number / buckets * 32 + lane();
  const i32 bucket = number % buckets, mask = buckets - 1;
  for (i64 first = 0; first < tokens; first += 32) {
    const i32 seen = first + lane() < tokens ? ptx::load_global(index + first + lane()) : -1;
    const i32 found = (seen & mask) == bucket ? seen : -1;
    for (u32 left = ptx::count_lanes(found >= 0), place = 0; left; ++place) {
      const i32 row = ptx::shuffle(found, place);
      left -= row >= 0;
      if (row < 0 || vector >= vectors) continue;
      const float factor = ptx::load_global(factors + first + place);
      const Elements terms = ptx::load_global(x + (first + place) * x_line + vector);
      Floats total = ptx::load_global(sums + row * vectors + vector);
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) total.at[i] = fmaf(factor, widen(terms.at[i]), total.at[i]);
      ptx::store_global(sums + row * vectors + vector, total);
    }
  }
}

// A warp multiplies one row by its factor. With a `step` of 0 all rows have the same.
{% for type in epilogue.widened %}
extern "C" __global__ void __launch_bounds__(THREADS) loss_scale_{{ type }}(
    i64 tokens, const float* factors, i64 step, i64 vectors, const Vector<{{ type }}, LENGTH>* x, i64 x_line, Elements* out) {
  const i64 token = start();
  if (token >= tokens) return;
  const float factor = ptx::load_global(factors + token * step);
#pragma unroll 4
  for (i64 vector = lane(); vector < vectors; vector += 32) {
    const auto terms = ptx::load_global(x + token * x_line + vector);
    float values[LENGTH];
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) values[i] = factor * widen(terms.at[i]);
    ptx::store_global(out + token * vectors + vector, narrow_all<Element>(values));
  }
}
{% endfor %}
