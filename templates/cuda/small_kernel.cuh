constexpr int ARCH = {{ arch }}, THREADS = {{ threads }};
constexpr bool STARTS_EARLY = {{ starts_early | lower }};  // programmatic dependent launch

{{ verbatim("cuda/types.cuh") }}

using Value = float;

namespace ptx {

{{ verbatim("cuda/ptx/common.cuh") }}

}  // namespace ptx

{% include "cuda/convert.cuh" %}

template <typename T, int COUNT>
DEVICE Vector<T, COUNT> narrow_all(const float (&values)[COUNT]) {
  Vector<T, COUNT> rounded;
#pragma unroll
  for (int i = 0; i < COUNT; i += 2) {
    const int next = i + 1 < COUNT ? i + 1 : i;
    const Vector<T, 2> pair = narrow<T>(values[i], values[next]);
    rounded.at[i] = pair.at[0];
    rounded.at[next] = pair.at[1];
  }
  return rounded;
}

DEVICE int lane() { return ptx::thread_index() % 32; }
DEVICE int warp() { return ptx::thread_index() / 32; }
