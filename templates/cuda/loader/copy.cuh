{% set asynchronous = "cp_async" in design.target.features %}
{% set sides = [("left", "Left", "row"), ("right", "Right", "column")] %}
{% set sides = sides + [("up", "Left, true", "row") if design.swap_ab else ("up", "Right, true", "column")] if gated and not weight else sides %}
{% set gathered = ("left" if design.gathers[0] else "right") if design.gather %}
// An operand in global memory: `lines` lines of `length` elements. Strides count bytes.
struct Source {
  const u8* data;
  i64 ld, batch_stride;
  int length, lines;
};

// This thread's chunks of an operand's tile. Neighbouring threads take neighbouring chunks of a line.
template <typename Tile{{ ", bool IS_UP = false" if gated }}>
class Copier {
  static constexpr int SIZE = sizeof(Input), PER_CHUNK = sizeof(Chunk) / SIZE;
{% if gated %}
  static constexpr u32 HALVES = Tile::RUN ? 2 : 1;  // each of which has a Copier
  static constexpr u32 LINES = Tile::ATOM_BYTES / Tile::LINE_BYTES / (Tile::K_MAJOR ? HALVES : 1);
  static constexpr u32 CHUNKS = Tile::BYTES / HALVES / LINES / sizeof(Chunk);
{% else %}
  static constexpr u32 LINES = Tile::ATOM_BYTES / Tile::LINE_BYTES, CHUNKS = Tile::BYTES / LINES / sizeof(Chunk);
{% endif %}
  static constexpr u32 ACROSS = CHUNKS < THREADS ? CHUNKS : THREADS, DOWN = THREADS / ACROSS;
  static constexpr int PASSES_ACROSS = (CHUNKS + ACROSS - 1) / ACROSS, PASSES = PASSES_ACROSS * ((LINES + DOWN - 1) / DOWN);

  const u8* first;
  i64 ld;
  int elements_left, lines_left;  // in the matrix, from the first chunk on
{% if design.cuts_k %}
  int lines_before;  // the group's first
{% endif %}
{% if not asynchronous %}
  Chunk fetched[PASSES];
{% endif %}

  // Calls visit(pass, elements and lines from the first chunk, address in the stage) for a share of the passes.
  template <typename Visit>
  DEVICE static void for_each_chunk(Stage stage, int part, int parts, Visit visit) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int x = pass % PASSES_ACROSS * ACROSS * PER_CHUNK, y = pass / PASSES_ACROSS * DOWN;
      const u32 along = ptx::thread_index() % ACROSS * PER_CHUNK + x, line = ptx::thread_index() / ACROSS + y;
      const bool inside = (THREADS % ACROSS == 0 || ptx::thread_index() < ACROSS * DOWN) &&
                          (y + DOWN <= LINES || line < LINES) && (CHUNKS % ACROSS == 0 || along < CHUNKS * PER_CHUNK);
      const u32 position = Tile::K_MAJOR ? line : along, k = Tile::K_MAJOR ? along : line;
      if (pass * parts / PASSES == part && inside)
        visit(pass, x, y, stage.address<Tile>() + swizzled_offset<Tile>({{ "Runs<Tile>::in_tile(position, IS_UP)" if gated else "position" }}, k));
    }
  }

 public:
  DEVICE void aim(const Source& source, int position, const Work& work) {
    const int k = work.first_block * STORED_K{{ " + work.start - work.padding" if design.cuts_k }};
    const int x = (Tile::K_MAJOR ? k : position) + ptx::thread_index() % ACROSS * PER_CHUNK;
    const int y = (Tile::K_MAJOR ? position : k) + ptx::thread_index() / ACROSS;
    first = source.data + work.batch * source.batch_stride + y * source.ld + i64(x) * SIZE;
    ld = source.ld;
    elements_left = source.length - x;
    lines_left = work.blocks > 0 ? source.lines - y : 0;
{% if design.cuts_k %}
    lines_before = work.start - y;
{% endif %}
  }

  // What lies outside the matrix becomes zero.
  DEVICE void start(Stage stage, int part, int parts) {
    for_each_chunk(stage, part, parts, [&](int pass, int x, int y, u32 target) {
      const int bytes = {{ "y >= lines_before && " if design.cuts_k }}y < lines_left && x < elements_left ? smaller(elements_left - x, PER_CHUNK) * SIZE : 0;
{% if asynchronous %}
      ptx::copy_chunk(target, first + y * ld + x * SIZE, bytes);
{% else %}
      fetched[pass] = load_chunk(first + y * ld + x * SIZE, bytes);
{% endif %}
    });
  }

  DEVICE void land(Stage stage) {
    for_each_chunk(stage, 0, 1, [&](int pass, int, int, u32 target) { ptx::store_shared(target, fetched[pass]); });
  }
};

// Every thread helps to fill the ring, {{ "one K block at a time" if design.stages == 1 else "STAGES - 1 blocks ahead of the one it multiplies, and across tiles" }}.
class Pipeline {
  const Arguments& args;
  Scheduler scheduler;
  Work work{};  // what is left of it
  Stage filling;
{% for side, tile, _ in sides %}
  {{ "Gatherer" if side == gathered else "StripCopier" if weight and side == "left" else "Copier<%s>" % tile }} {{ side }};
{% endfor %}

  // When nothing is left to load, zeros go to a stage that nobody will read.
  DEVICE void begin_block() {
    while (work.blocks <= 0 && scheduler.next(args, work)) {{ gathered ~ ".begin_tile(args, work);" if gathered else "{}" }}
    if (work.blocks == 0) ptx::let_next_kernel_start();
{% for side, _, position in sides %}
{% if side == gathered or (weight and side == "left") %}
    {{ side }}.aim(args, work);
{% else %}
    {{ side }}.aim({args.{{ side }}, args.{{ side }}_ld, args.{{ side }}_batch_stride, args.{{ side }}_length, args.{{ side }}_lines}, work.{{ position }}, work);
{% endif %}
{% endfor %}
  }

  DEVICE void copy(int part, int parts) {
{% for side, _, _ in sides %}
    {{ side }}.start(filling, part, parts);
{% endfor %}
  }

  DEVICE void end_block() {
{% if asynchronous %}
    ptx::commit_copies();
{% else %}
{% for side, _, _ in sides %}
    {{ side }}.land(filling);
{% endfor %}
{% endif %}
    filling.advance();
    ++work.first_block;
    --work.blocks;
  }

  DEVICE void load_block() {
    begin_block();
    copy(0, 1);
    end_block();
  }

 public:
{% if design.stages == 1 %}
  DEVICE Pipeline(const Arguments& args, u32) : args(args) {}

  DEVICE void wait(Stage) {
    load_block();
{% if asynchronous %}
    ptx::wait_for_copies<0>();
{% endif %}
    ptx::sync_block();
  }
  DEVICE void issue_copies(int, int) {}
  DEVICE void release(Stage) { ptx::sync_block(); }
  DEVICE void close() {}
{% else %}
  DEVICE Pipeline(const Arguments& args, u32) : args(args) {
#pragma unroll 1
    for (int block = 0; block < STAGES - 1; ++block) load_block();
  }

  // One barrier says both that this stage has landed, and that the last is free to be filled.
  DEVICE void wait(Stage) {
    begin_block();
{% if asynchronous %}
    ptx::wait_for_copies<STAGES - 2>();
{% endif %}
    ptx::sync_block();
  }
  // The MMA calls this between its steps, so that the copies are issued while it is busy.
  DEVICE void issue_copies(int step, int steps) { copy(step, steps); }
  DEVICE void release(Stage) { end_block(); }
  DEVICE void close() {{ "{ ptx::wait_for_copies<0>(); }" if asynchronous else "{}" }}
{% endif %}
};
