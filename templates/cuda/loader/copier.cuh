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
  int lines_before;  // from the first piece to the group's first line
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

  DEVICE static Place<Tile> target(Stage stage, int pass) {
    const u32 along = thread() % ACROSS * PER_PIECE, line = thread() / ACROSS;
    const u32 position = Tile::K_MAJOR ? line : along, further = Tile::K_MAJOR ? y_of(pass) : x_of(pass);
    const u32 k = Tile::K_MAJOR ? along : line, deeper = Tile::K_MAJOR ? x_of(pass) : y_of(pass);
{% if gated %}
    if constexpr (HALVES > 1) return {stage, Runs<Tile>::in_tile(position + further, IS_UP), k, 0, deeper};
{% endif %}
    return {stage, position, k, further, deeper};
  }

  DEVICE const u8* source(int pass) const { return first + y_of(pass) * ld + x_of(pass) * SIZE; }

  DEVICE bool exists(int pass) const {
    return {{ "y_of(pass) >= lines_before && " if design.cuts_k }}y_of(pass) < lines_left && x_of(pass) < elements_left;
  }

  DEVICE int bytes(int pass) const {
    return exists(pass) ? (PER_PIECE > 1 ? smaller(elements_left - x_of(pass), PER_PIECE) : 1) * SIZE : 0;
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
{% if design.has_cp_async %}

  // Says whether the matrix's lines end inside one of this thread's pieces.
  DEVICE bool is_ragged() const {
    if constexpr (PASSES_ACROSS == 1) return u32(elements_left) - 1 < PER_PIECE - 1;
    return u32(elements_left) % (ACROSS * PER_PIECE) - 1 < PER_PIECE - 1 && u32(elements_left) < PIECES * PER_PIECE;
  }

  // A copy of part of a piece takes several times as many instructions, so only such threads use it.
  DEVICE void start_ragged(Stage stage) const {
    if (!is_ragged()) return;
#pragma unroll(PASSES <= 4 ? PASSES : 1)
    for (int pass = 0; pass < PASSES; ++pass) {
      const auto [address, offset] = target(stage, pass);
      if (takes_part(pass)) ptx::copy_piece<sizeof(Piece)>(address + offset, source(pass), bytes(pass));
    }
  }

  // The other threads start one of `parts` shares of their copies. What lies outside the matrix becomes zero.
  DEVICE void start(Stage stage, int part, int parts) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (pass * parts / PASSES != part) continue;
      const auto [address, offset] = target(stage, pass);
      ptx::copy_or_clear_piece<sizeof(Piece)>(address + offset, source(pass), !exists(pass), takes_part(pass) && !is_ragged());
    }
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
    for (int pass = 0; pass < PASSES; ++pass) {
      const auto [address, offset] = target(stage, pass);
      if (takes_part(pass)) ptx::store_shared(address, fetched[pass], offset);
    }
  }
{% endif %}
};
