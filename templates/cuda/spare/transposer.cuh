// An operand that TMA has stored along K is transposed where it lies, in squares of 32 lines of 32 values.
// The warps take a tile's squares in turn, starting with warp 0.
template <typename Tile, u32 EXTENT>
DEVICE void transpose_tile(Stage stage, u32 warp) {
  constexpr u32 SQUARES = EXTENT / 32, CHUNKS = 32 / MMA_K;  // of an atom, and of a line
  if constexpr (Tile::K_MAJOR && !Tile::READ_ALONG_K) {
#pragma unroll 1
    for (u32 square = warp; square < SQUARES * (TILE_K / 32); square += SPARE_WARPS) {
      const u32 start = stage.address<Tile>() + tile_offset<Tile>(square % SQUARES * 32, square / SQUARES * 32);
      Chunk line[CHUNKS];
#pragma unroll
      for (u32 i = 0; i < CHUNKS; ++i) line[i] = ptx::load_shared<Chunk>(start + swizzled_offset<Tile>(lane(), i * MMA_K));
      ptx::sync_warp();
      // stmatrix lays one word of all 32 lanes side by side, so each of a chunk's four depths becomes a line.
#pragma unroll
      for (u32 i = 0; i < CHUNKS; ++i)
        ptx::store_matrices<false>(start + (i * 32 + lane()) * sizeof(Chunk), line[i].words[0], line[i].words[1],
                                   line[i].words[2], line[i].words[3]);
    }
  }
}

// Each spare warp waits until TMA has filled a stage, transposes its share, and passes the stage on to the consumers.
DEVICE void transpose_stages(const Arguments& args, u32 warp) {
  Scheduler scheduler;
  Stage stage;
  ptx::wait_for_previous_kernel();
  for (Work work; scheduler.next(args, work);)
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block, stage.advance()) {
      ptx::wait(full(stage), stage.parity);
      transpose_tile<Left, TILE_ROWS>(stage, warp);
      transpose_tile<Right, TILE_COLUMNS>(stage, SPARE_WARPS - 1 - warp);  // backwards, to even out the shares
      ptx::fence_async();  // or the stage's next load could overtake these stores
      ptx::sync_warp();
      if (lane() == 0) ptx::arrive(ready(stage));
    }
}
