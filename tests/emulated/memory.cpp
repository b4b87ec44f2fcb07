// Global and shared memory, with every access checked; cp.async; and mbarriers.
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace machine {
namespace {

constexpr u64 MOST_POISONED = 64 << 20;  // the rest of a vast allocation stays untouched, and so costs nothing
constexpr u32 MOST_ATOMICS = 100'000;
constexpr int BARRIER_LIMIT = 1 << 20;  // of arrivals, and of bytes
constexpr u64 BARRIER_MARK = 0xfffe'fffd'fffc'fffb;

std::map<u64, u64> allocations;  // the start of each, by its end

Barrier& find_barrier(Block& block, u32 offset) {
  const auto found = block.barriers.find(offset);
  if (found == block.barriers.end()) fail("block %u has no mbarrier at offset %d", block.index, offset - SHARED_START);
  if (memcmp(shared_bytes(block, offset, 8, 8), &BARRIER_MARK, 8))
    fail("block %u's mbarrier at offset %u was overwritten", block.index, offset - SHARED_START);
  return found->second;
}

}  // namespace

extern "C" u64 allocate_global(u64 size) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, size)) return 0;
  memset(memory, GARBAGE, size < MOST_POISONED ? size : MOST_POISONED);
  return allocations[u64(memory) + size] = u64(memory);
}

extern "C" bool is_global(u64 address, u64 size) {
  const auto found = allocations.upper_bound(address);
  return found != allocations.end() && found->second <= address && size <= found->first - address;
}

extern "C" void free_global(u64 address) {
  allocations.erase(allocations.upper_bound(address));
  free(reinterpret_cast<void*>(address));
}

u8* global_bytes(u64 address, u64 size) {
  if (!is_global(address, size)) fail("%llu bytes at global address %#llx are out of bounds", size, address);
  return reinterpret_cast<u8*>(address);
}

void* global(const void* address, u32 size) {
  require_previous_kernel();
  if (u64(address) % size) fail("%u bytes at global address %p are misaligned", size, address);
  return global_bytes(u64(address), size);
}

u32 atomic_add(const u32* counter, u32 amount) {
  if (++self->atomics > MOST_ATOMICS) fail("deadlock: it spins on the counter at %p", counter);
  dawdle();
  const u32 sum = *static_cast<u32*>(global(counter, sizeof(u32))) += amount;
  dawdle();
  return sum - amount;
}

u32 shared_base() { return own_block().rank << RANK_SHIFT | SHARED_START; }
u32 at_peer(u32 address, u32 rank) { return rank << RANK_SHIFT | offset_of(address); }

u32 own_offset(u32 address) {
  if (address >> RANK_SHIFT != own_block().rank) fail("shared address %#x is not in its own block", address);
  return offset_of(address);
}

Block& block_at(u32 address) {
  std::vector<Block>& blocks = own_block().cluster->blocks;
  if (address >> RANK_SHIFT >= blocks.size()) fail("its cluster has no block of rank %u", address >> RANK_SHIFT);
  return blocks[address >> RANK_SHIFT];
}

u8* shared_bytes(Block& block, u32 address, u32 size, u32 alignment) {
  const u32 offset = address - SHARED_START;
  if (!block.live_warps) fail("touches the shared memory of block %u, which has exited", block.index);
  if (u64(offset) + size > block.memory.size())
    fail("%u bytes at shared offset %d are out of bounds: there are %zu", size, offset, block.memory.size());
  if (offset & (alignment - 1)) fail("shared offset %u is misaligned: it needs %u bytes", offset, alignment);
  return &block.memory[offset];
}

void* shared(u32 address, u32 size, bool write) {
  u8* const bytes = shared_bytes(own_block(), own_offset(address), size, size);
  const u32 chunk = (offset_of(address) - SHARED_START) / CHUNK;
  if (write) ++own_block().unfenced[self->unfenced.emplace_back(chunk)];
  else own_block().readers[chunk] = {self, self->fences};
  return bytes;
}

const void* peer_shared(u32 address, u32 size) { return shared_bytes(block_at(address), offset_of(address), size, size); }

// Register i of lane l holds elements 2 (l % 4) and the next of row l / 4 of matrix i.
void store_matrices(u32 address, const u32* registers, u32 count, bool transpose) {
  struct Operands {
    const u32* registers;
    u16* line;
  } own{registers, self->index % WARP < 8 * count ? static_cast<u16*>(shared(address, CHUNK, true)) : nullptr};
  converge("stmatrix", 2 * count + transpose, u64(&own), [=](const u64* offered) {
    const auto lane = [&](u32 index) { return reinterpret_cast<const Operands*>(offered[index]); };
    for (u32 matrix = 0; matrix < count; ++matrix)
      for (u32 row = 0; row < 8; ++row)
        for (u32 column = 0; column < 8; ++column)
          lane(8 * matrix + (transpose ? column : row))->line[transpose ? row : column] =
              lane(4 * row + column / 2)->registers[matrix] >> column % 2 * 16;
  });
}

// Four matrices, laid out as for `store_matrices`.
void load_matrices(u32 address, u32* registers, bool transpose) {
  struct Operands {
    u16* halves;
    const u16* line;
  } own{reinterpret_cast<u16*>(registers), static_cast<u16*>(shared(address, CHUNK, false))};
  converge("ldmatrix", transpose, u64(&own), [=](const u64* offered) {
    const auto lane = [&](u32 index) { return reinterpret_cast<const Operands*>(offered[index]); };
    for (u32 matrix = 0; matrix < 4; ++matrix)
      for (u32 row = 0; row < 8; ++row)
        for (u32 column = 0; column < 8; ++column)
          lane(4 * row + column / 2)->halves[2 * matrix + column % 2] =
              lane(8 * matrix + (transpose ? column : row))->line[transpose ? row : column];
  });
}

// The piece may be written at any time from now, so it holds garbage until a wait demands it.
void copy_piece(u32 target, const void* source, u32 bytes, u32 width) {
  if (bytes > width || u64(source) % width) fail("cp.async cannot read %u bytes at %p", bytes, source);
  if (bytes) require_previous_kernel(), global_bytes(u64(source), bytes);
  u8* const piece = shared_bytes(own_block(), own_offset(target), width, width);
  memset(piece, GARBAGE, width);
  own_block().copies[self->index].issue([=, &block = own_block()] {
    block.landed[(piece - block.memory.data()) / CHUNK] = ++block.landed_copies;
    memset(piece, 0, width);
    if (bytes) memcpy(piece, source, bytes);
  });
}

// The copies land when the arrival does, at some later time, unless a wait demands them sooner.
void arrive_after_copies(u32 barrier) {
  Block& block = own_block();
  Groups& copies = block.copies[self->index];
  send(block, [&block, &copies, end = copies.issued, offset = own_offset(barrier)] {
    copies.run_until(end);
    signal(block, offset, 1, 0);
  });
}

void commit_copies() { own_block().copies[self->index].commit(); }
void wait_for_copies(u32 pending) { own_block().copies[self->index].complete(pending); }

void init_barrier(u32 barrier, u32 arrivals) {
  if (arrivals == 0 || arrivals >= BARRIER_LIMIT) fail("an mbarrier cannot count %u arrivals", arrivals);
  dawdle();
  memcpy(shared_bytes(own_block(), own_offset(barrier), 8, 8), &BARRIER_MARK, 8);
  own_block().barriers[offset_of(barrier)] = {arrivals, arrivals, 0, 0};
}

// `bytes` is positive when they are expected, and negative when they land.
void signal(Block& block, u32 offset, u32 arrivals, int bytes) {
  Barrier& barrier = find_barrier(block, offset);
  barrier.bytes += bytes;
  if (arrivals > barrier.pending || abs(barrier.bytes) >= BARRIER_LIMIT)
    fail("block %u's mbarrier at offset %u gets more arrivals or bytes than a phase holds", block.index, offset - SHARED_START);
  barrier.pending -= arrivals;
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.arrivals, barrier.parity ^= 1;
}

void arrive(u32 barrier, u32 bytes) {
  signal(own_block(), own_offset(barrier), 1, bytes);
  dawdle();
}

void arrive_remotely(u32 barrier) {
  Block& block = block_at(barrier);
  if (&block == &own_block()) return arrive(barrier, 0);
  send(block, [&block, barrier] { signal(block, offset_of(barrier), 1, 0); });
}

// As on the chip, a thread that sleeps through two phases misses both.
void wait(u32 barrier, u32 parity) {
  if (parity > 1) fail("waits for parity %u", parity);
  self->awaited_barrier = own_offset(barrier);
  block_while(find_barrier(own_block(), self->awaited_barrier).parity, parity, "an mbarrier");
  self->awaited_barrier = 0;
}

}  // namespace machine
