// A stable counting sort of the tokens' choices by expert. A choice's place in that order is its slot.
//
// Each block takes a run of the choices, and each of its warps a part of that run. `experts_count` writes how often
// each block meets each expert, and `experts_sort` adds those counts up and places the choices. With one block,
// `experts_sort` runs alone. Nothing is atomic, so the order is the same every time.

{% include "cuda/small_kernel.cuh" %}

using Index = {{ index }};
using Weight = {{ weight }};

constexpr int EXPERTS = {{ experts }}, TOP_K = {{ top_k }};
constexpr int BUCKETS = EXPERTS + 1;  // the last takes every index that is no expert
constexpr int WARPS = THREADS / 32, ROUNDS = {{ rounds }};  // a lane takes one choice in each round

// Shared memory holds these for each bucket.
DEVICE u32 total_at(int bucket) { return ptx::shared_base() + 4 * bucket; }  // its choices in all blocks
DEVICE u32 start_at(int bucket) { return total_at(BUCKETS + bucket); }       // this block's first slot
DEVICE u32 count_at(int row, int bucket) { return start_at(BUCKETS) + 2 * (row * BUCKETS + bucket); }  // a row for each warp

DEVICE i64 choice_of(int round) { return ((i64(ptx::block_index()) * WARPS + warp()) * ROUNDS + round) * 32 + lane(); }

// Counts the warp's choices into its row, and ranks each among the warp's earlier choices of the same bucket.
struct Tally {
  int buckets[ROUNDS], ranks[ROUNDS];  // past the last choice, the bucket is -1

  DEVICE Tally(const Index* indices, i64 choices) {
    for (int bucket = lane(); bucket < BUCKETS; bucket += 32) ptx::store_shared(count_at(warp(), bucket), u16(0));
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const bool inside = choice_of(round) < choices;
      const Index index = inside ? ptx::load_global(indices + choice_of(round)) : 0;
      buckets[round] = !inside ? -1 : index >= 0 && index < EXPERTS ? int(index) : EXPERTS;
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      if (choice_of(round) - lane() >= choices) break;
      const int bucket = buckets[round];
      int before = 0, alike = 0;
#pragma unroll
      for (int other = 0; other < 32; ++other) {
        const bool is_alike = ptx::shuffle(bucket, other) == bucket;
        before += is_alike && other < lane();
        alike += is_alike;
      }
      ptx::sync_warp();
      if (bucket >= 0) ranks[round] = before + ptx::load_shared<u16>(count_at(warp(), bucket));
      ptx::sync_warp();
      if (bucket >= 0 && before + 1 == alike) ptx::store_shared(count_at(warp(), bucket), u16(ranks[round] + 1));
    }
    ptx::sync_block();
  }
};

// Replaces each warp's count by the sum of the earlier warps', and returns the block's count.
DEVICE int scan_warps(int bucket) {
  u16 counts[WARPS];
#pragma unroll
  for (int row = 0; row < WARPS; ++row) counts[row] = ptx::load_shared<u16>(count_at(row, bucket));
  int sum = 0;
#pragma unroll
  for (int row = 0; row < WARPS; ++row) {
    ptx::store_shared(count_at(row, bucket), u16(sum));
    sum += counts[row];
  }
  return sum;
}

// One warp adds the earlier buckets' totals to each bucket's start. Each lane takes a run of buckets.
DEVICE void scan_buckets(i32* offsets) {
  constexpr int RUN = (BUCKETS + 31) / 32;
  const int first = lane() * RUN, last = first + RUN < BUCKETS ? first + RUN : BUCKETS;
  int own = 0;
  for (int bucket = first; bucket < last; ++bucket) own += ptx::load_shared<int>(total_at(bucket));
  int end = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = ptx::shuffle(end, (lane() + 32 - distance) % 32);
    if (lane() >= distance) end += earlier;
  }
  end -= own;
  for (int bucket = first; bucket < last; ++bucket) {
    ptx::store_shared(start_at(bucket), end + ptx::load_shared<int>(start_at(bucket)));
    end += ptx::load_shared<int>(total_at(bucket));
    if (ptx::block_index() == 0 && bucket < EXPERTS) ptx::store_global(offsets + bucket, end);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) experts_count(i64 choices, const Index* indices, i32* counts) {
  const Tally tally(indices, choices);
  for (int bucket = ptx::thread_index(); bucket < BUCKETS; bucket += THREADS)
    ptx::store_global(counts + i64(ptx::block_index()) * BUCKETS + bucket, scan_warps(bucket));
}

// `offsets` gets the end of each expert's slots, `tokens` each slot's token, and `slots` each choice's slot. The last
// two get -1 for an index that is no expert. Unless `shares` is null, it gets each slot's weight.
extern "C" __global__ void __launch_bounds__(THREADS) experts_sort(
    i64 choices, const Index* indices, const i32* counts, const Weight* weights,
    i32* offsets, i32* tokens, i32* slots, float* shares) {
  const Tally tally(indices, choices);
  const int blocks = ptx::block_count(), block = ptx::block_index();
  for (int bucket = ptx::thread_index(); bucket < BUCKETS; bucket += THREADS) {
    const int own = scan_warps(bucket);
    int before = 0, total = blocks == 1 ? own : 0;
    constexpr int IN_FLIGHT = 32;  // loads that a thread issues before it waits for any
#pragma unroll 1
    for (int first = 0; blocks > 1 && first < blocks; first += IN_FLIGHT) {
      int loaded[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        loaded[i] = first + i < blocks ? ptx::load_global(counts + i64(first + i) * BUCKETS + bucket) : 0;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        total += loaded[i];
        if (first + i < block) before += loaded[i];
      }
    }
    ptx::store_shared(total_at(bucket), total);
    ptx::store_shared(start_at(bucket), before);
  }
  ptx::sync_block();
  if (warp() == 0) scan_buckets(offsets);

  float own_shares[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round)
    own_shares[round] = shares && tally.buckets[round] >= 0 ? widen(ptx::load_global(weights + choice_of(round))) : 0;
  ptx::sync_block();
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int bucket = tally.buckets[round];
    if (bucket < 0) break;
    const int slot =
        ptx::load_shared<int>(start_at(bucket)) + ptx::load_shared<u16>(count_at(warp(), bucket)) + tally.ranks[round];
    ptx::store_global(slots + choice_of(round), bucket < EXPERTS ? slot : -1);
    ptx::store_global(tokens + slot, bucket < EXPERTS ? int(choice_of(round)) / TOP_K : -1);
    if (shares) ptx::store_global(shares + slot, own_shares[round]);
  }
}
