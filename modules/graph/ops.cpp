module;
#include <array>
#include <string>
#include <variant>
#include <vector>

module cubist.graph;

namespace cubist {

Extents TensorType::extents() const {
  Extents all;
  for (const GraphExtent extent : shape) {
    if (extent.per_batch) {
      graphs::reject("the batch of ", describe(), " is open; settle it with Graph::with_batch");
    }
    all.push_back(extent.count);
  }
  return all;
}

std::string TensorType::describe() const {
  std::vector<std::string> axes;
  axes.reserve(shape.size());
  for (const GraphExtent extent : shape) {
    axes.push_back(extent == open_batch
                       ? "batch"
                       : detail::concat(extent.count, extent.per_batch ? " x batch" : ""));
  }
  return detail::concat(name_of(dtype), "[", detail::join(axes), "]");
}

void graphs::check_type(const TensorType& type) {
  if (is_pair(type.dtype) || type.dtype == DType::tf32) {
    reject("a graph holds no ", name_of(type.dtype));
  }
  if (type.rank() > Extents::capacity) {
    reject("a tensor has at most ", Extents::capacity, " axes, not ", type.rank());
  }
  f64 elements = 1;
  for (const GraphExtent extent : type.shape) {
    if (extent.count < 1) {
      reject(type.describe(), " has an extent below 1");
    }
    elements *= static_cast<f64>(extent.count);
  }
  if (elements >= 0x1p38) {
    reject(type.describe(), " has 2^38 elements or more");
  }
}

void graphs::settle(GraphShape& shape, i64 batch) {
  for (GraphExtent& extent : shape) {
    if (extent.per_batch) {
      extent = extent.count * batch;
    }
  }
}

std::string kind_of(const GraphOp& op) {
  if (const auto* unary = std::get_if<ops::Unary>(&op)) {
    constexpr std::array names{"relu",    "abs",  "negate", "gelu", "gelu_tanh", "silu",
                               "sigmoid", "tanh", "exp",    "log",  "sqrt",      "rsqrt"};
    return names.at(static_cast<int>(*unary));
  }
  if (const auto* binary = std::get_if<ops::Binary>(&op)) {
    constexpr std::array names{"add", "subtract", "multiply", "minimum", "maximum", "divide"};
    return names.at(static_cast<int>(*binary));
  }
  if (const auto* reduce = std::get_if<ops::Reduce>(&op)) {
    constexpr std::array names{"sum", "mean", "min", "max", "argmin", "argmax"};
    return names.at(static_cast<int>(reduce->kind));
  }
  if (const auto* pool = std::get_if<ops::Pool>(&op)) {
    return pool->kind == ops::Pool::Kind::max ? "max_pool" : "average_pool";
  }
  if (const auto* custom = std::get_if<ops::Custom>(&op)) {
    return custom->kind;
  }
  if (const auto* call = std::get_if<ops::Call>(&op); call && call->operation != nullptr) {
    return call->operation->name;
  }
  constexpr std::array names{"input",      "parameter", "constant",  "unary",     "binary",
                             "cast",       "matmul",    "linear",    "conv2d",    "batch_norm",
                             "layer_norm", "rms_norm",  "softmax",   "attention", "pool",
                             "reduce",     "reshape",   "transpose", "slice",     "concat",
                             "embedding",  "custom",    "call",      "result"};
  static_assert(names.size() == std::variant_size_v<GraphOp>);
  return names.at(op.index());
}

}  // namespace cubist
