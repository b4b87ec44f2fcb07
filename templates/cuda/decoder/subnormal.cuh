// A bf16 number whose high byte is 0 is worth its low byte times 2^-133. So a masked code is a float already, and one
// multiply-add scales it and subtracts the zero point, whose product with the scale is exact. The factor would overflow
// if it made up for all of 2^-133, so the weights come out SHRINKAGE binades too small.
struct Decoder {
  static constexpr int PER_BYTE = 8 / CODE_BITS;
  u32 factors[PER_BYTE], offsets;

  DEVICE void begin_group(u32 scales) {
#pragma unroll
    for (int i = 0; i < PER_BYTE; ++i) factors[i] = multiply_pairs(scales, powers_of_two(133 - SHRINKAGE - i * CODE_BITS));
    offsets = multiply_pairs(scales, powers_of_two(CODE_BITS - 1 - SHRINKAGE) | SIGNS);
  }

  DEVICE u32 decode(u32 word, int slot, int half) const {
    const u32 codes = word >> slot / PER_BYTE * 8 & twice(((1 << CODE_BITS) - 1) << slot % PER_BYTE * CODE_BITS);
    return ptx::fma_bf16(codes, both_from(factors[slot % PER_BYTE], half), both_from(offsets, half));
  }
};
