// Staged control flow, under `Scope`'s methods.
module;
#include <concepts>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.thread:control;

import cubist.base;
import :bundle;
import :call_site;
import :fields;
import :handle;
import :staged;
import :value;
import :var;

export namespace cubist {

/// One arm of `Scope::switch_`.
template <class Body>
struct Case {
  i64 label;
  Body body;
};

template <class Body>
Case<Body> case_(i64 label, Body body) {
  return {label, std::move(body)};
}

/// Tells the staging check that a change to a host variable inside a staged block is meant to
/// happen once, while the kernel expands: `at_expansion(count) += 1`.
template <class T>
constexpr T& at_expansion(T& variable) {
  return variable;
}

/// Tells the staging check that a `return` is meant to skip only the rest of a staged block's
/// lambda: `return leave_lambda();`. `Scope::return_` ends the thread.
constexpr void leave_lambda() {}

namespace detail {

using Body = FunctionRef<void()>;

template <class Arm>
bool has_label(const Arm& arm, i64 label) {
  if constexpr (std::invocable<Arm>) {
    return false;
  } else {
    return arm.label == label;
  }
}

/// Lives while the cases of a `switch_` expand.
class SwitchMark {
 public:
  SwitchMark();
  SwitchMark(const SwitchMark&) = delete;
  SwitchMark& operator=(const SwitchMark&) = delete;
  ~SwitchMark();

 private:
  u32 block_;
};

/// A condition that is settled at expansion records only the arm that is taken.
void branch(const Value<bool>& condition, Body if_true, Here here = {});
void branch(const Value<bool>& condition, Body if_true, Body if_false, Here here = {});

template <class Function>
using Yielded = decltype(snapshot(std::declval<const Function&>()()));

template <class Then, class Else>
using Merged = Held<std::conditional_t<HostNumber<Yielded<Then>>, Yielded<Else>, Yielded<Then>>>;

/// As below, where an arm gives a promoted integer.
Bundle branch_promoted(const Value<bool>& condition, FunctionRef<Bundle()> if_true,
                       FunctionRef<Bundle()> if_false, Here here);

template <class Function>
concept GivesPromoted = is_promoted<std::remove_cvref_t<std::invoke_result_t<const Function&>>>;

template <class V, class Function>
Bundle bundle_from(const Function& arm) {
  if constexpr (GivesPromoted<Function>) {
    const auto given = arm();
    static_assert(std::same_as<typename decltype(given)::Element, typename V::Element>,
                  "staged types never mix implicitly: convert one side with cast<T>()");
    return given.bundle();
  } else {
    return without_promotion(V(snapshot(arm())).bundle());
  }
}

template <class Then, class Else>
Promoted<Merged<Then, Else>> branch_with_promoted(const Value<bool>& condition, const Then& if_true,
                                                  const Else& if_false, Here here) {
  using V = Merged<Then, Else>;
  const auto first = [&] { return bundle_from<V>(if_true); };
  const auto second = [&] { return bundle_from<V>(if_false); };
  return Promoted<V>{branch_promoted(condition, first, second, here)};
}

template <class Then, class Else>
Returned<Merged<Then, Else>> branch_with_value(const Value<bool>& condition, const Then& if_true,
                                               const Else& if_false, Here here) {
  using V = Merged<Then, Else>;
  if (const std::optional<bool> known = condition.known()) {
    return *known ? V(snapshot(if_true())) : V(snapshot(if_false()));
  }
  std::optional<Storage<V>> result;
  const auto take_true = [&] {
    const V value(snapshot(if_true()));
    const CallSite site{Here{}};
    result.emplace(value, "", 1);
  };
  const auto take_false = [&] { result->write(V(snapshot(if_false()))); };
  branch(condition, take_true, take_false, here);
  return result->read();
}

struct LoopBounds {
  AnyValue start;
  AnyValue stop;
  AnyValue step;
  int unroll = 1;
  bool on_host = false;
  Here here;
  Birth birth;
};

/// Runs a C++ loop's body once inside a staged loop, or once for each trip of an unrolled one.
class LoopCursor {
 public:
  explicit LoopCursor(const LoopBounds& bounds);
  LoopCursor(const LoopCursor&) = delete;
  LoopCursor& operator=(const LoopCursor&) = delete;
  ~LoopCursor();

  [[nodiscard]] const AnyValue& counter() const { return counter_; }
  [[nodiscard]] bool done() const { return done_; }
  void advance();

 private:
  void stop_unless_below_end();

  LoopBounds bounds_;
  AnyValue counter_;
  bool done_ = false;
};

}  // namespace detail

/// A staged loop, for a range-for. The body runs once on the host: leave it with `s.break_()` and
/// `s.continue_()`, never with C++'s own.
template <class Item, class MakeItem>
class Loop {
 public:
  Loop(const detail::LoopBounds& bounds, MakeItem make_item)
      : bounds_(bounds), make_item_(std::move(make_item)) {}

  /// Asks the device compiler to unroll by `factor`; 0 lets it choose.
  [[nodiscard]] Loop unroll(int factor) const {
    Loop loop = *this;
    loop.bounds_.unroll = factor;
    return loop;
  }

  /// Repeats the body at expansion, with a constant counter. The bounds must be static.
  [[nodiscard]] Loop unrolled(bool enabled = true) const {
    Loop loop = *this;
    loop.bounds_.on_host = enabled;
    return loop;
  }

  /// The same loop, giving `function(item)` for each item.
  template <class Function>
  [[nodiscard]] auto map(Function function) const {
    auto make_item = [inner = make_item_, function](const detail::AnyValue& counter) {
      return function(inner(counter));
    };
    return Loop<std::invoke_result_t<Function, Item>, decltype(make_item)>{bounds_, make_item};
  }

  struct End {};

  class Iterator {
   public:
    explicit Iterator(const Loop& loop) : loop_(&loop), cursor_(loop.bounds_) {}

    Item operator*() const {
      const CallSite site{loop_->bounds_.here};
      return loop_->make_item_(cursor_.counter());
    }
    void operator++() { cursor_.advance(); }
    bool operator!=(End /*end*/) const { return !cursor_.done(); }

   private:
    const Loop* loop_;
    detail::LoopCursor cursor_;
  };

  [[nodiscard]] Iterator begin() const { return Iterator{*this}; }
  [[nodiscard]] End end() const { return {}; }

 private:
  detail::LoopBounds bounds_;
  MakeItem make_item_;
};

namespace detail {

template <class T>
struct MakeValue {
  Value<T> operator()(const AnyValue& counter) const { return Value<T>{counter}; }
};

}  // namespace detail

template <class T = i32>
using Range = Loop<Value<T>, detail::MakeValue<T>>;

}  // namespace cubist
