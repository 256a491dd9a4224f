// A spill is put down to the role that has it.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <vector>

import cubist;
import cubist.inspect;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

/// Keeps `count` values in registers at once.
void hoard(const InOut<f32, 2>& x, int count, Here here = {}) {
  const CallSite site{here};
  const auto thread = Scope::current().thread_index();
  std::vector<Value<f32>> held;
  held.reserve(count);
  for (int i = 0; i < count; ++i) {
    held.push_back(x(i, thread));
  }
  sync_team();
  for (int i = 0; i < count; ++i) {
    x(i, thread) = held[count - 1 - i];
  }
}

}  // namespace

TEST_CASE("a spill warning names each role that spills, and no other") {
  const bool producer_spills = GENERATE(false, true);
  const bool consumers_spill = GENERATE(false, true);
  CAPTURE(producer_spills, consumers_spill);
  const int line = __LINE__ + 3;
  const auto kernel = [&](Scope& s, InOut<f32, 2> x) {
    s.grid(1);
    const auto load = [&] { hoard(x, producer_spills ? 60 : 8); };
    const auto work = [&] { hoard(x, consumers_spill ? 160 : 80); };
    roles(s, producer(load), consumers(3, work).with_registers(136));
  };
  const std::string text = describe(inspect(expand(sm_90a, kernel, shape(160, 512))));
  INFO(text);
  const auto says = [&](const std::string& words) { return text.find(words) != std::string::npos; };
  const auto at = [](int number) { return "roles.cpp:" + std::to_string(number); };
  CHECK(says("role 1 of 2 (producer, at ") == producer_spills);
  CHECK(says(at(line) + ") does not fit in its 40 registers") == producer_spills);
  CHECK(says("role 2 of 2 (consumers, at ") == consumers_spill);
  CHECK(says(at(line + 1) + ") does not fit in its 136 registers") == consumers_spill);
  CHECK_FALSE(says("outside its roles"));
}

TEST_CASE("a spill before the roles is not put down to one of them") {
  const auto kernel = [](Scope& s, InOut<f32, 2> x) {
    s.grid(1, 512);
    hoard(x, 160);
    const auto work = [&] { hoard(x, 8); };
    roles(s, producer(work), consumers(3, work));
  };
  CHECK_THAT(
      describe(inspect(expand(sm_80, kernel, shape(160, 512)))),
      ContainsSubstring("The code outside its roles spills") && !ContainsSubstring("Its role"));
}
