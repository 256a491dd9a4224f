// One struct of operands in three guises: the caller's views, the forms that a kernel is
// specialised for, and the kernel's own parameters.
module;
#include <array>
#include <boost/hana/accessors.hpp>
#include <boost/hana/pair.hpp>
#include <boost/hana/tuple.hpp>
#include <boost/hana/unpack.hpp>
#include <compare>
#include <concepts>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

export module cubist.operation:operands;

import cubist.dispatch;
import cubist.operation.core;
import cubist.untyped;
import :forms;

export namespace cubist::op {

/// A tensor in a kernel.
template <Access Rights>
struct StagedTensor : UntypedParameter<Rights> {
  using UntypedParameter<Rights>::UntypedParameter;
  using UntypedTensor::any;
  using UntypedTensor::dtype;
  using UntypedTensor::rank;

  /// As an `In`, an `Out` or an `InOut` of the type that it has.
  template <Scalar T, int Rank = any_rank>
  [[nodiscard]] TensorRef<T, Rank, Rights> as(Here here = {}) const {
    const CallSite site{here};
    if (dtype() != dtype_of<T> || (Rank != any_rank && rank() != Rank)) {
      refuse("the operand '", any().name, "' is ", name_of(dtype()), " of rank ", rank(),
             ", which is not what as<>() names; have the operation's check refuse it");
    }
    return TensorRef<T, Rank, Rights>{any()};
  }
};

// Unless GCC 15 declares the special members here, it deletes them in other files.
static_assert(std::copy_constructible<StagedTensor<Access::in>>);
static_assert(std::copy_constructible<StagedTensor<Access::out>>);
static_assert(std::copy_constructible<StagedTensor<Access::in_out>>);

/// A scalar in a kernel, if the check passed one.
struct StagedNumber {
  std::optional<UntypedLine> line;

  explicit operator bool() const { return line.has_value(); }

  template <Scalar T>
  [[nodiscard]] Value<T> as(Here here = {}) const {
    const CallSite site{here};
    if (!line) {
      refuse("the kernel reads a number that the operation's check did not set");
    }
    return line->value<T>();
  }
};

struct Views {
  using Input = TensorView;
  using Output = OutputView;
  using InputOutput = InOutView;
  using Number = std::optional<KernelArgument>;
};

struct Forms {
  using Input = TensorForm;
  using Output = TensorForm;
  using InputOutput = TensorForm;
  using Number = std::optional<DType>;
};

struct Staged {
  using Input = StagedTensor<Access::in>;
  using Output = StagedTensor<Access::out>;
  using InputOutput = StagedTensor<Access::in_out>;
  using Number = StagedNumber;
};

/// The members of `Operands<As>`. Each tensor may be in a `std::optional`, and inputs in a
/// `std::vector`. A number is a scalar argument of the kernel, which the check sets or leaves out.
template <class As>
using Input = As::Input;
template <class As>
using Output = As::Output;
template <class As>
using InputOutput = As::InputOutput;
template <class As>
using Number = As::Number;

namespace detail {

inline TensorForm form_of(const TensorView& view) {
  return TensorForm::of(view);
}

template <std::derived_from<TensorView> View>
std::optional<TensorForm> form_of(const std::optional<View>& view) {
  return view ? std::optional{TensorForm::of(*view)} : std::nullopt;
}

std::vector<TensorForm> form_of(const std::vector<TensorView>& views);
std::optional<DType> form_of(const std::optional<KernelArgument>& number);

/// A member of an operation's `Operands<Forms>`.
struct FormSlot {
  const char* name;
  std::variant<const TensorForm*, const std::optional<TensorForm>*, const std::vector<TensorForm>*,
               const std::optional<DType>*>
      member;
};

/// `Each{name, &member}` for each member.
template <class Each, class Struct>
auto members_of(Struct& object) {
  const auto list = [&](const auto&... accessor) {
    return std::array<Each, sizeof...(accessor)>{
        Each{boost::hana::first(accessor).c_str(), &boost::hana::second(accessor)(object)}...};
  };
  return boost::hana::unpack(boost::hana::accessors<std::remove_const_t<Struct>>(), list);
}

std::strong_ordering compare_forms(std::span<const FormSlot> a, std::span<const FormSlot> b);

template <class T>
constexpr bool holds_forms = false;
template <template <class> class Operands>
constexpr bool holds_forms<Operands<Forms>> = true;

/// An operation's forms, with what is known of them without their struct.
struct FormList {
  const Operation* operation;
  std::vector<FormSlot> slots;

  [[nodiscard]] bool is_empty() const;
  [[nodiscard]] bool is_exact() const;
  [[nodiscard]] f64 work() const;
  [[nodiscard]] TableKey key(const Target& target, std::span<const FixedOption> options) const;

  /// Whether each optional operand is there.
  [[nodiscard]] std::vector<FixedOption> presences() const;
};

/// What one member holds in a kernel.
struct Declared {
  std::vector<cubist::detail::AnyTensor> tensors;
  std::optional<UntypedLine> number;

  template <class Member>
  [[nodiscard]] Member as() const {
    if constexpr (std::is_same_v<Member, StagedNumber>) {
      return {number};
    } else if constexpr (cubist::detail::is_optional<Member>) {
      return tensors.empty() ? Member{} : Member{std::in_place, tensors.front()};
    } else if constexpr (cubist::detail::is_vector<Member>) {
      return Member(tensors.begin(), tensors.end());
    } else {
      return Member{tensors.front()};
    }
  }
};

/// Declares the kernel's arguments in the order of the members. An empty problem gets an empty
/// grid.
Program expand_operation(const Target& target, const FormList& forms,
                         std::span<const FixedOption> options,
                         FunctionRef<void(std::span<const Declared>)> kernel);

template <class Struct>
Struct staged_from(std::span<const Declared> declared) {
  std::size_t next = 0;
  // Braces make the members in order.
  const auto make = [&]<class... Accessors>(const Accessors&... accessor) {
    return Struct{declared[next++]
                      .template as<std::remove_cvref_t<decltype(boost::hana::second(accessor)(
                          std::declval<Struct&>()))>>()...};
  };
  return boost::hana::unpack(boost::hana::accessors<Struct>(), make);
}

}  // namespace detail

/// What a check returns, or makes its problem from.
template <template <class> class Operands>
Operands<Forms> forms_of(const Operands<Views>& views) {
  const auto make = [&](const auto&... accessor) {
    return Operands<Forms>{detail::form_of(boost::hana::second(accessor)(views))...};
  };
  return boost::hana::unpack(boost::hana::accessors<Operands<Views>>(), make);
}

/// Not for a struct that derives from them, whose own members would go unseen.
template <class Operands>
  requires detail::holds_forms<Operands>
std::strong_ordering operator<=>(const Operands& a, const Operands& b) {
  return detail::compare_forms(detail::members_of<detail::FormSlot>(a),
                               detail::members_of<detail::FormSlot>(b));
}

template <class Operands>
  requires detail::holds_forms<Operands>
bool operator==(const Operands& a, const Operands& b) {
  return std::is_eq(a <=> b);
}

/// A user's function as a member of a problem. Two are equal if `code` is, which the check makes by
/// expanding one call of the function: what it refers to may have changed since the last.
template <class Function>
struct UserFunction {
  std::optional<Function> function;
  std::string code;

  // `inline`, since GCC 15 otherwise defines these in every file that uses them.
  friend inline std::strong_ordering operator<=>(const UserFunction& a, const UserFunction& b) {
    return a.code <=> b.code;
  }
  friend inline bool operator==(const UserFunction& a, const UserFunction& b) {
    return a.code == b.code;
  }
};

}  // namespace cubist::op
