// Returns the 16 bytes that start `shift` bytes into a pair of chunks.
DEVICE Chunk realign(const Chunk& low, const Chunk& high, u32 shift) {
  u32 words[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = i < 4 ? low.words[i] : high.words[i - 4];
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < 4; ++i) chunk.words[i] = (u64(words[i + 1]) << 32 | words[i]) >> shift % 4 * 8;
  return chunk;
}

// Copies an array of any strides into lines of `pitch` elements that the loader can read. The lines' chunks are
// numbered end to end, and a warp takes a run of 32 * REPACK_CHUNKS of them at a time.
template <typename T>
DEVICE void repack(const T* source, i64 ld, i64 step, i64 batch_stride, T* target, i64 pitch, int length, int lines,
                   int batches) {
  constexpr int PER_CHUNK = sizeof(Chunk) / sizeof(T), RUN = 32 * REPACK_CHUNKS, WARPS = REPACK_THREADS / 32;
  const u32 line_chunks = (length - 1) / PER_CHUNK + 1;
  const u64 first_run = u64(ptx::block_index()) * WARPS + ptx::thread_index() / 32;

  for (u64 run = first_run; run * RUN < u64(line_chunks) * lines * batches; run += ptx::block_count() * WARPS) {
    const u64 run_line = run * RUN / line_chunks;
    const u32 run_chunk = run * RUN - run_line * line_chunks, run_batch = batches > 1 ? run_line / lines : 0;

    const T* from[REPACK_CHUNKS];
    T* to[REPACK_CHUNKS];
    int counts[REPACK_CHUNKS];  // of elements; 0 past the last chunk
    bool is_loaded[REPACK_CHUNKS];
#pragma unroll
    for (int i = 0; i < REPACK_CHUNKS; ++i) {
      const u32 chunk = run_chunk + i * 32 + lane(), further = chunk / line_chunks;
      const u32 from_batch = u32(run_line) - run_batch * lines + further;
      const u32 batch = run_batch + from_batch / lines, line = from_batch % lines;
      const int at = (chunk - further * line_chunks) * PER_CHUNK;
      from[i] = source + batch * batch_stride + line * ld + at * step;
      to[i] = target + (run_line + further) * pitch + at;
      counts[i] = batch < u32(batches) ? smaller(length - at, PER_CHUNK) : 0;

      // Aligned loads reach a little beyond the elements, which they may where more of the matrix lies that way.
      const bool has_neighbours = ld >= PER_CHUNK;
      is_loaded[i] = counts[i] && step == 1 && (at > 0 || (has_neighbours && line > 0)) &&
                     (at + 2 * PER_CHUNK <= length || (has_neighbours && line + 1 < u32(lines)));
    }
    if (run == first_run) {  // it reaches L2 while the previous kernel ends
#pragma unroll
      for (int i = 0; i < REPACK_CHUNKS; ++i)
        if (STARTS_EARLY && counts[i]) ptx::prefetch_global(from[i]);
      ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();
    }

    Chunk low[REPACK_CHUNKS] = {}, high[REPACK_CHUNKS] = {};
#pragma unroll
    for (int i = 0; i < REPACK_CHUNKS; ++i) {
      const u32 shift = u64(from[i]) % sizeof(Chunk);
      const Chunk* const aligned = reinterpret_cast<const Chunk*>(from[i] - shift / sizeof(T));
      if (is_loaded[i]) low[i] = ptx::load_global(aligned);
      if (is_loaded[i] && shift + counts[i] * sizeof(T) > sizeof(Chunk)) high[i] = ptx::load_global(aligned + 1);
    }
#pragma unroll
    for (int i = 0; i < REPACK_CHUNKS; ++i) {
      if (!counts[i]) break;
      Chunk chunk;
      if (is_loaded[i]) {
        chunk = realign(low[i], high[i], u64(from[i]) % sizeof(Chunk));
      } else {
        Vector<T, PER_CHUNK> elements{};
#pragma unroll
        for (int j = 0; j < PER_CHUNK; ++j)
          if (j < counts[i]) elements.at[j] = ptx::load_global(from[i] + j * step);
        chunk = bit_cast<Chunk>(elements);
      }
      ptx::store_global(reinterpret_cast<Chunk*>(to[i]), chunk);
    }
  }
}
