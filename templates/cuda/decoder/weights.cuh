{% set quantization, format = weight.quantization, weight.quantization.weight_format %}
{% set scale = quantization.scale_dtype %}
// A Decoder holds what one group needs for a thread's two rows of a fragment, as pairs. `half` chooses the row.
{% include "cuda/decoder/" ~ weight.decoder ~ ".cuh" %}

// Holds a thread's codes for one K block, and decodes them into the left operands of its MMAs.
class Weights {
  static constexpr int SLOTS = 16 / CODE_BITS;  // pairs in a word
  static constexpr int GROUP_STEPS = TILE_K / MMA_K / Left::RECORDS;
  // The four lanes of a row need the same scales. CONVERTERS of them take the groups in turn, and share the results.
  static constexpr int CONVERTERS = {{ weight.converters }}, OWN_RECORDS = Left::RECORDS / CONVERTERS;

  // These belong to a group, and to the thread's two rows of a fragment.
  struct Record {
    Vector<{{ scale }}, 2> scales;
{% if quantization.zero_points %}
    u16 zero_points;
{% endif %}
  };

  Chunk codes[FRAGMENTS][Left::SLICES];
  Record records[FRAGMENTS][OWN_RECORDS];
  Decoder decoders[FRAGMENTS];

  DEVICE static u32 scales_of(const Record& record) {
{% if scale == arithmetic.left %}
    return bit_cast<u32>(record.scales);
{% elif weight.folds_small_scales %}
    return bit_cast<u16>(record.scales);  // which the decoder converts
{% elif scale == "e4m3" %}
    return e4m3_values(ptx::choose_bytes(bit_cast<u16>(record.scales), 0, 0x1404));
{% elif scale == "e8m0" and arithmetic.left == "bf16" %}
    return e8m0_values(bit_cast<u16>(record.scales));
{% elif scale == "e8m0" %}
    const u32 pair = e8m0_values(bit_cast<u16>(record.scales));
    return ptx::pack_fp16(bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xffff0000));
{% else %}
    return ptx::pack_{{ arithmetic.left }}(widen(record.scales.at[0]), widen(record.scales.at[1]));
{% endif %}
  }

 public:
  DEVICE Weights(Stage stage, Warp warp) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
{% if weight.strips * weight.strip_rows < tiling.covered_rows %}
      const u32 strip = smaller(warp.row(fragment) / STRIP_ROWS, Left::STRIPS - 1);  // rows past the tile are not stored
{% else %}
      const u32 strip = u32(warp.row(fragment)) / STRIP_ROWS;
{% endif %}
      const u32 own_codes = stage.address<Left>() + Left::codes_of(strip) + lane() * sizeof(Chunk);
      const u32 first_record = stage.address<Left>() + Left::records_of(strip) + lane() % CONVERTERS * RECORD_BYTES;
#pragma unroll
      for (int i = 0; i < Left::SLICES; ++i) codes[fragment][i] = ptx::load_shared<Chunk>(own_codes, i * 32 * sizeof(Chunk));
#pragma unroll
      for (int i = 0; i < OWN_RECORDS; ++i) {
        using Scales = decltype(Record::scales);
        Record& record = records[fragment][i];
        record.scales = ptx::load_shared<Scales>(first_record + lane() / 4 * sizeof(Scales), i * CONVERTERS * RECORD_BYTES);
{% if quantization.zero_points %}
        record.zero_points = ptx::load_shared<u16>(first_record + lane() / 4 * 2, i * CONVERTERS * RECORD_BYTES + 8 * sizeof(Scales));
{% endif %}
      }
    }
  }

{% if weight.folds_small_scales %}
  // Says whether all scales are under 2. Each lane reads a whole record, so that a warpgroup's warps all agree.
  DEVICE static bool has_only_small_scales(Stage stage, Warp warp) {
    u32 bits = 0;
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      const u32 strip = smaller(u32(warp.group_row() + fragment * 64) / STRIP_ROWS + lane() / 8, u32(Left::STRIPS - 1));
      const u32 record = stage.address<Left>() + Left::records_of(strip) + lane() % Left::RECORDS * RECORD_BYTES;
      const Chunk scales = ptx::load_shared<Chunk>(record);
      bits |= scales.words[0] | scales.words[1] | scales.words[2] | scales.words[3];
    }
    return ptx::count_lanes(bits & 0x80808080) == 0;
  }

  DEVICE void expect_scales(bool are_small) {
#pragma unroll
    for (Decoder& decoder : decoders) decoder.are_small = are_small;
  }

{% endif %}
  // A fragment's steps along K must come in order. Its even registers belong to one row, and its odd ones to the other.
  DEVICE void decode(int fragment, int step, u32 (&operand)[4]) {
    const int group = step / GROUP_STEPS;
    const Record& record = records[fragment][group / CONVERTERS];
    if (step % GROUP_STEPS == 0) {
      decoders[fragment].begin_group(scales_of(record){{ ", record.zero_points" if quantization.zero_points }});
{% if weight.converters > 1 %}
      decoders[fragment].scales = ptx::shuffle_within<CONVERTERS>(decoders[fragment].scales, group % CONVERTERS);
{% endif %}
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = step * 4 + i, word = pair / SLOTS;
      operand[i] = decoders[fragment].decode(codes[fragment][word / 4].words[word % 4], pair % SLOTS, i % 2);
    }
  }
};
{% if weight.scales_sums %}

// Multiplies the sums by what the decoder has left out{{ ", which includes each row's global scale" if format.has_global_scale }}.
class SumScales {
{% if format.has_global_scale %}
  Vector<fp32, 2> scales[FRAGMENTS];

 public:
  DEVICE SumScales(const Arguments& args, const Work& work, Warp warp) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      const int strip = smaller(weight_row(args, work.row, warp.row(fragment)), args.rows{{ " * 2" if gated }} - 1) / STRIP_ROWS;
      const u8* const line = args.weight + work.batch * args.weight_batch_stride + strip * args.weight_ld;
      const auto* const first = reinterpret_cast<const Vector<fp32, 2>*>(line + args.code_bytes + args.record_bytes);
      scales[fragment] = ptx::load_global(first + lane() / 4);
    }
  }
{% else %}
 public:
  DEVICE SumScales(const Arguments&, const Work&, Warp) {}
{% endif %}

  DEVICE void apply(Sums& acc) const {
    Sums::for_each([&](int fragment, int i) {
      acc.fragments[fragment][i] *= {{ "scales[fragment].at[i / 2 % 2] * " if format.has_global_scale }}fp32(1ull << SHRINKAGE);
    });
  }
};
{% endif %}
