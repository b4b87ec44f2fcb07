{# If `issue` itself waits for the next stage or releases the previous one, it must know whether there is one. #}
{% macro pipeline_arguments(pipeline, has_next, has_previous) -%}
{{ ", " ~ pipeline if main_loop.looks_ahead or main_loop.releases_between_mmas }}
{{- ", " ~ has_next if main_loop.looks_ahead }}
{{- ", " ~ has_previous if main_loop.releases_between_mmas }}
{%- endmacro %}
{% set pipeline_parameters = pipeline_arguments("Pipeline& pipeline", "bool has_next", "bool has_previous") %}
{% set passed_on = pipeline_arguments("pipeline", "has_next", "has_previous") %}
// A matrix descriptor tells wgmma where an operand lies. Its addresses and strides count 16 bytes.
template <typename Tile>
struct Descriptor {
  u32 low;

  DEVICE Descriptor(Stage stage, u32 position) {
    constexpr u32 next_atom = Tile::K_MAJOR ? 1 : Tile::ATOM_BYTES / 16;
    low = (stage.address<Tile>() + tile_offset<Tile>(position, 0)) % 0x40000 / 16 | next_atom << 16;
  }

  DEVICE u64 at(u32 position, u32 k) const {
    constexpr u64 swizzle = Tile::LINE_BYTES == 128 ? 1 : Tile::LINE_BYTES == 64 ? 2 : 3;
    constexpr u64 next_eight_lines = 8 * Tile::LINE_BYTES / 16;
{% if weight %}
    // As a 64-bit sum this takes one instruction, beside a decoder that has none to spare.
    return (swizzle << 62 | next_eight_lines << 32 | low) + tile_offset<Tile>(position, k) / 16;
{% else %}
    return swizzle << 62 | next_eight_lines << 32 | (low + tile_offset<Tile>(position, k) / 16);
{% endif %}
  }
};

class Accumulator : public MmaSums {
{% if arithmetic.promotion %}
  // The tensor cores keep too few bits of a long sum. So they make a short one for each fragment and each PROMOTION_K,
  // which is then {{ "scaled and " if scales }}added to the fragment's total.
  static constexpr int TERMS = STORED_K / TILE_K, SHORT_SUMS = (TILE_K + PROMOTION_K - 1) / PROMOTION_K * FRAGMENTS;

  template <int COLUMNS>
  DEVICE static void start_short_sum(Register (&sum)[MMA_REGISTERS], int index, Descriptor<Left> left,
                                     Descriptor<Right> right) {
    const int row = index % FRAGMENTS * 64, start = index / FRAGMENTS * PROMOTION_K;
    bool add = false;
    for_each_product([&](int i, int j) {
#pragma unroll
      for (int k = start; k < start + PROMOTION_K && k < TILE_K; k += MMA_K, add = true)
        ptx::mma<COLUMNS>(sum, left.at(row, TERMS * k + i * MMA_K), right.at(0, TERMS * k + j * MMA_K), add);
    });
  }

  template <int COLUMNS>
  DEVICE void issue(Stage stage, Warp warp{{ pipeline_parameters }}) {
    const Descriptor<Left> left(stage, warp.group_row());
    const Descriptor<Right> right(stage, warp.column());
{% if plan.stages_scales %}
    const Scales scales = next_scales;
{% endif %}
#pragma unroll
    for (int first = 0; first < SHORT_SUMS; first += SUMS_IN_FLIGHT) {
      Register recent[SUMS_IN_FLIGHT][MMA_REGISTERS];
      ptx::mma_fence();
#pragma unroll
      for (int slot = 0; slot < SUMS_IN_FLIGHT; ++slot)
        start_short_sum<COLUMNS>(recent[slot], first + slot, left, right);
      ptx::mma_commit();
{% if plan.fetches_scales %}
      if (first == 0) scales.spread();
{% endif %}
{% if main_loop.releases_between_mmas %}
      if (first == 0 && has_previous) pipeline.release(previous);
{% endif %}
{% if main_loop.looks_ahead %}
      if (first + SUMS_IN_FLIGHT == SHORT_SUMS) {  // the next block's wait, while the tensor cores are busy
{% if plan.fetches_scales %}
        scales.advance();
{% endif %}
        Stage next = stage;
        next.advance();
        if (has_next) pipeline.wait(next);
{% if plan.stages_scales %}
        next_scales.read(has_next ? next : stage, warp);
        Scales::release(stage);
{% endif %}
      }
{% endif %}
      ptx::mma_wait<0>();
#pragma unroll
      for (int slot = 0; slot < SUMS_IN_FLIGHT; ++slot)
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i) {
          ptx::pin(recent[slot][i]);
{% if scales %}
          const int depth = (first + slot) / FRAGMENTS, fragment = (first + slot) % FRAGMENTS;
          fragments[fragment][i] = fmaf(scales.of(depth, fragment, i), recent[slot][i], fragments[fragment][i]);
{% else %}
          fragments[(first + slot) % FRAGMENTS][i] += recent[slot][i];
{% endif %}
        }
    }
  }
{% else %}
{% if main_loop.decoded_steps %}
{% set source, folds = "weights" if weight else "transposer", weight and weight.folds_small_scales %}
  static constexpr int BATCHES = TILE_K / MMA_K / DECODED_STEPS;
  u32 decoded[2][DECODED_STEPS][FRAGMENTS][4];  // one batch's MMAs read a set while the next batch fills the other

  // {{ "Decodes the weights" if weight else "Loads the left operand" }} for a few MMAs and starts those, as one group, until the K block is done.
  template <int COLUMNS{{ ", bool SMALL_SCALES = true" if folds }}>
  DEVICE void issue(Stage stage, Warp warp{{ pipeline_parameters }}) {
    {{ source | capitalize }} {{ source }}(stage, warp);
{% if folds %}
    if constexpr (SMALL_SCALES)
      if (!Weights::has_only_small_scales(stage, warp)) return issue<COLUMNS, false>(stage, warp{{ passed_on }});
    weights.expect_scales(SMALL_SCALES);
{% endif %}
    const Descriptor<Right> right(stage, warp.column());
#pragma unroll
    for (int batch = 0; batch < BATCHES; ++batch) {
      const int first = batch * DECODED_STEPS;
#pragma unroll
      for (int step = 0; step < DECODED_STEPS; ++step)
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
          {{ source }}.decode(fragment, first + step, decoded[batch % 2][step][fragment]);
          ptx::pin_operand(decoded[batch % 2][step][fragment]);
        }
      ptx::mma_fence();
#pragma unroll
      for (int step = 0; step < DECODED_STEPS; ++step)
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
          ptx::mma<COLUMNS>(results(fragment), decoded[batch % 2][step][fragment], right.at(0, (first + step) * MMA_K));
      ptx::mma_commit();
      ptx::mma_wait<1>();
{% if main_loop.releases_between_mmas %}
      if (batch == 0 && has_previous) pipeline.release(previous);
{% endif %}
    }
  }
{% else %}
  // Starts the MMAs of one K block, as one group.
  template <int COLUMNS>
  DEVICE void issue(Stage stage, Warp warp) {
    const Descriptor<Left> left(stage, warp.group_row());
    const Descriptor<Right> right(stage, warp.column());
    ptx::mma_fence();
#pragma unroll
    for (int k = 0; k < TILE_K; k += MMA_K)
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
        ptx::mma<COLUMNS>(results(fragment), left.at(fragment * 64, k), right.at(0, k));
    ptx::mma_commit();
  }
{% endif %}

  DEVICE void pin_results() {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
#pragma unroll
      for (int i = 0; i < MMA_REGISTERS; ++i) ptx::pin(results(fragment)[i]);
  }
{% endif %}
{% if tiling.scheduler == "balanced" %}

  // Uses the narrowest instruction that covers the width.
  template <int COLUMNS>
  DEVICE void issue(Stage stage, Warp warp, int width{{ pipeline_parameters }}) {
    if (COLUMNS == NARROWEST || width >= COLUMNS) issue<COLUMNS>(stage, warp{{ passed_on }});
    else if constexpr (COLUMNS > NARROWEST) issue<COLUMNS - WIDTH_STEP>(stage, warp, width{{ passed_on }});
  }
{% endif %}
{% if main_loop.releases_previous %}

  Stage previous;  // {{ "its MMAs stay in flight while the next block's are issued" if main_loop.overlaps_blocks else "its release would delay the next block's MMAs, so it follows them" }}
{% endif %}

 public:
{% if weight and weight.scales_sums %}
  using SumScales = ::SumScales;

{% endif %}
{% if not arithmetic.promotion %}
  DEVICE Accumulator() { pin_results(); }

{% elif plan.stages_scales %}
  Scales next_scales;  // read a K block early, or ptxas would wait for them between two MMAs

{% elif scales %}
  Scales scales;

  DEVICE explicit Accumulator(const Scales& scales) : scales(scales) {}

{% endif %}
  DEVICE void multiply(Pipeline& pipeline, Stage stage, Warp warp, const Work& work, int block) {
    issue<WARP_COLUMNS>(stage, warp{{ ", work.width" if tiling.scheduler == "balanced" }}{{ pipeline_arguments("pipeline", "block + 1 < work.blocks", "block > 0") }});
{% if main_loop.releases_previous %}
{% if not main_loop.releases_between_mmas %}
    ptx::mma_wait<1>();
    if (block > 0) pipeline.release(previous);
{% endif %}
    previous = stage;
{% else %}
{% if not arithmetic.promotion %}
    ptx::mma_wait<0>();
{% endif %}
    pipeline.release(stage);
{% endif %}
  }

  DEVICE void finish(Pipeline& pipeline, const Work& work) {
{% if not arithmetic.promotion %}
    ptx::mma_wait<0>();
    pin_results();
{% endif %}
{% if main_loop.releases_previous %}
    if (work.blocks > 0) pipeline.release(previous);
{% endif %}
    unpack();
  }
};
