// Random values, for the statements of a random kernel.
module;
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <random>
#include <vector>

module cubist.fuzz:values;

import cubist.ir;
import :forms;
import :harness;

namespace cubist::fuzz {

/// No expression here makes two random calls whose order C++ leaves open, so a seed means the same
/// kernel under every compiler.
class RandomValues {
 public:
  RandomValues(Harness& harness, u64 seed);

  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }
  bool chance(int percent) { return below(100) < percent; }

  template <class Items>
  auto one_of(const Items& items) {
    return items[below(items.size())];
  }

  /// Mostly one of a few that this kernel favours, so that its operations form chains.
  DType type();
  DType integer_type();

  ir::ValueId pick(DType type);
  ir::ValueId constant(DType type);
  ir::ValueId condition();

  /// An i32 from 0 to `bound - 1`.
  ir::ValueId index_below(int bound);

  /// Small steps on integers, which the simplifier's ranges can follow.
  ir::ValueId index_arithmetic();
  ir::ValueId arithmetic();

  /// The same value, but a fixed number in place of a NaN.
  ir::ValueId without_nan(ir::ValueId x);

  /// What `pick` chooses from.
  std::vector<ir::ValueId> visible;

  /// Is told of each operation that `arithmetic` or `index_arithmetic` makes.
  std::function<void(const Form&, const std::vector<ir::ValueId>&, ir::ValueId)> on_operation;

 private:
  std::optional<ir::ValueId> recent(DType type);
  ir::ValueId apply(const Form& form, const std::vector<ir::ValueId>& operands);
  const Form& form_on(ir::Opcode opcode, DType operand);

  Harness& r_;
  std::mt19937_64 random_;
  std::array<DType, 4> favourites_{};
};

}  // namespace cubist::fuzz
