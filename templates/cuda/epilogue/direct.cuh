// A thread's share of a finished subtile, which is one microtile, rounded to the output type.
template <typename T>
struct Packed {
  T values[MICROTILE_VALUES];

  template <typename V>
  DEVICE void set(int, const Microtile<V>& result) {
#pragma unroll
    for (int i = 0; i < MICROTILE_VALUES; ++i) values[i] = narrow<T>(result.values[i], V{}).at[0];
  }
};

// A microtile's neighbouring lanes hold neighbouring results, so they go straight from registers to the output.
class Writer {
  // RUN of a thread's values are adjacent in memory. In the microtile they are GAP apart.
  static constexpr int RUN =
      OUT_TRANSPOSED ? (Left::READ_ALONG_K ? 1 : MICROTILE_HIGH) : (Right::READ_ALONG_K ? 1 : MICROTILE_WIDE);
  static constexpr int GAP = OUT_TRANSPOSED ? MICROTILE_WIDE : 1;

 public:
  template <typename To, typename T>
  DEVICE static void store(const Arguments& args, const Packed<T>& packed, const Work& work, Warp warp, int subtile) {
    const Corner corner(work, warp, subtile);
    const int length = OUT_TRANSPOSED ? args.rows : args.columns;
    const int lines = {{ "work.end" if design.cuts_rows else "OUT_TRANSPOSED ? args.columns : args.rows" }};
#pragma unroll
    for (int i = 0; i < MICROTILE_VALUES; ++i) {
      const int x = corner.x + (OUT_TRANSPOSED ? microtile_row(i) : microtile_column(i));
      const int y = corner.y + (OUT_TRANSPOSED ? microtile_column(i) : microtile_row(i));
      if (i / GAP % RUN != 0 || y >= lines) continue;
      T* const target = args.*To::DATA + work.batch * args.*To::BATCH_STRIDE + y * args.*To::LD + x * args.*To::STEP;
      Vector<T, RUN> run;
#pragma unroll
      for (int j = 0; j < RUN; ++j) run.at[j] = packed.values[i + j * GAP];
      if (RUN > 1 && args.*To::ALIGNED && x + RUN <= length) {
        ptx::store_global(reinterpret_cast<Vector<T, RUN>*>(target), run);
      } else {
#pragma unroll
        for (int j = 0; j < RUN; ++j)
          if (x + j < length) ptx::store_global(target + j * args.*To::STEP, run.at[j]);
      }
    }
  }

  DEVICE static void drain() {}
};
