// Each token sums the rows of its slots in fp32, in the order of its choices. A thread makes one vector of a result.

{% include "cuda/small_kernel.cuh" %}

using Element = {{ element }};
using Weight = {{ weight }};

constexpr int TOP_K = {{ top_k }};
constexpr int LENGTH = {{ length }}, VECTORS = {{ vectors }};  // the elements of a vector, and the vectors of a row
constexpr int IN_FLIGHT = TOP_K < 8 ? TOP_K : 8;  // rows that a thread asks for before it waits for any

using Elements = Vector<Element, LENGTH>;
using Word = {{ word }};  // a vector waits in registers as these, or the compiler would give each element its own
using Words = Vector<Word, sizeof(Elements) / sizeof(Word)>;

// A slot of -1 adds nothing, whatever its weight. Null weights stand for ones.
extern "C" __global__ void __launch_bounds__(THREADS) experts_combine(
    i64 tokens, const Words* rows, const i32* slots, const Weight* weights, Elements* out) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const u64 place = u64(ptx::block_index()) * THREADS + ptx::thread_index();
  const i64 token = place / VECTORS;
  if (token >= tokens) return;
  rows += place % VECTORS;

  float sums[LENGTH] = {};
#pragma unroll 1
  for (int first = 0; first < TOP_K; first += IN_FLIGHT) {
    const i64 choice = token * TOP_K + first;
    int slot[IN_FLIGHT];
    float share[IN_FLIGHT];
    Words row[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const bool inside = first + i < TOP_K;
      slot[i] = inside ? ptx::load_global(slots + choice + i) : -1;
      share[i] = inside && weights ? widen(ptx::load_global(weights + choice + i)) : 1;
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) row[i] = slot[i] < 0 ? Words{} : ptx::load_global(rows + u64(u32(slot[i])) * VECTORS);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const Elements elements = bit_cast<Elements>(row[i]);
#pragma unroll
      for (int j = 0; j < LENGTH; ++j) sums[j] = fmaf(slot[i] < 0 ? 0 : share[i], widen(elements.at[j]), sums[j]);
    }
  }
  ptx::store_global(out + place, narrow_all<Element>(sums));
}
