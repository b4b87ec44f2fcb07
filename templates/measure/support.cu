{% include "measure/elements.cuh" %}

extern "C" __global__ void set_words(unsigned* words, Index count, Index value) {
  for (Index i = first_index(); i < count; i += index_step()) words[i] = unsigned(value);
}

struct alignas(16) Chunk {
  Word64 halves[2];
};

// Repeats the first `period` chunks until there are `copies` of them.
extern "C" __global__ void replicate(Chunk* chunks, Index period, Index copies) {
  for (Index i = first_index(); i < period * (copies - 1); i += index_step()) chunks[period + i] = chunks[i % period];
}

// The ordinary small kernel that a model runs between two products.
extern "C" __global__ void bystander(unsigned* words) { words[first_index()] += 1; }

// Timed from outside, this tells the clock rate.
extern "C" __global__ void spin(Index cycles) {
  const Index start = clock64();
  while (clock64() - start < cycles) {
  }
}

{% include "measure/random.cuh" %}

struct Distribution {
  Index least, count;  // uniform integers, unless there are none
  double deviation;    // of normal numbers, otherwise
  double density;      // the share of elements that are not set to 0
  Index is_single;     // all but one element of each line are set to 0
};

// fp32's bits below those of tf32, and their value half way between two tf32 numbers.
constexpr Word64 BELOW_TF32 = 0x1fff, TF32_TIE = 0x1000;

__device__ inline Word64 normal_bits(Word64 random, double deviation, const Type& type) {
  const unsigned high = random >> 40, low = random & 0xffffff;
  const float normal = sqrtf(-2 * logf((high + 1) * 0x1p-24f)) * cosf(low * 0x1p-24f * 6.2831853f);
  double value = normal * deviation * (1 + (scramble(random) >> 32) * 0x1p-55);  // with all of fp64's bits
  if (type.size == 1 && fabs(value) < type.least_normal()) value += copysign(type.least_normal(), value);
  const Word64 bits = type.encode(type.round(value));
  // TMA rounds a tie to even and cvt away from zero, and both are right.
  return bits + (type.size == 4 && (bits & BELOW_TF32) == TF32_TIE);
}

// No value depends on the strides.
extern "C" __global__ void fill(ElementView array, Extent extent, Index seed, Distribution numbers) {
  const Word64 origin = scramble(seed), other_origin = scramble(origin + 1);
  for (Index i = first_index(); i < extent.batch * extent.lines * extent.length; i += index_step()) {
    const Index line = i / extent.length, batch = line / extent.lines, position = i - line * extent.length;
    const Word64 random = random_word(origin, i);
    const Word64 bits = numbers.count ? array.type.encode(numbers.least + unsigned(random >> 32) % unsigned(numbers.count))
                                      : normal_bits(random, numbers.deviation, array.type);
    const bool is_kept = numbers.is_single ? Index(random_word(other_origin, line) >> 1) % extent.length == position
                                           : (random_word(other_origin, i) >> 32) * 0x1p-32 < numbers.density;
    array.set_bits(array.offset(batch, line - batch * extent.lines, position), is_kept ? bits : 0);
  }
}

// Copies the source's lines of these numbers. One that it lacks becomes zeros.
extern "C" __global__ void gather_lines(ElementView source, ElementView target, Extent extent, const int* numbers) {
  for (Index i = first_index(); i < extent.lines * extent.length; i += index_step()) {
    const Index line = i / extent.length, position = i - line * extent.length, number = numbers[line];
    const bool exists = number >= 0 && number < extent.lines;
    target.set_bits(target.offset(0, line, position), exists ? source.bits(source.offset(0, number, position)) : 0);
  }
}

constexpr int TILE = {{ tile }}, THREADS = {{ threads }}, DEPTH = 16;
constexpr int LINES = 8, POSITIONS = 4;  // of the result, for each thread
constexpr int ACROSS = TILE / POSITIONS, FETCHES = TILE * DEPTH / THREADS;
static_assert(THREADS * LINES * POSITIONS == TILE * TILE, "the threads cover the tile");

{% if scale_block %}
constexpr int SCALE_BLOCK = {{ scale_block }};
static_assert(SCALE_BLOCK % DEPTH == 0, "a tile lies within one block of K");

// A factor's block scales. Each line of the view holds one for every block of K.
struct ScaleView {
  ElementView view;
  Index lines_per_scale;

  __device__ double at(Index batch, Index line, Index k) const {
    return view.type.decode(view.bits(view.offset(batch, line / lines_per_scale, k / SCALE_BLOCK)));
  }
};

{% endif %}
// One thread's share of a TILE x DEPTH tile of a factor, on its way to shared memory.
struct TileShare {
  int line, depth, line_step, depth_step;
  Word64 bits[FETCHES];

  // Neighbouring threads take neighbouring elements, whichever way the factor lies.
  __device__ explicit TileShare(const ElementView& factor) {
    const bool along_k = factor.step == 1;
    line = along_k ? threadIdx.x / DEPTH : threadIdx.x % TILE;
    depth = along_k ? threadIdx.x % DEPTH : threadIdx.x / TILE;
    line_step = along_k ? THREADS / DEPTH : 0;
    depth_step = along_k ? 0 : THREADS / TILE;
  }

  __device__ void fetch(const ElementView& factor, Index batch, Index first_line, Index lines, Index first_k, Index k) {
    const Index offset = factor.offset(batch, first_line + line, first_k + depth);
    const Index stride = factor.offset(0, line_step, depth_step);
#pragma unroll
    for (int i = 0; i < FETCHES; ++i) {
      const bool inside = line + i * line_step < lines - first_line && depth + i * depth_step < k - first_k;
      bits[i] = inside ? factor.bits(offset + i * stride) : 0;
    }
  }

  __device__ void put(double (&shared)[DEPTH][TILE + 2], const Type& type, bool as_tf32) const {
#pragma unroll
    for (int i = 0; i < FETCHES; ++i) {
      const Word64 used = as_tf32 ? (bits[i] + TF32_TIE) & ~BELOW_TF32 : bits[i];
      shared[depth + i * depth_step][line + i * line_step] = type.decode(used);
    }
  }
{% if scale_block %}

  // Multiplies what this thread has put, which is exact: an FP8 number times an fp32 one fits a double.
  __device__ void scale(double (&shared)[DEPTH][TILE + 2], const ScaleView& scales, Index batch, Index first_line,
                        Index lines, Index first_k) const {
#pragma unroll 1
    for (int i = 0; i < FETCHES; ++i) {
      const int own = line + i * line_step;
      if (own < lines - first_line) shared[depth + i * depth_step][own] *= scales.at(batch, first_line + own, first_k);
    }
  }
{% endif %}
};

// sums[line][position] is the sum over k of left[line][k] * right[position][k], and `magnitudes` the same sum of
// absolute values. Both are dense. With `as_tf32` the factors are rounded to that first.
extern "C" __global__ void __launch_bounds__(THREADS)
{% if scale_block %}
    reference(ElementView left, ElementView right, Extent extent, Index k, Index as_tf32, double* sums, float* magnitudes,
              ScaleView left_scales, ScaleView right_scales) {
{% else %}
    reference(ElementView left, ElementView right, Extent extent, Index k, Index as_tf32, double* sums, float* magnitudes) {
{% endif %}
  __shared__ double left_tile[DEPTH][TILE + 2], right_tile[DEPTH][TILE + 2];
  const Index across = (extent.length + TILE - 1) / TILE, down = (extent.lines + TILE - 1) / TILE;
  const Index batch = blockIdx.x / (across * down);
  const Index first_line = blockIdx.x / across % down * TILE, first_position = blockIdx.x % across * TILE;
  const int my_line = threadIdx.x / ACROSS * LINES, my_position = threadIdx.x % ACROSS;

  double sum[LINES][POSITIONS] = {}, magnitude[LINES][POSITIONS] = {};
  TileShare next_left(left), next_right(right);
  for (Index first_k = 0; first_k < k; first_k += DEPTH) {
    next_left.fetch(left, batch, first_line, extent.lines, first_k, k);
    next_right.fetch(right, batch, first_position, extent.length, first_k, k);
    __syncthreads();
    next_left.put(left_tile, left.type, as_tf32);
    next_right.put(right_tile, right.type, as_tf32);
{% if scale_block %}
    next_left.scale(left_tile, left_scales, batch, first_line, extent.lines, first_k);
    next_right.scale(right_tile, right_scales, batch, first_position, extent.length, first_k);
{% endif %}
    __syncthreads();
    if (first_line + my_line >= extent.lines) continue;
#pragma unroll 4
    for (int depth = 0; depth < DEPTH; ++depth) {
#pragma unroll
      for (int i = 0; i < LINES; ++i) {
#pragma unroll
        for (int j = 0; j < POSITIONS; ++j) {
          const double x = left_tile[depth][my_line + i], y = right_tile[depth][my_position + j * ACROSS];
          sum[i][j] += x * y;
          magnitude[i][j] += fabs(x) * fabs(y);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < LINES; ++i) {
#pragma unroll
    for (int j = 0; j < POSITIONS; ++j) {
      const Index line = first_line + my_line + i, position = first_position + my_position + j * ACROSS;
      if (line >= extent.lines || position >= extent.length) continue;
      const Index offset = (batch * extent.lines + line) * extent.length + position;
      sums[offset] = sum[i][j];
      magnitudes[offset] = magnitude[i][j];
    }
  }
}
