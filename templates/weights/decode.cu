// Writes a packed weight as ordinary rows, for the products of a backward pass. A thread makes eight weights of a row.
{% set format = quantization.weight_format %}

{% include "cuda/small_kernel.cuh" %}

using Element = {{ element }};
using Scale = {{ quantization.scale_dtype }};

constexpr int CODE_BITS = {{ format.bits }}, SLOTS = 16 / CODE_BITS;

{% if format.is_integer %}
DEVICE float value_of(u32 code) { return code; }
{% else %}
__device__ const u32 VALUES[] = { {{- value_bits | join(", ") }}};

DEVICE float value_of(u32 code) { return bit_cast<float>(VALUES[code]); }
{% endif %}

template <typename T>
DEVICE T read(const u8* bytes, u32 index) { return ptx::load_global(reinterpret_cast<const T*>(bytes) + index); }

// The rows of all the matrices are numbered together. Each has room for `runs` times eight weights.
extern "C" __global__ void __launch_bounds__(THREADS) decode_weight(
    i64 rows, const u8* packed, Vector<Element, 8>* out, i64 n, i64 runs, i64 line_bytes, i64 code_bytes, i64 record_bytes) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  for (u32 number = ptx::block_index(); number < rows; number += ptx::block_count()) {
    const u32 matrix = number / u32(n), row = number % u32(n), place = row % 8 * 2 + row / 8 % 2;
    const u8* const line = packed + (matrix * ((n + 15) / 16) + row / 16) * line_bytes;
    for (u32 run = ptx::thread_index(); run < runs; run += THREADS) {
      const u8* const record = line + code_bytes{{ " + run * 8 / %d * %d" % (quantization.group_size, quantization.record_bytes) if quantization.group_size is number }};
      const float scale = widen(read<Scale>(record, place));
      const float zero = {{ "read<u8>(record + 16 * sizeof(Scale), place)" if quantization.zero_points else format.default_zero_point }};
      const float overall = {{ "read<float>(line + code_bytes + record_bytes, place)" if format.has_global_scale else 1 }};
      // Four lanes of a product's warp hold these weights, each as one pair in the same word of its chunk.
      const u32 pair = run * 2 + row / 8 % 2, word = pair / SLOTS;
      float weights[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const u32 codes = read<u32>(line, (word / 4 * 32 + row % 8 * 4 + i / 2) * 4 + word % 4);
        weights[i] = (value_of((codes >> (i % 2 * 16 + pair % SLOTS * CODE_BITS)) % (1 << CODE_BITS)) - zero) * scale * overall;
      }
      ptx::store_global(out + number * runs + run, narrow_all<Element>(weights));
    }
  }
}
