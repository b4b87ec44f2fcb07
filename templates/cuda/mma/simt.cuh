// A thread's values of one operand, along the rows or the columns: OWN of each microtile's EXTENT. Every load is a
// vector. If that runs along K, neighbouring lanes take neighbouring positions, so that they meet no bank twice.
template <typename Tile, typename Element, int MICROTILES, int EXTENT, int OWN>
struct OperandFragment {
  static constexpr int LANES = EXTENT / OWN;
  using Run = Vector<Element, Tile::READ_ALONG_K ? MMA_K : OWN>;
  Sum values[MICROTILES * OWN][MMA_K];

  DEVICE static int in_microtile(u32 index, int i) { return Tile::READ_ALONG_K ? i * LANES + index : index * OWN + i; }

  // Reads the run at position `first + further` and depth `block + k`. As much as possible of `further` and `k`, which
  // are known at compile time, goes into the load's constant offset.
  DEVICE static Run read(u32 tile, u32 first, u32 further, u32 block, int k) {
    if constexpr (Tile::READ_ALONG_K) {
      const u32 address = tile + swizzled_offset<Tile>(first + further % 8, block + k);
      return ptx::load_shared<Run>(address, tile_offset<Tile>(further / 8 * 8, 0));
{% if design.transposing_warps %}
    } else if constexpr (Tile::K_MAJOR) {  // position and depth have changed places within each square
      const u32 near = first + further % 32;
      const u32 address =
          tile + tile_offset<Tile>(near / 32 * 32, near % 32) + tile_offset<Tile>(block % 32, block / 32 * 32);
      return ptx::load_shared<Run>(address, tile_offset<Tile>(further / 32 * 32 + k, 0));
{% endif %}
    } else {
      return ptx::load_shared<Run>(tile + block * Tile::LINE_BYTES + first * sizeof(Input), tile_offset<Tile>(further, k));
    }
  }

  // Makes values[...][k % MMA_K] hold depth `block + k`.
  DEVICE void load(Stage stage, u32 start, u32 index, u32 block, int k) {
    const int step = k % MMA_K;
    if (Tile::READ_ALONG_K && step > 0) return;
#pragma unroll
    for (int i = 0; i < MICROTILES * OWN; i += Tile::READ_ALONG_K ? 1 : OWN) {
      const u32 further = i / OWN * EXTENT + in_microtile(0, i % OWN);
      const Run run = read(stage.address<Tile>(), start + in_microtile(index, 0), further, block, k);
#pragma unroll
      for (int j = 0; j < sizeof(Run) / sizeof(Input); ++j)
        (Tile::READ_ALONG_K ? values[i][j] : values[i + j][step]) = widen(run.at[j]);
    }
  }
};

using LeftOperand = OperandFragment<Left, LeftElement, FRAGMENTS, MICROTILE_ROWS, MICROTILE_HIGH>;
using RightOperand =
    OperandFragment<Right, RightElement, WARP_COLUMNS / MICROTILE_COLUMNS, MICROTILE_COLUMNS, MICROTILE_WIDE>;

DEVICE u32 lane_down() { return lane() / RightOperand::LANES; }
DEVICE u32 lane_across() { return lane() % RightOperand::LANES; }

// These say where a thread's value i lies within a microtile.
DEVICE int microtile_row(int i) { return LeftOperand::in_microtile(lane_down(), i / MICROTILE_WIDE); }
DEVICE int microtile_column(int i) { return RightOperand::in_microtile(lane_across(), i % MICROTILE_WIDE); }

// The fused operation is explicit, so that every kernel rounds alike.
{% if arithmetic.sum == "int32" %}
DEVICE Sum multiply_add(Sum x, Sum y, Sum z) { return u32(x * y) + u32(z); }
{% else %}
DEVICE Sum multiply_add(Sum x, Sum y, Sum z) { return {{ "fmaf" if arithmetic.sum == "fp32" else "fma" }}(x, y, z); }
{% endif %}

class Accumulator : public Sums {
  static constexpr int UNROLLED_K = {{ main_loop.unrolled_depth }};  // more would outgrow the instruction cache
  static constexpr int ROWS = FRAGMENTS * MICROTILE_HIGH, COLUMNS = FRAGMENT_VALUES / MICROTILE_HIGH;

  DEVICE Sum& at(int row, int column) {
    return fragments[row / MICROTILE_HIGH][column / MICROTILE_WIDE * MICROTILE_VALUES +
                                           row % MICROTILE_HIGH * MICROTILE_WIDE + column % MICROTILE_WIDE];
  }

 public:
  DEVICE Accumulator() { fill(0); }

  DEVICE void multiply(Pipeline& pipeline, Stage stage, Warp warp, const Work&, int) {
    pipeline.issue_copies(0, 1);
    LeftOperand left;
    RightOperand right;
{% if main_loop.loads_ahead %}
    left.load(stage, warp.row(0), lane_down(), 0, 0);
    right.load(stage, warp.column(), lane_across(), 0, 0);
{% endif %}
#pragma unroll 1
    for (u32 start = 0; start < TILE_K; start += UNROLLED_K)
#pragma unroll
      for (int k = 0; k < UNROLLED_K; ++k) {
        const int step = k % MMA_K;
{% if main_loop.loads_ahead %}
        // These are the next depth's values. After the last they are the first's again, which go unused.
        const u32 block = k + 1 < UNROLLED_K ? start : (start + UNROLLED_K) % TILE_K;
        left.load(stage, warp.row(0), lane_down(), block, (k + 1) % UNROLLED_K);
        right.load(stage, warp.column(), lane_across(), block, (k + 1) % UNROLLED_K);
{% else %}
        left.load(stage, warp.row(0), lane_down(), start, k);
        right.load(stage, warp.column(), lane_across(), start, k);
{% endif %}
        // Back and forth, so that each product shares an operand with the last, and reads one register less.
#pragma unroll
        for (int column = 0; column < COLUMNS; ++column)
#pragma unroll
          for (int i = 0; i < ROWS; ++i) {
            const int row = column % 2 ? ROWS - 1 - i : i;
            at(row, column) = multiply_add(left.values[row][step], right.values[column][step], at(row, column));
          }
      }
    pipeline.release(stage);
  }

{% if arithmetic.sum == "fp32" %}
  // Sums that were stored as vectors straight from their registers would have to share their operands' banks.
  DEVICE void finish(Pipeline&, const Work&) {
    for_each([&](int fragment, int i) { fragments[fragment][i] = ptx::add(fragments[fragment][i], 0.0f); });
  }
{% else %}
  DEVICE void finish(Pipeline&, const Work&) {}
{% endif %}
};
