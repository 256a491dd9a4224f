module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.kernels.add_rms_norm;

namespace cubist::library {
namespace {

rowwise::Forms rows_of(const AddRmsNorm::Problem& problem) {
  return {{problem.x, problem.residual}, {problem.out, problem.sum}};
}

}  // namespace

AddRmsNorm::Problem AddRmsNorm::check(Operands<op::Views>& x, const Settings& settings) {
  x.out.infer(x.x.dtype(), x.x.extents());
  x.sum.infer(x.residual.dtype(), x.x.extents());
  x.eps = settings.eps;
  rowwise::check(name, {{"x", &x.x}, {"residual", &x.residual}, {"out", &x.out}, {"sum", &x.sum}},
                 {x.weight, x.bias, settings.eps});
  const auto partner_of = [&](const TensorView& output) -> std::string {
    if (output.data() == nullptr) {
      return "";
    }
    return output.data() == x.x.data() ? "x" : output.data() == x.residual.data() ? "residual" : "";
  };
  Problem problem = op::forms_of(x);
  problem.out.in_place_with = partner_of(x.out);
  problem.sum.in_place_with = partner_of(x.sum);
  return problem;
}

AddRmsNorm::Problem AddRmsNorm::dynamic(Problem problem, op::Range range) {
  rowwise::make_dynamic(rows_of(problem),
                        {&problem.x, &problem.residual, &problem.out, &problem.sum}, range);
  return problem;
}

std::vector<MemoryTiling> AddRmsNorm::candidates(const Target& target, const Problem& problem) {
  return rowwise::candidates(target, rows_of(problem));
}

void AddRmsNorm::kernel(Scope& s, const Problem& problem, const Config& tiling,
                        const Operands<op::Staged>& x) {
  const auto add = [](std::span<const RegisterTile<f32>> both) { return both[0] + both[1]; };
  rowwise::kernel(s, rowwise::Kind::rms_norm, rows_of(problem), tiling,
                  {{x.x, x.residual}, {x.out, x.sum}, {x.weight, x.bias, x.eps.as<f32>()}, add});
}

op::Reference AddRmsNorm::reference(const Operands<op::Views>& x, const Settings& settings) {
  const auto row = [=](std::string_view output, const Extents& at) {
    std::vector<f64> sums = rowwise::values_of(x.x, at);
    std::ranges::transform(sums, rowwise::values_of(x.residual, at), sums.begin(), std::plus{});
    if (output == "out") {
      return rowwise::exact(rowwise::Kind::rms_norm, sums, {x.weight, x.bias, settings.eps});
    }
    std::vector<op::Exact> exact(sums.size());
    std::ranges::transform(sums, exact.begin(),
                           [](f64 sum) { return op::Exact{sum, std::abs(sum) * 0x1p-24}; });
    return exact;
  };
  return {.row = row};
}

AddRmsNorm::Operands<op::Views> AddRmsNorm::example(const Sizes& sizes,
                                                    const op::ExampleTypes& types,
                                                    const Settings& settings) {
  const auto norm = RmsNorm::example(sizes, types, settings);
  return {.x = norm.x, .residual = norm.x, .weight = norm.weight, .bias = norm.bias};
}

}  // namespace cubist::library

namespace cubist {

void add_rms_norm(const Device& device, const TensorView& x, const TensorView& residual,
                  const TensorView& out, const TensorView& sum, const NormOptions& options,
                  Stream stream) {
  op::run<library::AddRmsNorm>(device, {x, residual, out, sum, {}, options.weight, options.bias},
                               {options.eps}, {.stream = stream, .exact = options.exact});
}

}  // namespace cubist
