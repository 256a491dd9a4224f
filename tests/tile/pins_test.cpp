// A wgmma fence or wait pins the arrays of the products around it, and no others.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <functional>
#include <sstream>
#include <string>

import cubist.inspect;
import cubist.tile_harness;

using namespace cubist;

namespace {

using Body = std::function<void(Scope&, const SharedTile<bf16>&, Accumulator<f32>&)>;

/// A letter for each pin, fence and wait, in the order of the source.
std::string pins_fences_and_waits(const Body& body) {
  const auto kernel = [&](Scope& s, In<bf16, 2> x, Out<f32, 2> y) {
    s.grid(1, 128);
    const SharedTile b{s, "b", tile_of(x, 64, 64)};
    copy(b, x.at(0, 0));
    auto total = accumulator(64, 64);
    body(s, b, total);
    copy(y.at(0, 0), total);
  };
  std::istringstream source(cuda_source(expand(sm_90a, kernel, shape(64, 64), shape(64, 64))));
  std::string letters;
  for (std::string word; source >> word;) {
    letters += word.starts_with("pin_") && word.ends_with(';') ? "p" : "";
    letters += word == "wgmma_fence();" ? "F" : "";
    letters += word.starts_with("wgmma_wait<") ? "W" : "";
  }
  return letters;
}

}  // namespace

TEST_CASE("each product has as many pins, however many came before", "[pins]") {
  enum class Place : u8 { in_line, in_a_branch, in_a_loop };
  const Place place = GENERATE(Place::in_line, Place::in_a_branch, Place::in_a_loop);
  constexpr int products = 12;
  const auto chain = [&](Scope& s, const SharedTile<bf16>& b, Accumulator<f32>& total) {
    for (int i = 0; i < products; ++i) {
      auto sum = accumulator(64, 64);
      const auto multiply = [&] { mma(sum, cast<bf16>(total), b); };
      if (place == Place::in_a_loop) {
        for ([[maybe_unused]] const auto trip : s.range(3)) {
          multiply();
        }
      } else {
        s.if_(place == Place::in_line ? Value<bool>{true} : s.thread_index() > i, multiply);
      }
      total = sum;
    }
  };
  std::string expected;
  for (int i = 0; i < products; ++i) {
    expected += "ppFWpp";
  }
  CHECK(pins_fences_and_waits(chain) == expected);
}

TEST_CASE("an array is pinned at each wait until its product has ended", "[pins]") {
  const auto overlapped = [](Scope&, const SharedTile<bf16>& b, Accumulator<f32>& total) {
    auto first = accumulator(64, 64);
    mma_async(first, b, b);
    mma_async(total, b, b);
    mma_wait(1);
    mma_wait(0);
    mma_wait(0);
    total = total + first;
  };
  CHECK(pins_fences_and_waits(overlapped) == "ppFpFWppWpW");
}

TEST_CASE("a product stays in flight around a loop and out of it", "[pins]") {
  const bool breaks = GENERATE(false, true);
  const auto looped = [&](Scope& s, const SharedTile<bf16>& b, Accumulator<f32>& total) {
    for (const auto trip : s.range(5)) {
      mma_wait(0);
      mma_async(total, b, b);
      if (breaks) {
        s.if_(trip == s.lane(), [&] { s.break_(); });
        mma_wait(0);
      }
    }
    mma_wait(0);
  };
  CHECK(pins_fences_and_waits(looped) == (breaks ? "WpFWpWp" : "WppFWp"));
}
