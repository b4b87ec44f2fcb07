// Holds what a thread's short sums are multiplied by, in one K block.
class Scales {
  fp32 of_rows[FRAGMENTS][ROW_SCALES], of_columns[COLUMN_SCALES];

 public:
  // Reads this thread's scales from a full stage.
  DEVICE void read(Stage stage, Warp warp) {
    constexpr u32 SIZE = sizeof(fp32);
    const u32 rows = stage.address<ScaleTile>() + (warp.row(0) + microtile_row(0)) * SIZE;
    const u32 columns = stage.address<ScaleTile>() + (ScaleTile::ROWS + warp.column() / u32(SCALE_STEP)) * SIZE;
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
#pragma unroll
      for (int i = 0; i < ROW_SCALES; ++i)
        of_rows[fragment][i] = ptx::load_shared<fp32>(rows, (fragment * 64 + i * 8) * SIZE);
#pragma unroll
    for (int i = 0; i < COLUMN_SCALES; ++i) of_columns[i] = ptx::load_shared<fp32>(columns, i * SIZE);
  }

  // An arrival orders only its own lane's reads. So every lane arrives, besides the one that releases the operands.
  DEVICE static void release(Stage stage) { ptx::arrive(empty(stage)); }

  // Returns the scale of value i of a fragment. A K block has only one depth.
  DEVICE fp32 of(int, int fragment, int i) const {
    return of_rows[fragment][i / 2 % 2] * of_columns[i / MICROTILE_VALUES * MICROTILE_COLUMNS / SCALE_STEP];
  }
};
