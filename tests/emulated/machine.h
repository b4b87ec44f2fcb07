// What the emulated machine offers a kernel. Each call acts for the thread that is running.
// Every kernel includes this, so it includes nothing itself: that keeps their compilation short.
#pragma once

namespace machine {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Kernel {
  void (*entry)(void** parameters);
  u32 most_threads, least_blocks = 1;  // __launch_bounds__
};

// threads.cpp
u32 thread_index(), block_index(), block_count();
void sync_warp(), sync_block(), sync_threads(u32 id, u32 count);
u64 shuffle(u64 value, u32 lane);
u32 sum_lanes(u32 value);
bool elect();
void cluster_arrive(), cluster_wait();
void set_registers(u32 count, bool grow);
void wait_for_previous_kernel();

// memory.cpp. The first two check an access, which the caller then makes.
void* global(const void* address, u32 size);
void* shared(u32 address, u32 size, bool write);
u32 shared_base(), at_peer(u32 address, u32 rank);
const void* peer_shared(u32 address, u32 size);
u32 atomic_add(const u32* counter, u32 amount);
void store_matrices(u32 address, const u32* registers, u32 count, bool transpose);
void load_matrices(u32 address, u32* registers, bool transpose);
void copy_word(u32 target, const void* source);
void copy_chunk(u32 target, const void* source, u32 bytes), commit_copies(), wait_for_copies(u32 pending);
void arrive_after_copies(u32 barrier);
void init_barrier(u32 barrier, u32 arrivals), arrive(u32 barrier, u32 bytes), arrive_remotely(u32 barrier);
void wait(u32 barrier, u32 parity);

// tma.cpp
void fence_async(), check_map(const void* map), tma_prefetch(const void* map, int x);
void tma_load(u32 target, const void* map, int x, int y, int z, u32 barrier);
void tma_multicast(u32 target, const void* map, int x, int y, int z, u32 barrier, u32 ranks);
void tma_store(u32 source, const void* map, int x, int y, int z, u64 policy);
void commit_stores(), wait_for_stores(u32 pending);

// numbers.cpp. Tensor cores read FP32 as tf32.
enum Type : unsigned char { FP16, BF16, E4M3, E5M2, INT8, FP32, INT32, FP64 };
float widen(u16 bits, Type type);
u16 narrow(float value, Type type);
u32 round_to_tf32(u32 bits);
int round_to_integer(float value);
u32 choose_bytes(u32 low, u32 high, u32 selector), fma_pairs(Type type, u32 x, u32 y, u32 z);

// mma.cpp
struct MmaShape {
  Type left, right, sum;
  u16 columns = 8;
  bool left_transposed = false, right_transposed = false;
};
void mma(MmaShape shape, void* d, u64 left, u64 right, bool accumulate);
void mma_from_registers(MmaShape shape, void* d, const u32* left, u64 right);
void mma_fence(), mma_commit(), mma_wait(u32 pending);
void mma_sync(MmaShape shape, void* d, const void* left, const void* right);

}  // namespace machine
