// The parts of softmax and the norms, from which another operation can be described too. A norm of
// a sum that also stores the sum is one.
module;
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

export module cubist.kernels.memory:rowwise;

import cubist.operation;
import :tiling;

export namespace cubist::library::rowwise {

enum class Kind : u8 { softmax, layer_norm, rms_norm };

/// What follows the normalisation, and the norms' `eps`.
template <class Tensor, class Number>
struct Affine {
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
  Number eps;
};

/// For a `check`: refuses tensors, each with its name, that are not floats of the same extents, and
/// an `affine` that does not fit them. Then sorts and merges their axes, but for the last.
void check(const char* call, const std::vector<std::pair<const char*, TensorView*>>& tensors,
           const Affine<TensorView, f32>& affine);

/// The forms of the tensors that `check` has left. The first output is the normalised one.
struct Forms {
  std::vector<TensorForm> inputs;
  std::vector<TensorForm> outputs;
};

/// For a `dynamic`: leaves the row count of `all` to each launch.
void make_dynamic(const Forms& forms, const std::vector<TensorForm*>& all, op::Range range);

std::vector<MemoryTiling> candidates(const Target& target, const Forms& forms);

/// A kernel's tensors, in the order of their `Forms`. A second output gets the rows as they are
/// before they are normalised.
struct Tensors {
  std::vector<UntypedTensor> inputs;
  std::vector<UntypedTensor> outputs;
  Affine<UntypedTensor, Value<f32>> affine;

  /// The rows, element by element from a tile of each input. Without it, they are the one input.
  std::function<RegisterTile<f32>(std::span<const RegisterTile<f32>>)> combine;
};

/// The whole kernel. Each output may be in place with an input.
void kernel(Scope& s, Kind kind, const Forms& forms, const MemoryTiling& tiling,
            const Tensors& tensors);

/// For a `reference`: the elements of a host tensor's row, and what a row becomes.
std::vector<f64> values_of(const TensorView& on_host, const Extents& row);
std::vector<op::Exact> exact(Kind kind, std::vector<f64> row,
                             const Affine<TensorView, f32>& affine);

}  // namespace cubist::library::rowwise
