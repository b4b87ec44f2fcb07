// The offsets of groups. Each counts as no less than those before it and no more than `limit`, so that none can lead
// outside the arrays. A whole warp reads them together, and the previous kernel may be writing them.
struct Offsets {
  const i32* data;
  i64 step;
  int count, limit;

  // Groups past the last repeat its offset.
  DEVICE int raw(int group) const { return ptx::load_global(data + smaller(group, count - 1) * step); }
  DEVICE int at(int group) const { return smaller(raw(group), limit); }

  // Returns where a group starts.
  DEVICE int start_of(int group) const {
    constexpr int IN_FLIGHT = 16;  // loads that a lane issues before it waits for any
    int start = 0;
#pragma unroll 1
    for (int first = 0; first < group; first += 32 * IN_FLIGHT)
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) start = larger(start, at(smaller(first + 32 * i + lane(), group - 1)));
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) start = larger(start, ptx::shuffle(start, lane() ^ bit));
    return start;
  }
};

// Returns the lane's value combined with those of all the lanes before it.
template <typename T, typename Combine>
DEVICE T scan(T value, Combine combine) {
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const T earlier = ptx::shuffle(value, (lane() - distance) % 32);
    if (lane() >= distance) value = combine(earlier, value);
  }
  return value;
}

// A window is 32 consecutive groups, one for each lane. Those past the last are empty.
struct Window {
  int first, start, end;

  // The first call of `advance` leads to this group, which starts there.
  DEVICE Window(int group, int start) : first(group - 32), start(start), end(start) {}

  DEVICE int group() const { return first + lane(); }

  // Moves on by 32 groups. `offset` is that of the lane's new group. Only offsets that are out of order take a scan.
  DEVICE void advance(int offset) {
    first += 32;
    const int least = ptx::shuffle(end, 31);
    const auto find_starts = [&] {
      const int previous = ptx::shuffle(end, (lane() - 1) % 32);
      start = lane() ? previous : least;
    };
    end = larger(offset, least);
    find_starts();
    if (ptx::count_lanes(end < start) == 0) return;
    end = scan(end, [](int x, int y) { return larger(x, y); });
    find_starts();
  }
};
