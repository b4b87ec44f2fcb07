// Stands in for templates/cuda/ptx/*.cuh, below a kernel's types and constants.
#include <utility>

#include "machine.h"

namespace ptx {

using machine::block_count, machine::block_index, machine::thread_index;
using machine::cluster_arrive, machine::cluster_wait, machine::elect, machine::sync_block, machine::sync_warp;
using machine::wait_for_previous_kernel;

template <typename T>
inline T shuffle(T value, int lane) {
  u64 bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = machine::shuffle(bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}
template <int WIDTH>
inline u32 shuffle_within(u32 value, int lane) { return shuffle(value, thread_index() % 32 / WIDTH * WIDTH + lane % WIDTH); }
using machine::sum_lanes;
inline u32 count_lanes(bool holds) { return sum_lanes(holds); }
template <int ID, int COUNT>
inline void sync_threads() { machine::sync_threads(ID, COUNT); }
inline void cluster_arrive_relaxed() { cluster_arrive(); }
inline void cluster_arrive_after_writes() { cluster_arrive(); }
inline void cluster_arrive_after_reads() { cluster_arrive(); }
template <int COUNT>
inline void grow_registers() { machine::set_registers(COUNT, true); }
template <int COUNT>
inline void shrink_registers() { machine::set_registers(COUNT, false); }
inline void let_next_kernel_start() {}
inline void prefetch_global(const void*) {}

template <typename T>
inline T load_global(const T* address) { return *static_cast<T*>(machine::global(address, sizeof(T))); }
template <typename T>
inline void store_global(T* address, T value) { *static_cast<T*>(machine::global(address, sizeof(T))) = value; }
inline Chunk load_coherent(const Chunk* address) { return load_global(address); }
inline u32 load_acquire(const u32* counter) { return machine::atomic_add(counter, 0); }
inline u32 increment(u32* counter) { return machine::atomic_add(counter, 1); }

using machine::fence_async, machine::shared_base;

template <typename T>
inline T load_shared(u32 address, u32 offset = 0) {
  return *static_cast<T*>(machine::shared(address + offset, sizeof(T), false));
}
template <typename T>
inline void store_shared(u32 address, T value, u32 offset = 0) {
  *static_cast<T*>(machine::shared(address + offset, sizeof(T), true)) = value;
}
inline Chunk load_peer(u32 address, u32 rank) {
  return *static_cast<const Chunk*>(machine::peer_shared(machine::at_peer(address, rank), sizeof(Chunk)));
}
template <bool TRANSPOSE, typename... Registers>
inline void store_matrices(u32 address, Registers... values) {
  const u32 registers[] = {values...};
  machine::store_matrices(address, registers, sizeof...(values), TRANSPOSE);
}
template <bool TRANSPOSE>
inline void store_two_matrices(u32 address, u32 a, u32 b) { store_matrices<TRANSPOSE>(address, a, b); }
template <bool TRANSPOSE>
inline void load_matrices(u32 (&words)[4], u32 address, u32 offset = 0) {
  machine::load_matrices(address + offset, words, TRANSPOSE);
}

using machine::arrive_after_copies, machine::commit_copies;

template <int WIDTH>
inline void copy_piece(u32 target, const void* source, u32 bytes) {
  static_assert(WIDTH == 4 || WIDTH == 8 || WIDTH == 16);
  machine::copy_piece(target, source, bytes, WIDTH);
}
template <int WIDTH>
inline void copy_or_clear_piece(u32 target, const void* source, bool is_cleared, bool is_wanted = true) {
  if (is_wanted) copy_piece<WIDTH>(target, source, is_cleared ? 0 : WIDTH);
}
// Folders that were built earlier use these two names.
inline void copy_chunk(u32 target, const void* source, u32 bytes) { copy_piece<16>(target, source, bytes); }
inline void copy_or_clear_chunk(u32 target, const void* source, bool is_cleared) {
  copy_chunk(target, source, is_cleared ? 0 : sizeof(Chunk));
}
template <int PENDING>
inline void wait_for_copies() { machine::wait_for_copies(PENDING); }

using machine::init_barrier, machine::wait;

inline void fence_barrier_init() {}
inline void arrive(u32 barrier) { machine::arrive(barrier, 0); }
inline void arrive_expecting(u32 barrier, u32 bytes) { machine::arrive(barrier, bytes); }
inline void wait_for_peers(u32 barrier, u32 parity) { machine::wait(barrier, parity); }
inline void arrive_at_peer(u32 barrier, u32 rank) { machine::arrive_remotely(machine::at_peer(barrier, rank)); }

using machine::commit_stores, machine::tma_load, machine::tma_multicast, machine::tma_store;

inline void prefetch_map(const TensorMap* map) { machine::check_map(map); }
inline void tma_prefetch(const TensorMap* map, int x, int, int) { machine::tma_prefetch(map, x); }
template <int PENDING>
inline void wait_for_stores() { machine::wait_for_stores(PENDING); }

template <typename T>
constexpr machine::Type TYPE = std::is_same_v<T, bf16>   ? machine::BF16
                               : std::is_same_v<T, e4m3>  ? machine::E4M3
                               : std::is_same_v<T, e5m2>  ? machine::E5M2
                               : std::is_same_v<T, int8>  ? machine::INT8
                               : std::is_same_v<T, fp32>  ? machine::FP32
                               : std::is_same_v<T, int32> ? machine::INT32
                               : std::is_same_v<T, fp64>  ? machine::FP64
                                                          : machine::FP16;  // alone, or two to a u32

using machine::mma_commit, machine::mma_fence;

template <int PENDING>
inline void mma_wait() { machine::mma_wait(PENDING); }
template <typename T>
inline void pin(T&) {}
inline void pin_operand(u32 (&)[4]) {}
template <int COLUMNS, typename T>
inline void mma(T* d, const u32 (&left)[4], u64 right) {
  static_assert(COLUMNS % 8 == 0 && COLUMNS <= 256);
  machine::mma_from_registers({TYPE<LeftElement>, TYPE<RightElement>, TYPE<T>, COLUMNS, false, !Right::K_MAJOR}, d, left, right);
}
template <int COLUMNS, typename T, typename Tile = Left>
inline void mma(T* d, u64 left, u64 right, bool add = true) {
  static_assert(COLUMNS % (std::is_same_v<Input, int8> && COLUMNS > 24 ? 16 : 8) == 0 && COLUMNS <= 256);
  machine::mma({TYPE<LeftElement>, TYPE<RightElement>, TYPE<T>, COLUMNS, !Tile::K_MAJOR, !Right::K_MAJOR}, d, left,
               right, add);
}
template <typename T>
inline void mma_sync(T* d, const void* left, const void* right) {
  machine::mma_sync({TYPE<LeftElement>, TYPE<RightElement>, TYPE<T>}, d, left, right);
}

using machine::round_to_integer, machine::round_to_tf32;

inline float to_float(fp16 value) { return machine::widen(value.bits, machine::FP16); }
template <typename T>
inline std::conditional_t<sizeof(T) == 1, u16, u32> pack(T, float low, float high) {
  return u32(machine::narrow(high, TYPE<T>)) << 8 * sizeof(T) | machine::narrow(low, TYPE<T>);
}
inline u32 pack_fp16(float low, float high) { return pack(fp16{}, low, high); }
inline u32 pack_bf16(float low, float high) { return pack(bf16{}, low, high); }
inline u16 pack_e4m3(float low, float high) { return pack(e4m3{}, low, high); }
inline u16 pack_e5m2(float low, float high) { return pack(e5m2{}, low, high); }

inline u32 mask_and_set(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }
inline u32 mask_and_flip(u32 x, u32 mask, u32 bits) { return (x & mask) ^ bits; }
inline u32 choose_bits(u32 x, u32 y, u32 mask) { return (x & mask) | (y & ~mask); }
inline u32 both_low(u32 pair) { return pair << 16 | pair % 0x10000; }
inline u32 both_high(u32 pair) { return both_low(pair >> 16); }
inline u32 max_bf16(u32 x, u32 y) {
  const auto larger = [](u16 a, u16 b) -> u32 { return machine::widen(a, machine::BF16) > machine::widen(b, machine::BF16) ? a : b; };
  return larger(x >> 16, y >> 16) << 16 | larger(x, y);
}
using machine::choose_bytes;
inline u32 fma_fp16(u32 x, u32 y, u32 z) { return machine::fma_pairs(machine::FP16, x, y, z); }
inline u32 fma_bf16(u32 x, u32 y, u32 z) { return machine::fma_pairs(machine::BF16, x, y, z); }

inline float add(float x, float y) { return x + y; }
inline double add(double x, double y) { return x + y; }
inline float exp2(float x) { return exp2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float max(float x, float y) { return x != x || x > y ? x : y; }
inline float min(float x, float y) { return x != x || x < y ? x : y; }

// As the driver does, reads each parameter at the size that the kernel declares.
template <typename... Types, auto... I>
void unpack(void (*kernel)(Types...), void** parameters, std::index_sequence<I...>) {
  kernel(*static_cast<Types*>(parameters[I])...);
}
template <typename... Types>
void call(void (*kernel)(Types...), void** parameters) {
  unpack(kernel, parameters, std::index_sequence_for<Types...>{});
}

}  // namespace ptx

// One of these follows the source for each kernel in it.
#define EXPORT_KERNEL(symbol, ...)                                                       \
  extern "C" __attribute__((visibility("default"))) const machine::Kernel emulated_##symbol{ \
      [](void** parameters) { ptx::call(symbol, parameters); }, __VA_ARGS__};
