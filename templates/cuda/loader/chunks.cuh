// Loads the first `bytes` bytes of a piece, and fills the rest of it with zeros.
template <typename Piece>
DEVICE Piece load_piece(const u8* source, int bytes) {
  if (bytes == sizeof(Piece)) return ptx::load_global(reinterpret_cast<const Piece*>(source));
  if constexpr (sizeof(Piece) == sizeof(Input)) return Piece{};
  u64 low = 0, high = 0;
#pragma unroll 1
  for (int i = bytes - 1; i >= 0; --i) {
    high = high << 8 | low >> 56;
    low = low << 8 | ptx::load_global(source + i);
  }
  if constexpr (sizeof(Piece) == sizeof(Chunk)) return bit_cast<Piece>(Vector<u64, 2>{low, high});
  else return Piece(low);
}
