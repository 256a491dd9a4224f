// Element-wise nodes, any number of them in one `map`. Values stay in f32, f64 or i64 from node to
// node: only a cast and the result round.
module;
#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.lowering;

import cubist.kernels.gelu;
import :parts;

namespace cubist::lowering {
namespace {

using Elements = std::span<const UntypedLine>;

template <Scalar T>
Value<T> float_function(ops::Unary function, const Value<T>& x) {
  // Minus infinity would meet a factor of 0, and give NaN.
  const Value<T> finite = max(x, std::numeric_limits<T>::lowest());
  switch (function) {
    case ops::gelu:
      return detail::erf_gelu<T>(x);
    case ops::gelu_tanh:
      return finite / (1 + exp(-tanh_gelu_logit(x)));
    case ops::silu:
      return finite / (1 + exp(-x));
    case ops::sigmoid:
      return reciprocal(1 + exp(-x));
    case ops::tanh:
      return tanh(x);
    case ops::exp:
      return exp(x);
    case ops::log:
      return log(x);
    case ops::sqrt:
      return sqrt(x);
    case ops::rsqrt:
      return rsqrt(x);
    case ops::relu:
    case ops::abs:
    case ops::negate:
      break;
  }
  throw InternalError("not a function of floats alone");
}

template <Scalar T>
Value<T> compute(ops::Unary function, const Value<T>& x) {
  if constexpr (Float<T>) {
    if (function > ops::negate) {
      return float_function(function, x);
    }
  }
  if (function == ops::relu) {
    return max(x, 0);
  }
  return function == ops::abs ? abs(x) : -x;
}

template <Scalar T>
Value<T> compute(ops::Binary function, const Value<T>& x, const Value<T>& y) {
  switch (function) {
    case ops::add:
      return x + y;
    case ops::subtract:
      return x - y;
    case ops::multiply:
      return x * y;
    case ops::minimum:
      return min(x, y);
    case ops::maximum:
      return max(x, y);
    case ops::divide:
      return x / y;
  }
  throw InternalError("unknown function");
}

template <Scalar T>
Value<T> compute_in(const GraphOp& op, Elements operands) {
  const auto x = [&](int index) { return operands[index].value<T>(); };
  if constexpr (Float<T>) {
    if (const auto* norm = std::get_if<ops::BatchNorm>(&op)) {
      return fma(x(0) - x(3), x(1) * rsqrt(x(4) + norm->eps), x(2));
    }
  }
  const auto* unary = std::get_if<ops::Unary>(&op);
  return unary != nullptr ? compute(*unary, x(0)) : compute(std::get<ops::Binary>(op), x(0), x(1));
}

UntypedLine compute(const GraphOp& op, DType dtype, Elements operands) {
  if (std::holds_alternative<ops::Cast>(op)) {
    return operands[0].converted(dtype);
  }
  if (is_integer(dtype)) {
    return UntypedLine{compute_in<i64>(op, operands)}.converted(dtype);
  }
  return dtype == DType::f64 ? UntypedLine{compute_in<f64>(op, operands)}
                             : UntypedLine{compute_in<f32>(op, operands)};
}

/// As in PyTorch, a number beside a 16-bit tensor is not rounded to 16 bits.
UntypedLine literal(const ops::Constant& constant) {
  const bool is_half = constant.dtype == DType::f16 || constant.dtype == DType::bf16;
  const DType dtype = is_half ? DType::f32 : constant.dtype;
  return UntypedLine::repeated(dtype, 1, decode(dtype, encode(dtype, constant.value)));
}

bool is_same_view(const TensorView& a, const TensorView& b) {
  return a.data() == b.data() && a.extents() == b.extents() && a.strides() == b.strides();
}

TensorView map_op(const Builder& builder, const GraphOp& op, const std::vector<TensorView>& inputs,
                  const TensorView& out, std::optional<DType> arithmetic = {}) {
  const Elementwise function{static_cast<int>(inputs.size()), [&](Elements x) {
                               return compute(op, arithmetic.value_or(out.dtype()), x);
                             }};
  return builder.add(kind_of(op), map_job(function, inputs, out), out);
}

/// [N, C, ...] as [rows, C].
TensorView rows_of_channels(const Builder& builder, const TensorView& x) {
  Extents order{0};
  for (int axis = 2; axis < x.rank(); ++axis) {
    order.push_back(axis);
  }
  order.push_back(1);
  return builder.reshaped(x.permuted(order), {x.size() / x.extent(1), x.extent(1)});
}

/// `x` of f64, with each channel whose squares could overflow scaled by a power of two. It stays
/// above 2^200, where `eps` counts for nothing, so its normalised values are the same.
TensorView with_finite_squares(const Builder& builder, const TensorView& x) {
  using Wide = Value<f64>;
  const Operator largest{0.0, [](const Wide& a, const Wide& b) { return max(abs(a), abs(b)); }};
  const TensorView room = builder.temporary({nullptr, x.dtype(), {x.extent(1)}});
  const TensorView peaks =
      builder.add("batch peak", reduce_job(largest, rows_of_channels(builder, x), room, 0), room);
  const Elementwise shrink{
      2, [](Elements operands) {
        const Wide value = operands[0].value<f64>();
        const Wide peak = operands[1].value<f64>();
        return UntypedLine{select(peak > 0x1p750, value * 0x1p-550,
                                  select(peak > 0x1p480, value * 0x1p-280, value))};
      }};
  const TensorView out = builder.temporary({nullptr, x.dtype(), x.extents()});
  return builder.add("batch scale", map_job(shrink, {x, along_channels(peaks, x.rank())}, out),
                     out);
}

}  // namespace

TensorView lower_chain(const Builder& builder, const std::vector<NodeId>& chain) {
  const Graph& graph = builder.graph;
  const Extents extents = graph[chain.back()].type.extents();

  // An operand is a member of the chain, a constant, or one of the kernel's inputs. Members share
  // inputs, but the operands of one member do not, so that `x + x` has two edges in the DAG.
  std::vector<TensorView> inputs;
  const auto input_for = [&](const GraphNode& node, int slot) {
    const NodeId operand = node.operands[slot];
    const TensorView value = builder.context.value(operand);
    const bool by_channel = node.as<ops::BatchNorm>() && slot > 0;
    const TensorView view = by_channel ? along_channels(value, extents.size()) : value;
    auto repeats = std::count(node.operands.begin(), node.operands.begin() + slot, operand);
    for (i64 index = 0; index < std::ssize(inputs); ++index) {
      if (is_same_view(inputs[index], view) && repeats-- == 0) {
        return index;
      }
    }
    inputs.push_back(view);
    return static_cast<i64>(inputs.size()) - 1;
  };
  std::map<std::pair<int, int>, i64> input_of;  // by member and slot
  for (const NodeId member : chain) {
    for (int slot = 0; slot < std::ssize(graph[member].operands); ++slot) {
      const NodeId operand = graph[member].operands[slot];
      if (std::ranges::count(chain, operand) == 0 && !graph[operand].as<ops::Constant>()) {
        input_of[{member.index, slot}] = input_for(graph[member], slot);
      }
    }
  }

  const auto evaluate = [&](Elements elements) {
    std::map<int, UntypedLine> results;
    for (const NodeId member : chain) {
      std::vector<UntypedLine> operands;
      for (const NodeId operand : graph[member].operands) {
        const auto input = input_of.find({member.index, static_cast<int>(operands.size())});
        if (const auto* constant = graph[operand].as<ops::Constant>()) {
          operands.push_back(literal(*constant));
        } else {
          operands.push_back(input != input_of.end() ? elements[input->second]
                                                     : results.at(operand.index));
        }
      }
      results.emplace(member.index, compute(graph[member].op, graph[member].type.dtype, operands));
    }
    return results.at(chain.back().index);
  };
  const auto whole = std::ranges::find(inputs, extents, &TensorView::extents);
  const TensorView out = whole != inputs.end() ? builder.allocate_like(chain.back(), *whole)
                                               : builder.context.allocate(chain.back());
  const Elementwise function{static_cast<int>(inputs.size()), evaluate};
  return builder.add(kinds_of(graph, chain), map_job(function, inputs, out), out);
}

TensorView lower_batch_statistics(const Builder& builder, NodeId batch_norm) {
  const TensorView given = builder.context.operand(batch_norm, 0);
  const i64 channels = given.extent(1);
  if (given.size() == channels) {
    throw InputError("batch statistics need more than one value for each channel");
  }
  const TensorView x = given.dtype() == DType::f64 ? with_finite_squares(builder, given) : given;
  const TensorView rows = rows_of_channels(builder, x);
  // It holds the square of any f32, and a mean that is far larger than the spread.
  constexpr DType wide = DType::f64;
  const auto column_means = [&](const char* kind, const TensorView& matrix) {
    const TensorView means = builder.temporary({nullptr, wide, {channels}});
    return builder.add(kind, reduce_job(Reduction::mean, matrix, means, 0), means);
  };

  // Deviations from the mean keep their digits, where the mean of the squares would not.
  const TensorView mean = column_means("batch mean", rows);
  const TensorView squares = builder.temporary({nullptr, wide, rows.extents()});
  const Elementwise squared_deviation{2, [&](Elements operands) {
                                        const auto gap = compute(ops::subtract, wide, operands);
                                        return compute(ops::multiply, wide, std::vector{gap, gap});
                                      }};
  const TensorView variance = column_means(
      "batch variance", builder.add("squared deviations",
                                    map_job(squared_deviation, {rows, mean}, squares), squares));

  std::vector inputs{x};
  for (const TensorView& vector : {builder.context.operand(batch_norm, 1),
                                   builder.context.operand(batch_norm, 2), mean, variance}) {
    inputs.push_back(along_channels(vector, x.rank()));
  }
  return map_op(builder, builder.graph[batch_norm].op, inputs, builder.allocate_like(batch_norm, x),
                wide);
}

TensorView map_two(const Builder& builder, ops::Binary function, const TensorView& x,
                   const TensorView& y) {
  return map_op(builder, function, {x, y}, builder.temporary(x));
}

}  // namespace cubist::lowering
