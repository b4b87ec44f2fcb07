{# In a group, every `m_rows` rows of A make one part, or as many as `m_times` multiplies that by. #}
{% set m_rows, m_times = ("OUT_WARP_COLUMNS", "") if design.swap_ab else ("OUT_ROWS", " * %d" % tiling.out_warps_down) %}
constexpr int FINISH_THREADS = {{ plan.finishers[0].threads }};

// Combines `parts` states that lie `stride` apart. A block has `width` results side by side, a power of two so that no
// thread must divide. The `depth` threads of a result share its states, and the first of them gets it.
template <typename Reducer>
DEVICE auto combine_parts(const void* array, i64 first, i64 stride, i64 parts, u32 width_bits) {
  using State = typename Reducer::State;
  const u32 thread = ptx::thread_index(), width = 1 << width_bits;
  const int depth = FINISH_THREADS >> width_bits, start = thread >> width_bits;
  const State* next = static_cast<const State*>(array) + first + start * stride;
  State state = Reducer::identity();
  constexpr int IN_FLIGHT = 64 / sizeof(State);  // loads that a thread issues before it waits for any
#pragma unroll 1
  for (i64 left = parts - start; left > 0; left -= IN_FLIGHT * depth) {
    const int count = left < IN_FLIGHT * depth ? (int(left) - 1) * width / FINISH_THREADS + 1 : IN_FLIGHT;
    State loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i, next += depth * stride)
      loaded[i] = i < count ? ptx::load_global(next) : Reducer::identity();
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) state = Reducer::combine(state, loaded[i]);
  }
  for (u32 half = FINISH_THREADS / 2; half >= width; half /= 2) {
    ptx::store_shared(shared(thread * sizeof(State)), state);
    ptx::sync_block();
    if (thread < half) state = Reducer::combine(state, ptx::load_shared<State>(shared((thread + half) * sizeof(State))));
    ptx::sync_block();
  }
  return Reducer::result(state);
}
{% if design.cuts_rows %}

// Returns the group of a row, or the last if it has none. A whole warp runs this.
DEVICE int group_of(const Offsets& offsets, int row) {
  int group = offsets.count - 1;
  for (Window window(0, 0); window.first + 32 < offsets.count;) {
    const int least = ptx::shuffle(window.end, 31);
    window.advance(offsets.at(window.group() + 32));
    const int most = ptx::shuffle(window.end, 31);
    const bool is_within = row >= least && row < most;
    if (ptx::count_lanes(is_within) == 0) continue;
    int passed = 0;
#pragma unroll
    for (int step = 16; step; step /= 2) passed += ptx::shuffle(window.end, passed + step - 1) <= row ? step : 0;
    if (is_within) group = window.first + passed;
    if (ptx::count_lanes(row >= most) == 0) break;
  }
  return group;
}
{% endif %}
{% for finisher in plan.finishers %}
{% set index = {"row": "m", "column": "n"}.get(finisher.kind, "index") %}
{% set member = "group" if design.cuts_rows and finisher.kind == "row" else "batch" %}

extern "C" __global__ void __launch_bounds__(FINISH_THREADS) {{ finisher.symbol }}(
{{ parameter_list(finisher.parameters) }}) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
{% if design.cuts_rows %}
  const Offsets all{offsets, offsets_step, groups, rows_of_a};
{% if finisher.kind == "row" %}
  const int end = all.start_of(groups);
{% endif %}
{% endif %}
  const u32 width = 1 << width_bits, across = ((count - 1) >> width_bits) + 1;
  for (u64 block = ptx::block_index(); block < u64(across) * batches; block += ptx::block_count()) {
    const int batch = batches > 1 ? block / across : 0;
    const int {{ index }} = (block - u64(batch) * across) * width + (ptx::thread_index() & (width - 1));
{% if finisher.kind == "row" %}
{% if design.cuts_rows and finisher.inputs | selectattr("batched") | list %}
    const int group = group_of(all, m);
{% endif %}
    const bool inside = m < {{ "end" if design.cuts_rows else "count" }};
    const i64 first = i64(batch) * n_parts * count + m, parts = inside ? n_parts : 0;
{% else %}
{% if design.cuts_rows %}
    const int start = all.start_of(batch), end = larger(all.at(batch), start);
    const i64 m_first = (start / {{ m_rows }} + i64(batch)){{ m_times }};
    const i64 m_count = (end - start + {{ m_rows }} - 1) / {{ m_rows }}{{ m_times }};
{% else %}
    const i64 m_first = i64(batch) * m_parts, m_count = m_parts;
{% endif %}
    const bool inside = {{ index }} < count;
{% if finisher.kind == "column" %}
    const i64 first = m_first * count + n, parts = inside ? m_count : 0;
{% else %}
    const i64 first = m_first * n_parts, parts = inside ? m_count * n_parts : 0;
{% endif %}
{% endif %}
{% for each in finisher.reductions %}
    const auto reduced_{{ each.number }} = combine_parts<{{ reducer(each) }}>(partials_{{ each.number }}, first, count, parts, width_bits);
{% endfor %}
    if (!inside || ptx::thread_index() >= width) continue;

{% for input in finisher.inputs %}
    const {{ parameter("in_" ~ input.name) }} = {{ read_element(input, member) }};
{% endfor %}
{% for line in finisher.lines %}
    {{ definition(line.name) }}
{% endfor %}
{% for output in finisher.outputs %}
    store_result({{ output.pointer }} + batch * {{ output.prefix }}_batch_stride + {{ index }} * {{ output.prefix }}_step, {{ formula.stored[output.name][1] }});
{% endfor %}
  }
}
{% endfor %}
