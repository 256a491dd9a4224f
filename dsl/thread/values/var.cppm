module;
#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.thread:var;

import cubist.ir;
import :bundle;
import :call_site;
import :fields;
import :handle;
import :staged;
import :value;

export namespace cubist {

template <class T>
class Var;

namespace detail {

/// The device variables behind one object, and its host parts.
template <class V>
class Storage {
 public:
  Storage(V initial, std::string_view name, int levels_up = 0) : host_parts_(std::move(initial)) {
    const auto declare = [&](Bundle& part, const Bundle& /*same*/) {
      variables_.emplace_back(part, name, levels_up).write(part);
    };
    zip_bundles(host_parts_, host_parts_, declare);
  }

  [[nodiscard]] V read() const {
    std::size_t next = 0;
    const auto read_next = [&](const Bundle&) { return variables_[next++].read(); };
    return map_bundles(host_parts_, read_next);
  }

  void write(const V& source) {
    std::size_t next = 0;
    const auto write_next = [&](Bundle& /*shape*/, const Bundle& part) {
      variables_[next++].write(part);
    };
    zip_bundles(host_parts_, source, write_next);
  }

  [[nodiscard]] const AnyVariable& first() const { return variables_.front(); }

 private:
  V host_parts_;
  std::vector<AnyVariable> variables_;
};

/// A struct on the right of an assignment, with the assignment's line.
template <class V>
struct Located {
  V value;
  Here here;

  Located(const V& source, Here caller = {}) : value(source), here(caller) {}
  Located(const Var<V>& source, Here caller = {}) : value(source.read(caller)), here(caller) {}
};

template <class T, class V = Held<T>>
struct VarOperators {
  using Assigned = Located<V>;
};

template <class T, Staged V>
struct VarOperators<T, V> : Operators<V, ElementOf<V>>, CompoundAssignments<Var<T>, V> {
  using Assigned = AssignedOperand<V>;
};

}  // namespace detail

/// A device variable, which can change inside staged loops and branches. `T` is a scalar type, a
/// `Line`, a `RegisterTile` or a struct with `fields`. Copying or moving one makes a new variable.
template <class T>
class Var : public detail::VarOperators<T> {
  using Assigned = detail::VarOperators<T>::Assigned;

 public:
  using Snapshot = detail::Held<T>;

  template <std::convertible_to<Snapshot> X = Snapshot>
  Var(const X& initial, std::string_view name = {}, Here here = {})
      : storage_(make_storage(initial, name, here)) {}

  Var(const Var& other, Here here = {}) : storage_(make_storage(other.read(here), {}, here)) {}
  ~Var() = default;

  /// For temporaries only, so that it never competes with the assignment below.
  void operator=(const Var&) && = delete;

  Var& operator=(const Assigned& source) & {
    const CallSite site{source.here};
    if constexpr (Staged<Snapshot>) {
      storage_.first().write(source.bundle);
    } else {
      storage_.write(source.value);
    }
    return *this;
  }

  template <detail::FieldOf<Var> X>
  Var& operator=(X&& other) & {
    storage_.write(other.read());
    return *this;
  }

  /// What it holds at this point of the kernel. Operators and functions read by themselves.
  [[nodiscard]] detail::Returned<Snapshot> read(Here here = {}) const {
    const CallSite site{here};
    return storage_.read();
  }

  [[nodiscard]] const detail::AnyVariable& any() const { return storage_.first(); }

 private:
  friend detail::CompoundAssignments<Var, Snapshot>;

  template <class X>
  static detail::Storage<Snapshot> make_storage(const X& initial, std::string_view name,
                                                Here here) {
    const CallSite site{here};
    if constexpr (detail::is_promoted<X> && std::same_as<T, Snapshot> && detail::StagedScalar<T>) {
      return {initial.read(), name};
    } else {
      return {static_cast<Snapshot>(initial), name};
    }
  }

  void update(ir::Opcode opcode, const Assigned& operand) {
    const CallSite site{operand.here};
    any().write(detail::apply_compound(opcode, any().read(), operand.bundle));
  }

  detail::Storage<Snapshot> storage_;
};

template <class X>
  requires(Scalar<X> || HasFields<X>)
Var(const X&, std::string_view = {}) -> Var<X>;

template <Staged X>
Var(const X&, std::string_view = {})
    -> Var<std::conditional_t<detail::StagedScalar<X>, ElementOf<X>, SnapshotOf<X>>>;

/// A type that nobody wrote must hold the number. An unsigned one wraps, as a hash wants.
template <std::signed_integral T>
Var(const detail::Promoted<Value<T>>&, std::string_view = {}) -> Var<Value<T>>;

namespace detail {

template <class T>
constexpr bool is_var = false;
template <class T>
constexpr bool is_var<Var<T>> = true;

}  // namespace detail

/// What an unqualified `swap` and the standard algorithms find. Swapping two vectors touches no
/// element, so it has to ask them whether this staged block may.
template <class T>
  requires detail::is_var<T> || Staged<T> || std::derived_from<T, detail::Handle<T>>
void swap(std::vector<T>& a, std::vector<T>& b, Here here = {}) {
  const CallSite site{here};
  for (std::vector<T>* side : {&a, &b}) {
    if (side->empty()) {
      continue;
    }
    if constexpr (requires { side->front().any().check_exchange(); }) {
      side->front().any().check_exchange();
    } else if constexpr (std::is_assignable_v<T&, const T&>) {
      side->front() = std::as_const(side->front());
    }
  }
  a.swap(b);
}

}  // namespace cubist
