// Reductions and scans in f64, one element after the other.
module;
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :operators;

namespace cubist::memory {
namespace {

constexpr f64 ulp = std::numeric_limits<f32>::epsilon();

/// A sum of integers has no slack, as long as f64 holds it exactly.
std::vector<op::Exact> sums(const std::vector<f64>& elements, bool averages, bool is_whole) {
  std::vector<op::Exact> all{{averages ? std::numeric_limits<f64>::quiet_NaN() : 0}};
  f64 sum = 0;
  f64 magnitude = 0;
  for (const f64 element : elements) {
    sum += element;
    magnitude += std::abs(element);
    const f64 count = averages ? static_cast<f64>(all.size()) : 1;
    all.push_back({sum / count, is_whole && magnitude < 0x1p53 ? 0 : 8 * ulp * magnitude / count});
  }
  return all;
}

std::vector<op::Exact> extremes(const std::vector<f64>& elements, Reduction reduction, DType type) {
  const bool least = reduction == Reduction::min || reduction == Reduction::argmin;
  f64 best = least ? infinity : -infinity;
  if (!is_float(type)) {
    best = least ? static_cast<f64>(top_of(type)) : static_cast<f64>(bottom_of(type));
  }
  std::vector<op::Exact> all{{best}};
  std::size_t place = 0;
  for (std::size_t i = 0; i < elements.size(); ++i) {
    if (!std::isnan(best) && !(least ? elements[i] >= best : elements[i] <= best)) {
      best = elements[i];
      place = i;
    }
    all.push_back({gives_positions(reduction) ? static_cast<f64>(place) : best});
  }
  return all;
}

/// The total stays in the operator's own type, in an array of one.
void scan_in_one_thread(Scope& s, const Operator& op, const UntypedTensor& x,
                        const UntypedTensor& out) {
  s.grid(1, 1);
  const auto total = UntypedTensor::shared(s, "total", op.dtype(), {1});
  total.store_vector({0}, op.identity());
  out.store_vector({0}, op.identity());
  for (const auto i : s.range(x.extent(0))) {
    const UntypedLine next =
        op.combine(total.load_vector({0}, 1), x.load_vector({i}, 1).converted(op.dtype()));
    total.store_vector({0}, next);
    out.store_vector({i + 1}, next);
  }
}

/// A user's operator has no form in f64, so the simulator applies it. Floats may stray by what
/// another order of a sum or a product can change.
ExactScan simulated(const Operator& op) {
  const Device cpu = Device::simulator();
  const TypedSpec line{DType::f64, shape(dynamic)};
  const auto kernel = [&](Scope& s, UntypedIn x, UntypedOut out) {
    scan_in_one_thread(s, op, x, out);
  };
  return [cpu, rounds = is_float(op.dtype()),
          scan = compile(cpu, kernel, line, line)](const std::vector<f64>& elements) {
    const Tensor out = cpu.allocate(DType::f64, {elements.size() + 1});
    scan(cpu.upload(elements), out);
    const std::vector<f64> totals = cpu.download<f64>(out);
    std::vector<op::Exact> all = sums(elements, false, false);
    for (std::size_t i = 0; i < all.size(); ++i) {
      const f64 of_product = 4 * ulp * std::sqrt(static_cast<f64>(i)) * std::abs(totals[i]);
      all[i] = {totals[i], rounds ? all[i].slack + of_product : 0};
    }
    return all;
  };
}

}  // namespace

ExactScan exact_scan(const library::ReduceSettings& settings, DType elements, DType out) {
  if (settings.function) {
    return simulated(*settings.function);
  }
  return [=, reduction = settings.reduction](const std::vector<f64>& values) {
    return reduction == Reduction::sum || reduction == Reduction::mean
               ? sums(values, reduction == Reduction::mean, !is_float(elements) && is_integer(out))
               : extremes(values, reduction, elements);
  };
}

}  // namespace cubist::memory
