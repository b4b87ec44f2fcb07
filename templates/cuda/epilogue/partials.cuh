{% set is_balanced = tiling.scheduler == "balanced" %}
{% set m_part, n_part = design.oriented(("row_part", "column_part")) %}
// Sends a reduction's states to the workspace, for a finishing kernel to combine. A part is a warp's share of a tile.
// Parts whose columns, or whose tile's rows, lie outside the matrix are neither written nor read.
template <typename Reducer, Kept KEPT>
class Partials {
  using State = typename Reducer::State;
  static constexpr int MICROTILES = SUBTILE_COLUMNS / MICROTILE_COLUMNS;
  static constexpr Kept EACH_M = {{ "EACH_COLUMN" if design.swap_ab else "EACH_ROW" }};
  static constexpr u32 PARTS_DOWN = {{ tiling.out_warps_down }};  // of a tile
  Fold<Reducer, KEPT, MICROTILES> folds[KEPT == EACH_ROW ? OUT_FRAGMENTS : 1];

 public:
  using Terms = Microtile<typename Reducer::Type>[MICROTILES];

  DEVICE void add(const Arguments& args, void* array, const Terms& terms, const Work& work, Warp warp, int subtile) {
    const int fragment = subtile_fragment(subtile), column = subtile_column(subtile);
    auto& fold = folds[KEPT == EACH_ROW ? fragment : 0];
    Area area(args, work, warp, fragment, column, subtile_width(subtile));
    fold.add(args, terms, area, (KEPT == EACH_COLUMN || column == 0) && (KEPT == EACH_ROW || fragment == 0));
    if (KEPT != EACH_COLUMN && column + SUBTILE_COLUMNS < OUT_WARP_COLUMNS) return;
    if (KEPT != EACH_ROW && fragment < OUT_FRAGMENTS - 1) return;
    if (KEPT != EACH_COLUMN) area = Area(args, work, warp, fragment, 0, OUT_WARP_COLUMNS);

    const u32 down = warp.in_tile() % WARPS_DOWN, row_part = u32(work.row) / OUT_ROWS * PARTS_DOWN + down;
    const bool is_part = work.row < {{ "work.end" if design.cuts_rows and not design.swap_ab else "args.rows" }} && down < PARTS_DOWN;
    const u32 column_part = {{ "work.across * CLUSTER_ACROSS + rank_across()" if is_balanced else "u32(area.column) / OUT_WARP_COLUMNS" }};
{% if design.cuts_rows %}
    const i64 m_part = {{ m_part }} + {{ "work.batch" if design.swap_ab else "i64(work.batch) * PARTS_DOWN" }}, n_part = {{ n_part }};  // groups share no part
{% else %}
    const i64 m_part = i64(work.batch) * args.m_parts + {{ m_part }}, n_part = i64(work.batch) * args.n_parts + {{ n_part }};
{% endif %}
    const i64 part = KEPT == EACH_M ? n_part : m_part;
    State* const first = static_cast<State*>(array) + (KEPT == EACH_ROW      ? part * args.rows + area.row
                                                       : KEPT == EACH_COLUMN ? part * args.columns + area.column
                                                                             : part * args.n_parts + {{ n_part }});
    fold.emit_all([&](int offset, State state) {
      if (KEPT == EACH_ROW ? offset >= area.rows : !is_part) return;
      if (KEPT == EACH_COLUMN ? offset < smaller(area.width, area.columns) : {{ "true" if is_balanced else "area.columns > 0" }})
        ptx::store_global(first + offset, state);
{% if is_balanced %}
      // Every tile is a part, even an empty one. Some panels have one tile more, which the others make up for.
      const i64 next = CLUSTER_ACROSS * i64(KEPT == EACH_ROW ? args.rows : {{ "args.n_parts" if design.swap_ab else 1 }});
      if (KEPT != EACH_COLUMN && work.ends_short_panel) ptx::store_global(first + next + offset, Reducer::identity());
{% endif %}
    });
  }
};
