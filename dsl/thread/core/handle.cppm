// The host runs a staged block once, however often the device does, and whether or not it does. So
// a C++ object that stands for something on the device may change only in the block that made it.
module;
#include <concepts>
#include <string_view>
#include <type_traits>
#include <utility>

export module cubist.thread:handle;

import cubist.base;
import :call_site;

export namespace cubist::detail {

/// Ties an object to the staged block that made it. It is refused if a block that opened later
/// assigns to it or destroys it, and if it outlives its block, as it does in an outer container.
/// What the DSL itself makes or destroys is exempt from the last two rules.
class Birth {
 public:
  constexpr Birth() {
    if (!std::is_constant_evaluated()) {
      begin();
    }
  }
  constexpr Birth(const Birth& /*other*/) : Birth() {}

  constexpr ~Birth() {
    if (born_ != 0) {
      end();
    }
  }

  constexpr Birth& operator=(const Birth& /*other*/) {
    if (!std::is_constant_evaluated()) {
      check_rebinding("a size, pointer, view, tile or barrier",
                      "keep a position in a Var, and make it from that inside the block");
    }
    return *this;
  }

  void check_rebinding(std::string_view what, std::string_view remedy) const;

  /// Lets it outlive its block.
  void let_out();

 private:
  void begin();
  void end() const noexcept;

  u32 born_ = 0;   ///< the latest serial number then; 0 in a constant expression
  u32 block_ = 0;  ///< that counts it among its live handles, if any does
  u32 location_ = 0;
};

/// An operator's operand, converted to `T`, with the operator's line.
template <class T>
struct WithLine {
  T value;
  Here here;

  template <std::convertible_to<T> X = T>
  WithLine(const X& source, Here caller = {}) : value(source), here(caller) {}
};

/// What a struct's implicit assignment passes to each field. It will not go through a conversion,
/// so it needs an overload of its own, which cannot learn its line.
template <class X, class V>
concept FieldOf = std::same_as<X, const V&>;

// A namespace of its own keeps the functions of `detail` out of users' argument-dependent lookup.
namespace handles {

/// Gives `Self` an assignment that is checked and knows its line. `Self` defaults its own copy
/// assignment, privately and for rvalues alone. That copies the members for this one, and keeps
/// users from assigning to a temporary.
template <class Self>
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = default;
  ~Handle() = default;

  Self& operator=(const WithLine<Self>& other) & {
    const CallSite site{other.here};
    return rebind(other.value);
  }

  template <FieldOf<Self> X>
  Self& operator=(X&& other) & {
    return rebind(other);
  }

  template <FieldOf<Handle> X>
  Handle& operator=(X&& other) & {
    birth_ = other.birth_;
    return *this;
  }

  void operator=(const Handle&) && = delete;

 protected:
  void let_out() { birth_.let_out(); }

 private:
  Self& rebind(const Self& other) { return static_cast<Self&&>(*this) = other; }

  Birth birth_;
};

}  // namespace handles

using handles::Handle;

}  // namespace cubist::detail
