// The tensor memory accelerator: boxes copied between global and shared memory, late.
#include <algorithm>
#include <cstring>

#include "state.h"

namespace machine {
namespace {

// As device.py encodes it.
struct Map {
  u64 address, rank, element, swizzle, sizes[3], strides[2], box[3], is_tf32;

  u32 line_bytes() const { return box[0] * element; }
  u32 bytes() const { return line_bytes() * box[1] * box[2]; }
};

const Map& read_map(const void* address, int x) {
  const Map& map = *static_cast<const Map*>(address);
  if (map.rank != 3) fail("uses a tensor map of rank %llu (0 if it was never encoded) as one of rank 3", map.rank);
  if (x * map.element % CHUNK) fail("a box starts at element %d of a line, which is not a multiple of 16 bytes", x);
  return map;
}

// Calls visit(in shared memory, in global memory, bytes that lie inside the tensor) for each chunk of a box.
template <typename Visit>
void for_each_chunk(Block& block, u32 start, const Map& map, long x, long y, long z, Visit visit) {
  for (u32 line = 0; line < map.box[1] * map.box[2]; ++line) {
    const u64 row = y + line % map.box[1], matrix = z + line / map.box[1];
    const u64 length = row < map.sizes[1] && matrix < map.sizes[2] ? map.sizes[0] * map.element : 0;
    for (u32 byte = 0; byte < map.line_bytes(); byte += CHUNK) {
      const u64 along = x * map.element + byte;  // vast if negative
      visit(shared_bytes(block, swizzled(start + line * map.line_bytes() + byte, map.swizzle), CHUNK, CHUNK),
            map.address + matrix * map.strides[1] + row * map.strides[0] + along,
            along < length ? std::min<u64>(CHUNK, length - along) : 0);
    }
  }
}

// The box may be written at any time from now, so it holds garbage until it lands.
void load_into(Block& block, u32 target, const Map& map, int x, int y, int z, u32 barrier) {
  require_previous_kernel();
  memset(shared_bytes(block, target, map.bytes(), 128), GARBAGE, map.bytes());
  for (u32 byte = 0; byte < map.bytes(); byte += CHUNK)
    if (const auto [reader, fences] = block.readers[(target - SHARED_START + byte) / CHUNK]; reader && reader->fences == fences)
      fail("a TMA load may overtake thread %u's read, which no proxy fence has followed", reader->index);
  send(block, [=, &block] {
    for_each_chunk(block, target, map, x, y, z, [&](u8* chunk, u64 address, u64 inside) {
      memset(chunk, 0, CHUNK);
      if (inside) memcpy(chunk, global_bytes(address, inside), inside);
      if (map.is_tf32)
        for (u32& word : *reinterpret_cast<u32(*)[4]>(chunk)) word = round_to_tf32(word);
    });
    signal(block, barrier, 0, -int(map.bytes()));
  });
}

}  // namespace

void fence_async() {
  for (const u32 chunk : self->unfenced) --own_block().unfenced[chunk];
  self->unfenced.clear(), ++self->fences;
  self->fenced_copies = own_block().landed_copies;
}

void check_map(const void* map) { read_map(map, 0); }
void tma_prefetch(const void* map, int x) { read_map(map, x); }

void tma_load(u32 target, const void* map, int x, int y, int z, u32 barrier) {
  load_into(own_block(), own_offset(target), read_map(map, x), x, y, z, own_offset(barrier));
}

void tma_multicast(u32 target, const void* map, int x, int y, int z, u32 barrier, u32 ranks) {
  for (u32 rank = 0; rank < 16; ++rank)
    if (ranks >> rank & 1)
      load_into(block_at(at_peer(target, rank)), own_offset(target), read_map(map, x), x, y, z, own_offset(barrier));
}

void tma_store(u32 source, const void* given, int x, int y, int z, u64) {
  const Map& map = read_map(given, x);
  Block& block = own_block();
  const u32 start = own_offset(source);
  require_previous_kernel();
  if (x < 0 || y < 0 || z < 0) fail("a TMA store starts at a negative coordinate");
  shared_bytes(block, start, map.bytes(), 128);
  for (u32 byte = 0; byte < map.bytes(); byte += CHUNK)
    if (block.unfenced[(start - SHARED_START + byte) / CHUNK]) fail("a TMA store reads writes that no proxy fence has followed");

  // A ragged line is clipped only to a whole chunk.
  const auto copy = [=, &block] {
    for_each_chunk(block, start, map, x, y, z, [](const u8* chunk, u64 address, u64 inside) {
      if (inside) memcpy(global_bytes(address, CHUNK), chunk, CHUNK);
    });
  };
  // Mostly as late as the waits allow. At once, it shows a store that overtakes what it should follow.
  if (random_below(4)) return block.stores[self->index].issue(copy);
  copy();
  block.stores[self->index].issue([] {});
}

void commit_stores() { own_block().stores[self->index].commit(); }
void wait_for_stores(u32 pending) { own_block().stores[self->index].complete(pending); }

}  // namespace machine
