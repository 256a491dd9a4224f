// The type of each op's result, and the rules that its operands must keep.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.graph;

namespace cubist::graphs {
namespace {

using Types = std::span<const TensorType>;

void require(bool holds, const char* rule) {
  if (!holds) {
    reject(rule);
  }
}

void require_count(Types x, int least, int most) {
  if (std::ssize(x) < least || std::ssize(x) > most) {
    reject("it takes ", least, least == most ? "" : detail::concat(" to ", most),
           most == 1 ? " operand" : " operands");
  }
}

bool is_real(const TensorType& x) {
  return is_float(x.dtype) && !is_storage_only(x.dtype);
}

void require_floats(Types x) {
  require(std::ranges::all_of(x, is_real), "it takes floats of 16 bits or more");
}

void require_numbers(const TensorType& x) {
  require(is_real(x) || is_signed_integer(x.dtype),
          "it takes signed integers, or floats of 16 bits or more");
}

void require_one_type(Types x) {
  require(std::ranges::count(x, x.front().dtype, &TensorType::dtype) == std::ssize(x),
          "its operands must have one type; cast them first");
}

void require_eps(f32 eps) {
  require(std::isfinite(eps) && eps >= 0, "eps must be finite and not negative");
}

/// All of `x` are vectors of that length.
void require_vectors(Types x, GraphExtent length, const char* rule) {
  for (const TensorType& each : x) {
    require(each.shape == GraphShape{length}, rule);
  }
}

int axis_of(const TensorType& x, int axis) {
  if (axis < -x.rank() || axis >= x.rank()) {
    reject("there is no axis ", axis);
  }
  return axis < 0 ? axis + x.rank() : axis;
}

i64 fixed(GraphExtent extent) {
  require(!extent.per_batch, "the open batch lies on an axis whose extent must be known");
  return extent.count;
}

GraphShape broadcast(GraphShape a, GraphShape b) {
  const std::size_t rank = std::max(a.size(), b.size());
  a.insert(a.begin(), rank - a.size(), GraphExtent{1});
  b.insert(b.begin(), rank - b.size(), GraphExtent{1});
  for (std::size_t axis = 0; axis < rank; ++axis) {
    require(a[axis] == b[axis] || a[axis] == 1 || b[axis] == 1, "the shapes do not broadcast");
    a[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return a;
}

/// How many places a window takes along an axis.
i64 places(i64 extent, i64 taps, int stride, int padding, int dilation) {
  require(taps > 0 && stride > 0 && dilation > 0 && padding >= 0,
          "windows, strides and dilations must be positive, and padding not negative");
  const i64 padded = extent + i64{2} * padding;
  require(taps - 1 <= (padded - 1) / dilation, "the window does not fit the padded image");
  return (padded - (taps - 1) * dilation - 1) / stride + 1;
}

/// `count` elements, times the batch so many times.
struct Volume {
  i64 count = 1;
  i64 batches = 0;

  explicit Volume(const GraphShape& shape) {
    for (const GraphExtent extent : shape) {
      count *= extent.count;
      batches += extent.per_batch ? 1 : 0;
    }
  }

  friend bool operator==(const Volume&, const Volume&) = default;
};

TensorType infer(const ops::Input& op, Types x) {
  require_count(x, 0, 0);
  return op.type;
}

TensorType infer(const ops::Parameter& op, Types x) {
  require_count(x, 0, 0);
  std::ranges::for_each(op.type.shape, fixed);
  return op.type;
}

TensorType infer(const ops::Constant& op, Types x) {
  require_count(x, 0, 0);
  require(is_float(op.dtype) || decode(op.dtype, encode(op.dtype, op.value)) == op.value,
          "its type does not hold its value");
  return {op.dtype, {}};
}

TensorType infer(ops::Unary op, Types x) {
  require_count(x, 1, 1);
  op <= ops::negate ? require_numbers(x[0]) : require_floats(x);
  return x[0];
}

TensorType infer(ops::Binary op, Types x) {
  require_count(x, 2, 2);
  require_one_type(x);
  op == ops::divide ? require_floats(x) : require_numbers(x[0]);
  return {x[0].dtype, broadcast(x[0].shape, x[1].shape)};
}

TensorType infer(const ops::Cast& op, Types x) {
  require_count(x, 1, 1);
  return {op.dtype, x[0].shape};
}

TensorType infer(const ops::Matmul& /*op*/, Types x) {
  require_count(x, 2, 2);
  require_floats(x);
  require_one_type(x);
  const GraphShape& a = x[0].shape;
  const GraphShape& b = x[1].shape;
  require(a.size() >= 2 && b.size() >= 2, "each operand needs at least two axes");
  require(a.back() == b[b.size() - 2], "the first's columns must be as many as the second's rows");
  GraphShape shape = broadcast({a.begin(), a.end() - 2}, {b.begin(), b.end() - 2});
  shape.push_back(a[a.size() - 2]);
  shape.push_back(b.back());
  return {x[0].dtype, shape};
}

TensorType infer(const ops::Linear& /*op*/, Types x) {
  require_count(x, 2, 3);
  require_floats(x);
  require_one_type(x);
  require(x[0].rank() >= 1 && x[1].rank() == 2 && x[0].shape.back() == x[1].shape[1],
          "it takes x [..., K] and weight [N, K]");
  require_vectors(x.subspan(2), x[1].shape[0], "the bias must be [N], for a weight of [N, K]");
  TensorType result = x[0];
  result.shape.back() = x[1].shape[0];
  return result;
}

TensorType infer(const ops::Conv2d& op, Types x) {
  require_count(x, 2, 3);
  require_floats(x);
  require_one_type(x);
  const GraphShape& image = x[0].shape;
  const GraphShape& weight = x[1].shape;
  require(image.size() == 4 && weight.size() == 4 && op.groups > 0 &&
              fixed(image[1]) % op.groups == 0 && image[1].count / op.groups == fixed(weight[1]) &&
              fixed(weight[0]) % op.groups == 0,
          "it takes x [N, C, H, W] and weight [K, C / groups, R, S], where the groups divide K");
  require_vectors(x.subspan(2), weight[0], "the bias needs one number for each filter");
  GraphShape shape{image[0], weight[0]};
  for (int axis = 0; axis < 2; ++axis) {
    shape.emplace_back(places(fixed(image[axis + 2]), fixed(weight[axis + 2]), op.stride[axis],
                              op.padding[axis], op.dilation[axis]));
  }
  return {x[0].dtype, shape};
}

TensorType infer(const ops::BatchNorm& op, Types x) {
  require_count(x, 5, 5);
  require_floats(x);
  require_eps(op.eps);
  require_vectors(x.subspan(1), x[0].shape[axis_of(x[0], 1)],
                  "all but x need one number for each channel, which is axis 1");
  return x[0];
}

TensorType infer_row_norm(Types x, int most_operands, f32 eps) {
  require_count(x, 1, most_operands);
  require_floats(x);
  require_eps(eps);
  require_vectors(x.subspan(1), x[0].shape[axis_of(x[0], -1)],
                  "its weight and bias must be as long as the last axis of x");
  return x[0];
}

TensorType infer(const ops::LayerNorm& op, Types x) {
  return infer_row_norm(x, 3, op.eps);
}

TensorType infer(const ops::RmsNorm& op, Types x) {
  return infer_row_norm(x, 2, op.eps);
}

TensorType infer(const ops::Softmax& op, Types x) {
  require_count(x, 1, 1);
  require_floats(x);
  axis_of(x[0], op.axis);
  return x[0];
}

TensorType infer(const ops::Attention& /*op*/, Types x) {
  require_count(x, 3, 3);
  require_floats(x);
  require_one_type(x);
  const GraphShape& q = x[0].shape;
  const GraphShape& k = x[1].shape;
  require(q.size() == 4 && k.size() == 4 && x[2].shape == k && q[0] == k[0] && q[3] == k[3] &&
              fixed(q[1]) % fixed(k[1]) == 0,
          "it takes q [B, Hq, Sq, D], and k and v [B, Hkv, Sk, D], where Hkv divides Hq");
  return x[0];
}

TensorType infer(const ops::Pool& op, Types x) {
  require_count(x, 1, 1);
  require_floats(x);
  require(x[0].rank() == 4, "it takes x [N, C, H, W]");
  TensorType result = x[0];
  for (int axis = 0; axis < 2; ++axis) {
    GraphExtent& extent = result.shape[axis + 2];
    extent = places(fixed(extent), op.window[axis], op.stride.value_or(op.window)[axis],
                    op.padding[axis], 1);
    require(op.padding[axis] <= op.window[axis] / 2, "padding is at most half of the window");
  }
  return result;
}

/// For each axis of `x`, whether it is among `axes`.
std::vector<bool> named_once(const TensorType& x, const std::vector<int>& axes) {
  std::vector<bool> named(x.rank());
  for (const int axis : axes) {
    require(!named[axis_of(x, axis)], "an axis is named twice");
    named[axis_of(x, axis)] = true;
  }
  return named;
}

TensorType infer(const ops::Reduce& op, Types x) {
  require_count(x, 1, 1);
  op.kind == ops::Reduce::Kind::mean ? require_floats(x) : require_numbers(x[0]);
  const bool finds_position = op.kind >= ops::Reduce::Kind::argmin;
  require(!op.axes.empty(), "it needs an axis");
  require(!finds_position || op.axes.size() == 1, "it takes one axis");
  const std::vector<bool> reduced = named_once(x[0], op.axes);
  const bool adds_integers = op.kind == ops::Reduce::Kind::sum && is_integer(x[0].dtype);
  TensorType result{finds_position || adds_integers ? DType::i64 : x[0].dtype, {}};
  for (int axis = 0; axis < x[0].rank(); ++axis) {
    if (!reduced[axis] || op.keeps_axes) {
      result.shape.push_back(reduced[axis] ? GraphExtent{1} : x[0].shape[axis]);
    }
  }
  return result;
}

TensorType infer(const ops::Reshape& op, Types x) {
  require_count(x, 1, 1);
  TensorType result{x[0].dtype, op.shape};
  const auto rest = std::ranges::find(result.shape, GraphExtent{-1});
  if (rest != result.shape.end()) {
    *rest = 1;
  }
  check_type(result);
  const Volume all{x[0].shape};
  if (const Volume given{result.shape}; rest != result.shape.end()) {
    *rest = {all.count / given.count, all.batches > given.batches};
  }
  if (Volume{result.shape} != all) {
    reject(TensorType{x[0].dtype, op.shape}.describe(), " cannot hold the same elements");
  }
  return result;
}

TensorType infer(const ops::Transpose& op, Types x) {
  require_count(x, 1, 1);
  require(std::ssize(op.order) == x[0].rank(), "its order must name every axis");
  named_once(x[0], op.order);
  TensorType result{x[0].dtype, {}};
  for (const int axis : op.order) {
    result.shape.push_back(x[0].shape[axis_of(x[0], axis)]);
  }
  return result;
}

TensorType infer(const ops::Slice& op, Types x) {
  require_count(x, 1, 1);
  TensorType result = x[0];
  GraphExtent& extent = result.shape[axis_of(result, op.axis)];
  if (op.first < 0 || op.count < 1 || op.count > fixed(extent) - op.first) {
    reject("axis ", op.axis, " does not have ", op.count, " elements from index ", op.first);
  }
  extent = op.count;
  return result;
}

TensorType infer(const ops::Concat& op, Types x) {
  require(!x.empty(), "it needs an operand");
  require_one_type(x);
  TensorType result = x[0];
  const int axis = axis_of(result, op.axis);
  for (const TensorType& part : x.subspan(1)) {
    require(part.rank() == result.rank(), "its operands must have as many axes");
    const i64 total = result.shape[axis].count + part.shape[axis].count;
    result.shape[axis].count = part.shape[axis].count;
    require(part.shape == result.shape, "its operands must agree on every other axis");
    result.shape[axis].count = total;
  }
  return result;
}

TensorType infer(const ops::Embedding& /*op*/, Types x) {
  require_count(x, 2, 2);
  require(x[0].rank() == 2 && (x[1].dtype == DType::i32 || x[1].dtype == DType::i64),
          "it takes a table [V, D], and then indices of i32 or i64");
  TensorType result{x[0].dtype, x[1].shape};
  result.shape.push_back(x[0].shape[1]);
  return result;
}

TensorType infer(const ops::Custom& op, Types /*x*/) {
  return op.result;
}

TensorType infer(const ops::Call& /*op*/, Types /*x*/) {
  throw InternalError("a call's types come from call_outputs");
}

TensorType infer(const ops::Result& /*op*/, Types /*x*/) {
  throw InternalError("a result's type comes from its call");
}

}  // namespace

TensorType result_type(const GraphOp& op, std::span<const TensorType> operands) {
  TensorType result = std::visit([&](const auto& each) { return infer(each, operands); }, op);
  check_type(result);
  return result;
}

}  // namespace cubist::graphs
