using Word = {{ "fp64" if arithmetic.sum == "fp64" else "u32" }};

// Holds an operand's registers for 16 rows or columns and a depth of MMA_K, as four quarters of 8 by MMA_K / 2.
// A left one feeds one MMA. A right one feeds two, with two adjacent quarters each.
template <typename Tile, bool IS_RIGHT>
struct OperandFragment {
  Word words[4];

  DEVICE static u32 quarter_position(u32 quarter) { return (IS_RIGHT ? quarter / 2 : quarter % 2) * 8; }
  DEVICE static u32 quarter_k(u32 quarter) { return (IS_RIGHT ? quarter % 2 : quarter / 2) * (MMA_K / 2); }

  DEVICE void load(Stage stage, u32 position, u32 k) {
    const auto address = [&](u32 along, u32 depth) {
      return stage.address<Tile>() + swizzled_offset<Tile>(position + along, depth);
    };
{% if arithmetic.sum == "fp64" %}
    // Both operands take each 16 of K in this order, which meets no bank twice in either layout.
    const u32 t = lane() % 4;
#pragma unroll
    for (u32 quarter = 0; quarter < 4; ++quarter) {
      const u32 turn = (k % 16 + quarter_k(quarter)) / 4, depth = k / 16 * 16 + t / 2 * 8 + (t ^ turn) * 2 + t % 2;
      words[quarter] = ptx::load_shared<Word>(address(quarter_position(quarter) + lane() / 4, depth));
    }
{% else %}
    const u32 quarter = lane() / 8, line = lane() % 8;
    if constexpr (Tile::K_MAJOR) {
      ptx::load_matrices<false>(words, address(quarter_position(quarter) + line, k + quarter_k(quarter)));
    } else {
{% if arithmetic.unit == "tf32" %}
#pragma unroll
      for (u32 i = 0; i < 4; ++i)
        words[i] = ptx::load_shared<Word>(address(quarter_position(i) + lane() / 4, k + quarter_k(i) + lane() % 4));
{% else %}
      ptx::load_matrices<true>(words, address(quarter_position(quarter), k + quarter_k(quarter) + line));
{% endif %}
    }
{% if arithmetic.unit == "tf32" %}
#pragma unroll
    for (u32 i = 0; i < 4; ++i) words[i] = ptx::round_to_tf32(words[i]);
{% endif %}
{% endif %}
  }
};

class Accumulator : public MmaSums {
  static constexpr int STEPS = TILE_K / MMA_K, TERMS = STORED_K / TILE_K;
  static constexpr int MICROTILES = WARP_COLUMNS / MICROTILE_COLUMNS, MICROTILE_REGISTERS = MMA_REGISTERS / MICROTILES;
  using LeftTerms = OperandFragment<Left, false>[TERMS];
  using RightTerms = OperandFragment<Right, true>[TERMS];

  template <typename Terms>
  DEVICE static void load(Terms& terms, Stage stage, u32 position, int step) {
#pragma unroll
    for (int term = 0; term < TERMS; ++term) terms[term].load(stage, position, (step * TERMS + term) * MMA_K);
  }

  DEVICE void multiply_microtile(int fragment, int microtile, const LeftTerms& left, const RightTerms& right) {
    Register* const total = results(fragment) + microtile * MICROTILE_REGISTERS;
{% if arithmetic.promotion %}
    // The tensor cores keep too few bits of a long sum, so they make only short ones.
    Register recent[MICROTILE_REGISTERS] = {};
    for_each_product([&](int i, int j) { ptx::mma_sync(recent, left[i].words, right[j].words + microtile % 2 * 2); });
#pragma unroll
{% if scales %}
    for (int i = 0; i < MICROTILE_REGISTERS; ++i)
      total[i] = fmaf(scales.of(0, fragment, microtile * MICROTILE_VALUES + i), recent[i], total[i]);
{% else %}
    for (int i = 0; i < MICROTILE_REGISTERS; ++i) total[i] += recent[i];
{% endif %}
{% else %}
    ptx::mma_sync(total, left[0].words, right[0].words + microtile % 2 * 2);
{% endif %}
  }

 public:
{% if weight and weight.scales_sums %}
  using SumScales = ::SumScales;

{% endif %}
{% if scales %}
  Scales scales;

  DEVICE explicit Accumulator(const Scales& scales) : scales(scales) {}

{% endif %}
  DEVICE void multiply(Pipeline& pipeline, Stage stage, Warp warp, const Work&, int) {
{% if scales %}
    scales.spread();
{% elif weight %}
    Weights weights(stage, warp);
{% endif %}
{% if main_loop.unrolled_depth %}
    // Given several steps, ptxas starts more of them than the registers hold.
    pipeline.issue_copies(0, 1);
{% endif %}
#pragma unroll{{ " 1" if main_loop.unrolled_depth }}
    for (int step = 0; step < STEPS; ++step) {
      LeftTerms left[FRAGMENTS];
      RightTerms right[MICROTILES / 2];
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {{ "weights.decode(fragment, step, left[fragment][0].words)" if weight else "load(left[fragment], stage, warp.row(fragment), step)" }};
#pragma unroll
      for (int pair = 0; pair < MICROTILES / 2; ++pair) load(right[pair], stage, warp.column() + pair * 16, step);
{% if not main_loop.unrolled_depth %}
      pipeline.issue_copies(step, STEPS);
{% endif %}
#pragma unroll
      for (int microtile = 0; microtile < MICROTILES; ++microtile)
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
          multiply_microtile(fragment, microtile, left[fragment], right[microtile / 2]);
    }
    pipeline.release(stage);
  }

  DEVICE void finish(Pipeline&, const Work&) { unpack(); }
};
