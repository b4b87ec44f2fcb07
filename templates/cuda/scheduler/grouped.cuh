{% set swapped = design.swap_ab %}
// The clusters take in turn the tiles of one group after another. A whole warp runs this, and each of its lanes counts
// the tiles of one group.
class {{ "GroupSearch" if design.has_dispatcher else "Scheduler" }} {
  static constexpr u32 CUT = {{ "OUT_COLUMNS * CLUSTER_ACROSS" if swapped else "OUT_ROWS * CLUSTER_DOWN" }};  // rows of A in a cluster's tile
  Window window{0, 0};
  u32 tile = cluster_index();  // counted from the window's first
  u32 tiles_through = 0;       // of the window, up to the end of this lane's group
  u32 passed = 0;              // groups of the window that come before the tile's

  DEVICE static u32 cuts(u32 rows) { return (rows + CUT - 1) / CUT; }
  DEVICE static u32 tiles(const Arguments& args, u32 rows) { return cuts(rows) * args.{{ "tiles_down" if swapped else "tiles_across" }}; }

 public:
  // Moves on to the group that has the next tile, or only by one window towards it.
  DEVICE void search(const Arguments& args, bool is_one_step = false) {
    if ((passed = ptx::count_lanes(tile >= tiles_through)) < 32 || window.first + 32 >= args.groups) return;
    const Offsets offsets{args.offsets, args.offsets_step, args.groups, args.{{ "columns" if swapped else "rows" }}};
    u32 own, total = ptx::shuffle(tiles_through, 31);
    int upcoming = offsets.raw(window.group() + 32);
    do {  // a window that ends before the tile costs only a sum, while the next one's offsets load
      const int offset = upcoming;
      upcoming = offsets.raw(window.group() + 64);
      tile -= total;
      window.advance(smaller(offset, offsets.limit));
      total = ptx::sum_lanes(own = tiles(args, window.end - window.start));
    } while (!is_one_step && tile >= total && window.first + 32 < args.groups);
    tiles_through = scan(own, [](u32 x, u32 y) { return x + y; });
    passed = ptx::count_lanes(tile >= tiles_through);
  }

  // Hands out the tile that the search has found, if any.
  DEVICE bool take(const Arguments& args, Work& work) {
    if (passed == 32) return false;
    const int start = ptx::shuffle(window.start, passed), end = ptx::shuffle(window.end, passed);
    const u32 in_group = tile + tiles(args, end - start) - ptx::shuffle(tiles_through, passed);
    work = locate(args, in_group, 0, {{ "args.tiles_down, cuts(end - start)" if swapped else "cuts(end - start), args.tiles_across" }});
    work.batch = window.first + passed;
    work.{{ "column" if swapped else "row" }} += start;
    work.end = end;
    tile += cluster_count();
    return true;
  }

  DEVICE bool next(const Arguments& args, Work& work) {
    search(args);
    return take(args, work);
  }
};
