{% set quantization = weight.quantization %}
// Says which of a strip's rows has this place in a record. A thread's two rows stand side by side.
DEVICE u32 row_in_record(u32 place) { return place / 2 + place % 2 * 8; }

// Packs a weight from dense arrays that have one code in each byte. A block writes one strip's line at a time.
extern "C" __global__ void __launch_bounds__({{ weight.packing_threads }}) {{ plan.packing_symbol }}(
    const u8* codes, const u8* scales, {{ "const u8* zero_points, " if quantization.zero_points }}{{ "const u8* global_scale, " if quantization.global_scale_bytes }}u8* packed,
    i32 n, i32 k, i32 batch, i32 code_bytes, i32 record_bytes, i32 line_bytes) {
  constexpr u32 SLOTS = 16 / CODE_BITS, PER_BYTE = 8 / CODE_BITS, SCALE_SIZE = sizeof({{ quantization.scale_dtype }});
  const u32 strips = (u32(n) + STRIP_ROWS - 1) / STRIP_ROWS, groups = record_bytes / RECORD_BYTES;
  for (u64 line = ptx::block_index(); line < u64(strips) * batch; line += ptx::block_count()) {
    const u32 first_row = line % strips * STRIP_ROWS;
    // Returns a byte of one of the strip's rows, from an array whose rows have `length` bytes.
    const auto read = [&](const u8* array, u64 length, u32 row, u64 at) -> u32 {
      const bool is_inside = first_row + row < u32(n) && at < length;
      return is_inside ? ptx::load_global(array + (line / strips * n + first_row + row) * length + at) : 0;
    };
    for (u32 byte = ptx::thread_index(); byte < u32(line_bytes); byte += {{ weight.packing_threads }}) {
      u32 value = 0;
      if (byte < u32(code_bytes)) {
        const u32 slice = byte / 512, reader = byte / 16 % 32, word = byte / 4 % 4, neighbour = byte / 2 % 2;
#pragma unroll
        for (u32 i = 0; i < PER_BYTE; ++i) {
          const u32 pair = (slice * 4 + word) * SLOTS + byte % 2 * PER_BYTE + i;
          const u32 code = read(codes, k, reader / 4 + pair % 2 * 8, pair / 2 * 8 + reader % 4 * 2 + neighbour);
          value |= code % (1 << CODE_BITS) << i * CODE_BITS;
        }
      } else if (const u32 rest = byte - code_bytes; rest < u32(record_bytes)) {
        const u32 group = rest / RECORD_BYTES, at = rest % RECORD_BYTES;
        if (at < STRIP_ROWS * SCALE_SIZE)
          value = read(scales, groups * SCALE_SIZE, row_in_record(at / SCALE_SIZE), group * SCALE_SIZE + at % SCALE_SIZE);
{% if quantization.zero_points %}
        else value = read(zero_points, groups, row_in_record(at % STRIP_ROWS), group);
{% endif %}
{% if quantization.global_scale_bytes %}
      } else if (const u32 at = rest - record_bytes; at < STRIP_ROWS * sizeof(fp32)) {
        value = read(global_scale, sizeof(fp32), row_in_record(at / sizeof(fp32)), at % sizeof(fp32));
{% endif %}
      }
      ptx::store_global(packed + line * line_bytes + byte, u8(value));
    }
  }
}
