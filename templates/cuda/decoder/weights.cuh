{% set quantization, format = weight.quantization, weight.quantization.weight_format %}
{% set scale = quantization.scale_dtype %}
{% include "cuda/decoder/" ~ format.decoder ~ ".cuh" %}

// Holds a thread's codes for one K block, and decodes them into the left operands of its MMAs.
class Weights {
  static constexpr int SLOTS = 16 / CODE_BITS;  // pairs in a word
  static constexpr int GROUP_STEPS = TILE_K / MMA_K / Left::RECORDS;

  // These belong to a group, and to the thread's two rows of a fragment.
  struct Record {
    Vector<{{ scale }}, 2> scales;
{% if quantization.zero_points %}
    u16 zero_points;
{% endif %}
  };

  Chunk codes[FRAGMENTS][Left::SLICES];
  Record records[FRAGMENTS][Left::RECORDS];
  u32 scales[FRAGMENTS]{{ ", zeros[FRAGMENTS]" if quantization.zero_points }};  // of the current group, as pairs

  DEVICE void begin_group(int fragment, const Record& record) {
{% if scale == arithmetic.left %}
    scales[fragment] = bit_cast<u32>(record.scales);
{% elif scale == "e4m3" %}
    scales[fragment] = small_floats<8, 4>(pair_of_bytes(bit_cast<u16>(record.scales)), 0);
{% else %}
    scales[fragment] = ptx::pack_{{ arithmetic.left }}(widen(record.scales.at[0]), widen(record.scales.at[1]));
{% endif %}
{% if quantization.zero_points %}
    zeros[fragment] = code_values(pair_of_bytes(record.zero_points), 0);
{% endif %}
  }

 public:
  DEVICE Weights(Stage stage, Warp warp) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
{% if weight.strips < tiling.warps_down * tiling.fragments %}
      const u32 strip = smaller(warp.row(fragment) / STRIP_ROWS, Left::STRIPS - 1);  // rows past the tile are not stored
{% else %}
      const u32 strip = u32(warp.row(fragment)) / STRIP_ROWS;
{% endif %}
      const u32 own_codes = stage.address<Left>() + Left::codes_of(strip) + lane() * sizeof(Chunk);
      const u32 first_record = stage.address<Left>() + Left::records_of(strip);
#pragma unroll
      for (int i = 0; i < Left::SLICES; ++i) codes[fragment][i] = ptx::load_shared<Chunk>(own_codes, i * 32 * sizeof(Chunk));
#pragma unroll
      for (int i = 0; i < Left::RECORDS; ++i) {
        using Scales = decltype(Record::scales);
        Record& record = records[fragment][i];
        record.scales = ptx::load_shared<Scales>(first_record + lane() / 4 * sizeof(Scales), i * RECORD_BYTES);
{% if quantization.zero_points %}
        record.zero_points = ptx::load_shared<u16>(first_record + lane() / 4 * 2, i * RECORD_BYTES + 8 * sizeof(Scales));
{% endif %}
      }
    }
  }

  // A fragment's steps along K must come in order. Its even registers belong to one row, and its odd ones to the other.
  DEVICE void decode(int fragment, int step, u32 (&operand)[4]) {
    if (step % GROUP_STEPS == 0) begin_group(fragment, records[fragment][step / GROUP_STEPS]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = step * 4 + i, word = pair / SLOTS;
      u32 values = code_values(codes[fragment][word / 4].words[word % 4], pair % SLOTS);
{% if quantization.zero_points %}
      values = subtract_pairs(values, both_from(zeros[fragment], i % 2));
{% elif format.is_integer and not (format.bits == 8 and arithmetic.left == "bf16") %}
      values = subtract_pairs(values, powers_of_two(INPUT_FRACTION_BITS) | twice({{ format.default_zero_point }}));
{% endif %}
      operand[i] = multiply_pairs(values, both_from(scales[fragment], i % 2));
    }
  }
};
{% if format.has_global_scale %}

// Each row of the weight has a further scale, in fp32, which multiplies its sums.
class GlobalScales {
  Vector<fp32, 2> scales[FRAGMENTS];

 public:
  DEVICE GlobalScales(const Arguments& args, const Work& work, Warp warp) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      const int strip = smaller(weight_row(args, work.row, warp.row(fragment)), args.rows{{ " * 2" if gated }} - 1) / STRIP_ROWS;
      const u8* const line = args.weight + work.batch * args.weight_batch_stride + strip * args.weight_ld;
      const auto* const first = reinterpret_cast<const Vector<fp32, 2>*>(line + args.code_bytes + args.record_bytes);
      scales[fragment] = ptx::load_global(first + lane() / 4);
    }
  }

  DEVICE void apply(Sums& acc) const {
    Sums::for_each([&](int fragment, int i) { acc.fragments[fragment][i] *= scales[fragment].at[i / 2 % 2]; });
  }
};
{% endif %}
