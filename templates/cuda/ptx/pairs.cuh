// Returns (x & mask) | bits. Given two constants, the compiler would spend two instructions on it.
DEVICE u32 mask_and_set(u32 x, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

// Returns (x & mask) ^ bits, likewise.
DEVICE u32 mask_and_flip(u32 x, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

// Takes the mask's bits from x, and the others from y.
DEVICE u32 choose_bits(u32 x, u32 y, u32 mask) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(x), "r"(y), "r"(mask));
  return result;
}

// Each of the selector's four lowest nibbles, from 0 to 7, chooses one of the bytes of `low` and `high`.
DEVICE u32 choose_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Returns x * y + z for each of two fp16 numbers, rounded once. Subnormal numbers are kept.
DEVICE u32 fma_fp16(u32 x, u32 y, u32 z) {
  u32 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  return result;
}

// Returns x * y + z for each of two bf16 numbers, rounded once. Subnormal numbers are kept.
DEVICE u32 fma_bf16(u32 x, u32 y, u32 z) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  return result;
}

// Returns the greater of each two bf16 numbers.
DEVICE u32 max_bf16(u32 x, u32 y) {
  u32 result;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(x), "r"(y));
  return result;
}

// Repeats a pair's low half. Written so, it costs nothing as an operand of a multiply-add.
DEVICE u32 both_low(u32 pair) {
  u32 result;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(result) : "r"(pair));
  return result;
}

// Repeats a pair's high half, likewise.
DEVICE u32 both_high(u32 pair) {
  u32 result;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(result) : "r"(pair));
  return result;
}
