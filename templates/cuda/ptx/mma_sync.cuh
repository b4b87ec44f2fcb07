DEVICE u32 round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %0;" : "+r"(bits));
  return bits;
}

// d += left * right, for 16 rows, 8 columns and a depth of MMA_K.
template <typename Word>
DEVICE void mma_sync(Register* d, const Word* left, const Word* right) {
{% if arithmetic.sum == "fp64" and "wide_fp64_mma" not in design.target.features %}
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {{ "{%0, %1}, {%2}, {%3}, {%0, %1}" }};"
        : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1]) : "d"(left[i]), "d"(right[i / 2]));
{% else %}
{% set word = "d" if arithmetic.sum == "fp64" else "r" %}
  asm("mma.sync.aligned.m16n8k{{ arithmetic.depth }}.row.col.{{ sum_type }}.{{ operand_types }}.{{ sum_type }}"
{% if arithmetic.is_packed %}
      "  {{ "{%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1}" }};"
      : "+r"(d[0]), "+r"(d[1])
{% else %}
      "  {{ "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}" }};"
      : "+{{ register }}"(d[0]), "+{{ register }}"(d[1]), "+{{ register }}"(d[2]), "+{{ register }}"(d[3])
{% endif %}
      : "{{ word }}"(left[0]), "{{ word }}"(left[1]), "{{ word }}"(left[2]), "{{ word }}"(left[3]), "{{ word }}"(right[0]), "{{ word }}"(right[1]));
{% endif %}
}
