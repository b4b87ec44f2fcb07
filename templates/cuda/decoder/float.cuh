{% if format.bits == 4 %}
// Moves the sign, exponent and fraction of a pair of E2M1 codes to those fields of the input type, where they are too
// small by the difference of the two biases. Two slots, whose fields do not collide, are spread at once.
DEVICE u32 tiny_values(u32 word, int slot) {
  constexpr int DROP = INPUT_EXPONENT_BITS - 2, APART = {{ 1 if arithmetic.left == "bf16" else 2 }};
  const int leader = slot | APART, to_top = 12 - 4 * leader;
  const u32 spread = ptx::choose_bits(word << to_top, shifted_up(word, to_top - DROP), SIGNS | SIGNS >> 4 * APART);
  return spread << 4 * (leader - slot) & (SIGNS | twice(0x7000 >> DROP));
}

{% endif %}
struct Decoder {
  u32 scales;

{% if weight.folds_small_scales %}
  bool are_small;  // such scales make up for the bias too

  DEVICE void begin_group(u16 bytes) {
    scales = are_small ? (pair_of_bytes(bytes) + twice(INPUT_BIAS - 1)) << INPUT_FRACTION_BITS : e8m0_values(bytes);
  }
{% elif weight.shrinkage %}
  // The scales make up for the bias, as far as they can without overflow. The weights come out SHRINKAGE binades too small.
  DEVICE void begin_group(u32 own_scales) { scales = multiply_pairs(own_scales, powers_of_two(INPUT_BIAS - 1 - SHRINKAGE)); }
{% else %}
  DEVICE void begin_group(u32 own_scales) { scales = own_scales; }
{% endif %}

  DEVICE u32 decode(u32 word, int slot, int half) const {
{% if format.bits == 8 %}
    const u32 values = e4m3_values(word << 8 * (1 - slot));
{% elif weight.shrinkage %}
    const u32 values = tiny_values(word, slot);
{% else %}
{% if weight.folds_small_scales %}
    if (are_small) return multiply_pairs(tiny_values(word, slot), both_from(scales, half));
{% endif %}
    const u32 values = multiply_pairs(tiny_values(word, slot), powers_of_two(INPUT_BIAS - 1));
{% endif %}
    return multiply_pairs(values, both_from(scales, half));
  }
};
