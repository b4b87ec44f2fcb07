{% set row_end, column_end = design.oriented((m_end(), n_end())) %}
// A run of `width` columns of one fragment. Only its first `rows` rows and `columns` columns are results, and either
// count may be negative.
struct Area {
  int row, column, width, rows, columns;

  DEVICE Area(const Arguments& args, const Work& work, Warp warp, int fragment, int first, int width)
      : row(work.row + warp.out_row(fragment)), column(work.column + warp.out_column() + first), width(width) {
    rows = smaller(OUT_ROWS - warp.out_row(fragment), {{ row_end }} - row);
    columns = {{ "smaller(work.width - first, %s - column)" % column_end if tiling.scheduler == "balanced" else column_end ~ " - column" }};
  }
};

template <typename State>
DEVICE State exchange(State state, u32 other_lane) {
  struct Words { u32 at[sizeof(State) / 4]; } words = bit_cast<Words>(state);
#pragma unroll
  for (u32& word : words.at) word = ptx::shuffle(word, other_lane);
  return bit_cast<State>(words);
}

// Combines each of COUNT states over the lanes that differ in the bits from BIT up to END, and calls emit(number,
// state) once for each. While it can, a lane gives its partner half of its states, which halves the shuffles.
template <typename Reducer, int COUNT, u32 BIT, u32 END, typename State, typename Emit>
DEVICE void fold_lanes(State* states, Emit emit, int first = 0, bool is_emitter = true) {
  const bool is_upper = lane() & BIT;
  if constexpr (BIT == END) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (is_emitter) emit(first + i, states[i]);
  } else {
    constexpr int GIVEN = COUNT % 2 ? 0 : COUNT / 2;
#pragma unroll
    for (int i = 0; i < COUNT - GIVEN; ++i) {
      const State low = states[i], high = states[i + GIVEN];
      states[i] = Reducer::combine(is_upper ? State(high) : State(low),
                                   exchange(is_upper ? State(low) : State(high), lane() ^ BIT));
    }
    fold_lanes<Reducer, COUNT - GIVEN, 2 * BIT, END>(states, emit, first + is_upper * GIVEN,
                                                     is_emitter && (GIVEN || !is_upper));
  }
}

enum Kept { EACH_ROW, EACH_COLUMN, ONE_VALUE };

// Folds a warp's terms, MICROTILES at a time, into a state for each row, for each column, or for all of them.
template <typename Reducer, Kept KEPT, int MICROTILES>
class Fold {
  using T = typename Reducer::Type;
  using State = typename Reducer::State;
  static constexpr int COUNT = KEPT == EACH_COLUMN ? MICROTILES * MICROTILE_WIDE : MICROTILE_HIGH;
  static constexpr u32 LANES_ACROSS = MICROTILE_COLUMNS / MICROTILE_WIDE;
  State states[COUNT];

 public:
  DEVICE void add(const Arguments& args, const Microtile<T> (&values)[MICROTILES], const Area& area, bool is_first) {
    // An index into the whole product counts the elements of the output row by row.
    const u32 row_stride = KEPT != ONE_VALUE ? KEPT == EACH_COLUMN : {{ 1 if design.swap_ab else "args.columns" }};
    const u32 column_stride = KEPT != ONE_VALUE ? KEPT == EACH_ROW : {{ "args.rows" if design.swap_ab else 1 }};
    const int own_row = microtile_row(0), own_column = microtile_column(0);
#pragma unroll
    for (int state = 0; state < COUNT; ++state) {
      Term<T> terms[MICROTILES * MICROTILE_VALUES / COUNT];
#pragma unroll
      for (int term = 0; term < MICROTILES * MICROTILE_VALUES / COUNT; ++term) {
        const int down = KEPT == EACH_COLUMN ? term : state, across = KEPT == EACH_COLUMN ? state : term;
        const int microtile = across / MICROTILE_WIDE, i = down * MICROTILE_WIDE + across % MICROTILE_WIDE;
        const int row = microtile_row(i) - own_row;
        const int column = microtile * MICROTILE_COLUMNS + microtile_column(i) - own_column;
        const bool inside = microtile * MICROTILE_COLUMNS < area.width &&
                            (KEPT == EACH_ROW || row < area.rows - own_row) &&
                            (KEPT == EACH_COLUMN || column < area.columns - own_column);
        terms[term] = {values[microtile].values[i], KEPT == EACH_COLUMN ? row : column, inside};
      }
      const u32 row = area.row + microtile_row(KEPT == EACH_COLUMN ? 0 : state * MICROTILE_WIDE);
      const u32 base = row * row_stride + (area.column + own_column) * column_stride;
      const State folded = Reducer::fold(terms, base, KEPT == EACH_COLUMN ? row_stride : column_stride);
      states[state] = is_first ? State(folded) : Reducer::combine(states[state], folded);
    }
  }

  // Calls emit(row or column within the area, state) in one lane for each.
  template <typename Emit>
  DEVICE void emit_all(Emit emit) {
    if constexpr (KEPT == EACH_ROW) {
      fold_lanes<Reducer, COUNT, 1, LANES_ACROSS>(
          states, [&](int i, State state) { emit(microtile_row(i * MICROTILE_WIDE), state); });
    } else if constexpr (KEPT == EACH_COLUMN) {
      fold_lanes<Reducer, COUNT, LANES_ACROSS, 32>(states, [&](int i, State state) {
        emit(i / MICROTILE_WIDE * MICROTILE_COLUMNS + microtile_column(i % MICROTILE_WIDE), state);
      });
    } else {
#pragma unroll
      for (int i = 1; i < COUNT; ++i) states[0] = Reducer::combine(states[0], states[i]);
      fold_lanes<Reducer, 1, 1, 32>(states, emit);
    }
  }
};
