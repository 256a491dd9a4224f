// cuBLAS and cuBLASLt as peers, loaded at run time.
module;
#include <functional>
#include <memory>
#include <vector>

export module cubist.bench.cublas;

export import cubist.runtime;

namespace cubist::bench {
class Libraries;
}  // namespace cubist::bench

export namespace cubist::bench {

/// `out = relu?(a @ weight^T + beta * c + bias?)`, all dense. f32 is multiplied as tf32.
struct GemmShape {
  DType input = DType::bf16;
  DType output = DType::bf16;
  int batch = 1;
  int m = 0;
  int n = 0;
  int k = 0;
  f32 beta = 0;
  bool bias = false;
  bool relu = false;
  bool a_is_m_major = false;  ///< stored [K, M]
  bool b_is_n_major = false;  ///< the weight is stored [K, N]
};

struct GemmTensors {
  TensorView a;       ///< [batch, M, K]
  TensorView weight;  ///< [batch, N, K]
  TensorView c;       ///< [batch, M, N], unless beta is 0
  TensorView bias;    ///< [N], if there is one
  TensorView out;     ///< [batch, M, N]
};

/// What the library does not support throws an `InputError`, and any other failure a `DeviceError`.
class Cublas {
 public:
  Cublas(const Device& device, Stream stream);

  [[nodiscard]] int version() const;

  /// The product alone, by cuBLAS's own choice of kernel.
  void multiply(const GemmShape& shape, const GemmTensors& tensors) const;

  /// The whole of `shape`, by each of cuBLASLt's first `count` heuristics.
  [[nodiscard]] std::vector<std::function<void(const GemmTensors&)>> heuristics(
      const GemmShape& shape, int count) const;

 private:
  std::shared_ptr<const Libraries> libraries_;
};

}  // namespace cubist::bench
