// Loads the first `bytes` bytes of a chunk, and fills the rest of it with zeros.
DEVICE Chunk load_chunk(const u8* source, int bytes) {
  if (bytes == sizeof(Chunk)) return ptx::load_global(reinterpret_cast<const Chunk*>(source));
  u64 low = 0, high = 0;
#pragma unroll 1
  for (int i = bytes - 1; i >= 0; --i) {
    high = high << 8 | low >> 56;
    low = low << 8 | ptx::load_global(source + i);
  }
  return bit_cast<Chunk>(Vector<u64, 2>{low, high});
}
