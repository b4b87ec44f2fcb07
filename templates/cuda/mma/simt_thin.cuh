// A thin tile has too few results to keep a warp's lanes busy. So each lane multiplies all of the warp's rows and
// columns, at depths of its own, and the lanes add up their sums after the last K block.

DEVICE int microtile_row(int) { return lane() / MICROTILE_COLUMNS; }
DEVICE int microtile_column(int) { return lane() % MICROTILE_COLUMNS; }

class Accumulator : public Sums {
  static constexpr int ROWS = FRAGMENTS * MICROTILE_ROWS, COLUMNS = MICROTILE_COLUMNS;
  // A lane takes so many adjacent depths. Neighbouring lanes then read neighbouring chunks or lines, on other banks.
  static constexpr int DEPTH = Left::K_MAJOR && Right::K_MAJOR ? sizeof(Chunk) / sizeof(Input) : 1;

  const bool is_vector;  // Right has one column, and the tile's others are padding
  float partial[ROWS * COLUMNS] = {};

  // Reads this lane's depths after `start`, at the positions from `first` on.
  template <typename Tile, typename Element, int COUNT>
  DEVICE static void load(float (&values)[COUNT][DEPTH], Stage stage, u32 first, u32 start) {
    constexpr int RUN = Tile::K_MAJOR ? DEPTH : COUNT < MMA_K ? COUNT : MMA_K;
#pragma unroll
    for (int i = 0; i < COUNT; i += Tile::K_MAJOR ? 1 : RUN) {
      const u32 address = stage.address<Tile>() + swizzled_offset<Tile>(first + i, lane() * DEPTH);
      const auto run = ptx::load_shared<Vector<Element, RUN>>(address, tile_offset<Tile>(0, start));
#pragma unroll
      for (int j = 0; j < RUN; ++j) (Tile::K_MAJOR ? values[i][j] : values[i + j][0]) = widen(run.at[j]);
    }
  }

  template <int USED_COLUMNS>
  DEVICE void multiply_columns(Stage stage, Warp warp) {
#pragma unroll
    for (u32 start = 0; start < TILE_K; start += 32 * DEPTH) {
      float left[ROWS][DEPTH], right[USED_COLUMNS][DEPTH];
      load<Left, LeftElement>(left, stage, warp.row(0), start);
      load<Right, RightElement>(right, stage, 0, start);
#pragma unroll
      for (int k = 0; k < DEPTH; ++k)
#pragma unroll
        for (int i = 0; i < ROWS * USED_COLUMNS; ++i) {
          const int row = i / USED_COLUMNS, column = i % USED_COLUMNS;
          partial[row * COLUMNS + column] = fmaf(left[row][k], right[column][k], partial[row * COLUMNS + column]);
        }
    }
  }

 public:
  DEVICE explicit Accumulator(const Arguments& args) : is_vector(args.columns == 1) {}

  DEVICE void multiply(Pipeline& pipeline, Stage stage, Warp warp, const Work&, int) {
    pipeline.issue_copies(0, 1);
    if (is_vector) multiply_columns<1>(stage, warp);
    else multiply_columns<COLUMNS>(stage, warp);
    pipeline.release(stage);
  }

  // In each round a lane gives half of its sums to a partner, until it is left with one of every 32: its own results.
  DEVICE void finish(Pipeline&, const Work&) {
#pragma unroll
    for (int bit = 16; bit > 0; bit /= 2)
#pragma unroll
      for (int i = 0; i < ROWS * COLUMNS; ++i) {
        if (i % 32 >= bit) continue;
        const float low = partial[i], high = partial[i + bit];
        partial[i] = (lane() & bit ? high : low) + ptx::shuffle(lane() & bit ? low : high, lane() ^ bit);
      }
    for_each([&](int fragment, int i) { fragments[fragment][i] = partial[fragment * 32]; });
  }
};
