module;
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.kernels.memory;

import :operators;
import :views;

namespace cubist::library {
namespace {

bool keeps_axis(const TensorView& x, const TensorView& out, int axis) {
  return out.rank() == x.rank() && out.extent(axis) == 1;
}

/// The indices in `x` of an element of an `out` that drops `axis`.
Extents with_axis(const Extents& at, int axis) {
  std::vector<i64> all(at.begin(), at.end());
  all.insert(all.begin() + axis, 0);
  return all;
}

}  // namespace

Reduce::Problem Reduce::check(Operands<op::Views>& x, const Settings& settings) {
  using namespace memory;
  const int axis = axis_of(x.x, settings.axis);
  const TensorView others = without_axis(x.x, axis);
  const bool keeps = x.out.is_given() && keeps_axis(x.x, x.out, axis);
  if (x.out.is_given() &&
      (keeps ? without_axis(x.out, axis).extents() : x.out.extents()) != others.extents()) {
    reject("reducing axis ", axis, " of ", x.x.describe(), " gives [",
           cubist::detail::join(others.extents()), "], but out is ", x.out.describe());
  }
  x.out.infer(result_type(settings, x.x.dtype()), keeps ? x.out.extents() : others.extents());
  check_operator(name, settings, x.x, x.out);
  if (x.x.extent(axis) == 0 && !settings.function && settings.reduction != Reduction::sum &&
      settings.reduction != Reduction::mean) {
    reject("axis ", axis, " of ", x.x.describe(),
           " is empty, so it has no least or greatest element");
  }
  const ViewList outer =
      sorted_and_merged({others, keeps ? without_axis(x.out, axis) : TensorView{x.out}});
  const TensorView given = x.x;
  x.x = with_axis_of(outer[0], x.x, axis);
  x.out = outer[1];
  return problem_of(x, given, settings);
}

op::Reference Reduce::reference(const Operands<op::Views>& x, const Settings& settings) {
  const int axis = memory::axis_of(x.x, settings.axis);
  const memory::ExactScan scanned = memory::exact_scan(settings, x.x.dtype(), x.out.dtype());
  const auto total = [=](const Extents& at) {
    const Extents in_x = keeps_axis(x.x, x.out, axis) ? at : with_axis(at, axis);
    return scanned(memory::values_along(x.x, axis, in_x)).back();
  };
  const auto row = [total, out = x.out](std::string_view /*output*/, const Extents& at) {
    return memory::exact_row(out, at, total);
  };
  return {.terms = static_cast<f64>(x.x.extent(axis) + 1), .row = row};
}

Reduce::Operands<op::Views> Reduce::example(const Sizes& sizes, const op::ExampleTypes& types,
                                            const Settings& /*settings*/) {
  return {.x = sizes.layout(types.input)};
}

std::vector<op::FixedOption> Reduce::options(const Problem& problem) {
  return {{"reduction", memory::operator_name(problem.reduction, problem.user.function)}};
}

std::string Reduce::formula(const Operands<op::Views>& /*x*/, const Settings& settings) {
  return "out = " + memory::operator_name(settings.reduction, settings.function) +
         (settings.axis == -1 ? "(x)" : cubist::detail::concat("(x, axis ", settings.axis, ")"));
}

const op::Operation& sum_operation() {
  static const op::Operation& sum = *[] {
    auto* renamed = new op::Operation(op::operation<Reduce>());
    renamed->name = "sum";
    renamed->summary = "out = sum(x), over the last axis";
    renamed->settings.clear();
    return renamed;
  }();
  return sum;
}

}  // namespace cubist::library

namespace cubist {

void reduce(const Device& device, const AnyOperator& op, const TensorView& x, const TensorView& out,
            int axis, Stream stream) {
  op::run<library::Reduce>(device, {x, out}, memory::settings_of(op, axis), {.stream = stream});
}

MemoryJob reduce_job(const AnyOperator& op, const TensorView& x, const TensorView& out, int axis) {
  return op::call<library::Reduce>({x, out}, memory::settings_of(op, axis));
}

}  // namespace cubist
