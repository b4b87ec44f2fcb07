using Word = {{ "fp64" if arithmetic.sum == "fp64" else "u32" }};

// Holds an operand's registers for 16 rows or columns and a depth of MMA_K, as four quarters of 8 by MMA_K / 2.
// A left one feeds one MMA. A right one feeds two, with two adjacent quarters each.
template <typename Tile, bool IS_RIGHT>
struct OperandFragment {
  Word words[4];

  DEVICE static u32 quarter_position(u32 quarter) { return (IS_RIGHT ? quarter / 2 : quarter % 2) * 8; }
  DEVICE static u32 quarter_k(u32 quarter) { return (IS_RIGHT ? quarter % 2 : quarter / 2) * (MMA_K / 2); }

  // Loads the fragment that is `further` rows or columns after the warp's `first`.
  DEVICE void load(Stage stage, u32 first, u32 further, u32 k) {
{% if arithmetic.sum == "fp64" %}
    // Both operands take each 16 of K in this order, which meets no bank twice in either layout. A thread's addresses
    // then differ by constant XORs, as the swizzle is one too, so it needs to keep only the first.
    const u32 t = lane() % 4;
    const Place<Tile> place(stage, first + lane() / 4, t / 2 * 8 + t * 2 + t % 2, further, k / 16 * 16);
#pragma unroll
    for (u32 quarter = 0; quarter < 4; ++quarter) {
      const u32 turn = (k % 16 + quarter_k(quarter)) / 4;
      const u32 down = Tile::K_MAJOR ? quarter_position(quarter) : 0;
      const u32 flips = swizzled_offset<Tile>(quarter_position(quarter) - down, turn * 2);
      words[quarter] = ptx::load_shared<Word>(place.address ^ flips, place.offset + tile_offset<Tile>(down, 0));
    }
{% else %}
    const u32 quarter = lane() / 8, line = lane() % 8;
    if constexpr (Tile::K_MAJOR) {
      const Place<Tile> place(stage, first + quarter_position(quarter) + line, quarter_k(quarter), further, k);
      ptx::load_matrices<false>(words, place.address, place.offset);
    } else {
{% if arithmetic.unit == "tf32" %}
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const Place<Tile> place(stage, first + lane() / 4, lane() % 4, further + quarter_position(i), k + quarter_k(i));
        words[i] = ptx::load_shared<Word>(place.address, place.offset);
      }
{% else %}
      const Place<Tile> place(stage, first + quarter_position(quarter), quarter_k(quarter) + line, further, k);
      ptx::load_matrices<true>(words, place.address, place.offset);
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
  static constexpr int PAIRS = MICROTILES / 2;
  using LeftTerms = OperandFragment<Left, false>[TERMS];
  using RightTerms = OperandFragment<Right, true>[TERMS];

  // Holds all that the warp multiplies in one step along K. The right operand comes in pairs of microtiles.
  struct Operands {
    LeftTerms left[FRAGMENTS];
    RightTerms right[PAIRS];

    DEVICE void load_left(Stage stage, Warp warp, int step{{ ", Weights& weights" if weight }}) {
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i)
{% if weight %}
        weights.decode(i, step, left[i][0].words);
{% else %}
#pragma unroll
        for (int term = 0; term < TERMS; ++term)
          left[i][term].load(stage, warp.row(0), i * MICROTILE_ROWS, (step * TERMS + term) * MMA_K);
{% endif %}
    }

    DEVICE void load_right(Stage stage, Warp warp, int step, int first_pair, int end_pair) {
#pragma unroll
      for (int pair = first_pair; pair < end_pair; ++pair)
#pragma unroll
        for (int term = 0; term < TERMS; ++term)
          right[pair][term].load(stage, warp.column(), pair * 16, (step * TERMS + term) * MMA_K);
    }
  };
{% if main_loop.looks_ahead %}

  // The left operand and the first EARLY_PAIRS pairs are loaded a step early, into `upcoming`.
  static constexpr int EARLY_PAIRS = {{ main_loop.early_pairs }};
  Operands upcoming;

  DEVICE void load_early(Stage stage, Warp warp, int step) {
    upcoming.load_left(stage, warp, step);
    upcoming.load_right(stage, warp, step, 0, EARLY_PAIRS);
  }
{% endif %}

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

  DEVICE void multiply_pairs(const Operands& operands, int first_pair, int end_pair) {
#pragma unroll
    for (int microtile = 2 * first_pair; microtile < 2 * end_pair; ++microtile)
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
        multiply_microtile(fragment, microtile, operands.left[fragment], operands.right[microtile / 2]);
  }

 public:
{% if weight and weight.scales_sums %}
  using SumScales = ::SumScales;

{% endif %}
{% if scales %}
  Scales scales;

  DEVICE explicit Accumulator(const Scales& scales) : scales(scales) {}

{% endif %}
{% if main_loop.looks_ahead %}
  DEVICE void start(Stage stage, Warp warp) { load_early(stage, warp, 0); }

  // The wait for the next stage comes within the last step, so that MMAs are at hand while its first operands load.
{% if design.loader == "copy" %}
  DEVICE void multiply(Pipeline& pipeline, Stage stage, Warp warp, const Work&, int) {
    constexpr bool has_next = true;  // the copies go on into the next tile, and after the last they fill in zeros
    pipeline.prepare_copies();
{% else %}
  // A tile's last block loads its own first step again, since a branch would keep those loads apart from the MMAs.
  DEVICE void multiply(Pipeline& pipeline, Stage stage, Warp warp, const Work& work, int block) {
    const bool has_next = block + 1 < work.blocks;
{% endif %}
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      upcoming.load_right(stage, warp, step, EARLY_PAIRS, PAIRS);
      const Operands operands = upcoming;
      multiply_pairs(operands, 0, PAIRS - EARLY_PAIRS);
      if (step == STEPS - 1 && has_next) {
        pipeline.release(stage);
        stage.advance();
        pipeline.wait(stage);
      }
      load_early(stage, warp, (step + 1) % STEPS);
      if (step < STEPS - 1) pipeline.issue_copies(step, STEPS - 1);
      multiply_pairs(operands, PAIRS - EARLY_PAIRS, PAIRS);
    }
    if (!has_next) pipeline.release(stage);
  }
{% else %}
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
      Operands operands;
      operands.load_left(stage, warp, step{{ ", weights" if weight }});
      operands.load_right(stage, warp, step, 0, PAIRS);
{% if not main_loop.unrolled_depth %}
      pipeline.issue_copies(step, STEPS);
{% endif %}
      multiply_pairs(operands, 0, PAIRS);
    }
    pipeline.release(stage);
  }
{% endif %}

  DEVICE void finish(Pipeline&, const Work&) { unpack(); }
};
