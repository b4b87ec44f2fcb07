// A warp's partial sums travel as chunks, lane by lane, in the order of its registers.
constexpr int OWN_SUMS = FRAGMENTS * FRAGMENT_VALUES, CHUNK_SUMS = sizeof(Chunk) / sizeof(Sum);
constexpr int PARTIAL_CHUNKS = (OWN_SUMS + CHUNK_SUMS - 1) / CHUNK_SUMS * 32;
constexpr int PARTS_IN_FLIGHT = {{ plan.parts_in_flight }};  // that a warp loads at once

template <typename Store>
DEVICE void write_partial(const Sums& acc, Store store) {
#pragma unroll
  for (int first = 0; first < OWN_SUMS; first += CHUNK_SUMS) {
    Vector<Sum, CHUNK_SUMS> sums{};
#pragma unroll
    for (int i = first; i < first + CHUNK_SUMS && i < OWN_SUMS; ++i)
      sums.at[i - first] = acc.fragments[i / FRAGMENT_VALUES][i % FRAGMENT_VALUES];
    store(first / CHUNK_SUMS * 32, bit_cast<Chunk>(sums));
  }
}

template <typename Load>
DEVICE void add_partial(Sums& acc, Load load) {
#pragma unroll
  for (int first = 0; first < OWN_SUMS; first += CHUNK_SUMS) {
    const auto sums = bit_cast<Vector<Sum, CHUNK_SUMS>>(load(first / CHUNK_SUMS * 32));
#pragma unroll
    for (int i = first; i < first + CHUNK_SUMS && i < OWN_SUMS; ++i)
      acc.fragments[i / FRAGMENT_VALUES][i % FRAGMENT_VALUES] += {{ "u32(sums.at[i - first])" if arithmetic.sum == "int32" else "sums.at[i - first]" }};
  }
}

// Every sum is ((p0 + p1) + p2) + ..., whoever computes it, so its bits never vary. The holder of p0 or p1
// can start from its registers; any other starts from nothing, and reads its own part back in its turn.
DEVICE bool starts_from_registers(u32 part) { return part < 2; }

template <typename Load>
DEVICE void sum_partials(Sums& acc, u32 own, u32 parts, Load load) {
  if (!starts_from_registers(own)) acc.fill(Sum(-0.0));
{% if plan.parts_in_flight > 1 %}
#pragma unroll 1
  for (u32 first = 0; first < parts; first += PARTS_IN_FLIGHT) {
    Chunk loaded[PARTS_IN_FLIGHT][PARTIAL_CHUNKS / 32];  // with no conditions, so that the loads overlap
#pragma unroll
    for (int i = 0; i < PARTS_IN_FLIGHT; ++i)
#pragma unroll
      for (int chunk = 0; chunk < PARTIAL_CHUNKS; chunk += 32)
        loaded[i][chunk / 32] = load(smaller(first + i, parts - 1), chunk);
#pragma unroll
    for (int i = 0; i < PARTS_IN_FLIGHT; ++i)
      if (first + i < parts && (first + i != own || !starts_from_registers(own)))
        add_partial(acc, [&](int chunk) { return loaded[i][chunk / 32]; });
  }
{% else %}
#pragma unroll 1
  for (u32 part = 0; part < parts; ++part)
    if (part != own || !starts_from_registers(own)) add_partial(acc, [&](int chunk) { return load(part, chunk); });
{% endif %}
}

DEVICE bool has_results(const Arguments& args, const Work& work, Warp warp) {
{% if epilogue.folds_down %}
  // Even a warp with no rows owes the finishing kernel its part.
  return work.row < args.rows && warp.out_column() < args.columns - work.column;
{% else %}
  return warp.out_row(0) < smaller(OUT_ROWS, args.rows - work.row) &&
         warp.out_column() < args.columns - work.column;
{% endif %}
}
