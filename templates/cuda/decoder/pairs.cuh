// A pair is two numbers of the input type in one register.
constexpr int INPUT_EXPONENT_BITS = {{ 8 if arithmetic.left == "bf16" else 5 }}, INPUT_FRACTION_BITS = 15 - INPUT_EXPONENT_BITS;
constexpr int INPUT_BIAS = (1 << INPUT_EXPONENT_BITS) / 2 - 1;
constexpr u32 SIGNS = 0x80008000;

DEVICE constexpr u32 twice(u32 half) { return half * 0x10001; }
DEVICE constexpr u32 powers_of_two(int exponent) { return twice((INPUT_BIAS + exponent) << INPUT_FRACTION_BITS); }
DEVICE constexpr u32 shifted_up(u32 word, int bits) { return bits < 0 ? word >> -bits : word << bits; }

DEVICE u32 pair_of_bytes(u16 bytes) { return ptx::choose_bytes(bytes, 0, 0x4140); }
DEVICE u32 both_from(u32 pair, int half) { return ptx::choose_bytes(pair, 0, half ? 0x3232 : 0x1010); }
DEVICE u32 multiply_pairs(u32 x, u32 y) { return ptx::fma_{{ arithmetic.left }}(x, y, SIGNS); }
DEVICE u32 subtract_pairs(u32 x, u32 y) { return ptx::fma_{{ arithmetic.left }}(y, powers_of_two(0) | SIGNS, x); }

// Converts a small float in each half of a word, where each half is a row of slots. The float's sign, exponent and
// fraction move to the same fields of the input type, and a power of two makes up for the exponent's other bias.
template <int BITS, int EXPONENT_BITS>
DEVICE u32 small_floats(u32 word, int slot) {
  constexpr int DROP = INPUT_EXPONENT_BITS - EXPONENT_BITS, BIAS = (1 << EXPONENT_BITS) / 2 - 1;
  constexpr u32 MAGNITUDES = twice(((1 << BITS) / 2 - 1) << (16 - BITS - DROP));
  const int to_top = 16 - BITS * (slot + 1);
  const u32 tiny = ptx::mask_and_set(word << to_top, SIGNS, shifted_up(word, to_top - DROP) & MAGNITUDES);
  const u32 values = multiply_pairs(tiny, powers_of_two(INPUT_BIAS - BIAS));
  if constexpr (BITS < 8) return values;
  // e4m3's NaN has come out as 480. No other value overflows when multiplied by this, and infinity times 0 is NaN.
  constexpr u32 LIMIT = powers_of_two(INPUT_BIAS - 8) | twice(1 << (INPUT_FRACTION_BITS - 3));
  return ptx::fma_{{ arithmetic.left }}(multiply_pairs(values, LIMIT), 0, values);
}
