constexpr int ARCH = {{ design.target.capability | join }};
constexpr bool STARTS_EARLY = {{ design.starts_early | lower }};  // programmatic dependent launch, as the manifest asks for it
constexpr int TILE_K = {{ design.tile[2] }}, STAGES = {{ design.stages }};
constexpr int STORED_K = {{ design.stored_depth }};  // elements along K in a stage{{ ": each number is three terms, which take turns by MMA_K" if arithmetic.planes > 1 }}
constexpr int NARROWEST = {{ tiling.widths[-1] }}, WIDTH_STEP = {{ tiling.width_step }};  // the widths that tiles are cut to, to fill a wave
constexpr int CLUSTER_DOWN = {{ tiling.cluster_down }}, CLUSTER_ACROSS = {{ tiling.cluster_across }}, CLUSTER_SIZE = {{ tiling.cluster_size }};
constexpr int CLUSTER_K = {{ tiling.cluster_k }};  // blocks that take a slice of K each
constexpr int RASTER_GROUP = {{ tiling.raster_group }};  // rows of cluster tiles that are walked together
constexpr int PREFETCH_DEPTH = {{ memory.prefetch_depth }};
constexpr int TILE_WARPS = {{ tiling.tile_warps }}, CONSUMER_WARPS = {{ tiling.consumer_warps }}, THREADS = {{ plan.threads }};
constexpr int GATHER_THREADS = {{ plan.gather_threads }};
{% if spare %}
constexpr int SPARE_WARPS = {{ spare.warps }};  // of the producer, which run {{ spare.function }}
constexpr int WORK_SLOTS = {{ spare.slots }};  // tiles that they may be ahead of the other warps
{% endif %}
constexpr int TILE_ROWS = {{ tiling.rows }}, TILE_COLUMNS = {{ tiling.columns }};
constexpr int PRODUCER_REGISTERS = {{ registers.producer or 0 }}, CONSUMER_REGISTERS = {{ registers.consumer }};

{% if weight %}
// A strip is 16 rows of the packed weight. A stage has each strip's codes, and then a record of scales for each group.
constexpr int STRIP_ROWS = {{ weight.strip_rows }}, CODE_BITS = {{ weight.quantization.weight_format.bits }}, RECORD_BYTES = {{ weight.quantization.record_bytes }};
constexpr int SHRINKAGE = {{ weight.shrinkage }};  // the decoded weights are too small by this power of two
struct Left {
  static constexpr unsigned RING = {{ sides.left.ring }}, BYTES = {{ weight.bytes }}{{ ", RUN = %d" % weight.run if gated }};
  static constexpr int STRIPS = {{ weight.strips }}, BOX_STRIPS = {{ weight.box_strips }}, SLICES = {{ weight.slices }}, RECORDS = {{ weight.records }};
  static constexpr int CODE_LINE = {{ weight.code_line }}, RECORD_LINE = {{ weight.record_line }}, RECORD_BOX = {{ weight.record_box }};  // bytes
{% if design.loader == "tma" %}
  static constexpr int PREFETCH_BLOCKS = {{ weight.prefetch_blocks }}, MULTICAST = 1;
{% endif %}

  __device__ static constexpr unsigned codes_of(unsigned strip) { return strip * CODE_LINE; }
  __device__ static constexpr unsigned records_of(unsigned strip) {
    return STRIPS * CODE_LINE + {{ "strip / BOX_STRIPS * RECORD_BOX + strip % BOX_STRIPS" if gated else "strip" }} * RECORD_LINE;
  }
};

{% endif %}
// In a stage, {{ "the other" if weight else "an" }} operand's tile is a row of swizzle atoms{{ ". TMA loads each atom as one or more boxes" if design.loader == "tma" }}.
{% for side in sides.both if not side.is_weight %}
{% set tile = side.tile %}
struct {{ side.struct }} {
  static constexpr unsigned RING = {{ side.ring }};
  static constexpr bool K_MAJOR = {{ tile.k_major | lower }}{{ ", SWIZZLED = " ~ tile.is_swizzled | lower if tile.is_gathered or (design.transposes_left and not tile.k_major) or not family.is_asynchronous }}{{ ", HAS_EDGE_MAP = " ~ tile.has_edge | lower if design.loader == "tma" and not tile.is_gathered }};
{% if not family.uses_tensor_cores %}
  static constexpr bool READ_ALONG_K = {{ (tile.k_major and not side.is_transposed) | lower }};
{% endif %}
  static constexpr int LINE_BYTES = {{ tile.line_bytes }}, ATOM_BYTES = {{ tile.atom_bytes }}, BYTES = {{ tile.bytes }};
{% if design.loader == "tma" and not tile.is_gathered %}
  static constexpr int BOX_LINES = {{ tile.box_lines }}, BOXES_PER_ATOM = {{ tile.boxes_per_atom }}, BOXES = {{ tile.boxes }}, PREFETCH_BLOCKS = {{ tile.prefetch_blocks }};
  static constexpr int MULTICAST = {{ tile.sharers }};  // blocks of the cluster that need this same tile
{% endif %}
{% if gated %}
  static constexpr unsigned RUN = {{ tile.run }};{{ "  // runs of gate and of up of this length take turns" if tile.run }}
{% endif %}
};
{% endfor %}

// A warp's share of a tile is a column of fragments, and a fragment is a row of microtiles.
constexpr int WARPS_DOWN = {{ tiling.warps_down }}, WARP_COLUMNS = {{ tiling.warp_columns }}, FRAGMENTS = {{ tiling.fragments }};
constexpr int MICROTILE_ROWS = {{ tiling.microtile.rows }}, MICROTILE_COLUMNS = {{ tiling.microtile.columns }}, MMA_K = {{ arithmetic.depth }};
constexpr int MICROTILE_HIGH = {{ tiling.microtile.high }}, MICROTILE_WIDE = {{ tiling.microtile.wide }}, MICROTILE_VALUES = {{ tiling.microtile.values }};  // of each thread
constexpr int FRAGMENT_VALUES = {{ tiling.fragment_values }}, MMA_REGISTERS = {{ plan.mma_registers }};  // of each thread
constexpr int PROMOTION_K = {{ arithmetic.promotion or 0 }}, SUMS_IN_FLIGHT = {{ main_loop.short_sums }};

{% if main_loop.decoded_steps %}
constexpr int DECODED_STEPS = {{ main_loop.decoded_steps }};  // MMAs along K whose {{ "weights are decoded" if weight else "left operands are loaded" }} together

{% endif %}
{% if scales %}
// These count the rows, the columns and the elements of K that share a scale.
constexpr int SCALE_ROWS = {{ scales.row_block }}, SCALE_COLUMNS = {{ scales.column_block }}, SCALE_K = {{ scales.k_block }};
constexpr int ROW_SCALES = {{ scales.rows }}, COLUMN_SCALES = {{ scales.columns }}, SCALE_DEPTHS = {{ scales.depths }};  // that a thread needs for a K block
constexpr int SCALE_STEP = {{ scales.column_step }};  // columns of a warp that are sure to share a scale
{% if plan.stages_scales %}

// A stage holds a scale for each row of the tile, and then one for every SCALE_STEP columns.
struct ScaleTile {
  static constexpr unsigned RING = {{ memory.offsets["SCALE_RING"] }};
  static constexpr int ROWS = {{ memory.scales.rows }}, COLUMNS = {{ memory.scales.columns }}, BYTES = {{ memory.scales.bytes }};
};
{% endif %}

{% endif %}
// A warp's results{{ ", one for each pair of gate and up," if gated }} leave in subtiles. A subtile is a few microtiles of one fragment.
constexpr int OUT_ROWS = {{ tiling.out_rows }}, OUT_COLUMNS = {{ tiling.out_columns }}, OUT_FRAGMENTS = {{ tiling.out_fragments }}, OUT_WARP_COLUMNS = {{ tiling.out_warp_columns }};
constexpr bool OUT_TRANSPOSED = {{ subtiles.transposed | lower }};  // whether consecutive rows are adjacent in memory
constexpr int SUBTILE_COLUMNS = {{ subtiles.columns }}, SUBTILES_ACROSS = {{ subtiles.across }}, SUBTILES = {{ subtiles.count }};
constexpr int HELD_SUBTILES = {{ registers.held_subtiles }};  // these wait in registers, and are stored during the next tile
constexpr int OUT_BUFFERS = {{ memory.out_buffers }}, IN_BUFFERS = {{ memory.in_buffers }};
constexpr int OPERAND_LEAD = {{ plan.operand_lead }};  // K blocks before a tile ends, its per-element operands are prefetched

{% for name, offset in memory.offsets.items() %}
constexpr unsigned {{ name }} = {{ offset }};
{% endfor %}
constexpr int COUNTER_BYTES = {{ plan.counter_bytes }};  // at the start of the workspace
