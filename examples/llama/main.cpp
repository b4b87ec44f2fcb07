// Runs the four products of a Llama block, with bf16 and then with int4 weights, and checks a sample of each result.
// The norms and the attention are not products, so they are left out: the queries stand for what attention gives.
#include <cuda.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "llama.h"

namespace {

constexpr int64_t hidden = 2048, qkv_width = 3072, inner = 8192, most_tokens = 512, group_size = 128;
constexpr int samples = 200;

std::minstd_rand generator;
int checked = 0, wrong = 0;

// A CUresult is a status of the library too.
void check(llama_status status) {
  if (status != llama_ok) throw std::runtime_error(llama_error_string(status));
}

class DeviceMemory {
 public:
  explicit DeviceMemory(std::size_t bytes) { check(cuMemAlloc(&address, std::max<std::size_t>(bytes, 1))); }
  DeviceMemory(const DeviceMemory &) = delete;
  ~DeviceMemory() { cuMemFree(address); }
  void *data() const { return reinterpret_cast<void *>(address); }

  CUdeviceptr address;
};

// A row-major bf16 matrix on the device, with a copy on the host for the check.
class Matrix : public DeviceMemory {
 public:
  Matrix(int64_t rows, int64_t columns, float spread = 1)
      : DeviceMemory(2 * rows * columns), rows(rows), columns(columns), halves(rows * columns) {
    std::uniform_real_distribution<float> uniform(-spread, spread);
    for (std::uint16_t &half : halves) {
      const float value = uniform(generator);
      std::uint32_t bits;
      std::memcpy(&bits, &value, sizeof bits);
      half = static_cast<std::uint16_t>(bits >> 16);
    }
    check(cuMemcpyHtoD(address, halves.data(), 2 * halves.size()));
  }

  void fetch() { check(cuMemcpyDtoH(halves.data(), address, 2 * halves.size())); }

  float at(int64_t row, int64_t column) const {
    const std::uint32_t bits = std::uint32_t{halves[row * columns + column]} << 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  const int64_t rows, columns;

 private:
  std::vector<std::uint16_t> halves;
};

// A weight of N rows and K columns, as PyTorch stores it, is the column-major K x N matrix that a product takes.
class PlainWeight : public Matrix {
 public:
  PlainWeight(llama_library *, llama_product, int64_t n, int64_t k) : Matrix(n, k, 3 / std::sqrt(float(k))) {}
};

// A checkpoint gives codes and scales. The library packs them once, and the result serves every number of tokens.
class Int4Weight {
 public:
  Int4Weight(llama_library *library, llama_product product, int64_t n, int64_t k)
      : rows(n), columns(k), codes(n * k), scales(n, k / group_size, 0.5f / std::sqrt(float(k))) {
    for (std::uint8_t &code : codes) code = generator() % 16;
    const DeviceMemory device_codes(codes.size());
    check(cuMemcpyHtoD(device_codes.address, codes.data(), codes.size()));

    llama_weight weight{};
    weight.n = n;
    weight.k = k;
    weight.codes = device_codes.data();
    weight.scales = scales.data();
    std::size_t bytes;
    check(llama_packed_size(library, product, &weight, &bytes));
    packed = std::make_unique<DeviceMemory>(bytes);
    check(llama_pack(library, product, &weight, packed->data(), nullptr));
    check(cuCtxSynchronize());  // before the codes are freed
  }

  void *data() const { return packed->data(); }

  // The tensor cores take each weight rounded to the 8 significant bits of bf16.
  float at(int64_t row, int64_t column) const {
    const float exact = float(codes[row * columns + column] - 8) * scales.at(row, column / group_size);
    int exponent;
    const float fraction = std::frexp(exact, &exponent);
    return std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
  }

  const int64_t rows, columns;

 private:
  std::vector<std::uint8_t> codes;
  Matrix scales;
  std::unique_ptr<DeviceMemory> packed;
};

template <typename Weight>
struct Layer {
  llama_product product;
  Matrix &input;
  const Weight &weight;
  Matrix &output;
  const Matrix *residual;

  llama_args arguments(int64_t tokens) const {
    llama_args args{};
    args.m = tokens;
    args.n = weight.rows;
    args.k = weight.columns;
    args.a.data = input.data();
    args.a.ld = input.columns;  // the queries are the first columns of a wider matrix
    args.b.data = weight.data();
    args.out.data = output.data();
    if (residual) args.operands.residual.data = residual->data();
    return args;
  }

  double expected(int64_t row, int64_t column) const {
    const auto dot = [&](int64_t n) {
      double sum = 0;
      for (int64_t k = 0; k < weight.columns; ++k) sum += double{input.at(row, k)} * weight.at(n, k);
      return sum;
    };
    const double sum = dot(column);
    if (output.columns < weight.rows) return sum / (1 + std::exp(-sum)) * dot(output.columns + column);
    return residual ? sum + residual->at(row, column) : sum;
  }

  void compare(int64_t tokens) const {
    output.fetch();
    for (int sample = 0; sample < samples; ++sample) {
      const int64_t row = generator() % tokens, column = generator() % output.columns;
      const double value = expected(row, column);
      wrong += !(std::abs(output.at(row, column) - value) <= std::abs(value) / 128 + 1e-3);
    }
    checked += samples;
  }
};

template <typename Weight>
void run_block(llama_library *library, const std::vector<llama_product> &products) {
  Matrix x(most_tokens, hidden), qkv(most_tokens, qkv_width), attended(most_tokens, hidden);
  Matrix gated(most_tokens, inner), y(most_tokens, hidden);
  const Weight w_qkv(library, products[0], qkv_width, hidden), w_out(library, products[1], hidden, hidden);
  const Weight w_gate_up(library, products[2], 2 * inner, hidden), w_down(library, products[3], hidden, inner);
  const std::vector<Layer<Weight>> layers = {
      {products[0], x, w_qkv, qkv, nullptr},
      {products[1], qkv, w_out, attended, &x},
      {products[2], attended, w_gate_up, gated, nullptr},
      {products[3], gated, w_down, y, &attended},
  };

  // One workspace serves every product. Fewer tokens may need a larger one, so ask about each number.
  std::size_t workspace_bytes = 0;
  for (const auto &layer : layers) {
    for (int64_t tokens = 1; tokens <= most_tokens; ++tokens) {
      const llama_args args = layer.arguments(tokens);
      std::size_t bytes;
      check(llama_workspace_size(library, layer.product, &args, &bytes));
      workspace_bytes = std::max(workspace_bytes, bytes);
    }
  }
  const DeviceMemory workspace(workspace_bytes);
  check(llama_workspace_init(library, workspace.data(), workspace_bytes, nullptr));

  for (const int64_t tokens : {1, 37, 512}) {
    for (const auto &layer : layers) {
      const llama_args args = layer.arguments(tokens);
      check(llama_launch(library, layer.product, &args, workspace.data(), workspace_bytes, nullptr));
    }
    check(cuCtxSynchronize());
    for (const auto &layer : layers) layer.compare(tokens);
  }
}

int run() {
  CUdevice device;
  CUcontext context;
  check(cuInit(0));
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxSetCurrent(context));

  llama_library *loaded;
  check(llama_load(&loaded));
  const std::unique_ptr<llama_library, decltype(&llama_unload)> library(loaded, llama_unload);
  check(llama_load_all(library.get()));  // so that no step waits for a kernel

  run_block<PlainWeight>(library.get(),
                         {llama_product_qkv, llama_product_attention_out, llama_product_gate_up, llama_product_down});
  run_block<Int4Weight>(library.get(), {llama_product_qkv_int4, llama_product_attention_out_int4,
                                        llama_product_gate_up_int4, llama_product_down_int4});
  std::cout << wrong << " of " << checked << " elements are wrong\n";
  return wrong != 0;
}

}  // namespace

int main() {
  try {
    return run();
  } catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
