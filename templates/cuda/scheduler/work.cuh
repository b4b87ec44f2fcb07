// One tile of one matrix of the batch, over a range of K blocks.
struct Work {
  int batch, row, column;
  int first_block, blocks;
{% if tiling.scheduler == "balanced" %}
  int width;
{% endif %}
{% if design.grouped %}
  int end;  // of its group's rows of A. The group is `batch`
{% endif %}
  u32 down, across;  // the cluster's tile, counted within the matrix
{% if tiling.reduction == "workspace" %}
  u32 shared_tile, sharer;  // these three are set if the range is not all of K
  bool is_last;             // of this block's work
{% endif %}
};

DEVICE int smaller(int x, int y) { return x < y ? x : y; }
DEVICE u32 lane() { return ptx::thread_index() % 32; }

DEVICE u32 cluster_index() { return ptx::block_index() / CLUSTER_SIZE; }
DEVICE u32 cluster_count() { return ptx::block_count() / CLUSTER_SIZE; }
DEVICE u32 rank() { return ptx::block_index() % CLUSTER_SIZE; }
DEVICE u32 rank_down() { return rank() % CLUSTER_DOWN; }
DEVICE u32 rank_across() { return rank() / CLUSTER_DOWN % CLUSTER_ACROSS; }
DEVICE u32 rank_k() { return rank() / (CLUSTER_DOWN * CLUSTER_ACROSS); }

// A panel is a row of cluster tiles, and a batch stacks its matrices' panels. This is the block's part of tile
// number `tile` in `panels` panels of `across` tiles, from panel `first`. The numbers run down a band of panels,
// then across it, and back along the next, so that tiles in flight together share their operands in L2.
// A block whose tile lies past the matrix still takes part, and stores nothing.
DEVICE Work locate(const Arguments& args, u32 tile, u32 first, u32 panels, u32 across) {
  const u32 band = tile / across / BAND;
  const u32 height = smaller(BAND, panels - band * BAND);
  tile -= band * BAND * across;
  const u32 step = tile / height, panel = first + band * BAND + tile - step * height;

  Work work{};
  work.batch = panel < u32(args.tiles_down) ? 0 : panel / args.tiles_down;
  work.down = panel - work.batch * args.tiles_down;
  work.across = band % 2 ? across - 1 - step : step;
  work.row = (work.down * CLUSTER_DOWN + rank_down()) * OUT_ROWS;
  work.column = (work.across * CLUSTER_ACROSS + rank_across()) * OUT_COLUMNS;
  work.blocks = args.k_blocks;
  return work;
}
{% if tiling.scheduler == "balanced" %}

// Cuts every panel into nearly equal tiles, and the last `long_panels` into one more, so that there are just
// enough to fill the last wave. Wider tiles come first, which gives every block a like share of them.
DEVICE Work locate(const Arguments& args, u32 tile) {
  const u32 short_panels = args.panels - args.long_panels, short_tiles = short_panels * args.tiles_across;
  const bool is_long = tile >= short_tiles;
  const u32 across = args.tiles_across + is_long;
  Work work = locate(args, is_long ? tile - short_tiles : tile, is_long ? short_panels : 0,
                     is_long ? args.long_panels : short_panels, across);

  const u32 steps = (u32(args.columns) + WIDTH_STEP - 1) / WIDTH_STEP, cuts = across * CLUSTER_ACROSS;
  const u32 each = steps / cuts, wider = steps - each * cuts, index = work.across * CLUSTER_ACROSS + rank_across();
  work.column = (index * each + smaller(index, wider)) * WIDTH_STEP;
  work.width = (each + (index < wider)) * WIDTH_STEP;
  return work;
}
{% elif not design.grouped %}

DEVICE Work locate(const Arguments& args, u32 tile) { return locate(args, tile, 0, args.panels, args.tiles_across); }
{% endif %}
