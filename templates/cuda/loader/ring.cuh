DEVICE u32 shared(u32 offset) { return ptx::shared_base() + offset; }

// Counts the bytes from the start of an operand's tile to its element (row or column, k), before swizzling.
template <typename Tile>
DEVICE constexpr u32 tile_offset(u32 position, u32 k) {
  const u32 along = (Tile::K_MAJOR ? k : position) * sizeof(Input), line = Tile::K_MAJOR ? position : k;
  return along / Tile::LINE_BYTES * Tile::ATOM_BYTES + line * Tile::LINE_BYTES + along % Tile::LINE_BYTES;
}

// Likewise, after swizzling. The swizzle permutes a line's chunks, so that eight lines meet no bank twice.
template <typename Tile>
DEVICE u32 swizzled_offset(u32 position, u32 k) {
  const u32 along = (Tile::K_MAJOR ? k : position) * sizeof(Input), line = Tile::K_MAJOR ? position : k;
  const u32 pattern = Tile::SWIZZLED ? line % 8 * Tile::LINE_BYTES / 128 * sizeof(Chunk) : 0;
  return along / Tile::LINE_BYTES * Tile::ATOM_BYTES + line * Tile::LINE_BYTES + (along % Tile::LINE_BYTES ^ pattern);
}

// B's tile takes turns between runs of gate and of up, so that each thread gets both for its results.
template <typename Tile>
struct Runs {
  static constexpr u32 RUN = Tile::RUN ? Tile::RUN : 1u << 30;

  DEVICE static bool is_up(u32 in_tile) { return in_tile / RUN % 2; }
  DEVICE static u32 in_half(u32 in_tile) { return in_tile / (2 * RUN) * RUN + in_tile % RUN; }
  DEVICE static u32 in_tile(u32 in_half, bool is_up) { return (in_half / RUN * 2 + is_up) * RUN + in_half % RUN; }
};

// A position in the ring of stages, and the phase of its mbarriers on this lap.
struct Stage {
  u32 index = 0, parity = 0;

  template <typename Tile>
  DEVICE u32 address() const { return shared(Tile::RING + index * Tile::BYTES); }

  DEVICE void advance() {
    if (++index == STAGES) {
      index = 0;
      parity ^= 1;
    }
  }

  DEVICE void skip(u32 count) {
    parity ^= (index + count) / STAGES % 2;
    index = (index + count) % STAGES;
  }
};

// Locates the element that is `further` rows or columns after `position`, and `deeper` along K than `k`. Where those
// two are constants, so is the offset. It becomes part of an instruction, and many elements share one address.
template <typename Tile>
struct Place {
  u32 address, offset;

  DEVICE Place(Stage stage, u32 position, u32 k, u32 further, u32 deeper) {
    constexpr u32 PER_LINE = Tile::LINE_BYTES / sizeof(Input);
    const u32 near = further % (Tile::K_MAJOR ? 8 : PER_LINE), shallow = deeper % (Tile::K_MAJOR ? PER_LINE : 8);
    address = stage.address<Tile>() + swizzled_offset<Tile>(position + near, k + shallow);
    offset = tile_offset<Tile>(further - near, deeper - shallow);
  }
};
