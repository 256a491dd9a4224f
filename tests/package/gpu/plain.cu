// An ordinary CUDA program that calls two generated libraries, on its own stream and buffers and
// straight after its own kernels. `check` builds and runs it.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "decode.h"
#include "linear.h"

namespace {

void expect(bool condition, const char* claim, const char* detail = "") {
  if (!condition) {
    std::printf("FAILED: %s %s\n", claim, detail);
    std::exit(1);
  }
}

void check(cudaError_t error) {
  expect(error == cudaSuccess, "a CUDA call:", cudaGetErrorString(error));
}

/// -1, 0 or 1, so that sums are exact.
__host__ __device__ float element(unsigned index, unsigned seed) {
  return static_cast<float>((index + seed * 977U) * 2654435761U / 65536U % 3U) - 1;
}

__global__ void fill(__nv_bfloat16* data, unsigned count, unsigned seed) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) {
    data[index] = __float2bfloat16(element(index, seed));
  }
}

/// It starts as NaN.
class Buffer {
 public:
  Buffer(size_t bytes, cudaStream_t stream) : bytes_(bytes), stream_(stream) {
    check(cudaMalloc(&data_, bytes + 1));
    check(cudaMemsetAsync(data_, 0xFF, bytes, stream));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  void* data() const { return data_; }

  void fill_with(unsigned seed) const {
    const auto count = static_cast<unsigned>(bytes_ / 2);
    fill<<<(count + 255) / 256, 256, 0, stream_>>>(static_cast<__nv_bfloat16*>(data_), count, seed);
  }

  std::vector<float> download() const {
    std::vector<__nv_bfloat16> values(bytes_ / 2);
    check(cudaMemcpyAsync(values.data(), data_, bytes_, cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
    return {values.begin(), values.end()};
  }

 private:
  void* data_ = nullptr;
  size_t bytes_;
  cudaStream_t stream_;
};

void check_linear(int m, cudaStream_t stream) {
  constexpr int n = 256;
  constexpr int k = 128;
  const Buffer x(2 * m * k, stream);
  const Buffer weight(2 * n * k, stream);
  const Buffer y(2 * m * n, stream);
  const cubist_tensor a = cubist_matrix(x.data(), m, k);
  const cubist_tensor b = {weight.data(), 2, {k, n}, {1, k}};
  const cubist_tensor out = cubist_matrix(y.data(), m, n);
  size_t bytes = 0;
  cubist_status status = linear_workspace(a, b, out, &bytes);
  expect(status == CUBIST_OK, "linear_workspace:", linear_last_error());
  const Buffer workspace(bytes, stream);

  x.fill_with(1);
  weight.fill_with(2);
  status = linear(a, b, out, workspace.data(), bytes, stream);
  expect(status == CUBIST_OK, "linear:", linear_last_error());

  const std::vector<float> result = y.download();
  for (int i = 0; i < m * n; ++i) {
    float sum = 0;
    for (int step = 0; step < k; ++step) {
      sum += element(i / n * k + step, 1) * element(i % n * k + step, 2);
    }
    expect(result[i] == sum, "linear is exact");
  }
  std::printf("linear with M = %d is exact\n", m);
}

constexpr int heads = 8;
constexpr int key_heads = 2;
constexpr int keys = 4096;
constexpr int depth = 64;
constexpr float scale = 0.5F;

void check_head(const float* result, int head, int length) {
  const int first = head / (heads / key_heads) * keys * depth;
  std::vector<double> sums(depth);
  std::vector<double> magnitudes(depth);
  double total = 0;
  for (int at = first; at < first + length * depth; at += depth) {
    double score = 0;
    for (int i = 0; i < depth; ++i) {
      score += element(head * depth + i, 3) * element(at + i, 4);
    }
    const double weight = std::exp(scale * score);
    total += weight;
    for (int i = 0; i < depth; ++i) {
      sums[i] += weight * element(at + i, 5);
      magnitudes[i] += weight * std::abs(element(at + i, 5));
    }
  }
  for (int i = 0; i < depth; ++i) {
    // The weights and the result are each rounded to bf16, by up to 2^-8 of their size.
    expect(std::abs(result[i] * total - sums[i]) <= magnitudes[i] / 128, "decode is right");
  }
}

/// The call is captured once, and replayed as the sequence grows.
void check_decode(cudaStream_t stream) {
  const int64_t query_shape[] = {1, heads, 1, depth};
  const int64_t cache_shape[] = {1, key_heads, keys, depth};
  const Buffer query(2 * heads * depth, stream);
  const Buffer key(2 * key_heads * keys * depth, stream);
  const Buffer value(2 * key_heads * keys * depth, stream);
  const Buffer result(2 * heads * depth, stream);
  const Buffer length(sizeof(int), stream);
  const cubist_tensor q = cubist_dense(query.data(), 4, query_shape);
  const cubist_tensor k = cubist_dense(key.data(), 4, cache_shape);
  const cubist_tensor v = cubist_dense(value.data(), 4, cache_shape);
  const cubist_tensor out = cubist_dense(result.data(), 4, query_shape);
  const cubist_tensor lengths = cubist_vector(length.data(), 1);
  size_t bytes = 0;
  cubist_status status = decode_workspace(q, k, v, out, scale, lengths, &bytes);
  expect(status == CUBIST_OK, "decode_workspace:", decode_last_error());
  const Buffer workspace(bytes, stream);
  query.fill_with(3);
  key.fill_with(4);
  value.fill_with(5);

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  status = decode(q, k, v, out, scale, lengths, workspace.data(), bytes, stream);
  expect(status == CUBIST_OK, "decode:", decode_last_error());
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&replay, graph));

  for (const int seen : {1, 1000, keys}) {
    check(cudaMemcpyAsync(length.data(), &seen, sizeof seen, cudaMemcpyHostToDevice, stream));
    check(cudaGraphLaunch(replay, stream));
    const std::vector<float> values = result.download();
    for (int head = 0; head < heads; ++head) {
      check_head(&values[head * depth], head, seen);
    }
    std::printf("decode over %d keys is right\n", seen);
  }
}

}  // namespace

int main() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (const int m : {16, 1, 17, 5000}) {
    check_linear(m, stream);
  }
  check_decode(stream);
}
