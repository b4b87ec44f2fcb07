// gpt-oss's gate, forward and backward. Its gate and up columns alternate, which no loader can take apart, so it runs
// after the product and not in its epilogue. A warp takes one slot's row.

{% include "cuda/small_kernel.cuh" %}

using Element = {{ element }};

constexpr int EXPERTS = {{ experts }};
constexpr int LENGTH = {{ length }}, VECTORS = {{ vectors }};  // the results of a vector, and the vectors of a row
constexpr float ALPHA = {{ alpha }}f, LIMIT = {{ limit }}f, LOG2_E = 1.44269504f;

using Results = Vector<Element, LENGTH>;
using Pairs = Vector<Element, 2 * LENGTH>;

struct Gate {
  float value, by_gate, by_up;  // the result, and its derivatives

  DEVICE Gate(const Pairs& pairs, int i) {
    const float gate = widen(pairs.at[2 * i]), up = widen(pairs.at[2 * i + 1]);
    const float capped = ptx::min(gate, LIMIT), factor = ptx::min(ptx::max(up, -LIMIT), LIMIT) + 1;
    const float sigmoid = ptx::reciprocal(1 + ptx::exp2(-ALPHA * LOG2_E * capped)), unit = capped * sigmoid;
    value = factor * unit;
    by_gate = gate <= LIMIT ? factor * (sigmoid + ALPHA * unit * (1 - sigmoid)) : 0;
    by_up = fabsf(up) <= LIMIT ? unit : 0;
  }
};

// Returns the warp's slot, or -1 if that belongs to no expert.
DEVICE i64 own_slot(const i32* offsets) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const i64 slot = i64(ptx::block_index()) * (THREADS / 32) + warp();
  return slot < ptx::load_global(offsets + EXPERTS - 1) ? slot : -1;
}

extern "C" __global__ void __launch_bounds__(THREADS) experts_gate(
    i64, const i32* offsets, const Pairs* pre, Results* inner) {
  const i64 slot = own_slot(offsets);
  if (slot < 0) return;
#pragma unroll 4
  for (int vector = lane(); vector < VECTORS; vector += 32) {
    const Pairs pairs = ptx::load_global(pre + slot * VECTORS + vector);
    float values[LENGTH];
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) values[i] = Gate(pairs, i).value;
    ptx::store_global(inner + slot * VECTORS + vector, narrow_all<Element>(values));
  }
}

// `inner` comes as the gradient of the gate's results before their weighting, and leaves as the weighted results.
extern "C" __global__ void __launch_bounds__(THREADS) experts_gate_gradients(
    i64, const i32* offsets, const Pairs* pre, const float* shares, Results* inner, Pairs* of_pre, float* of_shares) {
  const i64 slot = own_slot(offsets);
  if (slot < 0) return;
  const float share = ptx::load_global(shares + slot);
  float sum = 0;
  for (int vector = lane(); vector < VECTORS; vector += 32) {
    const i64 place = slot * VECTORS + vector;
    const Pairs pairs = ptx::load_global(pre + place);
    const Results upstream = ptx::load_global(inner + place);
    float weighted[LENGTH], gradients[2 * LENGTH];
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) {
      const Gate gate(pairs, i);
      const float of_value = widen(upstream.at[i]);
      sum += of_value * gate.value;
      weighted[i] = share * gate.value;
      gradients[2 * i] = share * of_value * gate.by_gate;
      gradients[2 * i + 1] = share * of_value * gate.by_up;
    }
    ptx::store_global(inner + place, narrow_all<Element>(weighted));
    ptx::store_global(of_pre + place, narrow_all<Element>(gradients));
  }
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += ptx::shuffle(sum, lane() ^ distance);
  if (lane() == 0) ptx::store_global(of_shares + slot, sum);
}
