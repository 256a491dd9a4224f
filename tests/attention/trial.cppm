// Runs attention on the test device, and compares it with f64.
module;
#include <functional>
#include <optional>
#include <vector>

export module attention_tests.trial;

export import cubist.kernels.attention;
export import cubist.reference.attention;

export namespace attention_tests {

using namespace cubist;

struct Shape {
  i64 batch = 1;
  i64 heads = 1;
  i64 key_heads = 1;
  i64 queries = 1;
  i64 keys = 1;
  i64 head_dim = 64;
  DType dtype = DType::bf16;
};

struct Findings {
  reference::Comparison out;
  reference::Comparison log_sum_exp;
  std::vector<f64> values;
  bool is_clean = true;  ///< whether the simulator's verdict has no gaps
};

/// Runs attention as `attention` does.
using Launch =
    std::function<void(const Device&, const TensorView& q, const TensorView& k, const TensorView& v,
                       const TensorView& out, const AttentionOptions&)>;

/// Its views are of host memory that it owns, and may be edited or replaced before it runs.
class Trial {
 public:
  explicit Trial(const Shape& shape);

  /// Dense, and full of standard normal values.
  TensorView normal(DType dtype, const Extents& extents);
  TensorView integers(const std::vector<i32>& values, const Extents& extents);

  /// The simulator takes `target` as its own; a GPU runs the program that is expanded for it.
  [[nodiscard]] Findings run(const Target& target = sm_90a) const;
  [[nodiscard]] Findings run(const Device& device, const Launch& launch) const;

  reference::Attention problem;
  TensorView out;
  std::optional<TensorView> score_data;
  ScoreFunction score;
  std::function<void(AttentionTiling&)> retile;

 private:
  std::vector<Tensor> memory_;
};

/// Sets every element of a view of host memory.
void fill(const TensorView& view, f64 value);

}  // namespace attention_tests
