// The offsets of groups. Each counts as no less than those before it and no more than `limit`, so that none can lead
// outside the arrays. A whole warp reads them together, and the previous kernel may be writing them.
struct Offsets {
  const i32* data;
  i64 step;
  int count, limit;

  DEVICE int at(int group) const { return group < count ? smaller(ptx::load_global(data + group * step), limit) : 0; }

  // Returns where a group starts.
  DEVICE int start_of(int group) const {
    int start = 0;
#pragma unroll 4
    for (int before = lane(); before < group; before += 32) start = larger(start, at(before));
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

  DEVICE void advance(const Offsets& offsets) {
    first += 32;
    const int least = ptx::shuffle(end, 31);
    end = scan(larger(offsets.at(group()), least), [](int x, int y) { return larger(x, y); });
    const int previous = ptx::shuffle(end, (lane() - 1) % 32);
    start = lane() ? previous : least;
  }
};
