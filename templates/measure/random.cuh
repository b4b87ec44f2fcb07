// SplitMix64's output function.
__device__ inline Word64 scramble(Word64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

__device__ inline Word64 random_word(Word64 origin, Index i) { return scramble(origin + Word64(i + 1) * 0x9e3779b97f4a7c15); }
