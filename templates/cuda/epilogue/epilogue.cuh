{% from "cuda/epilogue/evaluation.cuh.j2" import start, evaluate with context %}
{% set outputs, further, whole = epilogue.outputs, epilogue.outputs[1:], epilogue.whole_reductions %}
{% set each_m, each_n = design.oriented(("EACH_ROW", "EACH_COLUMN")) %}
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
  Partials<{{ reducer(each) }}, {{ {"row": each_m, "column": each_n, "single": "ONE_VALUE"}[each.extent.kind] }}> partials_{{ each.number }};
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

{% if plan.block_tables %}
{% include "cuda/epilogue/block_passes.cuh" %}

{% endif %}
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
{% call evaluate(plan.block_tables) %}
{% for output in outputs %}
  result_{{ output.name }}.values[i] = results{{ ".of_" ~ output.name if not formula.is_plain }};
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
