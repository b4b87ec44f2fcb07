{% macro look_up(words) %}ptx::choose_bytes({{ "%#010x, %#010x" % words }}, within){% endmacro %}
// Looks a pair of codes up in a table of 16 values. One instruction chooses four bytes among eight, so the values' low
// bytes and their high bytes are found apart, in each half of the table, for two slots at a time.
DEVICE u32 code_values(u32 word, int slot) {
  const u32 codes = ptx::choose_bytes(word, 0, slot < 2 ? 0x20 : 0x31);
  const u32 within = codes & 0x7777, which_half = ptx::mask_and_set(codes >> 1, 0x4444, 0x3210);
{% for name, words in (("low", weight.table(arithmetic.left, 0)), ("high", weight.table(arithmetic.left, 1))) %}
  const u32 {{ name }} = ptx::choose_bytes({{ look_up(words[:2]) }},
  {{ " " * (31 + name | length) }}{{ look_up(words[2:]) }}, which_half);
{% endfor %}
  return ptx::choose_bytes(low, high, slot % 2 ? 0x7351 : 0x6240);
}

struct Decoder {
  u32 scales;

  DEVICE void begin_group(u32 own_scales) { scales = own_scales; }
  DEVICE u32 decode(u32 word, int slot, int half) const { return multiply_pairs(code_values(word, slot), both_from(scales, half)); }
};
