{% set tile, position = sides.gathered.tile, "work." ~ sides.gathered.axis %}
// Copies the lines that the index names into a stage, and zeros for any that the source does not have. ACROSS
// neighbouring lanes share each line, and take turns to hold the indices of their lines. Whole warps run this.
class Gatherer {
  using Tile = {{ sides.gathered.struct }};
  using Index = {{ {"int32": "i32", "int64": "i64"}[design.index_dtype] }};
  static constexpr int SIZE = sizeof(Input), PER_CHUNK = sizeof(Chunk) / SIZE;
  static constexpr int LINES = Tile::ATOM_BYTES / Tile::LINE_BYTES, CHUNKS = Tile::BYTES / LINES / sizeof(Chunk);
  static constexpr int ACROSS = CHUNKS % 8 ? CHUNKS & -CHUNKS : 8, DOWN = GATHER_THREADS / ACROSS;
  static constexpr int PASSES_ACROSS = CHUNKS / ACROSS, PASSES_DOWN = (LINES + DOWN - 1) / DOWN;
  static constexpr int HELD = (PASSES_DOWN + ACROSS - 1) / ACROSS;
{% if not tile.k_major %}
  // The indices that the lanes hold serve BATCH consecutive K blocks.
  static constexpr int BATCH = {{ "LINES % DOWN ? 1 : HELD * ACROSS / PASSES_DOWN" if design.has_producer else 1 }};
{% endif %}

  Index upcoming[HELD] = {};
  u32 indices[HELD] = {};
{% if not tile.k_major %}
  int turn = 0;  // of the present K block among those
{% endif %}
  const u8* first;  // this thread's first chunk of the source's line 0
  u32 ld, lines;
  int elements_left;
  bool is_whole;  // the source's lines do not end within this tile
{% if not design.has_cp_async %}
  Chunk fetched[PASSES_DOWN][PASSES_ACROSS];
{% endif %}

  DEVICE static u32 thread() { return ptx::thread_index() % GATHER_THREADS; }

  // Calls visit(address in the stage, pass across) for this thread's chunks of one pass down.
  template <typename Visit>
  DEVICE static void for_each_chunk(Stage stage, int down, Visit visit) {
    const u32 line = down * DOWN + thread() / ACROSS;
    if ((down + 1) * DOWN > LINES && line >= LINES) return;
#pragma unroll
    for (int across = 0; across < PASSES_ACROSS; ++across) {
      const u32 along = (across * ACROSS + thread() % ACROSS) * PER_CHUNK;
      visit(stage.address<Tile>() + swizzled_offset<Tile>({{ "line, along" if tile.k_major else "along, line" }}), across);
    }
  }

  template <bool IS_WHOLE>
  DEVICE void copy(Stage stage, int part, int parts) {
#pragma unroll
    for (int down = 0; down < PASSES_DOWN; ++down) {
      if (down * parts / PASSES_DOWN != part) continue;
      const int holder = {{ "turn * PASSES_DOWN + " if not tile.k_major }}down % ACROSS;
      const u32 line = ptx::shuffle_within<ACROSS>(indices[down / ACROSS], holder);
      const bool is_missing = line >= lines;
      for_each_chunk(stage, down, [&](u32 target, int across) {
        const int x = across * ACROSS * PER_CHUNK;
        const u8* const source = first + u64(line) * ld + x * SIZE;
        const int bytes = is_missing ? 0 : SIZE * (IS_WHOLE ? PER_CHUNK : larger(smaller(elements_left - x, PER_CHUNK), 0));
{% if design.has_cp_async %}
        if constexpr (IS_WHOLE) ptx::copy_or_clear_piece<sizeof(Chunk)>(target, source, is_missing);
        else ptx::copy_piece<sizeof(Chunk)>(target, source, bytes);
{% else %}
        fetched[down][across] = load_piece<Chunk>(source, bytes);
{% endif %}
      });
    }
  }

 public:
  // Starts to load the indices for the work's K blocks from `block` on. Lines outside its group, or the index, get -1.
  DEVICE void look_ahead(const Arguments& args, const Work& work, int block) {
{% if tile.k_major %}
    const int origin = {{ position }}, begin = 0, end = {{ "work.end" if design.cuts_rows else "args.index_length" }};
{% else %}
    const int origin = block * TILE_K{{ " + work.start - work.padding" if design.cuts_k }}, begin = {{ "work.start" if design.cuts_k else 0 }}, end = args.index_length;
{% endif %}
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int line = (i * ACROSS + thread() % ACROSS) * DOWN + thread() / ACROSS, at = origin + line;
      const bool inside = line < {{ "LINES" if tile.k_major else "BATCH * LINES" }} && at >= begin && at < end;
      upcoming[i] = inside ? ptx::load_global(args.index + at * args.index_step) : -1;
    }
  }

  // Waits for those indices, and puts them to use. Returns how many of the work's K blocks they do not serve.
  DEVICE int take_indices(const Arguments& args, const Work& work) {
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      indices[i] = upcoming[i] >= 0 && upcoming[i] < args.source_lines ? upcoming[i] : args.source_lines;
{% if not tile.k_major %}
    turn = -1;
{% endif %}
    return {{ 0 if tile.k_major else "larger(work.blocks - BATCH, 0)" }};
  }
{% if not design.has_producer %}

  DEVICE void begin_tile(const Arguments& args, const Work& work) {
    look_ahead(args, work, work.first_block);
{% if tile.k_major %}
    take_indices(args, work);
{% endif %}
  }
{% endif %}

  // Prepares for the work's first K block.
  DEVICE void aim(const Arguments& args, const Work& work) {
{% if not tile.k_major %}
{% if not design.has_producer %}
    take_indices(args, work);
    look_ahead(args, work, work.first_block + 1);
{% endif %}
    ++turn;
{% endif %}
    const int start = {{ "work.first_block * STORED_K" if tile.k_major else position }}, x = start + thread() % ACROSS * PER_CHUNK;
    first = args.source + i64(x) * SIZE;
    ld = args.source_ld;
    lines = {{ "args.source_lines" if design.has_producer else "work.blocks > 0 ? args.source_lines : 0" }};
    elements_left = args.source_length - x;
    is_whole = args.source_length - start >= CHUNKS * PER_CHUNK;
  }

  // Starts one of `parts` shares of the block's copies.
  DEVICE void start(Stage stage, int part, int parts) {
    if (is_whole) copy<true>(stage, part, parts);
    else copy<false>(stage, part, parts);
  }
{% if not design.has_cp_async %}

  DEVICE void land(Stage stage) {
#pragma unroll
    for (int down = 0; down < PASSES_DOWN; ++down)
      for_each_chunk(stage, down, [&](u32 target, int across) { ptx::store_shared(target, fetched[down][across]); });
  }
{% endif %}
};
