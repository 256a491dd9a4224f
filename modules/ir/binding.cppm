// A plan, interpreted for one call's arguments.
module;
#include <array>
#include <span>
#include <vector>

export module cubist.ir:binding;

import cubist.base;
import :plan;
import :residency;

export namespace cubist::ir {

/// What a caller passes for one argument.
struct ArgumentValue {
  DType type = DType::f32;
  bool is_tensor = true;
  int rank = 0;
  u64 bits = 0;  ///< a tensor's address, or a scalar's zero-extended bits
  std::array<i64, max_rank> extents{};
  std::array<i64, max_rank> strides{};  ///< in elements, never negative

  /// From the first element's start to the last one's end; 0 for an empty tensor.
  [[nodiscard]] i64 span_bytes() const;
};

/// The values of a plan's expressions. Reusing one avoids allocation.
class Binding {
 public:
  /// Throws an `InputError` unless the arguments fit the signature, pass the plan's checks and
  /// keep the aliasing rule, and every size that is needed has a value. `workspace` may be 0 to
  /// learn `workspace_bytes` first.
  void bind(const Plan& plan, std::span<const ArgumentValue> arguments, const Capacity& capacity,
            u64 workspace = 0);

  /// A quicker `bind`, for arguments that differ from the bound ones only in their tensors'
  /// addresses. `moving` is the plan's `address_dependents`. If it gives false, call `bind`.
  bool move(const Plan& plan, std::span<const ArgumentValue> arguments,
            std::span<const ExpressionId> moving);

  i64 operator[](ExpressionId id) const { return values_[static_cast<u32>(id)]; }
  [[nodiscard]] i64 workspace_bytes() const { return workspace_bytes_; }

 private:
  std::vector<i64> values_;
  i64 workspace_bytes_ = 0;
};

/// The expressions whose values depend on a tensor's address, operands first.
std::vector<ExpressionId> address_dependents(const Plan& plan);

/// False only if the tensors share no byte. It is exact for disjoint spans, and for slices of one
/// dense tensor along one axis.
bool may_overlap(const ArgumentValue& a, const ArgumentValue& b);

}  // namespace cubist::ir
