// Says which of the weight's rows lies at a place in the tile that starts at `position`.
DEVICE int weight_row(const Arguments&{{ " args" if gated }}, int position, u32 in_tile) {
{% if gated %}
  return position + Runs<Left>::in_half(in_tile) + (Runs<Left>::is_up(in_tile) ? args.rows : 0);
{% else %}
  return position + in_tile;
{% endif %}
}

// Counts the groups that end before a K block starts.
{% if weight.quantization.group_size is number %}
DEVICE u32 first_group(u32 block) { return block * TILE_K / {{ weight.quantization.group_size }}; }
{% else %}
DEVICE u32 first_group(u32) { return 0; }
{% endif %}

{% if design.loader == "tma" %}
// The boxes of a packed weight's tile. Past N or K they are zeros, which decode to finite numbers.
template <>
class Boxes<Left> {
  static constexpr int ELEMENT = 8;  // bytes, as the tensor maps count them
  const Arguments& args;
  const int position;

 public:
  DEVICE Boxes(const Arguments& args, int position) : args(args), position(position) {}

  DEVICE u32 bytes() const { return Left::STRIPS * (Left::CODE_LINE + Left::RECORD_LINE); }

  DEVICE void prefetch_maps() const {
    ptx::prefetch_map(args.codes_map);
    ptx::prefetch_map(args.records_map);
  }

  template <typename Visit>
  DEVICE void for_each(int block, u32, Visit visit) const {
#pragma unroll
    for (u32 strip = 0; strip < Left::STRIPS; strip += Left::BOX_STRIPS) {
      const int line = u32(weight_row(args, position, strip * STRIP_ROWS)) / STRIP_ROWS;
      visit(Left::codes_of(strip), args.codes_map, block * (Left::CODE_LINE / ELEMENT), line);
      visit(Left::records_of(strip), args.records_map, first_group(block) * (RECORD_BYTES / ELEMENT), line);
    }
  }
};
{% else %}
// This thread's chunks of a packed weight's tile. Past N or K they are zeros, which decode to finite numbers.
class StripCopier {
  const Arguments* args;
  const u8* matrix;
  int position, block, rows;

  // Copies LINE bytes of each strip. They lie at `start` in a part of its line, which has `length` bytes from `part` on.
  template <u32 LINE, typename Place>
  DEVICE void copy(int part, int length, int start, Place place) const {
    constexpr u32 ACROSS = LINE / sizeof(Chunk), CHUNKS = Left::STRIPS * ACROSS;
#pragma unroll
    for (u32 first = 0; first < CHUNKS; first += THREADS) {
      const u32 chunk = first + ptx::thread_index(), strip = chunk / ACROSS, byte = chunk % ACROSS * sizeof(Chunk);
      if (first + THREADS > CHUNKS && chunk >= CHUNKS) break;
      const int row = weight_row(*args, position, strip * STRIP_ROWS), at = start + byte;
      const u8* const source = matrix + u32(row) / STRIP_ROWS * args->weight_ld + part + at;
      ptx::copy_or_clear_piece<sizeof(Chunk)>(place(strip) + byte, source, row >= rows || at >= length);
    }
  }

 public:
  DEVICE void aim(const Arguments& given, const Work& work) {
    args = &given;
    matrix = given.weight + work.batch * given.weight_batch_stride;
    position = work.row;
    block = work.first_block;
    rows = work.blocks > 0 ? given.rows{{ " * 2" if gated }} : 0;
  }

  DEVICE void start(Stage stage, int part, int) const {
    if (part > 0) return;
    const u32 tile = stage.address<Left>();
    copy<Left::CODE_LINE>(0, args->code_bytes, block * Left::CODE_LINE, [=](u32 strip) { return tile + Left::codes_of(strip); });
    copy<Left::RECORD_LINE>(args->code_bytes, args->record_bytes, first_group(block) * RECORD_BYTES,
                            [=](u32 strip) { return tile + Left::records_of(strip); });
  }
};
{% endif %}
