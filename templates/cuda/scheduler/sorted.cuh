// The groups along K come sorted, the longest first. The clusters take a wave of tiles in turn and the next wave in
// reverse, which gives them nearly equal shares. A group's K blocks end with it, so it is the first that may be short.
class Scheduler {
  static constexpr u32 WORDS = sizeof(Span) / sizeof(int), WAVES = 32 / WORDS;
  u32 wave = 0;
  int word = 0;  // the warp loads the spans of WAVES waves at once, a word for each lane

  DEVICE static u32 tile_in(u32 wave) {
    return wave * cluster_count() + (wave % 2 ? cluster_count() - 1 - cluster_index() : cluster_index());
  }

 public:
  DEVICE bool next(const Arguments& args, Work& work) {
    const u32 tile = tile_in(wave), group_tiles = args.tiles_down * args.tiles_across;
    if (tile >= u32(args.tiles)) return false;
    if (const u32 later = tile_in(wave + lane() / WORDS); wave % WAVES == 0 && later < u32(args.tiles))
      word = ptx::load_global(reinterpret_cast<const int*>(args.spans + later / group_tiles) + lane() % WORDS);
    const u32 holder = wave % WAVES * WORDS;
    const Span span{ptx::shuffle(word, holder), ptx::shuffle(word, holder + 1), ptx::shuffle(word, holder + 2)};
    work = locate(args, tile % group_tiles, 0, args.tiles_down, args.tiles_across);
    work.batch = span.group;
    work.start = span.start;
    work.blocks = (u32(span.length) + TILE_K - 1) / TILE_K;
    work.padding = work.blocks * TILE_K - span.length;
    ++wave;
    return true;
  }
};
