module;
#include <concepts>
#include <source_location>
#include <string>
#include <type_traits>

export module cubist.thread:call_site;

import cubist.base;

export namespace cubist {

/// A callable that is borrowed for the length of one call.
template <class Signature>
class FunctionRef;

template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <std::invocable<Arguments...> Function>
  FunctionRef(const Function& function) : function_(&function), call_(&call_as<Function>) {}

  Result operator()(Arguments... arguments) const { return call_(function_, arguments...); }

 private:
  template <class Function>
  static Result call_as(const void* erased, Arguments... arguments) {
    return (*static_cast<const Function*>(erased))(arguments...);
  }

  const void* function_;
  Result (*call_)(const void*, Arguments...);
};

/// The caller's line. A helper that takes `Here here = {}` and holds a `CallSite` on it adds that
/// line to every error and report from its body.
struct Here {
  std::source_location where;

  constexpr Here(std::source_location caller = std::source_location::current()) : where(caller) {}
};

class CallSite {
 public:
  /// `holder` is where the `CallSite` itself stands.
  explicit CallSite(Here here, Here holder = {});
  CallSite(const CallSite&) = delete;
  CallSite& operator=(const CallSite&) = delete;
  ~CallSite();

  /// Runs code that the caller handed in, whose lines are not part of this call.
  void call_back(FunctionRef<void()> body) const;

 private:
  u32 outer_ = 0;
  bool was_inside_dsl_ = false;
};

/// Text that remembers its line, for functions whose last parameter is a pack.
struct LocatedText {
  std::string text;
  Here here;

  template <std::convertible_to<std::string> Text>
  LocatedText(const Text& source, Here caller = {}) : text(source), here(caller) {}
};

namespace detail {

[[noreturn]] void throw_expansion_error(const std::string& message);

template <class...>
constexpr bool never = false;

}  // namespace detail

/// Ends the expansion with an `ExpansionError` at the current call site. Takes strings and
/// integers.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  detail::throw_expansion_error(detail::concat(parts...));
}

}  // namespace cubist
