// A null array is one that a zero scalar leaves unread.
template <typename T>
DEVICE T load_or_zero(const T* data, i64 offset, bool inside) {
  return data && inside ? ptx::load_global(data + offset) : T{};
}

// A single number is fetched before the main loop, which hides its latency.
template <typename T>
struct Single {
  T value;

  DEVICE void load(const Arguments&, const Work&, Warp, const T* data, i64 start, i64) {
    value = load_or_zero(data, start, true);
  }
  DEVICE Microtile<Widened<T>> read(int, int) const {
    Microtile<Widened<T>> microtile;
#pragma unroll
    for (int i = 0; i < MICROTILE_VALUES; ++i) microtile.values[i] = widen(value);
    return microtile;
  }
};

// Each lane fetches its own rows before the main loop, which hides their latency.
template <typename T>
struct PerRow {
  T values[OUT_FRAGMENTS][2];

  DEVICE void load(const Arguments& args, const Work& work, Warp warp, const T* data, i64 start, i64 step) {
#pragma unroll
    for (int i = 0; i < 2 * OUT_FRAGMENTS; ++i) {
      const int row = work.row + warp.out_row(i / 2) + microtile_row(i % 2 * 2);
      values[i / 2][i % 2] = load_or_zero(data, start + row * step, row < args.rows);
    }
  }
  DEVICE Microtile<Widened<T>> read(int fragment, int) const {
    const Widened<T> upper = widen(values[fragment][0]), lower = widen(values[fragment][1]);
    return { {upper, upper, lower, lower} };
  }
};

// Each lane fetches every 32nd column before the main loop, and later passes it to the lanes that need it.
template <typename T>
struct PerColumn {
  static constexpr int COUNT = (OUT_WARP_COLUMNS + 31) / 32;
  T values[COUNT];

  DEVICE void load(const Arguments& args, const Work& work, Warp warp, const T* data, i64 start, i64 step) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int column = work.column + warp.out_column() + 32 * i + lane();
      values[i] = load_or_zero(data, start + column * step, column < args.columns);
    }
  }
  DEVICE Microtile<Widened<T>> read(int, int column) const {
    const Widened<T> kept = widen(values[column / 32]);
    const Widened<T> even = ptx::shuffle(kept, column % 32 + microtile_column(0));
    const Widened<T> odd = ptx::shuffle(kept, column % 32 + microtile_column(1));
    return { {even, odd, even, odd} };
  }
};

// A per-element operand comes by TMA, subtile by subtile, into the warp's own buffers.
template <typename T, u32 STAGING>
struct PerElement {
  static constexpr u32 BYTES = Buffer<T>::BYTES;
  u32 pairs[4];  // of two microtiles

  DEVICE static void load(const TensorMap* map, int batch, Corner corner, u32 slot) {
    ptx::tma_load(Buffer<T>(STAGING, slot).start, map, corner.x, corner.y, batch, barrier(IN_BARRIERS, slot));
  }

  // The calls must take a subtile's microtiles in order, since one ldmatrix fetches two.
  DEVICE Microtile<Widened<T>> read(u32 slot, int column) {
    const Buffer<T> buffer(STAGING, slot);
    Microtile<Widened<T>> microtile;
    if constexpr (sizeof(T) == 2) {
      const u32 row = lane() / 8 % 2 * 8 + (OUT_TRANSPOSED ? 0 : lane() % 8);
      const u32 first = (column / 8 + (SUBTILE_COLUMNS > 8 ? lane() / 16 : 0)) * 8;
      if (column % 16 == 0)
        ptx::load_matrices<OUT_TRANSPOSED>(pairs, buffer.element(row, first + (OUT_TRANSPOSED ? lane() % 8 : 0)));
#pragma unroll
      for (int i = 0; i < 4; ++i) microtile.values[i] = widen(T{u16(pairs[column % 16 / 4 + i / 2] >> i % 2 * 16)});
    } else {
      using Pair = Vector<T, 2>;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const auto address = [&](int j) { return buffer.element(microtile_row(j), column + microtile_column(j)); };
        const Pair pair = OUT_TRANSPOSED ? Pair{ptx::load_shared<T>(address(i)), ptx::load_shared<T>(address(i + 1))}
                                         : ptx::load_shared<Pair>(address(i));
        microtile.values[i] = widen(pair.at[0]);
        microtile.values[i + 1] = widen(pair.at[1]);
      }
    }
    return microtile;
  }
};

// Reads an array where it lies, as each microtile is finished.
template <typename T>
DEVICE Microtile<Widened<T>> read_microtile(const Arguments& args, const T* data, i64 start, i64 row_step,
                                            i64 column_step, int row, int column) {
  Microtile<Widened<T>> microtile;
#pragma unroll
  for (int i = 0; i < MICROTILE_VALUES; ++i) {
    const int r = row + microtile_row(i), c = column + microtile_column(i);
    microtile.values[i] =
        widen(load_or_zero(data, start + r * row_step + c * column_step, r < args.rows && c < args.columns));
  }
  return microtile;
}
