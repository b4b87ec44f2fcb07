{% set consume = "consume<Scheduler, Pipeline, Accumulator, Epilogue>(args, Warp{warp})" %}
{# A gather takes all of the producer's warps. Other loaders take its first warp, or one thread of that. #}
{% macro run_producer() -%}
{% if not design.gather %}if (warp == CONSUMER_WARPS{{ " && ptx::elect()" if not design.loading_warps }}) {% endif %}produce<Loader>(args);
{%- endmacro %}
{% macro run_spare_warps() -%}
{% if spare.warps > 1 %}if (warp > CONSUMER_WARPS) {{ spare.function }}(args, warp - CONSUMER_WARPS - 1);
{%- else %}if (warp == CONSUMER_WARPS + 1) {{ spare.function }}(args, 0);
{%- endif %}
{%- endmacro %}
{% macro wait_for_stage() %}
{% if plan.fetches_scales %}
acc.scales.advance();  // before the wait, or ptxas would sink the loads to the end of the block
{% endif %}
pipeline.wait(stage);
{% if plan.stages_scales %}
acc.next_scales.read(stage, warp);
{% endif %}
{% endmacro %}
// These parts are defined further down. The roles are templates over them only so that the roles can come first.
class Scheduler;    // hands out tiles
{% if design.loader == "tma" %}
class Loader;       // fills the stages
{% endif %}
class Pipeline;     // waits for a stage, and releases it
class Accumulator;  // multiplies a stage into registers
class Epilogue;     // applies the formula, and stores the results
{% if tiling.reduction and (vectors or matrices) %}
DEVICE bool will_finish(const Arguments& args, const Work& work, Warp warp);
{% endif %}
{% if tiling.reduction == "cluster" and design.has_producer %}
DEVICE void attend_combine();
{% endif %}

{% if design.loader == "tma" %}
template <class Loader>
DEVICE void take_roles(const Arguments& args);
{% endif %}
{% if design.has_producer %}
template <class Loader>
DEVICE void produce(const Arguments& args);
{% endif %}
{% if spare %}
DEVICE void {{ spare.function }}(const Arguments& args, u32 warp);
{% endif %}
template <class Scheduler, class Pipeline, class Accumulator, class Epilogue>
DEVICE void consume(const Arguments& args, Warp warp);

extern "C" __global__ void __launch_bounds__(THREADS, {{ registers.blocks }}) {{ plan.symbol }}(
{{ parameter_list(plan.parameters) }}) {
  const Arguments args{
{% call comma_separated(6) %}
{% for each in plan.parameters %}
{{ "&" if each.parameter.type == "tensor_map" }}{{ each.parameter.name }}
{% endfor %}
{% endcall %}};
{% if design.loader == "tma" %}
  take_roles<Loader>(args);
}

// Sets up the block while the previous kernel ends, and then gives each warp its role.
template <class Loader>
DEVICE void take_roles(const Arguments& args) {
{% endif %}
  const u32 warp = ptx::shuffle(ptx::thread_index() / 32, 0);  // so that the compiler knows it to be uniform
{% if design.loader == "tma" %}

  if (warp == 0 && ptx::elect()) init_barriers();
  ptx::{{ "cluster_arrive_relaxed" if tiling.multicast else "sync_block" }}();
  if (warp == 1 && ptx::elect()) Loader().prefetch(args);
  ptx::sync_warp();
{% if tiling.multicast %}
  ptx::cluster_wait();
{% endif %}

{% endif %}
{% if design.has_producer %}
  if (warp >= CONSUMER_WARPS) {
{% if registers.producer %}
    ptx::shrink_registers<PRODUCER_REGISTERS>();
{% endif %}
{% if not spare %}
    {{ run_producer() }}
{% elif spare.is_tested_first %}
    // These come first, or ptxas would take them to diverge.
    {{ run_spare_warps() }}
    else {{ run_producer() }}
{% else %}
    {{ run_producer() }}
    else {{ run_spare_warps() }}
{% endif %}
{% if tiling.reduction == "cluster" %}
    ptx::sync_warp();
    attend_combine();
{% endif %}
  } else {
{% if registers.producer %}
    ptx::grow_registers<CONSUMER_REGISTERS>();
{% endif %}
    {{ consume }};
  }
{% else %}
  {{ consume }};
{% endif %}
{% if tiling.reduction == "cluster" %}
  ptx::cluster_wait();  // peers read this block's shared memory
{% endif %}
}
{% if design.has_producer %}

// {{ "The producer" if design.loading_warps else "One thread" }} keeps the ring full, from the block's first tile to its last.
template <class Loader>
DEVICE void produce(const Arguments& args) {
  Loader loader;
{% if not design.grouped %}
  loader.find_block(args);
{% endif %}
  ptx::wait_for_previous_kernel();
  while (loader.template load</*WHOLE_TILE=*/{{ registers.loads_whole_tiles | lower }}>(args)) {}
{% if tiling.multicast %}
  loader.await_peers();
{% endif %}
{% if design.gather %}
  ptx::commit_copies();
  ptx::wait_for_copies<0>();  // a thread must outlive its copies
{% endif %}
}
{% endif %}

// A warp multiplies its share of each tile, one K block at a time, and then finishes it without the other warps.
template <class Scheduler, class Pipeline, class Accumulator, class Epilogue>
DEVICE void consume(const Arguments& args, Warp warp) {
  Scheduler scheduler;
  Stage stage;
  Epilogue epilogue(args, warp);
{% if tiling.teams > 1 %}
  OrderBarrier order(warp.index / TILE_WARPS);
{% endif %}
{% if design.stores_by_tma and epilogue.outputs %}
{% set output = epilogue.outputs[0] %}
  if (args.{{ output.prefix }}_aligned && warp.index == 0 && lane() == 0) ptx::prefetch_map(args.{{ output.prefix }}_map);
{% endif %}
  ptx::wait_for_previous_kernel();
  Pipeline pipeline(args, warp.index);

{% if design.cuts_rows and not design.has_dispatcher %}
  // With the search in the loop's condition, ptxas takes the warp to diverge, and may serialize its MMAs.
  scheduler.search(args);
  for (Work work; scheduler.take(args, work); scheduler.search(args)) {
{% else %}
  for (Work work; scheduler.next(args, work);) {
{% endif %}
{% if tiling.teams > 1 %}
    if (!order.next_is_mine()) {
      stage.skip(work.blocks);
      continue;
    }
{% endif %}
{% if (vectors or matrices) and tiling.reduction %}
    const bool certain = will_finish(args, work, warp);
    if (certain) epilogue.fetch_operands(work);
{% elif vectors or matrices %}
    epilogue.fetch_operands(work);
{% endif %}
    Accumulator acc{{ "({args, work, warp})" if plan.fetches_scales else "(args)" if design.lanes_share_k }};
{% if weight and weight.scales_sums %}
    const typename Accumulator::SumScales sum_scales(args, work, warp);
{% endif %}
{% if tiling.teams > 1 %}
    order.wait();
{% endif %}
{% if main_loop.looks_ahead %}
    if (work.blocks > 0) {
      {{ wait_for_stage() | trim | indent(6) }}
{% if not family.is_asynchronous %}
      acc.start(stage, warp);
{% endif %}
    }
{% endif %}

#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block, stage.advance()) {
{% if not main_loop.looks_ahead %}
      {{ wait_for_stage() | trim | indent(6) }}
{% endif %}
      acc.multiply(pipeline, stage, warp, work, block);  // and release {{ "the previous stage" if main_loop.releases_previous else "the stage" }}
{% if plan.operand_lead %}
      if ({{ "certain && " if tiling.reduction }}block == larger(work.blocks - OPERAND_LEAD, 0)) epilogue.prefetch_operands(work);
{% endif %}
{% if registers.held_subtiles %}
      epilogue.store_held();  // one subtile of the previous tile, while the tensor cores are busy
{% endif %}
    }
{% if tiling.teams > 1 %}
    order.arrive();
{% endif %}
{% if registers.held_subtiles %}
    epilogue.flush();
{% endif %}
    acc.finish(pipeline, work);
{% if weight and weight.scales_sums %}
    sum_scales.apply(acc);
{% endif %}

{% if tiling.reduction %}
    if (combine(args, acc, work, warp)) {
{% if (vectors or matrices) and tiling.reduction == "workspace" %}
      if (!certain) epilogue.fetch_operands(work);
{% endif %}
      epilogue.finish(acc, work);
    }
{% else %}
    epilogue.finish(acc, work);
{% endif %}
  }
  epilogue.drain();
  pipeline.close();
}
