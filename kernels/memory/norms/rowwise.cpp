// The checks of softmax and the norms, and their reference as an operation gives it.
module;
#include <cmath>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import cubist.reference.memory;
import :views;

namespace cubist::library::rowwise {
namespace {

using memory::reject;

constexpr i64 max_length = i64{1} << 24;  // so that f32 counts a row's elements exactly

void check_row(const char* call, const char* name, const std::optional<TensorView>& row,
               const TensorView& x) {
  if (!row) {
    return;
  }
  memory::check_float(call, name, *row);
  if (row->extents() != Extents{x.extent(-1)}) {
    reject(call, " needs a ", name, " as long as a row of x, but x is ", x.describe(), " and ",
           name, " is ", row->describe());
  }
}

}  // namespace

void check(const char* call, const std::vector<std::pair<const char*, TensorView*>>& tensors,
           const Affine<TensorView, f32>& affine) {
  const auto& [first, x] = tensors.front();
  std::vector<TensorView*> views;
  for (const auto& [name, view] : tensors) {
    memory::check_float(call, name, *view);
    if (view->extents() != x->extents()) {
      reject(call, " needs the same extents in ", first, " and ", name, ", but ", first, " is ",
             x->describe(), " and ", name, " is ", view->describe());
    }
    views.push_back(view);
  }
  if (x->extent(-1) > max_length) {
    reject(call, " takes rows of up to ", max_length, " elements, but ", first, " is ",
           x->describe());
  }
  check_row(call, "weight", affine.weight, *x);
  check_row(call, "bias", affine.bias, *x);
  if (!(affine.eps >= 0) || std::isinf(affine.eps)) {
    reject(call, " needs an eps that is finite and not negative");
  }
  memory::reshape_to_rows(views, x->rank() - 1);
}

std::vector<f64> values_of(const TensorView& on_host, const Extents& row) {
  return memory::values_along(on_host, on_host.rank() - 1, row);
}

std::vector<op::Exact> exact(Kind kind, std::vector<f64> row,
                             const Affine<TensorView, f32>& affine) {
  const TensorView x{row.data(), DType::f64, {row.size()}};
  const auto norm = kind == Kind::layer_norm ? reference::layer_norm : reference::rms_norm;
  const reference::Exact result = kind == Kind::softmax
                                      ? reference::softmax(x)
                                      : norm(x, {affine.weight, affine.bias, affine.eps});
  std::vector<op::Exact> elements(row.size());
  for (std::size_t i = 0; i < row.size(); ++i) {
    elements[i] = {result.values[i], result.slack[i]};
  }
  return elements;
}

}  // namespace cubist::library::rowwise
