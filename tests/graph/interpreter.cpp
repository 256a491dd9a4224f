// Each op by its definition, one element at a time. It shares nothing with the lowering.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module graph.harness;

import cubist.reference;

namespace cubist::testing {
namespace {

constexpr f64 unbounded = std::numeric_limits<f64>::infinity();

/// Visits every index below `extents`, in row-major order.
void for_each_index(const Extents& extents, const std::function<void(const Extents&)>& visit) {
  for (i64 flat = 0; flat < TensorView{nullptr, DType::u8, extents}.size(); ++flat) {
    Extents at = extents;
    i64 rest = flat;
    for (int axis = extents.size() - 1; axis >= 0; --axis) {
      at[axis] = std::exchange(rest, rest / extents[axis]) % extents[axis];
    }
    visit(at);
  }
}

int from_start(int axis, const Extents& extents) {
  return axis < 0 ? axis + extents.size() : axis;
}

Extents with(Extents at, int axis, i64 index) {
  at[from_start(axis, at)] = index;
  return at;
}

i64 item(const Extents& numbers, int axis) {
  return numbers[from_start(axis, numbers)];
}

f64 sum_over(i64 count, const auto& term) {
  f64 sum = 0;
  for (i64 i = 0; i < count; ++i) {
    sum += term(i);
  }
  return sum;
}

struct Array {
  Extents extents;
  const Numbers* numbers;

  /// With broadcasting: surplus leading indices, and those on an axis of 1, are ignored.
  f64 operator()(const Extents& at) const {
    i64 flat = 0;
    for (int axis = -extents.size(); axis < 0; ++axis) {
      flat = flat * item(extents, axis) + (item(extents, axis) == 1 ? 0 : item(at, axis));
    }
    return numbers->at(flat);
  }

  /// Of [N, C, H, W].
  [[nodiscard]] f64 pixel_or(const Extents& at, f64 outside) const {
    const bool is_inside = at[2] >= 0 && at[2] < extents[2] && at[3] >= 0 && at[3] < extents[3];
    return is_inside ? (*this)(at) : outside;
  }

  /// The elements that agree with `at` on every axis but these.
  [[nodiscard]] Numbers gather(const Extents& at, const std::vector<int>& axes) const {
    Extents spans;
    for (const int axis : axes) {
      spans.push_back(item(extents, axis));
    }
    Numbers all;
    for_each_index(spans, [&](const Extents& along) {
      Extents place = at;
      for (int i = 0; i < along.size(); ++i) {
        place = with(place, axes[i], along[i]);
      }
      all.push_back((*this)(place));
    });
    return all;
  }
};

f64 mean_of(const Numbers& x, const auto& function) {
  return sum_over(std::ssize(x), [&](i64 i) { return function(x[i]); }) / f64(x.size());
}

std::pair<f64, f64> mean_and_variance(const Numbers& x) {
  const f64 mean = mean_of(x, std::identity{});
  return {mean, mean_of(x, [&](f64 each) { return (each - mean) * (each - mean); })};
}

/// The result's element `at`, which is its `flat`th.
struct Element {
  std::span<const Array> x;
  const Extents& at;
  i64 flat;
  LoweringMode mode;
  std::map<i64, std::pair<f64, f64>>& statistics;  ///< by channel

  [[nodiscard]] f64 vector_or(std::size_t operand, i64 index, f64 absent) const {
    return operand < x.size() ? x[operand]({index}) : absent;
  }

  f64 operator()(const ops::Constant& op) const { return op.value; }
  f64 operator()(const ops::Cast& op) const { return decode(op.dtype, encode(op.dtype, x[0](at))); }
  f64 operator()(const ops::Reshape& /*op*/) const { return x[0].numbers->at(flat); }

  f64 operator()(ops::Unary op) const {
    const f64 v = x[0](at);
    const f64 inner = std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v);
    const std::map<ops::Unary, f64> results{{ops::relu, reference::relu(v)},
                                            {ops::abs, std::abs(v)},
                                            {ops::negate, -v},
                                            {ops::gelu, reference::gelu(v)},
                                            {ops::gelu_tanh, v / 2 * (1 + std::tanh(inner))},
                                            {ops::silu, reference::silu(v)},
                                            {ops::sigmoid, 1 / (1 + std::exp(-v))},
                                            {ops::tanh, std::tanh(v)},
                                            {ops::exp, std::exp(v)},
                                            {ops::log, std::log(v)},
                                            {ops::sqrt, std::sqrt(v)},
                                            {ops::rsqrt, 1 / std::sqrt(v)}};
    return results.at(op);
  }

  f64 operator()(ops::Binary op) const {
    const f64 a = x[0](at);
    const f64 b = x[1](at);
    const std::map<ops::Binary, f64> results{
        {ops::add, a + b},    {ops::subtract, a - b},         {ops::multiply, a * b},
        {ops::divide, a / b}, {ops::minimum, std::min(a, b)}, {ops::maximum, std::max(a, b)}};
    return results.at(op);
  }

  f64 operator()(const ops::Matmul& /*op*/) const {
    return sum_over(item(x[0].extents, -1),
                    [&](i64 k) { return x[0](with(at, -1, k)) * x[1](with(at, -2, k)); });
  }

  f64 operator()(const ops::Linear& /*op*/) const {
    const i64 n = item(at, -1);
    return vector_or(2, n, 0) +
           sum_over(x[1].extents[1], [&](i64 k) { return x[0](with(at, -1, k)) * x[1]({n, k}); });
  }

  f64 operator()(const ops::Conv2d& op) const {
    const Extents& weight = x[1].extents;
    const i64 first_channel = at[1] / (weight[0] / op.groups) * weight[1];
    return vector_or(2, at[1], 0) + sum_over(weight[2] * weight[3], [&](i64 tap) {
             const i64 r = tap / weight[3];
             const i64 s = tap % weight[3];
             const i64 row = at[2] * op.stride[0] - op.padding[0] + r * op.dilation[0];
             const i64 column = at[3] * op.stride[1] - op.padding[1] + s * op.dilation[1];
             return sum_over(weight[1], [&](i64 c) {
               return x[0].pixel_or({at[0], first_channel + c, row, column}, 0) *
                      x[1]({at[1], c, r, s});
             });
           });
  }

  f64 operator()(const ops::BatchNorm& op) const {
    const i64 c = at[1];
    if (!statistics.contains(c)) {
      std::vector<int> others{0};
      for (int axis = 2; axis < at.size(); ++axis) {
        others.push_back(axis);
      }
      statistics[c] = mode == LoweringMode::training ? mean_and_variance(x[0].gather(at, others))
                                                     : std::pair{x[3]({c}), x[4]({c})};
    }
    const auto [mean, variance] = statistics[c];
    return (x[0](at) - mean) / std::sqrt(variance + op.eps) * x[1]({c}) + x[2]({c});
  }

  f64 operator()(const ops::LayerNorm& op) const {
    const auto [mean, variance] = mean_and_variance(x[0].gather(at, {-1}));
    return (x[0](at) - mean) / std::sqrt(variance + op.eps) * vector_or(1, item(at, -1), 1) +
           vector_or(2, item(at, -1), 0);
  }

  f64 operator()(const ops::RmsNorm& op) const {
    const f64 square = mean_of(x[0].gather(at, {-1}), [](f64 v) { return v * v; });
    return x[0](at) / std::sqrt(square + op.eps) * vector_or(1, item(at, -1), 1);
  }

  f64 operator()(const ops::Softmax& op) const {
    const Numbers row = x[0].gather(at, {op.axis});
    return 1 / sum_over(std::ssize(row), [&](i64 i) { return std::exp(row[i] - x[0](at)); });
  }

  f64 operator()(const ops::Attention& op) const {
    const Extents& q = x[0].extents;
    const Extents& k = x[1].extents;
    const i64 head = at[1] / (q[1] / k[1]);
    const f64 scale = op.scale ? *op.scale : 1 / std::sqrt(f64(q[3]));
    f64 total = 0;
    f64 weighted = 0;
    for (i64 key = 0; key < (op.causal ? at[2] + 1 + k[2] - q[2] : k[2]); ++key) {
      const f64 weight = std::exp(scale * sum_over(q[3], [&](i64 d) {
                                    return x[0](with(at, 3, d)) * x[1]({at[0], head, key, d});
                                  }));
      total += weight;
      weighted += weight * x[2]({at[0], head, key, at[3]});
    }
    return weighted / total;
  }

  f64 operator()(const ops::Pool& op) const {
    const bool averages = op.kind == ops::Pool::Kind::average;
    const std::array<int, 2> stride = op.stride.value_or(op.window);
    Numbers window;
    for_each_index({op.window[0], op.window[1]}, [&](const Extents& tap) {
      window.push_back(x[0].pixel_or({at[0], at[1], at[2] * stride[0] - op.padding[0] + tap[0],
                                      at[3] * stride[1] - op.padding[1] + tap[1]},
                                     averages ? 0 : -unbounded));
    });
    return averages ? mean_of(window, std::identity{}) : std::ranges::max(window);
  }

  f64 operator()(const ops::Reduce& op) const {
    Extents place = x[0].extents;
    for (int axis = 0, kept = 0; axis < place.size(); ++axis) {
      const bool is_reduced =
          std::ranges::any_of(op.axes, [&](int each) { return from_start(each, place) == axis; });
      place[axis] = is_reduced && !op.keeps_axes ? 0 : at[kept++];
    }
    const Numbers all = x[0].gather(place, op.axes);
    using enum ops::Reduce::Kind;
    const std::map<ops::Reduce::Kind, f64> results{
        {sum, sum_over(std::ssize(all), [&](i64 i) { return all[i]; })},
        {mean, mean_of(all, std::identity{})},
        {min, std::ranges::min(all)},
        {max, std::ranges::max(all)},
        {argmin, f64(std::ranges::min_element(all) - all.begin())},
        {argmax, f64(std::ranges::max_element(all) - all.begin())}};
    return results.at(op.kind);
  }

  f64 operator()(const ops::Transpose& op) const {
    Extents place = at;
    for (int axis = 0; axis < at.size(); ++axis) {
      place = with(place, op.order[axis], at[axis]);
    }
    return x[0](place);
  }

  f64 operator()(const ops::Slice& op) const {
    return x[0](with(at, op.axis, item(at, op.axis) + op.first));
  }

  f64 operator()(const ops::Concat& op) const {
    i64 index = item(at, op.axis);
    std::size_t part = 0;
    for (; index >= item(x[part].extents, op.axis); ++part) {
      index -= item(x[part].extents, op.axis);
    }
    return x[part](with(at, op.axis, index));
  }

  f64 operator()(const ops::Embedding& /*op*/) const {
    const f64 row = x[1].numbers->at(flat / x[0].extents[1]);
    return x[0]({static_cast<i64>(row), item(at, -1)});
  }

  f64 operator()(const auto& /*op*/) const { throw InternalError("the op has no definition"); }
};

}  // namespace

std::vector<Numbers> interpret(const Graph& graph, const NamedTensors& sources, LoweringMode mode) {
  std::vector<Numbers> values(graph.size());
  for (const NodeId id : graph.topological_order()) {
    const GraphNode& node = graph[id];
    Numbers& result = values[id.index];
    if (sources.contains(node.name)) {
      result = reference::values_of(sources.at(node.name));
      continue;
    }
    std::vector<Array> operands;
    operands.reserve(node.operands.size());
    for (const NodeId operand : node.operands) {
      operands.push_back({graph[operand].type.extents(), &values[operand.index]});
    }
    std::map<i64, std::pair<f64, f64>> statistics;
    for_each_index(node.type.extents(), [&](const Extents& at) {
      result.push_back(
          std::visit(Element{operands, at, std::ssize(result), mode, statistics}, node.op));
    });
  }
  return values;
}

}  // namespace cubist::testing
