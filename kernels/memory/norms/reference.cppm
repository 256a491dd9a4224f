// f64 results of softmax and the norms, on views of host memory.
module;
#include <optional>
#include <vector>

export module cubist.reference.memory;

export import cubist.reference;

export namespace cubist::reference {

/// A result in row-major order, and how far f32 arithmetic may stray from each element.
struct Exact {
  std::vector<f64> values;
  std::vector<f64> slack;
};

struct Affine {
  std::optional<TensorView> weight;
  std::optional<TensorView> bias;
  f64 eps = 1e-5;
};

/// Each is over the last axis.
Exact softmax(const TensorView& x);
Exact layer_norm(const TensorView& x, const Affine& affine = {});
Exact rms_norm(const TensorView& x, const Affine& affine = {});

Comparison compare(const TensorView& out, const Exact& exact);

}  // namespace cubist::reference
