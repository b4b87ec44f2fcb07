// wgmma reads tf32 from shared memory only along K. So a left operand that is stored the other way goes through
// registers. TMA has rounded it already. Each load meets its banks twice, which costs no time beside the MMAs.
class Transposer {
  u32 tile, own;  // the stage's address, and the place of this thread's first element in it

 public:
  DEVICE Transposer(Stage stage, Warp warp) : tile(stage.address<Left>()) {
{% if tiling.rows < tiling.covered_rows %}
    const u32 row = smaller(warp.row(0), {{ tiling.rows }} - MICROTILE_ROWS);  // rows past the tile are never stored
{% else %}
    const u32 row = warp.row(0);
{% endif %}
    own = swizzled_offset<Left>(row + lane() / 4, lane() % 4);
  }

  // Loads a thread's four elements of the only fragment. They lie 8 rows and 4 lines apart.
  DEVICE void decode(int, int step, u32 (&operand)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      operand[i] = ptx::load_shared<u32>(tile + (own ^ swizzled_offset<Left>(i % 2 * 8, i / 2 * 4)),
                                         tile_offset<Left>(0, step * MMA_K));
  }
};
