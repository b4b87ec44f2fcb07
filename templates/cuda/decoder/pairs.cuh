// A pair is two numbers of the input type in one register.
constexpr int INPUT_EXPONENT_BITS = {{ 8 if arithmetic.left == "bf16" else 5 }}, INPUT_FRACTION_BITS = 15 - INPUT_EXPONENT_BITS;
constexpr int INPUT_BIAS = (1 << INPUT_EXPONENT_BITS) / 2 - 1;
constexpr u32 SIGNS = 0x80008000;

DEVICE constexpr u32 twice(u32 half) { return half * 0x10001; }
DEVICE constexpr u32 powers_of_two(int exponent) { return twice((INPUT_BIAS + exponent) << INPUT_FRACTION_BITS); }
DEVICE constexpr u32 shifted_up(u32 word, int bits) { return bits < 0 ? word >> -bits : word << bits; }

DEVICE u32 pair_of_bytes(u16 bytes) { return ptx::choose_bytes(bytes, 0, 0x4140); }
DEVICE u32 both_from(u32 pair, int half) { return half ? ptx::both_high(pair) : ptx::both_low(pair); }
DEVICE u32 multiply_pairs(u32 x, u32 y) { return ptx::fma_{{ arithmetic.left }}(x, y, SIGNS); }
DEVICE u32 subtract_pairs(u32 x, u32 y) { return ptx::fma_{{ arithmetic.left }}(y, powers_of_two(0) | SIGNS, x); }

// Converts the e4m3 number in the high byte of each half. Its fields move to those of the input type, and a power of two
// makes up for the exponent's other bias.
DEVICE u32 e4m3_values(u32 word) {
  constexpr int DROP = INPUT_EXPONENT_BITS - 4;
  const u32 tiny = ptx::mask_and_set(word, SIGNS, word >> DROP & twice(0x7f00 >> DROP));
  const u32 values = multiply_pairs(tiny, powers_of_two(INPUT_BIAS - 7));
  // NaN has come out as 480. No other value overflows when multiplied by this, and infinity times 0 is NaN.
  constexpr u32 LIMIT = powers_of_two(INPUT_BIAS - 8) | twice(1 << (INPUT_FRACTION_BITS - 3));
  return ptx::fma_{{ arithmetic.left }}(multiply_pairs(values, LIMIT), 0, values);
}
{% if weight.quantization.scale_dtype == "e8m0" %}

// Converts two e8m0 numbers to bf16, whose exponents they are. But 0 stands for 2^-127, and 255 for NaN.
DEVICE u32 e8m0_values(u16 bytes) {
  const u32 values = ptx::max_bf16(pair_of_bytes(bytes) << 7, twice(0x40));
  return ptx::fma_bf16(values, 0, values);
}
{% endif %}
