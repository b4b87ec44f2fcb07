{% if format.bits == 8 and arithmetic.left == "bf16" %}
// Returns a pair of codes, less 128. A code is too long for bf16's fraction, so its low bits make 128 + low, and its
// top bit makes 128 or 256.
DEVICE u32 code_values(u32 word, int slot) {
  word >>= slot * 8;
  return subtract_pairs(ptx::mask_and_set(word, twice(127), powers_of_two(7)),
                        ptx::mask_and_flip(word, twice(128), powers_of_two(8)));
}
{% else %}
// Returns a pair of codes, plus a constant: they become the fraction of a float whose last bit is worth 1.
DEVICE u32 code_values(u32 word, int slot) {
  return ptx::mask_and_set(word >> slot * CODE_BITS, twice((1 << CODE_BITS) - 1), powers_of_two(INPUT_FRACTION_BITS));
}
{% endif %}
