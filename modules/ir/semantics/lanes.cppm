// What the evaluators of each family of types share.
module;
#include <array>
#include <concepts>
#include <cstddef>
#include <span>

module cubist.ir:lanes;

import cubist.base;
import :attributes;
import :opcode;

namespace cubist::ir {

/// The operands and results of one operation, for any number of lanes.
class Lanes {
 public:
  Lanes(std::array<const u64*, 3> operands, std::span<u64> results)
      : operands_(operands), results_(results) {}

  /// Computes each lane from as many operands as `function` takes.
  template <class Function>
  void map(Function function) const {
    const auto [a, b, c] = operands_;
    const std::span<u64> results = results_;
    for (std::size_t i = 0; i < results.size(); ++i) {
      if constexpr (std::invocable<Function, u64>) {
        results[i] = function(a[i]);
      } else if constexpr (std::invocable<Function, u64, u64>) {
        results[i] = function(a[i], b[i]);
      } else {
        results[i] = function(a[i], b[i], c[i]);
      }
    }
  }

  /// Naming the function at compile time lets the loop inline it.
  template <auto Function>
  void map() const {
    map([](auto... operands) -> decltype(Function(operands...)) { return Function(operands...); });
  }

 private:
  std::array<const u64*, 3> operands_;
  std::span<u64> results_;
};

/// A boolean counts as a one-bit integer.
void evaluate_integer(Opcode opcode, DType type, const Lanes& lanes);
void evaluate_float(Opcode opcode, DType type, const Lanes& lanes);
void evaluate_math(MathFunction function, DType type, const Lanes& lanes);

}  // namespace cubist::ir
