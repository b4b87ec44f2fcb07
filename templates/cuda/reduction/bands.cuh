// One warp would take long to read very many parts. So their chunks are cut into bands, which different warps add up.
constexpr int CHUNKS_IN_FLIGHT = {{ plan.summing.chunks_in_flight }};

DEVICE Chunk add_chunks(Chunk x, Chunk y) {
  using Terms = Vector<{{ "u32" if arithmetic.sum == "int32" else "Sum" }}, CHUNK_SUMS>;
  Terms sums = bit_cast<Terms>(x);
#pragma unroll
  for (int i = 0; i < CHUNK_SUMS; ++i) sums.at[i] += bit_cast<Terms>(y).at[i];
  return bit_cast<Chunk>(sums);
}

// Adds up a band of all the parts into part 0's slot. Lanes that a narrow band leaves over share out the parts. The
// order of the additions depends only on the number of parts.
DEVICE void sum_band(Chunk* slots, u32 parts, u32 start, u32 end) {
  u32 across = 32, down = 1;
  while (across >= 2 * (end - start)) across /= 2, down *= 2;
  const u32 row = lane() * down / 32;
#pragma unroll 1
  for (; start < end; start += across) {
    const u32 chunk = start + (lane() & (across - 1));
    Chunk* const column = slots + smaller(chunk, end - 1);
    Chunk total{};
#pragma unroll 1
    for (u32 part = row; part < parts; part += CHUNKS_IN_FLIGHT * down) {
      Chunk loaded[CHUNKS_IN_FLIGHT];  // with no conditions, so that the loads overlap
#pragma unroll
      for (int i = 0; i < CHUNKS_IN_FLIGHT; ++i) loaded[i] = ptx::load_coherent(column + smaller(part + i * down, parts - 1) * SLOT);
#pragma unroll
      for (int i = 0; i < CHUNKS_IN_FLIGHT; ++i)
        if (part + i * down < parts) total = add_chunks(total, loaded[i]);
    }
    ptx::sync_warp();
#pragma unroll 1
    for (u32 distance = across; distance < 32; distance *= 2) {
      Chunk other;
#pragma unroll
      for (int i = 0; i < 4; ++i) other.words[i] = ptx::shuffle(total.words[i], lane() ^ distance);
      total = add_chunks(total, other);
    }
    if (row == 0 && chunk < end) ptx::store_global(column, total);
  }
}

// Each lane counts this part in at one band. The holder of part i lingers to be the last at band i, and the last at a
// band adds it up. Whoever completes the last band takes the whole sum, and returns true.
DEVICE bool meet_in_bands(Sums& acc, u32 own, u32 parts, u32* counter, u32* band_counters, Chunk* slots) {
  constexpr int PATIENCE = 96;  // looks at a counter. A block that comes later still has to add up every band
  const u32 bands = smaller(parts, 32u);
  write_partial(acc, [&](int chunk, Chunk sums) { ptx::store_global(slots + own * SLOT + chunk + lane(), sums); });
  ptx::sync_warp();
  u32* const own_counter = band_counters + lane();
  bool is_last = lane() < bands && lane() != own && ptx::increment(own_counter) == parts - 1;
  ptx::sync_warp();
  if (lane() == own) is_last = reaches(own_counter, parts - 1, PATIENCE) || ptx::increment(own_counter) == parts - 1;
  if (is_last) ptx::store_global(own_counter, 0u);
  const u32 taken = ptx::sum_lanes(u32(is_last) << lane());
  if (!taken) return false;

  ptx::sync_warp();  // extends each lane's acquire to the others
#pragma unroll 1
  for (u32 band = 0; band < bands; ++band)
    if (taken >> band & 1) sum_band(slots, parts, band * PARTIAL_CHUNKS / bands, (band + 1) * PARTIAL_CHUNKS / bands);
  ptx::sync_warp();
  if (!ptx::count_lanes(is_last && ptx::increment(counter) == bands - 1)) return false;

  ptx::sync_warp();
  if (lane() == 0) ptx::store_global(counter, 0u);
  acc.fill(Sum(0));
  add_partial(acc, [&](int chunk) { return ptx::load_coherent(slots + chunk + lane()); });
  return true;
}
