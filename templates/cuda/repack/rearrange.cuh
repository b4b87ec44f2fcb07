// Passes an array of any strides through shared memory a square at a time, so that it is read along whichever
// axis is adjacent. Calls write(line of the batch, start, elements) for each RUN elements of a line, with zeros
// past its end.
template <int RUN, typename T, typename Write>
DEVICE void rearrange(const T* source, i64 ld, i64 step, i64 batch_stride, int length, int lines, int batches,
                      Write write) {
  constexpr u32 PADDING = sizeof(T) > SQUARE_PADDING ? sizeof(T) : SQUARE_PADDING;
  const auto slot = [](u32 line, u32 at) { return shared(line * (SQUARE * sizeof(T) + PADDING) + at * sizeof(T)); };
  const u32 across = (length - 1) / SQUARE + 1, down = (lines - 1) / SQUARE + 1;
  const bool flipped = step != 1;

  for (u64 square = ptx::block_index(); square < u64(across) * down * batches; square += ptx::block_count()) {
    const i64 row = square / across, batch = batches > 1 ? row / down : 0;
    const int first_line = (row - batch * down) * SQUARE, start = (square - row * across) * SQUARE;

    if (square == ptx::block_index()) {
      // The first square reaches L2 while the previous kernel ends. A thread asks for a cache line's worth of it.
      constexpr int PER_THREAD = 128 / sizeof(T);
      const int near = ptx::thread_index() / SQUARE * PER_THREAD, far = ptx::thread_index() % SQUARE;
      const int line = first_line + (flipped ? near : far), at = start + (flipped ? far : near);
      if (STARTS_EARLY && near < SQUARE && line < lines && at < length)
        ptx::prefetch_global(source + batch * batch_stride + line * ld + at * step);
      ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();
    }

    constexpr int STRIDE = REPACK_THREADS / SQUARE, PASSES = SQUARE / STRIDE;
    const int fast = ptx::thread_index() % SQUARE, slow = ptx::thread_index() / SQUARE;
    const int line = flipped ? fast : slow, at = flipped ? slow : fast;
    const int line_stride = flipped ? 0 : STRIDE, at_stride = STRIDE - line_stride;
    const T* const from = source + batch * batch_stride + (first_line + line) * ld + (start + at) * step;
    T elements[PASSES];
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      const bool inside = first_line + line + i * line_stride < lines && start + at + i * at_stride < length;
      elements[i] = inside ? ptx::load_global(from + i * (line_stride * ld + at_stride * step)) : T{};
    }
#pragma unroll
    for (int i = 0; i < PASSES; ++i) ptx::store_shared(slot(line + i * line_stride, at + i * at_stride), elements[i]);
    ptx::sync_block();

#pragma unroll
    for (u32 first = 0; first < SQUARE * SQUARE; first += REPACK_THREADS * RUN) {
      const u32 index = first + ptx::thread_index() * RUN, line = index / SQUARE, at = index % SQUARE;
      Vector<T, RUN> run;
#pragma unroll
      for (int i = 0; i < RUN; ++i) run.at[i] = ptx::load_shared<T>(slot(line, at + i));
      if (first_line + line < lines) write(batch * lines + first_line + line, start + at, run);
    }
    ptx::sync_block();
  }
}

// Finds three bf16 numbers that add up to x. An infinity is 1 + 0 + inf: the last term meets only the other
// operand's first, which is zero only for a zero, or for a number too small for bf16.
DEVICE void split_number(float x, u16 (&terms)[3]) {
  const auto rounded = [](float y) { return u16(ptx::pack_bf16(y, 0)); };
  const u32 bits = bit_cast<u32>(x), magnitude = bits % 0x80000000;
  const bool is_finite = magnitude < 0x7f800000, would_overflow = magnitude >= 0x7f7f8000;
  terms[0] = !is_finite ? bits >> 31 << 15 | 0x3f80 : would_overflow ? bits >> 16 : rounded(x);
  x -= widen(bf16{terms[0]});
  terms[1] = is_finite ? rounded(x) : 0;
  terms[2] = rounded(x - widen(bf16{terms[1]}));
}

// Writes lines along K in which each MMA_K numbers become their first terms, their second and their third.
DEVICE void split(const fp32* source, i64 ld, i64 step, i64 batch_stride, u16* target, i64 pitch, int length,
                  int lines, int batches) {
  rearrange<8>(source, ld, step, batch_stride, length, lines, batches, [&](i64 line, int at, Vector<fp32, 8> run) {
    if (at / MMA_K * MMA_K >= length) return;
    u16 terms[8][3];
#pragma unroll
    for (int i = 0; i < 8; ++i) split_number(run.at[i], terms[i]);
#pragma unroll
    for (int term = 0; term < 3; ++term) {
      Vector<u16, 8> chunk;
#pragma unroll
      for (int i = 0; i < 8; ++i) chunk.at[i] = terms[i][term];
      u16* const address = target + line * pitch + (at / MMA_K * 3 + term) * MMA_K + at % MMA_K;
      ptx::store_global(reinterpret_cast<Vector<u16, 8>*>(address), chunk);
    }
  });
}

// Writes lines {{ "across" if design.cuts_k else "along" }} K, the only way in which {{ "a group can be loaded" if design.grouped else "the tensor cores read this type" }}.
template <typename T>
DEVICE void transpose(const T* source, i64 ld, i64 step, i64 batch_stride, T* target, i64 pitch, int length,
                      int lines, int batches) {
  constexpr int RUN = sizeof(Chunk) / sizeof(T);
  rearrange<RUN>(source, ld, step, batch_stride, length, lines, batches, [&](i64 line, int at, Vector<T, RUN> run) {
    if (at < length) ptx::store_global(reinterpret_cast<Vector<T, RUN>*>(target + line * pitch + at), run);
  });
}
