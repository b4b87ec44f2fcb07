{% set left_in_registers = plan.main_loop.decoded_steps > 0 %}
DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of an accumulator across a fence or a wait.
DEVICE void pin(Register& value) { asm volatile("" : "+{{ register }}"(value) :: "memory"); }
{% if left_in_registers %}

// Likewise for a left operand, which must be complete before the fence.
DEVICE void pin_operand(u32 (&words)[4]) {
  asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) :: "memory");
}
{% endif %}

// d {{ "= left * right + (add ? d : 0)" if arithmetic.promotion else "+= left * right" }}, for 64 rows, the first COLUMNS columns and a depth of MMA_K.
{% set signature = "(Register (&d)[MMA_REGISTERS], " ~ ("const u32 (&left)[4]" if left_in_registers else "u64 left") ~ ", u64 right" ~ (", bool add)" if arithmetic.promotion else ")") %}
template <int COLUMNS>
DEVICE void mma{{ signature }};
{% for asm in family.asm_operands(design, tiling) %}
{% set left = "%" ~ asm.left | join(", %") %}

template <>
DEVICE void mma<{{ asm.columns }}>{{ signature }} {
  asm volatile(
{% if arithmetic.promotion %}
      "{ .reg .pred add; setp.ne.u32 add, %{{ asm.add }}, 0;"
{% endif %}
      "wgmma.mma_async.sync.aligned.m64n{{ asm.columns }}k{{ arithmetic.depth }}.{{ sum_type }}.{{ operand_types }} {"
{% for line in asm.sums | batch(18) %}
      "  %{{ line | join(", %") }}{{ "" if loop.last else "," }}"
{% endfor %}
      "}, {{ "{%s}" % left if left_in_registers else left }}, %{{ asm.right }}, {{ "add" if arithmetic.promotion else 1 }}{{ ", 1, 1" if arithmetic.unit != "int8" }}
      {%- for k_major in design.k_major[1 if left_in_registers else 0:] if family.transposes(arithmetic.size) %}, {{ 0 if k_major else 1 }}{% endfor %};{{ " }" if arithmetic.promotion }}"
{% for line in asm.sums | batch(8) %}
      {{ ":" if loop.first else " " }} {% for index in line %}"+{{ register }}"(d[{{ index }}]){{ "" if loop.last else ", " }}{% endfor %}{{ "" if loop.last else "," }}
{% endfor %}
      : {{ '"r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3])' if left_in_registers else '"l"(left)' }}, "l"(right){{ ', "r"(u32(add))' if arithmetic.promotion }});
}
{% endfor %}
