// A warp's lanes take turns over the COUNT scales that a stage holds of one operand, one for every STEP rows or
// columns. Each instruction here delays a consumer warp, so the addresses are worked out once for each tile.
template <typename Tile, int COUNT, int STEP, int BLOCK>
class ScaleCopier {
  static constexpr int PASSES = (COUNT + 31) / 32;
  const char* sources[PASSES];

  DEVICE static u32 index(int pass) { return pass * 32 + lane(); }

 public:
  // Results past the matrix are never stored, so they take the last scale.
  DEVICE ScaleCopier(const fp32* first, i64 step, int start, int size) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const u32 in_tile = smaller(index(pass), COUNT - 1) * STEP;
{% if gated %}
      const u32 inside = smaller(start + Runs<Tile>::in_half(in_tile), size - 1) + Runs<Tile>::is_up(in_tile) * size;
{% else %}
      const u32 inside = smaller(start + in_tile, size - 1);
{% endif %}
      sources[pass] = reinterpret_cast<const char*>(first + inside / BLOCK * step);
    }
  }

  // Copies one K block's scales, and moves on to the next.
  DEVICE void copy(u32 target, i64 k_step) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      ptx::copy_or_clear_piece<sizeof(fp32)>(target + index(pass) * sizeof(fp32), sources[pass], /*is_cleared=*/false,
                                             /*is_wanted=*/index(pass) < COUNT);
      sources[pass] += k_step * i64(sizeof(fp32));
    }
  }
};

// A warp of the producer follows the Loader through the same K blocks, and adds their scales to each stage.
DEVICE void copy_scales(const Arguments& args, u32) {
  Scheduler scheduler;
  Stage stage;
  ptx::wait_for_previous_kernel();
  for (Work work; scheduler.next(args, work);) {
{% for side in sides.both %}
{% set array, axis = "args.%s_scales" % side.name, side.axis %}
    ScaleCopier<{{ side.struct }}, ScaleTile::{{ axis | upper }}S, {{ 1 if axis == "row" else "SCALE_STEP" }}, SCALE_{{ axis | upper }}S> {{ axis }}s(
        {{ array }} + work.batch * {{ array }}_batch_stride + work.first_block * {{ array }}_k_step,
        {{ array }}_step, work.{{ axis }}, args.{{ axis }}s);
{% endfor %}
#pragma unroll 1
    for (; work.blocks > 0; --work.blocks, stage.advance()) {
      ptx::wait(empty(stage), stage.parity ^ 1);  // even in a cluster: this acquires the reads of its own block's lanes
      rows.copy(stage.address<ScaleTile>(), args.left_scales_k_step);
      columns.copy(stage.address<ScaleTile>() + ScaleTile::ROWS * sizeof(fp32), args.right_scales_k_step);
      ptx::arrive_after_copies(full(stage));
    }
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();  // a thread must outlive its copies
}
