{% for function in formula.functions.values() %}
DEVICE {{ function.type }} op_{{ function.name }}({{ function.type }} {{ function.parameters | join(", %s " % function.type) }}) {
{%- if "\n" in function.body %}

  return {{ function.body | indent(2) }};
}
{% else %} return {{ function.body }}; }
{% endif %}
{% if loop.last %}

{% endif %}
{% endfor %}
{% set stored = design.epilogue.outputs | rejectattr("extent.is_whole") | map(attribute="name") | list %}
{% if not formula.is_plain %}
// For one element, these are the outputs' values{{ " and the terms that the reductions fold" if epilogue.reductions }}.
struct Results {
{% for name in stored %}
  {{ formula.stored[name][0] }} of_{{ name }};
{% endfor %}
{% for each in epilogue.reductions %}
  {{ each.term }} term_{{ each.number }};
{% endfor %}
};

{% endif %}
{% if plan.block_tables %}
// A thread computes these at its first element of each block.
struct BlockValues {
{% for line in design.epilogue.lines if line.extent.block %}
  {{ result_type(line.name) }} of_{{ line.name }};
{% endfor %}
};

{% endif %}
{% set parameters %}
{% call comma_separated(4, 96) %}
{% if gated %}
{{ parameter("gate") }}
{{ parameter("up") }}
{% else %}
{{ parameter("acc") }}
{% endif %}
{% for input in epilogue.inputs %}
{{ parameter(("up_in_" if input.is_up else "in_") ~ input.name) }}
{% endfor %}
{% if design.epilogue.position_lines %}
int m
int n
{% endif %}
{% for table in plan.block_tables %}
{{ "int" if table.reduction.gives_index else table.reduction.term }} reduced_{{ table.reduction.number }}
{% endfor %}
{% if plan.block_tables %}
BlockValues& block
bool starts_block
{% endif %}
{% if epilogue.kept_line %}
Value& kept
bool is_first_pass
{% endif %}
{% endcall %}
{% endset %}
DEVICE {{ "Value" if formula.is_plain else "Results" }} formula({{ parameters | trim }}) {
{% if formula.is_plain %}
  return {{ formula.texts["out"] }};
{% else %}
{% for line in design.epilogue.lines if not line.extent.is_whole %}
{% set holder, is_new = ("block.of_" ~ line.name, "starts_block") if line.extent.block else ("kept", "is_first_pass") %}
{% if line.extent.block or line.name == epilogue.kept_line %}
  if ({{ is_new }}) {{ holder }} = {{ formula.texts[line.name] }};
  const {{ result_type(line.name) }} result_{{ line.name }} = {{ holder }};
{% else %}
  {{ definition(line.name) }}
{% endif %}
{% endfor %}
  return {
{% for name in stored %}
      {{ formula.stored[name][1] }},
{% endfor %}
{% for term in formula.terms.values() %}
      {{ term }},
{% endfor %}
  };
{% endif %}
}
