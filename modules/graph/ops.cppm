// The operations of a graph, and the types of their results. Axes mean what they do in PyTorch, and
// negative ones count from the end.
module;
#include <array>
#include <concepts>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

export module cubist.graph:ops;

import cubist.operation.core;
import cubist.runtime;

export namespace cubist {

/// A number, or a multiple of the batch that is still open.
struct GraphExtent {
  i64 count = 1;
  bool per_batch = false;

  constexpr GraphExtent(std::integral auto number, bool times_batch = false)
      : count(static_cast<i64>(number)), per_batch(times_batch) {}

  friend constexpr bool operator==(const GraphExtent&, const GraphExtent&) = default;
};

/// Stands for the batch until `Graph::with_batch` settles it.
constexpr GraphExtent open_batch{1, true};

using GraphShape = std::vector<GraphExtent>;

struct TensorType {
  DType dtype = DType::f32;
  GraphShape shape;

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }

  /// Throws an `InputError` while the batch is open.
  [[nodiscard]] Extents extents() const;

  /// "f16[batch, 1000]".
  [[nodiscard]] std::string describe() const;

  friend bool operator==(const TensorType&, const TensorType&) = default;
};

/// What `Graph::call` asks of an operation's outputs.
struct CallOptions {
  std::optional<DType> out_dtype;           ///< of the first output, where there is a choice
  std::vector<std::string> wanted;          ///< the optional outputs to compute
  std::map<std::string, TensorType> types;  ///< of outputs that the check cannot infer
};

namespace ops {

struct Input {
  TensorType type;
};

/// Loaded by its node's name.
struct Parameter {
  TensorType type;
};

/// One number, with no axes.
struct Constant {
  DType dtype = DType::f32;
  f64 value = 0;
};

/// `gelu` is the form with erf, and `gelu_tanh` GPT-2's.
enum class Unary : u8 {
  relu,
  abs,
  negate,
  gelu,
  gelu_tanh,
  silu,
  sigmoid,
  tanh,
  exp,
  log,
  sqrt,
  rsqrt,
};

/// The operands have one type, and broadcast.
enum class Binary : u8 { add, subtract, multiply, minimum, maximum, divide };

using enum Unary;
using enum Binary;

struct Cast {
  DType dtype = DType::f32;
};

/// a [..., M, K] and b [..., K, N]. Batch axes broadcast.
struct Matmul {};

/// x [..., K], weight [N, K], and perhaps bias [N].
struct Linear {};

/// x [N, C, H, W], weight [K, C / groups, R, S], and perhaps bias [K].
struct Conv2d {
  std::array<int, 2> stride{1, 1};
  std::array<int, 2> padding{0, 0};
  std::array<int, 2> dilation{1, 1};
  int groups = 1;
};

/// x [N, C, ...], then weight, bias, running mean and running variance, each [C].
struct BatchNorm {
  f32 eps = 1e-5F;
};

/// Over the last axis: x, perhaps weight, and then perhaps bias.
struct LayerNorm {
  f32 eps = 1e-5F;
};

/// Over the last axis: x, and perhaps weight.
struct RmsNorm {
  f32 eps = 1e-5F;
};

struct Softmax {
  int axis = -1;
};

/// q [B, Hq, Sq, D], then k and v [B, Hkv, Sk, D].
struct Attention {
  bool causal = false;       ///< aligned to the last key
  std::optional<f32> scale;  ///< 1 / sqrt(D), unless given
};

/// x [N, C, H, W]. An average counts the padding.
struct Pool {
  enum class Kind : u8 { max, average };

  Kind kind = Kind::max;
  std::array<int, 2> window{2, 2};
  std::optional<std::array<int, 2>> stride;  ///< the window, unless given
  std::array<int, 2> padding{0, 0};
};

struct Reduce {
  /// The last two take one axis, and give i64. So does a sum of integers, over any axes.
  enum class Kind : u8 { sum, mean, min, max, argmin, argmax };

  Kind kind = Kind::sum;
  std::vector<int> axes{-1};
  bool keeps_axes = false;
};

/// One extent may be -1, for what is left.
struct Reshape {
  GraphShape shape;
};

/// Axis `i` of the result is axis `order[i]` of the operand.
struct Transpose {
  std::vector<int> order;
};

struct Slice {
  int axis = 0;
  i64 first = 0;
  i64 count = 1;
};

struct Concat {
  int axis = 0;
};

/// table [V, D], and indices of i32 or i64 in any shape.
struct Embedding {};

/// For a lowering of your own, which knows it by `kind`.
struct Custom {
  std::string kind;
  TensorType result;
};

/// A described operation, as `Graph::call` records it. The node's own value is its first output.
struct Call {
  struct Output {
    std::string name;
    TensorType type;

    friend bool operator==(const Output&, const Output&) = default;
  };

  const op::Operation* operation = nullptr;
  std::vector<std::string> inputs;  ///< the name of each of the node's operands
  op::SettingValues settings;
  CallOptions options;
  std::vector<Output> outputs;  ///< which the graph fills in, in the operation's order
};

// Unless GCC 15 declares the special members here, it deletes them in other files.
static_assert(std::semiregular<Call>);

/// A further output of the `Call` that is its operand.
struct Result {
  std::string name;
};

}  // namespace ops

using GraphOp = std::variant<ops::Input, ops::Parameter, ops::Constant, ops::Unary, ops::Binary,
                             ops::Cast, ops::Matmul, ops::Linear, ops::Conv2d, ops::BatchNorm,
                             ops::LayerNorm, ops::RmsNorm, ops::Softmax, ops::Attention, ops::Pool,
                             ops::Reduce, ops::Reshape, ops::Transpose, ops::Slice, ops::Concat,
                             ops::Embedding, ops::Custom, ops::Call, ops::Result>;

/// "conv2d", "relu", a custom op's kind, or a described operation's name.
std::string kind_of(const GraphOp& op);

}  // namespace cubist

namespace cubist::graphs {

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw InputError(detail::concat(parts...));
}

/// Refuses a type with too many axes or elements, or with none.
void check_type(const TensorType& type);

/// Throws an `InputError` with the rule that the operands break. Not for a `Call` or a `Result`.
TensorType result_type(const GraphOp& op, std::span<const TensorType> operands);

/// By the operation's own check. There is at least one.
std::vector<ops::Call::Output> call_outputs(const ops::Call& call,
                                            std::span<const TensorType> operands);

/// Puts `batch` in place of `open_batch`.
void settle(GraphShape& shape, i64 batch);

}  // namespace cubist::graphs
