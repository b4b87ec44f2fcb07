{% set has_zero_points, is_split = weight.quantization.zero_points, format.bits == 8 and arithmetic.left == "bf16" %}
constexpr int IN_PLACE = {{ 2 if format.bits == 4 and arithmetic.left == "fp16" else 1 }};  // slots that lie within the fraction, and so need no shift

{% if is_split %}
// Returns a pair of codes, less 128. A code is too long for bf16's fraction, so its low bits make 128 + low, and its
// top bit makes 128 or 256.
DEVICE u32 code_values(u32 word, int slot) {
  word >>= slot * 8;
  return subtract_pairs(ptx::mask_and_set(word, twice(127), powers_of_two(7)),
                        ptx::mask_and_flip(word, twice(128), powers_of_two(8)));
}
{% else %}
// Returns a pair of codes, plus a constant: they become part of the fraction of a float, where their last bit is worth 1.
DEVICE u32 code_values(u32 word, int slot) {
  const int place = slot % IN_PLACE * CODE_BITS;
  return ptx::mask_and_set(word >> slot / IN_PLACE * IN_PLACE * CODE_BITS, twice(((1 << CODE_BITS) - 1) << place),
                           powers_of_two(INPUT_FRACTION_BITS - place));
}
{% endif %}

// The zero points become floats in the same way, so the difference is exact.
struct Decoder {
  u32 scales, zeros[IN_PLACE];

  DEVICE void begin_group(u32 own_scales{{ ", u16 zero_points" if has_zero_points }}) {
    scales = own_scales;
    const u32 codes = {{ "pair_of_bytes(zero_points)" if has_zero_points else "twice(%d)" % format.default_zero_point }};
#pragma unroll
    for (int slot = 0; slot < IN_PLACE; ++slot) zeros[slot] = code_values(codes << slot * CODE_BITS, slot);
  }

  DEVICE u32 decode(u32 word, int slot, int half) const {
    const u32 values = subtract_pairs(code_values(word, slot), both_from(zeros[slot % IN_PLACE], half));
    return multiply_pairs(values, both_from(scales, half));
  }
};
