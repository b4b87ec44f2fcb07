// Finds this block's part of cluster tile number `tile`. A panel is a row of `across` cluster tiles, and a batch stacks
// its matrices' panels; these are `panels` of them, from number `first`. The tiles are numbered down a raster group,
// then across it, and back along the next, so that those in flight together share their operands in L2.
// A block whose tile lies past the matrix still takes part, and stores nothing.
DEVICE Work locate(const Arguments& args, u32 tile, u32 first, u32 panels, u32 across) {
{% if design.loader == "copy" and not design.grouped %}
  // Every thread comes here twice for each tile, which in a batch of small matrices is much of its work.
  if (across == 1 && args.tiles_down == 1) return Work{int(tile), 0, 0, 0, args.k_blocks};
{% endif %}
  const u32 group = tile / across / RASTER_GROUP;
  const u32 height = smaller(RASTER_GROUP, panels - group * RASTER_GROUP);
  tile -= group * RASTER_GROUP * across;
  const u32 step = tile / height, panel = first + group * RASTER_GROUP + tile - step * height;

  Work work{};
{% if design.grouped %}
  work.down = panel;
{% else %}
  work.batch = panel < u32(args.tiles_down) ? 0 : panel / args.tiles_down;
  work.down = panel - work.batch * args.tiles_down;
{% endif %}
  work.across = group % 2 ? across - 1 - step : step;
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
{% if plan.finishers %}
  work.ends_short_panel = args.long_panels > 0 && !is_long && work.across == across - 1;
{% endif %}
  return work;
}
{% elif not design.grouped %}

DEVICE Work locate(const Arguments& args, u32 tile) { return locate(args, tile, 0, args.panels, args.tiles_across); }
{% endif %}
