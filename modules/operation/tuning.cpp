// A call before the judge, with a sample of its reference.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <vector>

module cubist.operation.core;

namespace cubist::op {
namespace {

using Arguments = std::span<const KernelArgument>;

constexpr int default_shortlist = 32;
constexpr f64 reference_budget = 0x1p25;
constexpr i64 fewest_rows = 3;
constexpr i64 most_elements = 1 << 16;

/// The operands as they were given, in the memory of the kernel's arguments. A reference gets none
/// that the check dropped, unless one that it kept has the same address.
NamedTensors given_in(const AnyCall& call, Arguments on_host) {
  const std::span<const int> sources = CallParts{call}.sources;
  NamedTensors tensors;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] >= 0) {
      const Operand& operand = call.operands()[sources[i]];
      tensors[operand.name] = operand.view.at_address(on_host[i].tensor.data());
      for (const Operand& other : call.operands()) {
        if (other.view.data() != nullptr && other.view.data() == operand.view.data()) {
          tensors.try_emplace(other.name, other.view.at_address(on_host[i].tensor.data()));
        }
      }
    }
  }
  return tensors;
}

/// The number, in row-major order, of the element at this offset of a view that does not overlap.
i64 element_at(const TensorView& view, i64 offset) {
  std::vector<int> axes(view.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater{}, [&](int axis) { return view.stride(axis); });
  Extents index = view.extents();
  for (const int axis : axes) {
    index[axis] = view.extent(axis) == 1 ? 0 : offset / view.stride(axis);
    offset -= index[axis] * view.stride(axis);
  }
  i64 element = 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    element = element * view.extent(axis) + index[axis];
  }
  return element;
}

std::vector<ExactValue> sampled_reference(const AnyCall& call, Arguments on_host) {
  const CallParts parts{call};
  const Reference reference = parts.invocation->reference(given_in(call, on_host));
  std::vector<ExactValue> values;
  for (int argument = 0; argument < std::ssize(on_host); ++argument) {
    const int source = parts.sources[argument];
    if (source < 0 || call.operands()[source].access == Access::in) {
      continue;
    }
    const Operand& output = call.operands()[source];
    const TensorView& view = output.view;
    const f64 terms = std::max(reference.terms, reference_budget / most_elements);
    for (const Extents& row : sampled_rows(view, terms, reference_budget, fewest_rows)) {
      i64 offset = std::inner_product(row.begin(), row.end(), view.strides().begin(), i64{0});
      for (const Exact& exact : exact_row(reference, output, row)) {
        values.push_back({argument, element_at(on_host[argument].tensor, offset), exact.value});
        offset += view.rank() == 0 ? 0 : view.stride(-1);
      }
    }
  }
  return values;
}

}  // namespace

TableEntry AnyCall::tune(const Device& device, const TuningOptions& tuning,
                         const RunOptions& options) const {
  if (problem_->is_empty()) {
    const Operand& output = *std::ranges::find(operands_, Access::out, &Operand::access);
    throw InputError(detail::concat("there is nothing to tune, since ", output.name, " is ",
                                    output.view.describe()));
  }
  TuningOptions judging = tuning;
  const AnyCall call = invocation_->for_tuning(judging);
  judging.stream = options.stream == nullptr ? tuning.stream : options.stream;
  judging.random_inputs = true;
  judging.shortlist = judging.shortlist.value_or(default_shortlist);
  judging.fill = [&](Arguments on_host) { call.invocation_->fill(given_in(call, on_host)); };
  judging.reference = [&](Arguments on_host) { return sampled_reference(call, on_host); };
  return cubist::tune(device, call.key(device, options),
                      call.candidates(target_of(device, options)), call.arguments(), judging);
}

}  // namespace cubist::op
