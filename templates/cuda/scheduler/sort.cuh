constexpr int SORT_THREADS = {{ plan.sorter.threads }}, SORT_RUN = {{ plan.sorter.run }};

// Lists each run of SORT_RUN groups by falling length. A warp takes one group, and counts those that come before it.
extern "C" __global__ void __launch_bounds__(SORT_THREADS) {{ plan.sorter.symbol }}(
{{ parameter_list(plan.sorter.parameters) }}) {
  constexpr int WARPS = SORT_THREADS / 32;
  const Offsets all{offsets, offsets_step, groups, depth};
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (u32 own = ptx::block_index() * WARPS + ptx::thread_index() / 32; own < u32(groups); own += ptx::block_count() * WARPS) {
    const int group = own, offset = all.at(group), start = all.start_of(group), length = larger(offset, start) - start;
    const int first = group - group % SORT_RUN, last = smaller(first + SORT_RUN, groups);
    int place = first;
    for (Window window(first, first ? all.start_of(first) : 0); window.first + 32 < last;) {
      window.advance(all.at(window.group() + 32));
      const int other = window.end - window.start;
      place += ptx::count_lanes(other > length || (other == length && window.group() < group));
    }
    if (lane() == 0) ptx::store_global(spans + place, Span{group, start, length});
  }
}
