// The warps that share a block leave their states in a table in shared memory, one for each of the tile's HEIGHT rows
// of A and each of its PARTS parts of PART results. Every thread then combines the parts of its own blocks.
template <typename Reducer, int BLOCK, int PART, int PARTS, int HEIGHT, u32 TABLE>
class BlockTable {
  using State = typename Reducer::State;

  DEVICE static u32 slot(Warp warp, u32 m, u32 part) {
    return shared(TABLE + ((warp.index / TILE_WARPS * PARTS + part) * HEIGHT + m) * sizeof(State));
  }

 public:
  static constexpr int RUN = {{ "SUBTILE_COLUMNS" if design.swap_ab else "PART" }};  // columns that are folded together
  using Terms = Microtile<typename Reducer::Type>[RUN / MICROTILE_COLUMNS];

  DEVICE static void write(const Arguments& args, const Terms& terms, const Work& work, Warp warp, int fragment, int first) {
    const Area area(args, work, warp, fragment, first, smaller(RUN, OUT_WARP_COLUMNS - first));
    const u32 row = warp.out_row(fragment), column = warp.out_column() + first;
    Fold<Reducer, {{ "EACH_COLUMN" if design.swap_ab else "EACH_ROW" }}, RUN / MICROTILE_COLUMNS> fold;
    fold.add(args, terms, area, true);
    fold.emit_all([&](int offset, State state) {
{% if design.swap_ab %}
      if (offset < area.width) ptx::store_shared(slot(warp, column + offset, row / PART), state);
{% else %}
      ptx::store_shared(slot(warp, row + offset, column / PART), state);
{% endif %}
    });
  }

  // Returns the result of the block that holds value i of a microtile.
  DEVICE static auto read(Warp warp, int fragment, int column, int i) {
{% if design.swap_ab %}
    const u32 m = warp.out_column() + column + microtile_column(i), n = warp.out_row(fragment);
{% else %}
    const u32 m = warp.out_row(fragment) + microtile_row(i), n = warp.out_column() + column / PART * PART;
{% endif %}
    const u32 first = n / BLOCK * (BLOCK / PART);
    State state = ptx::load_shared<State>(slot(warp, m, first));
#pragma unroll
    for (int part = 1; part < BLOCK / PART; ++part)
      state = Reducer::combine(state, ptx::load_shared<State>(slot(warp, m, first + part)));
    return Reducer::result(state);
  }
};

{% if plan.block_tables | rejectattr("is_private") | list %}
// Barrier 0 is the whole block's, and barrier 1 is for split-K.
DEVICE void sync_block_tables(Warp warp) {
  if (CONSUMER_WARPS == TILE_WARPS || warp.index < TILE_WARPS) ptx::sync_threads<2, TILE_WARPS * 32>();
  else ptx::sync_threads<3, TILE_WARPS * 32>();
}
{% else %}
DEVICE void sync_block_tables(Warp) { ptx::sync_warp(); }  // each block lies within one warp's results
{% endif %}
