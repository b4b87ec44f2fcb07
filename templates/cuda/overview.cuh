{% macro row(first, text) %}//   {{ "%-14s" % first }}{{ text }}{% endmacro %}
{% macro warps(first, count) %}{{ "warps %d-%d" % (first, first + count - 1) if count > 1 else "warp %d" % first }}{% endmacro %}
// The kernel computes Left * Right, which is {{ "B' * A', the transposed product" if design.swap_ab else "A * B" }}. Rows and columns are that product's.
// A block multiplies one {{ tiling.rows }} x {{ tiling.columns }} tile at a time, in K blocks of {{ design.tile[2] }}. Its warps have these roles:
//
{% for team in range(tiling.teams) %}
{{ row(warps(tiling.tile_warps * team, tiling.tile_warps), "consume %s: " % ("every other tile" if tiling.teams > 1 else "the stages")) }}they {{ "decode Left, " if weight }}multiply with {{ family.name }}, and then run the epilogue
{% endfor %}
{% if design.has_producer and design.gather %}
{{ row(warps(tiling.consumer_warps, design.loading_warps), "produce: they gather %s into the stages, and one of their threads loads %s by TMA" % (("Left", "Right") if design.gathers[0] else ("Right", "Left"))) }}
{% elif design.has_producer %}
{{ row(warps(tiling.consumer_warps, 1), "produces: one of its threads fills the stages by TMA") }}
{% if design.transposing_warps %}
{{ row(warps(tiling.consumer_warps + 1, design.transposing_warps), "transpose what TMA has stored along K, within its stage") }}
{% endif %}
{% if design.has_dispatcher %}
{{ row(warps(tiling.consumer_warps + 1, 1), "dispatches: it finds each tile's group, and tells the other warps") }}
{% endif %}
{% if memory.scales %}
{{ row(warps(tiling.consumer_warps + 1, 1), "copies the block scales into the stages") }}
{% endif %}
{% elif design.loader == "tma" %}
{{ row("warp 0", "also fills the stages by TMA, from one of its threads") }}
{% else %}
{{ row("every warp", "also copies its share of each stage from global memory") }}
{% endif %}
//
// Its {{ plan.shared_bytes }} bytes of shared memory are laid out at these offsets:
//
{{ row(memory.rings[0], "the ring of Left: %d x %d bytes" % (design.stages, memory.left.bytes)) }}
{{ row(memory.rings[1], "the ring of Right: %d x %d bytes" % (design.stages, memory.right.bytes)) }}
{% set regions = {
  "OUT_STAGING": "buffers for the output's subtiles, %d for each consumer warp" % memory.out_buffers,
  "WORK_QUEUE": "a queue of the block's next tiles, in %d slots" % memory.work_slots,
  "POSTED_BARRIERS": "an mbarrier for each slot, which says that it holds a tile",
  "TAKEN_BARRIERS": "an mbarrier for each slot, which says that every warp has read it",
  "SCALE_RING": "the ring of block scales",
  "FULL_BARRIERS": "an mbarrier for each stage, which says that it is full",
  "EMPTY_BARRIERS": "an mbarrier for each stage, which says that it is empty",
  "TRANSPOSED_BARRIERS": "an mbarrier for each stage, which says that it is transposed",
  "ORDER_BARRIERS": "the mbarriers by which the warpgroups take turns",
  "IN_BARRIERS": "an mbarrier for each buffer of epilogue operands",
} %}
{% for name, offset in memory.offsets.items() %}
{{ row(offset, regions.get(name) or ("the states of a reduction over blocks" if name.startswith("BLOCK_TABLE") else "buffers for subtiles of " ~ name.removeprefix("STAGING_OF_"))) }}
{% endfor %}
//
// The manifest beside this file says how to launch the kernel.
