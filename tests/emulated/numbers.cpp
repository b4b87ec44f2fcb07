// Conversions to and from the narrow types.
#include <algorithm>
#include <cmath>

#include "state.h"

namespace machine {
namespace {

// By bit pattern. A format without infinities spends only its last magnitude, on NaN.
std::vector<float> values_of(int exponent_bits, int fraction_bits, bool has_infinity) {
  const int one = 1 << fraction_bits, top = (1 << exponent_bits) - 1, sign = (top + 1) * one;
  std::vector<float> values(2 * sign);
  for (int bits = 0; bits < sign; ++bits) {
    const int exponent = bits / one, fraction = bits % one;
    float value = std::ldexp(exponent ? one + fraction : fraction, std::max(exponent, 1) - top / 2 - fraction_bits);
    if (has_infinity ? exponent == top : bits == sign - 1) value = fraction ? NAN : INFINITY;
    values[bits] = value, values[sign + bits] = -value;
  }
  return values;
}

// In the order of `Type`.
const std::vector<float> VALUES[] = {values_of(5, 10, true), values_of(8, 7, true), values_of(4, 3, false),
                                     values_of(5, 2, true)};

// Saturates.
u16 narrow_to_fp8(float value, Type type) {
  const float *const values = VALUES[type].data(), magnitude = std::fabs(value);
  const u32 largest = type == E4M3 ? 0x7e : 0x7b;
  u32 code = std::lower_bound(values, values + largest, magnitude) - values;
  if (code > 0) {
    const float middle = (values[code - 1] + values[code]) / 2;
    code -= magnitude < middle || (magnitude == middle && code % 2);
  }
  return std::signbit(value) << 7 | code;
}

}  // namespace

float widen(u16 bits, Type type) { return VALUES[type][bits]; }

// To nearest, ties to even.
u16 narrow(float value, Type type) {
  const u32 bits = __builtin_bit_cast(u32, value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (value != value) return size_of(type) == 1 ? 0x7f : 0x7fff;
  if (size_of(type) == 1) return narrow_to_fp8(value, type);
  if (type == BF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (std::fabs(value) < 0x1p-14f) return sign | u32(std::nearbyint(std::fabs(value) * 0x1p24f));
  return sign | std::min(0x7c00u, (magnitude - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

// To nearest, ties away from zero.
u32 round_to_tf32(u32 bits) { return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (bits + 0x1000) & TF32_BITS; }

// As prmt does: a nibble's top bit spreads the chosen byte's sign.
u32 choose_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (u32 i = 0; i < 4; ++i, selector >>= 4) {
    const u32 byte = (u64(high) << 32 | low) >> selector % 8 * 8 & 255;
    result |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

// The sum passes through a float, which is exact where the addend is 0 or the factor is a power of two near 1.
u32 fma_pairs(Type type, u32 x, u32 y, u32 z) {
  const auto half = [=](u32 shift) {
    return u32(narrow(std::fma(widen(x >> shift, type), widen(y >> shift, type), widen(z >> shift, type)), type)) << shift;
  };
  return half(0) | half(16);
}

int round_to_integer(float value) {
  return value != value ? 0 : std::clamp<double>(std::nearbyint(value), -0x1p31, 0x1p31 - 1);
}

}  // namespace machine
