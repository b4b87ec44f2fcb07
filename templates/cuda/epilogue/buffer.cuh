// A subtile in shared memory, whose lines are swizzled at their own width.
template <typename T>
struct Buffer {
  static constexpr int LINES = OUT_TRANSPOSED ? SUBTILE_COLUMNS : MICROTILE_ROWS;
  static constexpr int LINE_BYTES = (OUT_TRANSPOSED ? MICROTILE_ROWS : SUBTILE_COLUMNS) * sizeof(T);
  static constexpr int BYTES = LINES * LINE_BYTES;
  u32 start;

  DEVICE Buffer(u32 array, u32 index) : start(shared(array + index * BYTES)) {}

  DEVICE u32 address(u32 line, u32 byte) const {
    const u32 offset = line * LINE_BYTES + byte;
    return start + (offset ^ offset / 128 % (LINE_BYTES / 16) * 16);
  }
  DEVICE u32 element(u32 row, u32 column) const {
    return OUT_TRANSPOSED ? address(column, row * sizeof(T)) : address(row, column * sizeof(T));
  }
};

// A thread's share of a finished subtile, rounded to the output type.
template <typename T>
struct Packed;
{% for out in epilogue.output_dtypes %}

template <>
struct Packed<{{ out }}> {
{% if design.stores_by_tma and out in ("fp16", "bf16") %}
  u32 pairs[SUBTILE_COLUMNS / MICROTILE_COLUMNS][2];

  template <typename V>
  DEVICE void set(int microtile, const Microtile<V>& result) {
    pairs[microtile][0] = bit_cast<u32>(narrow<{{ out }}>(result.values[0], result.values[1]));
    pairs[microtile][1] = bit_cast<u32>(narrow<{{ out }}>(result.values[2], result.values[3]));
  }

  // Two microtiles are four 8x8 matrices, of which each lane addresses one line.
  DEVICE void write(Buffer<{{ out }}> buffer, int width) const {
    const u32 row = lane() / 8 % 2 * 8 + (OUT_TRANSPOSED ? 0 : lane() % 8);
    const u32 column = OUT_TRANSPOSED ? lane() % 8 : 0;
#pragma unroll
    for (int i = 0; i < width / 8; i += 2) {
{% if tiling.out_warp_columns is not divisibleby 16 %}
      if (i + 1 == width / 8) {
        ptx::store_two_matrices<OUT_TRANSPOSED>(buffer.element(row, i * 8 + column), pairs[i][0], pairs[i][1]);
        continue;
      }
{% endif %}
      ptx::store_matrices<OUT_TRANSPOSED>(buffer.element(row, (i + lane() / 16) * 8 + column), pairs[i][0], pairs[i][1],
                                          pairs[i + 1][0], pairs[i + 1][1]);
    }
  }
{% else %}
  static constexpr u32 EIGHT_LINES = 8 * Buffer<{{ out }}>::LINE_BYTES;  // after which the swizzle repeats
  Vector<{{ out }}, 2> pairs[SUBTILE_COLUMNS / MICROTILE_COLUMNS][2];

  template <typename V>
  DEVICE void set(int microtile, const Microtile<V>& result) {
    pairs[microtile][0] = narrow<{{ out }}>(result.values[0], result.values[1]);
    pairs[microtile][1] = narrow<{{ out }}>(result.values[2], result.values[3]);
  }

  DEVICE void write(Buffer<{{ out }}> buffer, int width) const {
#pragma unroll
    for (int microtile = 0; microtile < width / 8; ++microtile)
#pragma unroll
{% if subtiles.transposed %}
      for (int i = 0; i < MICROTILE_VALUES; ++i)
        ptx::store_shared(buffer.element(microtile_row(i), microtile_column(i)),
                          pairs[microtile][i / 2].at[i % 2], microtile * EIGHT_LINES);
{% else %}
      for (int half = 0; half < 2; ++half)
        ptx::store_shared(buffer.element(microtile_row(0), microtile * 8 + microtile_column(0)),
                          pairs[microtile][half], half * EIGHT_LINES);
{% endif %}
  }
{% endif %}
};
{% endfor %}
