// What a GEMM row is held against: its f64 result, and the vendor's ways to compute it.
module;
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.bench.gemm:peers;

import cubist.bench.cublas;
import cubist.bench.harness;

namespace cubist::bench {

using Call = std::function<void(const GemmTensors&)>;
using NamedCalls = std::vector<std::pair<std::string, Call>>;

/// A row: what cuBLAS can be told of it, and the rest.
struct GemmRow : GemmShape {
  bool swiglu = false;
  std::optional<Target> features;

  [[nodiscard]] int output_columns() const { return swiglu ? n / 2 : n; }
  [[nodiscard]] bool is_plain_bf16() const {
    return input == DType::bf16 && batch == 1 && !relu && !swiglu && !features && !a_is_m_major &&
           !b_is_n_major;
  }
};

Tensor exact_result(const Rig& rig, const GemmRow& shape, const GemmTensors& tensors);

NamedCalls peer_calls(const Rig& rig, const Cublas& cublas, const GemmRow& row,
                      const GemmTensors& model);

}  // namespace cubist::bench
