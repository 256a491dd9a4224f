#include "guard.hpp"

#include <setjmp.h>  // NOLINT(modernize-deprecated-headers): `import std` has no macros

#include <cstdlib>
#include <functional>
#include <future>
#include <iostream>
#include <string>
#include <utility>

import cubist;

namespace cubist::loadable {
namespace {

thread_local jmp_buf* landing = nullptr;
thread_local std::string failure;

[[noreturn]] void leave() {
  if (landing == nullptr) {  // as on a thread that the file started
    std::cerr << failure << '\n';
    std::abort();
  }
  longjmp(*landing, 1);  // NOLINT(cert-err52-cpp,modernize-avoid-setjmp-longjmp)
}

/// The start of what Clang tells a sanitizer's handler.
struct Location {
  const char* file;
  unsigned line;
};

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's --wrap
extern "C" [[noreturn]] void __wrap___ubsan_handle_divrem_overflow_abort(const Location* where) {
  failure = detail::concat(where->file, ':', where->line, ": integer division by zero");
  leave();
}

extern "C" [[noreturn]] void __wrap___assert_fail(const char* condition, const char* file,
                                                  unsigned line) {
  failure = detail::concat(file, ':', line, ": assert(", condition, ") failed");
  leave();
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

void call_guarded(const std::function<void()>& body, const std::string& note) {
  struct Restore {
    jmp_buf* outer;
    ~Restore() { landing = outer; }
  };
  jmp_buf here;
  const Restore restore{std::exchange(landing, &here)};
  if (setjmp(here) != 0) {  // NOLINT(cert-err52-cpp,modernize-avoid-setjmp-longjmp)
    throw ExpansionError(failure + note);
  }
  body();
}

void call_guarded_on_new_thread(const std::function<void()>& body) {
  std::async(std::launch::async, [&] { call_guarded(body, ""); }).get();
}

}  // namespace cubist::loadable
