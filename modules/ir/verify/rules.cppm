// The parts of the verifier.
module;
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

module cubist.ir:rules;

import cubist.base;
import :attributes;
import :kernel;
import :opcode;
import :plan;
import :semantics;

namespace cubist::ir {

using Fault = std::optional<std::string>;

template <class... Parts>
Fault fault(const Parts&... parts) {
  return detail::concat(parts...);
}

/// Whether the operands and results have the counts and types that the opcode's signature gives.
Fault find_signature_fault(const Kernel& kernel, const Operation& operation);

/// The driver's rules for a tensor map, as far as they can be settled before launch.
Fault find_tensor_map_fault(const Plan& plan, const TensorMapRecipe& map);

Fault find_plan_fault(const Plan& plan);

/// The rules that one operation must keep. Each takes the attribute that its opcodes must carry.
class Rules {
 public:
  Rules(const Target& target, const Kernel& kernel, const Launch& launch,
        const Operation& operation)
      : target_(target),
        kernel_(kernel),
        launch_(launch),
        operation_(operation),
        name_(info(operation.opcode).name) {}

  [[nodiscard]] Fault check() const;

 private:
  static constexpr i64 max_mbarrier_count = (1 << 20) - 1;

  template <class Attribute>
  [[nodiscard]] Fault carries() const {
    return std::holds_alternative<Attribute>(operation_.attributes)
               ? Fault()
               : fault(name_, " lacks its attributes");
  }

  template <class Attribute>
  [[nodiscard]] Fault with(Fault (Rules::*rule)(const Attribute&) const) const {
    const auto* attribute = std::get_if<Attribute>(&operation_.attributes);
    return attribute != nullptr ? (this->*rule)(*attribute) : carries<Attribute>();
  }

  [[nodiscard]] bool is(Opcode opcode) const { return operation_.opcode == opcode; }
  [[nodiscard]] DType operand(std::size_t i) const { return kernel_[operation_.operands[i]].type; }
  [[nodiscard]] DType result() const { return kernel_[operation_.results[0]].type; }

  [[nodiscard]] std::optional<i64> constant(std::size_t i) const {
    const auto& bits = kernel_[operation_.operands[i]].constant;
    return bits ? std::optional(to_integer(operand(i), *bits)) : std::nullopt;
  }

  /// How many elements a load gives or a store takes.
  [[nodiscard]] std::size_t moved() const {
    return operation_.results.size() + operation_.operands.size() - 1;
  }

  static Fault has_type(DType given, DType expected, std::string_view what) {
    return given == expected ? Fault()
                             : fault(what, " is ", name_of(expected), ", not ", name_of(given));
  }

  // operations.cpp
  [[nodiscard]] Fault dispatch() const;
  [[nodiscard]] Fault needs(Feature feature, std::string_view user) const;
  [[nodiscard]] Fault within(std::size_t i, i64 low, i64 high, std::string_view what) const;
  [[nodiscard]] Fault convert() const;
  [[nodiscard]] Fault bit_cast() const;
  [[nodiscard]] Fault pack() const;
  [[nodiscard]] Fault math(const MathFunction& function) const;
  [[nodiscard]] Fault element(std::string_view array, DType type, std::size_t length) const;
  [[nodiscard]] Fault variable(const VariableId& id) const;
  [[nodiscard]] Fault table(const TableId& id) const;
  [[nodiscard]] Fault for_loop(const Unroll& unroll) const;
  [[nodiscard]] Fault shared_address(const SharedBufferId& id) const;
  [[nodiscard]] Fault set_registers(const RegisterBudget& budget) const;
  [[nodiscard]] Fault print(const Text& format) const;
  [[nodiscard]] Fault promise(const Promise& promise) const;
  [[nodiscard]] Fault inline_ptx(const InlinePtx& ptx) const;

  // memory.cpp
  [[nodiscard]] Fault reach(const MemoryAccess& access) const;
  [[nodiscard]] Fault address(const MemoryAccess& access) const;
  [[nodiscard]] Fault load_or_store(const MemoryAccess& access) const;
  [[nodiscard]] Fault atomic(const Atomic& update) const;
  [[nodiscard]] Fault fence(const MemoryAccess& access) const;
  [[nodiscard]] Fault barrier() const;
  [[nodiscard]] Fault cluster_arrive(const MemoryAccess& access) const;
  [[nodiscard]] Fault mbarrier(const MemoryAccess& access) const;
  [[nodiscard]] Fault copy_async(const AsyncCopy& copy) const;
  [[nodiscard]] Fault group_wait(const GroupWait& wait) const;
  [[nodiscard]] Fault bulk_copy() const;
  [[nodiscard]] Fault tensor_copy(const TensorCopy& copy) const;
  [[nodiscard]] Fault coordinates(const TensorCopy& copy, const TensorMapRecipe& map) const;
  [[nodiscard]] Fault reduction(AtomicOp op, DType type) const;

  // matrices.cpp
  [[nodiscard]] Fault matrix_move(const MatrixMove& move) const;
  [[nodiscard]] Fault mma_sync(const MmaTypes& types) const;
  [[nodiscard]] Fault registers(Registers range, int count, DType type,
                                std::string_view what) const;
  [[nodiscard]] Fault wgmma(const Wgmma& mma) const;

  const Target& target_;
  const Kernel& kernel_;
  const Launch& launch_;
  const Operation& operation_;
  std::string_view name_;
};

}  // namespace cubist::ir
