{# These are members of the class Epilogue, which reduces blocks in passes of their own. #}
  DEVICE bool is_result(const Work& work, int fragment, int m, int n) const {
    const int m_end = {{ m_end() }}, n_end = {{ n_end() }};
    return warp.out_row(fragment) < OUT_ROWS && m < m_end && n < n_end{{ " && %s - work.column < work.width" % design.oriented("mn")[1] if tiling.scheduler == "balanced" }};
  }

  // Each reduction over blocks takes a pass of its own, before anything that uses its result.
  DEVICE void reduce_blocks(const Sums& acc, const Work& work) {
    sync_block_tables(warp);  // so that no warp still reads the last tile's
{% for table in plan.block_tables %}
{% set Table, earlier = "Table%d" % table.reduction.number, plan.block_tables[:loop.index0] %}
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
{% call evaluate(earlier) %}
  terms[microtile].values[i] = results.term_{{ table.reduction.number }};
{% endcall %}
{% endfilter %}

        }
        {{ Table }}::write(args, terms, work, warp, fragment, first);
      }
    sync_block_tables(warp);
{% endfor %}
{% if epilogue.block_results %}

    // The thread that has a block's first element stores the block's results.
#pragma unroll
    for (int fragment = 0; fragment < OUT_FRAGMENTS; ++fragment)
#pragma unroll
      for (int column = 0; column < OUT_WARP_COLUMNS; column += {{ "MICROTILE_COLUMNS" if design.swap_ab else plan.block_step }}) {
{% filter nested(8) %}
{% call evaluate(plan.block_tables) %}
  if ({{ "i >= MICROTILE_WIDE" if design.swap_ab else "i % MICROTILE_WIDE" }} || !is_result(work, fragment, m, n)) continue;
{% for output in epilogue.block_results %}
  if (n % {{ output.extent.block }} == 0)
    store_result(args.{{ output.pointer }} + work.batch * args.{{ output.prefix }}_batch_stride + m * args.{{ output.prefix }}_ld +
                     n / {{ output.extent.block }} * args.{{ output.prefix }}_step, results.of_{{ output.name }});
{% endfor %}
{% endcall %}
{% endfilter %}

      }
{% endif %}
  }
