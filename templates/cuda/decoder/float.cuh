DEVICE u32 code_values(u32 word, int slot) { return small_floats<CODE_BITS, {{ format.exponent_bits }}>(word, slot); }
