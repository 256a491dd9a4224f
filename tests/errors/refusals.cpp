module;
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <initializer_list>
#include <source_location>
#include <string>
#include <string_view>

module cubist.refusals;

namespace cubist::refusals {
namespace {

std::string blamed;

std::string describe_line(Here here, int distance) {
  const std::string_view path = here.where.file_name();
  return detail::concat(path.substr(path.rfind('/') + 1), ':', here.where.line() + distance);
}

}  // namespace

void blame_next_line(Here here) {
  blamed = next_line(here);
}

void blame_line(Here here) {
  blamed = describe_line(here, 0);
}

std::string next_line(Here here) {
  return describe_line(here, 1);
}

Refusal::Refusal(FunctionRef<void()> expansion) {
  blamed = "no line was blamed";
  try {
    expansion();
    FAIL("the expansion was not refused");
  } catch (const ExpansionError& error) {
    message_ = error.what();
  }
  using Catch::Matchers::StartsWith;
  CHECK_THAT(message_, StartsWith(blamed + ": ") || StartsWith(blamed + ", called from "));
}

void Refusal::says(std::initializer_list<std::string_view> parts) const {
  for (const std::string_view part : parts) {
    CHECK_THAT(message_, Catch::Matchers::ContainsSubstring(std::string{part}));
  }
}

Refusal refusal(FunctionRef<void(Scope&, InOut<f32, 2>)> body, const Target& target) {
  const auto kernel = [&](Scope& s, InOut<f32, 2> x) {
    s.grid(1, 128);
    body(s, x);
  };
  return Refusal{[&] { expand(target, kernel, shape(8, 64).named("x")); }};
}

}  // namespace cubist::refusals
