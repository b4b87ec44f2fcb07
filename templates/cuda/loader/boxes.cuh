// An operand in global memory: `size` rows or columns, of which a tile has `extent`.
struct Source {
  const TensorMap *map, *edge_map;
  int size, extent;
};

{% macro edge_map(side) %}{{ "args.%s_edge_map" % side.name if side.tile.has_edge else "nullptr" }}{% endmacro %}
{% for side in sides.both if side.is_plain %}
DEVICE Source source_of(const Arguments& args, {{ side.struct }}) {
  return {args.{{ side.name }}_map, {{ edge_map(side) }}, args.{{ side.axis }}s, OUT_{{ side.axis | upper }}S};
}
{% endfor %}

// The boxes of one tile. TMA fills a line past the matrix several times slower than it fetches one, so the box that
// the matrix's end cuts short comes through a map of just the lines that are left. A box beyond the end fetches
// something inside instead, for results that are never stored. To skip it would let a block lap its cluster's ring.
template <typename Tile>
class Boxes {
  const Arguments& args;
  const Source source;
  const int position;

  DEVICE bool is_cut() const { return Tile::HAS_EDGE_MAP && source.size - position < source.extent; }
  DEVICE u32 lines_left() const { return source.size > position ? source.size - position : 0; }
  DEVICE u32 edge_lines() const {
    const u32 lines = u32(source.size) % source.extent % Tile::BOX_LINES;
    return lines ? lines : 1;
  }

 public:
  DEVICE Boxes(const Arguments& args, int position) : args(args), source(source_of(args, Tile{})), position(position) {}

  DEVICE u32 bytes() const {
    if (!is_cut()) return Tile::BYTES;
    const u32 whole = lines_left() / Tile::BOX_LINES * (Tile::BOXES / Tile::BOXES_PER_ATOM){{ " * (Tile::RUN ? 2 : 1)" if gated }};
    return (whole * Tile::BOX_LINES + (Tile::BOXES - whole) * edge_lines()) * Tile::LINE_BYTES;
  }

  DEVICE void prefetch_maps() const {
    if (!is_cut() || lines_left() >= Tile::BOX_LINES) ptx::prefetch_map(source.map);
    if (is_cut()) ptx::prefetch_map(source.edge_map);
  }

  // Calls visit(offset in the tile, map, x, y) for the boxes that this block fetches. Its peers take turns with it.
  template <typename Visit>
  DEVICE void for_each(int block, u32 peer, Visit visit) const {
#pragma unroll{{ " 1" if plan.structure.registers.rolls_boxes }}
    for (u32 first = 0; first < Tile::BOXES; first += Tile::MULTICAST) {
      const u32 box = first + peer;
      if (Tile::BOXES % Tile::MULTICAST != 0 && box >= Tile::BOXES) break;
      const int atom = box / Tile::BOXES_PER_ATOM, line = box % Tile::BOXES_PER_ATOM * Tile::BOX_LINES;
      const int along = atom * (Tile::LINE_BYTES / sizeof(Input));
      const int in_tile = Tile::K_MAJOR ? line : along, k = block * STORED_K + (Tile::K_MAJOR ? along : line);
      int start = position + {{ "Runs<Tile>::in_half(in_tile)" if gated else "in_tile" }};
      const bool is_short = is_cut() && source.size - start < Tile::BOX_LINES;
      if (is_short) start = source.size - edge_lines();
      else if (!Tile::HAS_EDGE_MAP && start >= source.size) start = 0;
      const TensorMap* map = is_short ? source.edge_map : source.map;
{% if sides.up %}
      if (Runs<Tile>::is_up(in_tile)) map = is_short ? {{ edge_map(sides.up) }} : args.up_map;
{% endif %}
      visit(atom * Tile::ATOM_BYTES + line * Tile::LINE_BYTES, map, Tile::K_MAJOR ? k : start,
            Tile::K_MAJOR ? start : k);
    }
  }
};
