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

ReduceSettings reduction_of(const Scan::Settings& settings) {
  return {settings.reduction, settings.axis, settings.function};
}

Scan::Settings settings_of(const AnyOperator& op, const ScanOptions& options) {
  const ReduceSettings reduction = memory::settings_of(op, options.axis);
  return {reduction.reduction, options.axis, options.exclusive, reduction.function};
}

}  // namespace

Scan::Problem Scan::check(Operands<op::Views>& x, const Settings& settings) {
  using namespace memory;
  const int axis = axis_of(x.x, settings.axis);
  const ReduceSettings reduction = reduction_of(settings);
  x.out.infer(result_type(reduction, x.x.dtype()), x.x.extents());
  check_operator(name, reduction, x.x, x.out);
  if (!settings.function && settings.reduction == Reduction::mean) {
    reject("scan takes no mean; scan the sum, and divide");
  }
  if (!settings.function && gives_positions(settings.reduction) && settings.exclusive) {
    reject("an exclusive scan has no position to give its first element; make it inclusive");
  }
  const TensorView given = x.x;
  reshape_to_rows({&x.x, &x.out}, axis);
  Problem problem{problem_of(x, given, reduction), settings.exclusive};
  problem.out.in_place_with = is_in_place(x.x, x.out) ? "x" : "";
  return problem;
}

op::Reference Scan::reference(const Operands<op::Views>& x, const Settings& settings) {
  const int axis = memory::axis_of(x.x, settings.axis);
  const bool is_last = axis == x.x.rank() - 1;
  const memory::ExactScan scanned =
      memory::exact_scan(reduction_of(settings), x.x.dtype(), x.out.dtype());
  const int first = settings.exclusive ? 0 : 1;
  const auto prefix = [=](const Extents& at) {
    return scanned(memory::values_along(x.x.slice(axis, 0, at[axis] + first), axis, at)).back();
  };
  const auto row = [=](std::string_view /*output*/, const Extents& at) {
    if (!is_last) {
      return memory::exact_row(x.out, at, prefix);
    }
    const std::vector<op::Exact> all = scanned(memory::values_along(x.x, axis, at));
    return std::vector(all.begin() + first, all.end() - 1 + first);
  };
  return {.terms = is_last ? 1 : static_cast<f64>(x.x.extent(axis)), .row = row};
}

Scan::Operands<op::Views> Scan::example(const Sizes& sizes, const op::ExampleTypes& types,
                                        const Settings& /*settings*/) {
  return {.x = sizes.layout(types.input)};
}

std::vector<op::FixedOption> Scan::options(const Problem& problem) {
  std::vector<op::FixedOption> all = Reduce::options(problem);
  all.push_back({"exclusive", problem.exclusive ? "true" : "false"});
  return all;
}

std::string Scan::formula(const Operands<op::Views>& x, const Settings& settings) {
  return Reduce::formula(x, reduction_of(settings)) +
         (settings.exclusive ? ", before each element" : ", up to each element");
}

}  // namespace cubist::library

namespace cubist {

void scan(const Device& device, const AnyOperator& op, const TensorView& x, const TensorView& out,
          const ScanOptions& options, Stream stream) {
  op::run<library::Scan>(device, {x, out}, library::settings_of(op, options),
                         {.stream = stream, .exact = options.exact});
}

MemoryJob scan_job(const AnyOperator& op, const TensorView& x, const TensorView& out,
                   const ScanOptions& options) {
  return op::call<library::Scan>({x, out}, library::settings_of(op, options));
}

}  // namespace cubist
