// The groups along K come sorted, the longest first. The clusters take a wave of tiles in turn and the next wave in
// reverse, which gives them nearly equal shares. A group's K blocks end with it, so it is the first that may be short.
class Scheduler {
  u32 wave = 0;

 public:
  DEVICE bool next(const Arguments& args, Work& work) {
    const u32 tile = wave * cluster_count() + (wave % 2 ? cluster_count() - 1 - cluster_index() : cluster_index());
    if (tile >= u32(args.tiles)) return false;
    const u32 group_tiles = args.tiles_down * args.tiles_across, place = tile / group_tiles;
    const Span span = ptx::load_global(args.spans + place);
    work = locate(args, tile - place * group_tiles, 0, args.tiles_down, args.tiles_across);
    const u32 length = ptx::shuffle(span.length, 0);  // the compiler then knows these to be uniform
    work.batch = ptx::shuffle(span.group, 0);
    work.start = ptx::shuffle(span.start, 0);
    work.blocks = (length + TILE_K - 1) / TILE_K;
    work.padding = work.blocks * TILE_K - length;
    ++wave;
    return true;
  }
};
