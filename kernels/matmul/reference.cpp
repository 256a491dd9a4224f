// Matmul in f64, for tuning and for the command's check.
module;
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

module cubist.kernels.matmul;

import cubist.dispatch;
import cubist.kernels.fused;
import cubist.reference.product;
import :terms;

namespace cubist {
namespace {

/// The type that the multipliers are given.
DType multiplied_as(const MatmulOperands<op::Views>& x, const library::Matmul::Settings& settings) {
  return settings.tf32 && x.a.dtype() == DType::f32 ? DType::tf32 : x.a.dtype();
}

}  // namespace

op::Reference library::Matmul::reference(const Operands<op::Views>& on_host,
                                         const Settings& settings) {
  const auto product = std::make_shared<cubist::reference::Product>(on_host.a, on_host.b);
  product->allow_for_tensor_cores(multiplied_as(on_host, settings));
  const fused::Terms terms = terms_of(on_host, settings);
  const TensorView sums{nullptr, on_host.out.dtype(), product->extents()};
  const auto row = [=](std::string_view /*output*/, const Extents& at) {
    const cubist::reference::BoundedRow found = product->row(at);
    std::vector<op::Exact> sum_row(found.exact.size());
    for (std::size_t j = 0; j < sum_row.size(); ++j) {
      sum_row[j] = {found.exact[j], found.slack[j]};
    }
    return fused::finish(terms, sums, at, sum_row);
  };
  const int halves = fused::halves_of(settings.activation, settings.epilogue);
  return {.terms = halves * product->terms() + fused::finishing_terms(terms), .row = row};
}

void library::Matmul::for_tuning(const Operands<op::Views>& x, Settings& settings,
                                 TuningOptions& tuning) {
  fused::for_tuning(settings.alpha, settings.beta, multiplied_as(x, settings), x.out.dtype(),
                    tuning);
}

}  // namespace cubist
