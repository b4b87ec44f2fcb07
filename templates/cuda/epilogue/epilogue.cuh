{# The offset of an operand's first element for a work item. The half for `up` follows that for `gate`. #}
{% macro start(input) -%}
{{ ["work.batch * args.batch_stride_of_" ~ input.name if input.batched,
    "args.%s * args.step_of_%s" % ("rows" if design.swap_ab else "columns", input.name) if input.is_up] | select | join(" + ") or 0 }}
{%- endmacro %}
{# Its strides from one of the MMA's rows to the next, and from one of its columns. #}
{% macro steps(input) -%}
{% set ld, step = "args.ld_of_" ~ input.name, "args.step_of_" ~ input.name %}
{{ design.oriented({"row": (step, 0), "matrix": (ld, step) if design.layout.out == "row" else (step, ld)}.get(input.kind, (0, step))) | join(", ") }}
{%- endmacro %}
{% set block_step = plan.block_tables | map(attribute="step") | min if plan.block_tables %}
{# Applies the formula to one microtile, and calls its caller for each `results`. The first `known` tables are written. #}
{% macro evaluate(known) %}
{% for vector in vectors %}
const auto {{ vector.key }} = reader_{{ vector.key }}.read(fragment, column);
{% endfor %}
{% for matrix in matrices %}
const auto of_{{ matrix.name }} = reader_of_{{ matrix.name }}.read(in_slot(subtile), microtile * MICROTILE_COLUMNS);
{% endfor %}
{% for array in epilogue.routed("direct") %}
const auto {{ array.key }} = read_microtile(
    args, args.data_of_{{ array.name }}, {{ start(array) }}, {{ steps(array) }},
    work.row + warp.out_row(fragment), work.column + warp.out_column() + column);
{% endfor %}
{% if plan.block_tables and not design.swap_ab %}
const bool starts_block = column % {{ block_step }} == 0;
{% endif %}
#pragma unroll
for (int i = 0; i < MICROTILE_VALUES; ++i) {
  const int own = column / MICROTILE_COLUMNS * MICROTILE_VALUES + i;
{% if design.epilogue.position_lines or design.epilogue.blocks %}
  [[maybe_unused]] const int {{ design.oriented("mn")[0] }} = work.row + warp.out_row(fragment) + microtile_row(i);
  [[maybe_unused]] const int {{ design.oriented("mn")[1] }} = work.column + warp.out_column() + column + microtile_column(i);
{% endif %}
{% set arguments %}
acc.fragments[fragment][own]
{%- if gated %};acc.fragments{{ "[fragment + OUT_FRAGMENTS][own]" if design.swap_ab else "[fragment][own + FRAGMENT_VALUES / 2]" }}{% endif %}
{%- for input in epilogue.inputs %};{{ "args.value_" ~ input.key if input.route == "scalar" else input.key ~ ".values[i]" }}{% endfor %}
{{- ";m;n" if design.epilogue.position_lines }}
{%- for table in plan.block_tables %};{{ "Table%d::read(warp, fragment, column, i)" % table.reduction.number if loop.index0 < known else 0 }}{% endfor %}
{{- ";shared_by[%s];%s" % (("i % MICROTILE_WIDE", "i < MICROTILE_WIDE") if design.swap_ab else ("i / MICROTILE_WIDE", "starts_block && i % MICROTILE_WIDE == 0")) if plan.block_tables }}
{{- ";kept[fragment][own];" ~ ("false" if known else "true") if epilogue.kept_line }}
{% endset %}
  const auto results = formula({{ arguments.strip().split(";") | listed(6, 84) | trim }});
{{ caller() }}}
{%- endmacro %}
{% set outputs, further = epilogue.outputs, epilogue.outputs[1:] %}
{% set whole = epilogue.reductions | selectattr("extent.is_whole") | list %}
{% set block_outputs = epilogue.results | selectattr("extent.block") | list %}
{% include "cuda/epilogue/formula.cuh" %}

// Applies the formula to a warp's sums, one subtile at a time, and hands the results to the Writer.
class Epilogue {
  const Arguments& args;
  const Warp warp;
{% if outputs %}
  Writer writer;
{% endif %}
{% for vector in vectors %}
  {{ vector.reader }}<{{ vector.dtype }}> reader_{{ vector.key }};
{% endfor %}
{% for matrix in matrices %}
  PerElement<{{ matrix.dtype }}, STAGING_OF_{{ matrix.name }}> reader_of_{{ matrix.name }};
{% endfor %}
{% for each in whole %}
  Partials<{{ reducer(each) }}, {{ {"row": design.oriented(("EACH_ROW", "EACH_COLUMN"))[0], "column": design.oriented(("EACH_ROW", "EACH_COLUMN"))[1]}.get(each.extent.kind, "ONE_VALUE") }}> partials_{{ each.number }};
{% endfor %}
{% for table in plan.block_tables %}
  using Table{{ table.reduction.number }} = BlockTable<{{ reducer(table.reduction) }}, {{ table.reduction.extent.block }}, {{ table.part }}, {{ table.parts }}, {{ table.height }}, {{ table.name }}>;
{% endfor %}
{% if plan.block_tables %}
  BlockValues shared_by[{{ "MICROTILE_WIDE" if design.swap_ab else "MICROTILE_HIGH" }}];  // for each of this thread's rows of A in a microtile
{% endif %}
{% if epilogue.kept_line %}
  Value kept[OUT_FRAGMENTS][FRAGMENT_VALUES];  // {{ epilogue.kept_line }}, which after the first pass takes the sums' registers
{% endif %}
{% if matrices %}
  u32 parities = 0;  // a bit for each input buffer
{% endif %}
{% if registers.held_subtiles %}
  Packed<Output> held[HELD_SUBTILES];
  Work held_work;
  int next_held = SUBTILES;
{% endif %}

  DEVICE u32 in_slot(int subtile) const { return warp.index * IN_BUFFERS + subtile % IN_BUFFERS; }

  // Asks TMA for a subtile of each per-element operand. One lane runs this.
  DEVICE void request(const Work& work, int subtile) const {
    const Corner corner(work, warp, subtile);
    u32 bytes = 0;
{% for matrix in matrices %}
    if (args.has_{{ matrix.name }}) {
      reader_of_{{ matrix.name }}.load(args.map_of_{{ matrix.name }}, work.batch * args.batched_{{ matrix.name }}, corner, in_slot(subtile));
      bytes += reader_of_{{ matrix.name }}.BYTES;
    }
{% endfor %}
    ptx::arrive_expecting(barrier(IN_BARRIERS, in_slot(subtile)), bytes);
  }

  DEVICE bool is_result(const Work& work, int fragment, int m, int n) const {
    const int m_end = {{ "work.end" if design.cuts_rows else "args.columns" if design.swap_ab else "args.rows" }}, n_end = args.{{ "rows" if design.swap_ab else "columns" }};
    return warp.out_row(fragment) < OUT_ROWS && m < m_end && n < n_end{{ " && %s - work.column < work.width" % design.oriented("mn")[1] if tiling.scheduler == "balanced" }};
  }

  // Each reduction over blocks takes a pass of its own, before anything that uses its result.
  DEVICE void reduce_blocks(const Sums& acc, const Work& work) {
    sync_block_tables(warp);  // so that no warp still reads the last tile's
{% for table in plan.block_tables %}
{% set Table, known = "Table%d" % table.reduction.number, loop.index0 %}
#pragma unroll
    for (int fragment = 0; fragment < OUT_FRAGMENTS; ++fragment)
#pragma unroll
      for (int first = 0; first < OUT_WARP_COLUMNS; first += {{ Table }}::RUN) {
        {{ Table }}::Terms terms{};
#pragma unroll
        for (int microtile = 0; microtile < {{ Table }}::RUN / MICROTILE_COLUMNS; ++microtile) {
          const int column = first + microtile * MICROTILE_COLUMNS;
          if (column >= OUT_WARP_COLUMNS) break;
{% filter nested(10) %}
{% call evaluate(known) %}
  terms[microtile].values[i] = results.term_{{ table.reduction.number }};
{% endcall %}
{% endfilter %}

        }
        {{ Table }}::write(args, terms, work, warp, fragment, first);
      }
    sync_block_tables(warp);
{% endfor %}
{% if block_outputs %}

    // The thread that has a block's first element stores the block's results.
#pragma unroll
    for (int fragment = 0; fragment < OUT_FRAGMENTS; ++fragment)
#pragma unroll
      for (int column = 0; column < OUT_WARP_COLUMNS; column += {{ "MICROTILE_COLUMNS" if design.swap_ab else block_step }}) {
{% filter nested(8) %}
{% call evaluate(plan.block_tables | length) %}
  if ({{ "i >= MICROTILE_WIDE" if design.swap_ab else "i % MICROTILE_WIDE" }} || !is_result(work, fragment, m, n)) continue;
{% for output in block_outputs %}
  if (n % {{ output.extent.block }} == 0)
    store_result(args.{{ output.pointer }} + work.batch * args.{{ output.prefix }}_batch_stride + m * args.{{ output.prefix }}_ld +
                     n / {{ output.extent.block }} * args.{{ output.prefix }}_step, results.of_{{ output.name }});
{% endfor %}
{% endcall %}
{% endfilter %}

      }
{% endif %}
  }

  DEVICE void compute(const Sums& acc, const Work& work, int subtile{{ ", Packed<Output>& packed" if outputs }}) {
    const int fragment = subtile_fragment(subtile);
{% for each in whole %}
    decltype(partials_{{ each.number }})::Terms terms_{{ each.number }}{};
{% endfor %}
{% for output in further %}
    Packed<{{ output.dtype }}> packed_{{ output.name }};
{% endfor %}
{% if matrices %}
    ptx::wait(barrier(IN_BARRIERS, in_slot(subtile)), parities >> subtile % IN_BUFFERS & 1);
    parities ^= 1u << subtile % IN_BUFFERS;
{% endif %}
#pragma unroll
    for (int microtile = 0; microtile < subtile_width(subtile) / MICROTILE_COLUMNS; ++microtile) {
      const int column = subtile_column(subtile) + microtile * MICROTILE_COLUMNS;
{% for output in outputs %}
      Microtile<{{ formula.stored[output.name][0] }}> result_{{ output.name }};
{% endfor %}
{% filter nested(6) %}
{% call evaluate(plan.block_tables | length) %}
{% for output in outputs %}
  result_{{ output.name }}.values[i] = results{{ ".of_" ~ output.name if not is_plain }};
{% endfor %}
{% for each in whole %}
  terms_{{ each.number }}[microtile].values[i] = results.term_{{ each.number }};
{% endfor %}
{% endcall %}
{% endfilter %}

{% for output in outputs %}
      packed{{ "" if loop.first else "_" ~ output.name }}.set(microtile, result_{{ output.name }});
{% endfor %}
    }
{% for each in whole %}
    partials_{{ each.number }}.add(args, args.partials_{{ each.number }}, terms_{{ each.number }}, work, warp, subtile);
{% endfor %}
{% if matrices %}
    if (subtile + IN_BUFFERS < SUBTILES) {
      ptx::fence_async();
      ptx::sync_warp();
      if (ptx::elect()) request(work, subtile + IN_BUFFERS);
    }
{% endif %}
{% for output in further %}
    writer.store<Destination_{{ output.name }}>(args, packed_{{ output.name }}, work, warp, subtile);
{% endfor %}
  }

  // Registers cannot be indexed at run time, and the optimizer would turn a loop over them into just that.
  template <int I>
  DEVICE void write_held(Buffer<Output> buffer) const {
    constexpr int subtile = SUBTILES - HELD_SUBTILES + I;
    if (subtile == SUBTILES - 1 || next_held == subtile) held[I].write(buffer, subtile_width(subtile));
    else if constexpr (subtile < SUBTILES - 1) write_held<I + 1>(buffer);
  }

 public:
  DEVICE Epilogue(const Arguments& args, Warp warp) : args(args), warp(warp) {}

  // Starts to fetch the operands of a tile that this warp will finish.
  DEVICE void fetch_operands(const Work& work) {
{% for vector in vectors %}
    reader_{{ vector.key }}.load(args, work, warp, args.data_of_{{ vector.name }}, {{ start(vector) }}, {{ 0 if vector.kind == "single" else "args.step_of_" ~ vector.name }});
{% endfor %}
{% if matrices %}
    ptx::fence_async();
    ptx::sync_warp();
    if (ptx::elect()) {
#pragma unroll 1
      for (int subtile = 0; subtile < IN_BUFFERS; ++subtile) request(work, subtile);
    }
    ptx::sync_warp();
{% endif %}
  }

  // Asks L2 for the subtiles of per-element operands that have no buffer yet.
  DEVICE void prefetch_operands(const Work& work) const {
    if (ptx::elect()) {
#pragma unroll 1
      for (int subtile = IN_BUFFERS; subtile < SUBTILES; ++subtile) {
        const Corner corner(work, warp, subtile);
{% for matrix in matrices %}
        if (args.has_{{ matrix.name }})
          ptx::tma_prefetch(args.map_of_{{ matrix.name }}, corner.x, corner.y, work.batch * args.batched_{{ matrix.name }});
{% endfor %}
      }
    }
    ptx::sync_warp();
  }

  DEVICE void finish(const Sums& acc, const Work& work) {
{% if plan.block_tables %}
    reduce_blocks(acc, work);
{% endif %}
#pragma unroll
    for (int subtile = 0; subtile < SUBTILES{{ " - HELD_SUBTILES" if registers.held_subtiles }}; ++subtile) {
{% if outputs %}
      Packed<Output> packed;
      compute(acc, work, subtile, packed);
      writer.store<Destination_{{ outputs[0].name }}>(args, packed, work, warp, subtile);
{% else %}
      compute(acc, work, subtile);
{% endif %}
    }
{% if registers.held_subtiles %}
    next_held = SUBTILES - HELD_SUBTILES;
    held_work = work;
#pragma unroll
    for (int i = 0; i < HELD_SUBTILES; ++i) compute(acc, work, SUBTILES - HELD_SUBTILES + i, held[i]);
{% endif %}
  }

  // Stores one subtile of the previous tile. Returns false if none is left.
  DEVICE bool store_held() {
    if (next_held == SUBTILES) return false;
    const auto buffer = writer.acquire<Output>(warp);
    write_held<0>(buffer);
    writer.send<Destination_{{ outputs[0].name if outputs }}>(args, buffer, held_work, warp, next_held++);
    return true;
  }

  DEVICE void flush() {
    while (store_held()) {}
#pragma unroll
    for (int i = 0; i < HELD_SUBTILES; ++i) held[i] = Packed<Output>{};  // so the compiler knows that these are free
  }

  DEVICE void drain() {
{% if registers.held_subtiles %}
    flush();
{% endif %}
{% if outputs %}
    writer.drain();
{% endif %}
  }
};
