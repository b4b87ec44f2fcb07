// Tensor cores: each warp's 16 rows of a wgmma are computed when a wait demands them, and an mma.sync at once.
#include <cstring>

#include "state.h"

namespace machine {
namespace {

constexpr u32 MOST_DEPTH = 32, ROWS = 16, MOST_COLUMNS = 256, GROUP_WARPS = 4;
constexpr u32 FP8_SUM_BITS = ~0u << 10;  // 14 significant ones

// A float holds any product of two elements but fp64's, and any one instruction's sum of int8 products.
template <typename Real>
using Operand = Real[MOST_DEPTH][MOST_COLUMNS];
using Results = std::array<void*, WARP>;  // each lane's registers

u32 depth_of(Type type) { return type == FP64 ? 8 : 32 / size_of(type); }

template <typename T>
T read(const u8* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

// Calls store(i, value) for each of `count` adjacent elements.
template <typename Store>
void decode(const u8* bytes, Type type, u32 count, Store store) {
  const auto each = [&](auto value) {
    for (u32 i = 0; i < count; ++i) store(i, value(bytes + i * size_of(type)));
  };
  if (type == FP64) each([](const u8* x) { return read<double>(x); });
  else if (type == FP32) each([](const u8* x) { return __builtin_bit_cast(float, read<u32>(x) & TF32_BITS); });
  else if (type == INT8) each([](const u8* x) { return read<signed char>(x); });
  else if (size_of(type) == 2) each([=](const u8* x) { return widen(read<u16>(x), type); });
  else each([=](const u8* x) { return widen(*x, type); });
}

template <typename Real>
void add_to(void* registers, u32 index, Real term, const MmaShape& shape, bool accumulate) {
  if (shape.sum == INT32) {
    u32& sum = static_cast<u32*>(registers)[index];
    sum = int(term) + (accumulate ? sum : 0);
  } else if (shape.sum == FP16) {
    u16& sum = static_cast<u16*>(registers)[index];
    sum = narrow(term + (accumulate ? widen(sum, FP16) : 0), FP16);
  } else {
    Real& sum = static_cast<Real*>(registers)[index];
    sum = term + (accumulate ? sum : 0);
    if (size_of(shape.left) == 1) sum = __builtin_bit_cast(float, __builtin_bit_cast(u32, float(sum)) & FP8_SUM_BITS);
  }
}

// Of each 8 columns, lane l holds 2 (l % 4) and the next, in row l / 4 and then in the row 8 below.
template <typename Real>
void multiply(MmaShape shape, const Results& d, const Operand<Real>& a, const Operand<Real>& b, bool accumulate) {
  typedef Real Four __attribute__((vector_size(4 * sizeof(Real)), aligned(4), may_alias));
  const u32 depth = depth_of(shape.left);
  for (u32 row = 0; row < ROWS; ++row)
    for (u32 first = 0; first < shape.columns; first += 8) {
      Four sums[2] = {};
      for (u32 k = 0; k < depth; ++k) {
        const Four* const line = reinterpret_cast<const Four*>(&b[k][first]);
        sums[0] += a[k][row] * line[0], sums[1] += a[k][row] * line[1];
      }
#pragma GCC unroll 8
      for (u32 column = 0; column < 8; ++column)
        add_to<Real>(d[row % 8 * 4 + column / 2], first / 2 + row / 8 * 2 + column % 2, sums[column / 4][column % 4],
                     shape, accumulate);
    }
}

// Reads `count` positions along M or N, from `first`, a chunk at a time.
void read_operand(Operand<float>& values, u64 descriptor, bool transposed, Type type, u32 first, u32 count) {
  const auto field = [&](u32 shift) { return u32(descriptor >> shift & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32), span = 256 >> (descriptor >> 62);
  const u32 size = size_of(type), per_chunk = CHUNK / size;
  if (descriptor >> 62 == 0 || descriptor & 0x3fff'c000'c000'c000)
    fail("descriptor %#llx sets a reserved bit, or has a base offset or no swizzle, which are not emulated", descriptor);
  if (transposed && size != 2) fail("wgmma transposes only 16-bit elements");
  for (u32 i = 0; i < count; i += transposed ? per_chunk : 1)
    for (u32 k = 0; k < depth_of(type); k += transposed ? 1 : per_chunk) {
      const u32 position = first + i, line = transposed ? k : position;
      const u32 along = transposed ? size * position / span * leading + size * position % span : size * k;
      const u32 address = swizzled(start + line / 8 * stride + line % 8 * span + along, span);
      float* const target = &values[k][i];
      decode(shared_bytes(own_block(), address, CHUNK, CHUNK), type, per_chunk,
             [=](u32 j, float value) { target[transposed ? j : j * MOST_COLUMNS] = value; });
    }
}

void multiply_tiles(MmaShape shape, const Results& d, u64 left, u64 right, bool accumulate) {
  static Operand<float> a, b;
  read_operand(a, left, shape.left_transposed, shape.left, self->warp->index % GROUP_WARPS * ROWS, ROWS);
  read_operand(b, right, shape.right_transposed, shape.right, 0, shape.columns);
  multiply(shape, d, a, b, accumulate);
}

// The first chunk of an operand stands for all of it.
void check_fences(std::initializer_list<u64> descriptors) {
  if (!self->warp->mma_fenced) fail("issues wgmma with no wgmma.fence before it");
  for (const u64 descriptor : descriptors)
    if (const u32 chunk = descriptor % 0x4000 - SHARED_START / CHUNK;
        chunk < own_block().landed.size() && own_block().landed[chunk] > self->fenced_copies)
      fail("wgmma reads copies of cp.async that no proxy fence has followed");
}

struct Fragments {
  void* d;
  const u8 *left, *right;
};

// A register of lane l holds run l % 4 of half the depth, in row or column l / 4. The left operand's second and
// fourth lie 8 rows below its first and third. Each operand's later registers hold the second half of the depth.
template <typename Real>
void read_left_fragment(Operand<Real>& a, Type type, u32 lane, const u8* registers) {
  const u32 half = depth_of(type) / 2, run = half / 4, k = lane % 4 * run;
  for (u32 i = 0; i < 4; ++i)
    decode(registers + i * run * size_of(type), type, run, [&](u32 j, Real x) { a[i / 2 * half + k + j][i % 2 * 8 + lane / 4] = x; });
}

template <typename Real>
void multiply_fragments(MmaShape shape, const u64* offered) {
  static Operand<Real> a, b;
  const u32 half = depth_of(shape.left) / 2, run = half / 4, bytes = run * size_of(shape.left);
  Results d;
  for (u32 lane = 0; lane < WARP; ++lane) {
    const Fragments& own = *reinterpret_cast<const Fragments*>(offered[lane]);
    const u32 group = lane / 4, k = lane % 4 * run;
    d[lane] = own.d;
    read_left_fragment(a, shape.left, lane, own.left);
    for (u32 i = 0; i < 2; ++i)
      decode(own.right + i * bytes, shape.right, run, [&](u32 j, Real x) { b[i * half + k + j][group] = x; });
  }
  multiply(shape, d, a, b, true);
}

}  // namespace

void mma_fence() {
  converge("wgmma.fence");
  self->warp->mma_fenced = true;
}

void mma(MmaShape shape, void* d, u64 left, u64 right, bool accumulate) {
  converge("wgmma", (left * 0x10001 + right) * 2 + accumulate, u64(d), [&](const u64* offered) {
    check_fences({left, right});
    Results registers;
    memcpy(registers.data(), offered, sizeof registers);
    self->warp->mmas.issue([=] { multiply_tiles(shape, registers, left, right, accumulate); });
    ++own_block().mmas_issued;
  });
}

// The registers are read as late as the shared memory is, so a kernel that reuses them too soon goes wrong.
// They come from the thread's reads of shared memory, which therefore count as complete.
void mma_from_registers(MmaShape shape, void* d, const u32* left, u64 right) {
  const Fragments own{d, reinterpret_cast<const u8*>(left), nullptr};
  ++self->fences;
  converge("wgmma", right, u64(&own), [&](const u64* offered) {
    check_fences({right});
    std::array<Fragments, WARP> lanes;
    for (u32 lane = 0; lane < WARP; ++lane) lanes[lane] = *reinterpret_cast<const Fragments*>(offered[lane]);
    self->warp->mmas.issue([=] {
      static Operand<float> a, b;
      Results results;
      for (u32 lane = 0; lane < WARP; ++lane) results[lane] = lanes[lane].d, read_left_fragment(a, shape.left, lane, lanes[lane].left);
      read_operand(b, right, shape.right_transposed, shape.right, 0, shape.columns);
      multiply(shape, results, a, b, true);
    });
    ++own_block().mmas_issued;
  });
}

void mma_commit() {
  converge("wgmma.commit_group", 0, 0, [](const u64*) { self->warp->mmas.commit(); });
}

// An MMA belongs to the whole warpgroup, so it cannot end before all four warps have issued it.
void mma_wait(u32 pending) {
  converge("wgmma.wait_group", pending, 0, [=](const u64*) {
    Block& block = own_block();
    Groups& mmas = self->warp->mmas;
    for (u32 i = 0, first = self->warp->index / GROUP_WARPS * GROUP_WARPS; i < GROUP_WARPS; ++i) {
      if (first + i >= block.warps.size()) fail("wgmma in part of a warpgroup");
      while (block.warps[first + i].mmas.issued < mmas.due(pending))
        block_while(block.mmas_issued, block.mmas_issued, "the rest of their warpgroup to issue a wgmma");
    }
    dawdle();
    mmas.complete(pending);
  });
}

void mma_sync(MmaShape shape, void* d, const void* left, const void* right) {
  const Fragments own{d, static_cast<const u8*>(left), static_cast<const u8*>(right)};
  converge("mma.sync", 0, u64(&own), [&shape](const u64* offered) {
    (shape.left == FP64 ? multiply_fragments<double> : multiply_fragments<float>)(shape, offered);
  });
}

}  // namespace machine
