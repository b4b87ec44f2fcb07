{% set summer = plan.summer %}
constexpr int SUMMING_WARPS = {{ summer.warps }}, SLICES_IN_FLIGHT = {{ summer.in_flight }};
using SumChunk = Vector<{{ "u32" if arithmetic.sum == "int32" else "Sum" }}, CHUNK_SUMS>;

DEVICE void add_chunk(SumChunk& total, Chunk chunk) {
#pragma unroll
  for (int i = 0; i < CHUNK_SUMS; ++i) total.at[i] += bit_cast<SumChunk>(chunk).at[i];
}

// Adds up one chunk of all the slices, which `depth` warps share out. The first of those gets the result.
DEVICE SumChunk sum_slices(const Chunk* chunk, u32 slices, u32 depth) {
  const u32 thread = ptx::thread_index(), first = thread / 32 % depth;
  SumChunk total{};
#pragma unroll 1
  for (u32 start = first; start < slices; start += SLICES_IN_FLIGHT * depth) {
    Chunk loaded[SLICES_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < SLICES_IN_FLIGHT; ++i)
      loaded[i] = start + i * depth < slices ? ptx::load_global(chunk + (start + i * depth) * SLOT) : Chunk{};
#pragma unroll
    for (int i = 0; i < SLICES_IN_FLIGHT; ++i) add_chunk(total, loaded[i]);
  }
  if (first > 0) ptx::store_shared(shared(thread * sizeof(Chunk)), bit_cast<Chunk>(total));
  ptx::sync_block();
  if (first == 0)
    for (u32 other = 1; other < depth; ++other) add_chunk(total, ptx::load_shared<Chunk>(shared((thread + 32 * other) * sizeof(Chunk))));
  return total;
}

// If a few tiles are cut into many slices, the blocks above only leave their sums in the workspace. Here each thread takes
// one chunk of a consumer thread's sums, and applies the formula. Blocks take the ranks of a cluster in turn, as above.
extern "C" __global__ void __launch_bounds__(SUMMING_WARPS * 32, 1) {{ summer.symbol }}(
{{ parameter_list(summer.parameters) }}) {
  Arguments args{};
  args.rows = rows, args.columns = columns, args.tiles_down = tiles_down, args.tiles_across = tiles_across, args.panels = panels;
  constexpr u32 OWN_CHUNKS = PARTIAL_CHUNKS / 32;
  const u32 item = (cluster_index() * SUMMING_WARPS + ptx::thread_index() / 32) / depth;
  const u32 tile = item / OWN_CHUNKS / TILE_WARPS, chunk = item % OWN_CHUNKS;
  const Warp warp{item / OWN_CHUNKS % TILE_WARPS};
  const Work work = locate(args, smaller(tile, tiles - 1));
  const bool exists = tile < u32(tiles) && has_results(args, work, warp);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const SumChunk sums = sum_slices(slot_of(workspace, tile + tile * slices, warp) + chunk * 32, exists ? slices : 0, depth);
  if (!exists || ptx::thread_index() / 32 % depth) return;

#pragma unroll
  for (int i = 0; i < CHUNK_SUMS; ++i) {
    const int own = chunk * CHUNK_SUMS + i, value = own % FRAGMENT_VALUES;
    const int in_tile = warp.out_row(own / FRAGMENT_VALUES) + microtile_row(value % MICROTILE_VALUES), row = work.row + in_tile;
    const int column = work.column + warp.out_column() + value / MICROTILE_VALUES * MICROTILE_COLUMNS + microtile_column(value % MICROTILE_VALUES);
    if (own >= OWN_SUMS || in_tile >= OUT_ROWS || row >= rows || column >= columns) continue;
    [[maybe_unused]] const int {{ design.oriented("mn")[0] }} = row, {{ design.oriented("mn")[1] }} = column;
    const i64 line = OUT_TRANSPOSED ? column : row, along = OUT_TRANSPOSED ? row : column;
{% for input in epilogue.inputs %}
    const auto {{ input.key }} = {{ read_element(input, "work.batch") }};
{% endfor %}
    const auto results = formula(Sum(sums.at[i]){% for input in epilogue.inputs %}, {{ input.key }}{% endfor %}{{ ", m, n" if design.epilogue.position_lines }});
{% for output in epilogue.outputs %}
    store_result({{ output.pointer }} + work.batch * {{ output.prefix }}_batch_stride + line * {{ output.prefix }}_ld + along * {{ output.prefix }}_step, results{{ ".of_" ~ output.name if not formula.is_plain }});
{% endfor %}
  }
}
