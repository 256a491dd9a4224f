// An inspection lists each copy and each conversion at its line.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <vector>

import cubist;
import cubist.inspect;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

constexpr int load_line = __LINE__ + 4;
void transposed_sums(Scope& s, In<f32, 2> x, Out<f32, 2> y) {
  s.grid(1, 128);
  for (int i = 0; i < 3; ++i) {
    const auto tile = to_registers(x.at(64 * i, 0), 64, 64);
    const auto running = row_cumsum(tile);
    const auto sums = running + running.transposed();
    copy(y.at(64 * i, 0), sums);
  }
}

Program sums_program() {
  return expand(sm_90a, transposed_sums, shape(192, 64).named("x"), shape(192, 64).named("y"));
}

}  // namespace

TEST_CASE("copies and conversions are listed by line, each once with its count") {
  const Inspection inspection = inspect(sums_program());
  INFO(describe(inspection));
  const std::vector<Remark>& remarks = inspection.kernels.at(0).remarks;
  const auto line_of = [](const Remark& remark) { return remark.lines.at(0).line; };
  CHECK(std::ranges::is_sorted(remarks, {}, line_of));
  const auto check = [&](int line, const std::string& words) {
    REQUIRE(std::ranges::count(remarks, line, line_of) == 1);
    const Remark& remark = *std::ranges::find(remarks, line, line_of);
    CHECK_THAT(remark.text, ContainsSubstring(words));
    CHECK(remark.count == 3);
    CHECK_THAT(describe(inspection), ContainsSubstring("remarks.cpp:" + std::to_string(line) +
                                                       ": " + remark.text + " (3 times)\n"));
  };
  check(load_line, "16-byte loads");
  check(load_line + 2, "through shared memory");
  check(load_line + 3, "to y");
}

TEST_CASE("remarks change neither the printed program nor its source") {
  const Program program = sums_program();
  Program bare = program;
  REQUIRE_FALSE(bare.kernels.at(0).remarks.empty());
  bare.kernels.at(0).remarks.clear();
  CHECK(describe(bare) == describe(program));
  CHECK(cuda_source(bare) == cuda_source(program));
}
