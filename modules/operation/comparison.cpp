// Random inputs for a call, and its outputs against its reference.
module;
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.operation.core;

namespace cubist::op {
namespace {

i64 row_length(const TensorView& view) {
  return view.rank() == 0 ? 1 : view.extent(-1);
}

/// The elements along the last axis, at these indices of the others.
std::vector<f64> row_of(TensorView view, const Extents& row) {
  for (const i64 index : row) {
    view = view.select(0, index);
  }
  const int size = size_of(view.dtype());
  const i64 step = view.rank() == 0 ? 0 : view.stride(0) * size;
  std::vector<f64> values(row_length(view));
  for (i64 i = 0; i < std::ssize(values); ++i) {
    u64 bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(view.data()) + i * step, size);
    values[i] = decode(view.dtype(), bits);
  }
  return values;
}

}  // namespace

std::vector<Extents> sampled_rows(const TensorView& output, f64 terms, f64 budget, i64 fewest) {
  if (output.size() == 0) {
    return {};
  }
  const i64 rows = output.size() / row_length(output);
  const f64 affordable = budget / (std::max(terms, 1.0) * static_cast<f64>(row_length(output)));
  const i64 count =
      std::min(rows, std::max(static_cast<i64>(std::min(affordable, 0x1p62)), fewest));
  std::vector<Extents> all;
  for (i64 i = 0; i < count; ++i) {
    const i64 gaps = std::max<i64>(count - 1, 1);
    i64 rest = (rows - 1) / gaps * i + (rows - 1) % gaps * i / gaps;
    Extents& row =
        all.emplace_back(std::span{output.extents()}.first(std::max(output.rank() - 1, 0)));
    for (int axis = row.size() - 1; axis >= 0; --axis) {
      row[axis] = rest % output.extent(axis);
      rest /= output.extent(axis);
    }
  }
  return all;
}

std::vector<Exact> exact_row(const Reference& reference, const Operand& output,
                             const Extents& row) {
  std::vector<Exact> exact = reference.row(output.name, row);
  if (std::ssize(exact) != row_length(output.view)) {
    throw InputError(detail::concat("the reference gives ", exact.size(), " elements for a row of ",
                                    output.name, ", which is ", output.view.describe()));
  }
  return exact;
}

std::map<std::string, Tensor> AnyCall::random_tensors(u64 seed) const {
  const Device host = Device::simulator();
  std::mt19937_64 seeds(seed);
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, access, layout] : operands_) {
    const Extents span{layout.span_bytes() / size_of(layout.dtype())};
    const auto memory = std::make_shared<Tensor>(
        access == Access::out ? host.allocate(layout.dtype(), span)
                              : reference::random_normal(layout.dtype(), span, seeds()));
    if (access == Access::out) {
      host.fill_bytes(*memory, 0xFF);
    }
    tensors[name] = {{memory->data(), layout.dtype(), layout.extents(), layout.strides()}, memory};
  }
  invocation_->fill({tensors.begin(), tensors.end()});
  return tensors;
}

Comparisons AnyCall::compare(const NamedTensors& on_host, f64 budget,
                             const NamedTensors& before) const {
  constexpr i64 fewest_rows = 8;
  NamedTensors inputs = before;
  inputs.insert(on_host.begin(), on_host.end());
  const Reference reference = problem_->is_empty() ? Reference{} : invocation_->reference(inputs);
  Comparisons all;
  for (const Operand& operand : operands_) {
    if (operand.access == Access::in ||
        (operand.access == Access::in_out &&
         (problem_->is_empty() || !before.contains(operand.name)))) {
      continue;
    }
    const auto given = on_host.find(operand.name);
    if (given == on_host.end() || given->second.extents() != operand.view.extents()) {
      throw InputError(detail::concat("there is no '", operand.name, "' like ",
                                      operand.view.describe(), " to compare"));
    }
    const TensorView& output = given->second;
    reference::Comparison comparison{output.dtype(), output.size()};
    for (const Extents& row : sampled_rows(output, reference.terms, budget, fewest_rows)) {
      i64 number = 0;
      for (int axis = 0; axis < row.size(); ++axis) {
        number = number * output.extent(axis) + row[axis];
      }
      const std::vector<Exact> exact = exact_row(reference, operand, row);
      const std::vector<f64> found = row_of(output, row);
      for (i64 column = 0; column < std::ssize(exact); ++column) {
        comparison.add(number, column, found[column], exact[column].value, exact[column].slack);
      }
    }
    all.emplace_back(operand.name, comparison);
  }
  return all;
}

}  // namespace cubist::op
