{% macro row(first, text) %}//   {{ "%-14s" % first }}{{ text }}{% endmacro %}
// The kernel computes Left * Right, which is {{ "B' * A', the transposed product" if design.swap_ab else "A * B" }}. Rows and columns are that product's.
// A block multiplies one {{ tiling.rows }} x {{ tiling.columns }} tile at a time, in K blocks of {{ design.tile[2] }}. Its warps have these roles:
//
{% for role in plan.warp_roles %}
{{ row(role.warps, role.summary) }}
{% endfor %}
//
// Its {{ plan.shared_bytes }} bytes of shared memory are laid out at these offsets:
//
{% for side in sides.both %}
{{ row(side.ring, "the ring of %s: %d x %d bytes" % (side.struct, design.stages, side.tile.bytes)) }}
{% endfor %}
{% for each in memory.arrays %}
{{ row(memory.offsets[each.name], each.purpose) }}
{% endfor %}
//
// The manifest beside this file says how to launch the kernel.
