// The state of the emulated machine, which its parts share.
#pragma once

#include <setjmp.h>

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "machine.h"

namespace machine {

using u8 = unsigned char;

constexpr u32 WARP = 32, CHUNK = 16;
constexpr u8 GARBAGE = 0xff;  // NaN in every floating-point type
constexpr u32 TF32_BITS = ~0u << 13;
// A shared address holds its block's rank in the top byte, and the first kibibyte is the system's.
constexpr u32 RANK_SHIFT = 24, SHARED_START = 1024;

// Work that is done no sooner than a wait demands, in the groups that commits make.
struct Groups {
  std::deque<std::function<void()>> jobs;
  std::deque<u64> ends;  // of each committed group, counted in jobs
  u64 issued = 0;

  void issue(std::function<void()> job) { jobs.push_back(std::move(job)), ++issued; }
  void commit() { ends.push_back(issued); }
  u64 due(u32 pending) const { return ends.size() > pending ? ends[ends.size() - pending - 1] : 0; }
  void run_until(u64 end) {
    for (; issued - jobs.size() < end; jobs.pop_front()) jobs.front()();
  }
  void complete(u32 pending) {
    run_until(due(pending));
    while (ends.size() > pending) ends.pop_front();
  }
};

struct Thread {
  // It cannot run while *word == value.
  const u32* word = nullptr;
  u32 value = 0;
  bool exited = false, saw_previous_kernel = false, in_cluster_barrier = false;
  u32 fenced_copies = 0;  // of its block's, that had landed at its last proxy fence
  u32 index = 0, cluster_round = 0, atomics = 0, fences = 0, awaited_barrier = 0;
  const char* awaited = "";
  struct Fiber* fiber = nullptr;
  struct Warp* warp = nullptr;
  std::vector<u32> unfenced;  // chunks of shared memory written since its last proxy fence
};

// Where threads or warps meet. Each meeting ends a round.
struct Meeting {
  u32 arrived = 0, round = 0;

  void end_if(u32 expected) {
    if (arrived && arrived == expected) arrived = 0, ++round;
  }
};

struct Warp {
  std::array<Thread, WARP> lanes;
  struct Block* block = nullptr;
  u32 index = 0, live = WARP, registers = 0, sloth = 1;
  Meeting meeting;
  const char* instruction = "";  // that the lanes are meeting at
  u64 uniform = 0, offered[2][WARP] = {};
  u32 barrier_round = 0;
  bool mma_fenced = false;
  Groups mmas;
};

struct Barrier {
  u32 arrivals, pending, parity;  // of the phase in progress
  int bytes;
};

struct Block {
  std::vector<Warp> warps;
  struct Cluster* cluster = nullptr;
  u32 index = 0, rank = 0, live_warps = 0, free_registers = 0;
  u32 delay = 0;     // steps before it starts
  u32 incoming = 0;  // loads and arrivals on their way to it
  u32 mmas_issued = 0;
  std::vector<u8> memory;
  std::vector<u16> unfenced;  // writes to each chunk
  u32 landed_copies = 0;
  std::vector<u32> landed;  // that count, when cp.async last wrote each chunk
  std::vector<std::pair<const Thread*, u32>> readers;  // the last of each chunk, and its proxy fences until then
  std::map<u32, Barrier> barriers;
  std::map<u32, Groups> stores, copies;  // by thread
  Meeting named[16];
};

struct Cluster {
  std::vector<Block> blocks;
  u32 live = 0;  // threads
  Meeting meeting;
};

extern Thread* self;  // null between threads

inline Block& own_block() { return *self->warp->block; }

// Ends the launch with this message.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);
u32 random_below(u32 limit);

// Lets other threads run: until the word changes, or just for a while.
void block_while(const u32& word, u32 value, const char* awaited);
void dawdle();

// The warp's lanes meet at an instruction, with a `uniform` operand that they must agree on and one each of
// their own. The last to come calls `finish`. Returns each lane's operand.
const u64* converge(const char* instruction, u64 uniform = 0, u64 own = 0,
                    const std::function<void(const u64*)>& finish = nullptr);

// Does the job at some later time, in no order, provided that the block still runs.
void send(Block& block, std::function<void()> job);

void require_previous_kernel();
u8* global_bytes(u64 address, u64 size);
u8* shared_bytes(Block& block, u32 address, u32 size, u32 alignment);
Block& block_at(u32 address);
u32 own_offset(u32 address);
void signal(Block& block, u32 barrier, u32 arrivals, int bytes);

inline u32 size_of(Type type) { return type <= BF16 ? 2 : type <= INT8 ? 1 : type <= INT32 ? 4 : 8; }
inline u32 offset_of(u32 address) { return address % (1 << RANK_SHIFT); }

// The pattern follows the address, not the start of the tile. A span of 16 bytes or none is no swizzle.
inline u32 swizzled(u32 address, u32 span) { return span ? address ^ (address >> 7 & (span / CHUNK - 1)) << 4 : address; }

}  // namespace machine
