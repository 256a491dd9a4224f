// What indexing a writable tensor gives. It is a place only while it is a temporary, so that
// `auto t = x(i)` is a snapshot and never a hidden reference.
module;
#include <concepts>
#include <span>
#include <utility>
#include <vector>

export module cubist.thread:element;

import cubist.ir;
import :any_tensor;
import :bundle;
import :call_site;
import :line;
import :staged;
import :value;

export namespace cubist {

namespace detail {

template <class X, class T>
concept ValueOrLineOf = HostNumber<X> || StagedScalar<X> || requires { SnapshotOf<X>::size; };

struct Place {
  AnyTensor tensor;
  std::vector<Index> indices;

  void store(const Bundle& value, Here here) const {
    const CallSite site{here};
    tensor.store(indices, value);
  }
};

}  // namespace detail

/// An element of an `InOut` tensor: its value, which can also be assigned to.
template <Scalar T>
class Element : public Value<T> {
  using Right = const detail::AssignedOperand<Value<T>>&;
  using Op = ir::Opcode;

 public:
  Element(const detail::AnyTensor& tensor, const std::vector<Index>& indices)
      : Value<T>(tensor.load(indices, 1)), place_{.tensor = tensor, .indices = indices} {}
  Element(const Element&) = default;
  ~Element() = default;

  void operator=(Right value) && { place_.store(value.bundle, value.here); }
  void operator+=(Right value) && { update(Op::add, value); }
  void operator-=(Right value) && { update(Op::subtract, value); }
  void operator*=(Right value) && { update(Op::multiply, value); }
  void operator/=(Right value) && { update(Op::divide, value); }
  void operator%=(Right value) && { update(Op::remainder, value); }
  void operator<<=(Right value) && { update(Op::shift_left, value); }
  void operator>>=(Right value) && { update(Op::shift_right, value); }
  void operator&=(Right value) && { update(Op::bit_and, value); }
  void operator|=(Right value) && { update(Op::bit_or, value); }
  void operator^=(Right value) && { update(Op::bit_xor, value); }

  void operator=(const Element& /*other*/) & { refuse_assignment(); }
  void operator=(Right /*value*/) & { refuse_assignment(); }

 private:
  static void refuse_assignment() {
    static_assert(
        detail::never<T>,
        "a named element is a snapshot: assign to x(i) itself, or hold the value in a Var");
  }

  void update(ir::Opcode opcode, Right value) const {
    const CallSite site{value.here};
    place_.store(detail::apply_compound(opcode, this->bundle(), value.bundle), {});
  }

  detail::Place place_;
};

/// An element of an `Out` tensor, which can only be assigned to.
template <Scalar T>
class OutElement : public detail::Operators<Value<T>, T> {
 public:
  using Snapshot = Value<T>;

  OutElement(const detail::AnyTensor& tensor, const std::vector<Index>& indices)
      : place_{.tensor = tensor, .indices = indices} {}
  OutElement(const OutElement&) = default;
  ~OutElement() = default;

  void operator=(const OutElement&) = delete;  // an Out tensor cannot be read: declare it InOut

  void operator=(const detail::AssignedOperand<Value<T>>& value) && {
    place_.store(value.bundle, value.here);
  }

  void operator+=(const detail::AssignedOperand<Value<T>>& /*value*/) && {
    static_assert(detail::never<T>, "+= reads, and an Out tensor cannot be read: declare it InOut");
  }

  [[nodiscard]] Value<T> read() const {
    static_assert(detail::never<T>, "an Out tensor cannot be read: declare it InOut");
    return Value<T>{detail::Bundle{}};
  }

 private:
  detail::Place place_;
};

}  // namespace cubist
