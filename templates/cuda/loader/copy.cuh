{% set asynchronous = "cp_async" in design.target.features %}
{% set sides = [("left", "Left", "row", memory.left), ("right", "Right", "column", memory.right)] %}
{% set sides = sides + [("up",) + sides[0 if design.swap_ab else 1][1:]] if gated and not weight else sides %}
{% set gathered = ("left" if design.gathers[0] else "right") if design.gather %}
{% set special = ([gathered] if gathered else []) + (["left"] if weight else []) %}
{% set pieces = {16: "Chunk", 8: "u64", 4: "u32", 2: "u16"} %}
// An operand in global memory: `lines` lines of `length` elements. Strides count bytes.
struct Source {
  const u8* data;
  i64 ld, batch_stride;
  int length, lines;
};

// This thread's pieces of an operand's tile. Neighbouring threads take neighbouring pieces of a line.
template <typename Tile, typename Piece{{ ", bool IS_UP = false" if gated }}>
class Copier {
  static constexpr int SIZE = sizeof(Input), PER_PIECE = sizeof(Piece) / SIZE;
{% if gated %}
  static constexpr u32 HALVES = Tile::RUN ? 2 : 1;  // each of which has a Copier
  static constexpr u32 LINES = Tile::ATOM_BYTES / Tile::LINE_BYTES / (Tile::K_MAJOR ? HALVES : 1);
  static constexpr u32 PIECES = Tile::BYTES / HALVES / LINES / sizeof(Piece);
{% else %}
  static constexpr u32 LINES = Tile::ATOM_BYTES / Tile::LINE_BYTES, PIECES = Tile::BYTES / LINES / sizeof(Piece);
{% endif %}
  static constexpr u32 ACROSS = PIECES < THREADS ? PIECES : THREADS, DOWN = THREADS / ACROSS;
  static constexpr int PASSES_ACROSS = (PIECES + ACROSS - 1) / ACROSS, PASSES = PASSES_ACROSS * ((LINES + DOWN - 1) / DOWN);

  const u8* first;
  i64 ld;
  int elements_left, lines_left;  // in the matrix, from the first piece on
{% if design.cuts_k %}
  int lines_before;  // the group's first
{% endif %}
{% if memory.held_tiles %}
  Piece fetched[PASSES];
{% endif %}

  DEVICE static u32 thread() { return ptx::thread_index() % THREADS; }
  DEVICE static int x_of(int pass) { return pass % PASSES_ACROSS * ACROSS * PER_PIECE; }
  DEVICE static int y_of(int pass) { return pass / PASSES_ACROSS * DOWN; }

  DEVICE static bool takes_part(int pass) {
    return (THREADS % ACROSS == 0 || thread() < ACROSS * DOWN) &&
           (LINES % DOWN == 0 || thread() / ACROSS + y_of(pass) < LINES) &&
           (PIECES % ACROSS == 0 || thread() % ACROSS * PER_PIECE + x_of(pass) < PIECES * PER_PIECE);
  }

  // Only what the swizzle depends on takes a register. The rest is a constant offset.
  DEVICE static u32 target(Stage stage, int pass) {
    const u32 further = {{ "Tile::K_MAJOR && Tile::RUN ? 0 : " if gated }}y_of(pass) / 8 * 8;
    const u32 along = thread() % ACROSS * PER_PIECE + x_of(pass), line = thread() / ACROSS + (y_of(pass) - further);
    const u32 position = Tile::K_MAJOR ? line : along, k = Tile::K_MAJOR ? along : line;
    return stage.address<Tile>() + swizzled_offset<Tile>({{ "Runs<Tile>::in_tile(position, IS_UP)" if gated else "position" }}, k) + further * Tile::LINE_BYTES;
  }

  DEVICE const u8* source(int pass) const { return first + y_of(pass) * ld + x_of(pass) * SIZE; }

  DEVICE bool exists(int pass) const {
    return {{ "y_of(pass) >= lines_before && " if design.cuts_k }}y_of(pass) < lines_left && x_of(pass) < elements_left;
  }

  DEVICE int bytes(int pass) const {
    return exists(pass) ? (PER_PIECE > 1 ? smaller(elements_left - x_of(pass), PER_PIECE) : 1) * SIZE : 0;
  }

  // Says whether the matrix's lines end inside one of this thread's pieces.
  DEVICE bool is_ragged() const {
    const u32 rest = PASSES_ACROSS > 1 ? u32(elements_left) % (ACROSS * PER_PIECE) : elements_left;
    return rest - 1 < PER_PIECE - 1 && u32(elements_left) < PIECES * PER_PIECE;
  }

 public:
  // Prepares for the work's first K block.
  DEVICE void aim(const Source& matrix, int position, const Work& work) {
    const int k = work.first_block * STORED_K{{ " + work.start - work.padding" if design.cuts_k }};
    const int x = (Tile::K_MAJOR ? k : position) + thread() % ACROSS * PER_PIECE;
    const int y = (Tile::K_MAJOR ? position : k) + thread() / ACROSS;
    first = matrix.data + work.batch * matrix.batch_stride + y * matrix.ld + i64(x) * SIZE;
    ld = matrix.ld;
    elements_left = matrix.length - x;
    lines_left = work.blocks > 0 ? matrix.lines - y : 0;
{% if design.cuts_k %}
    lines_before = work.start - y;
{% endif %}
  }

  DEVICE void advance() {
    first += STORED_K * (Tile::K_MAJOR ? SIZE : ld);
    (Tile::K_MAJOR ? elements_left : lines_left) -= STORED_K;
{% if design.cuts_k %}
    lines_before -= STORED_K;
{% endif %}
  }
{% if asynchronous %}

  // What lies outside the matrix becomes zero. A copy of part of a piece takes many instructions, so those come apart.
  DEVICE void start(Stage stage, int part, int parts) const {
    if (part == 0 && is_ragged())
#pragma unroll(sizeof(Piece) == sizeof(Chunk) ? PASSES : 1)
      for (int pass = 0; pass < PASSES; ++pass)
        if (takes_part(pass)) ptx::copy_piece<sizeof(Piece)>(target(stage, pass), source(pass), bytes(pass));
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      if (pass * parts / PASSES == part)
        ptx::copy_or_clear_piece<sizeof(Piece)>(target(stage, pass), source(pass), !exists(pass), takes_part(pass) && !is_ragged());
  }
{% endif %}
{% if memory.held_tiles %}

  // Without cp.async, the pieces wait in registers. What lies outside the matrix becomes zero.
  DEVICE void fetch() {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      if (takes_part(pass)) fetched[pass] = load_piece<Piece>(source(pass), bytes(pass));
  }

  DEVICE void land(Stage stage) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      if (takes_part(pass)) ptx::store_shared(target(stage, pass), fetched[pass]);
  }
{% endif %}
};

// Every thread helps to fill the ring, {{ "one K block at a time" if design.stages == 1 else "STAGES - 1 blocks ahead of the one it multiplies, and across tiles" }}.
class Pipeline {
  const Arguments& args;
  Scheduler scheduler;
  Work work{};  // what is left of it
  Stage filling;
{% for side, name, _, tile in sides %}
  {{ "Gatherer" if side == gathered else "StripCopier" if side in special else "Copier<%s, %s%s>" % (name, pieces[tile.load_bytes], ", true" if side == "up" else "") }} {{ side }};
{% endfor %}

  // When nothing is left to load, zeros go to a stage that nobody will read.
  DEVICE void begin_block() {
    if (work.blocks <= 0) {
      while (work.blocks <= 0 && scheduler.next(args, work)) {{ gathered ~ ".begin_tile(args, work);" if gathered else "{}" }}
      if (work.blocks == 0) ptx::let_next_kernel_start();
{% for side, _, position, _ in sides if side not in special %}
      {{ side }}.aim({args.{{ side }}, args.{{ side }}_ld, args.{{ side }}_batch_stride, args.{{ side }}_length, args.{{ side }}_lines}, work.{{ position }}, work);
{% endfor %}
    }
{% for side in special %}
    {{ side }}.aim(args, work);
{% endfor %}
  }

  DEVICE void copy(int part, int parts) {
{% for side, _, _, tile in sides %}
{% if side not in special and tile.is_held %}
    if (part == 0) {{ side }}.fetch();
{% else %}
    {{ side }}.start(filling, part, parts);
{% endif %}
{% endfor %}
  }

  DEVICE void end_block() {
{% if asynchronous %}
    ptx::commit_copies();
{% endif %}
{% for side, _, _, _ in sides if side not in special %}
    {{ side }}.advance();
{% endfor %}
    ++work.first_block;
    --work.blocks;
  }

  DEVICE void load_block() {
    begin_block();
    copy(0, 1);
    end_block();
  }

  // Moves on from the stage that was filled last{{ ", once it has the pieces that waited in registers" if memory.held_tiles }}.
  DEVICE void leave_stage() {
{% for side, _, _, tile in sides if tile in memory.held_tiles %}
    {{ side }}.land(filling);
{% endfor %}
    filling.advance();
  }

 public:
{% if design.stages == 1 %}
  DEVICE Pipeline(const Arguments& args, u32) : args(args) {}

  DEVICE void wait(Stage) {
    load_block();
    leave_stage();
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
    for (int block = 0; block < STAGES - 1; ++block) {
      load_block();
      if (block < STAGES - 2) leave_stage();
    }
  }

  // One barrier says both that this stage has landed, and that the last is free to be filled.
  DEVICE void wait(Stage) {
    leave_stage();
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
