#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdio>
#include <fstream>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

using Catch::Matchers::ContainsSubstring;

namespace {

/// Both devices print to the process's standard output.
std::string output_of(FunctionRef<void()> work) {
  const testing::ScratchFolder folder;
  const std::string path = folder.file("output");
  std::fflush(stdout);
  const int original = dup(STDOUT_FILENO);
  std::FILE* const file = std::fopen(path.c_str(), "w");
  REQUIRE(file != nullptr);
  dup2(fileno(file), STDOUT_FILENO);
  const auto restore = [&] {
    std::fflush(stdout);
    dup2(original, STDOUT_FILENO);
    close(original);
    std::fclose(file);
  };
  try {
    work();
    device().synchronize();
  } catch (...) {
    restore();
    throw;
  }
  restore();
  std::ostringstream text;
  text << std::ifstream{path}.rdbuf();
  return text.str();
}

constexpr int assertion_line = __LINE__ + 3;
void check_below(Scope& s, Value<i32> limit, Out<i32> out) {
  s.grid(1, 8);
  s.assert_(s.thread_index() < limit, "the thread is below the limit");
  out(s.thread_index()) = limit;
}

}  // namespace

TEST_CASE("print writes a line from each thread that reaches it, and its text stays text") {
  const auto kernel = [](Scope& s, Value<i32> chosen) {
    s.grid(1, 32);
    const Var x = s.thread_index();
    s.if_(x == chosen, [&] {
      s.print("thread {}: {} {} {}", x, cast<i8>(-x), ~cast<u64>(x), cast<f32>(x) / 2);
      s.print("{} of {} threads, {}", 1, s.block_size(), 0.5);
      s.print("100%d \"%s\" \\n");
    });
  };
  const Executable printer = build({}, kernel);
  CHECK(output_of([&] { printer(5); }) ==
        "thread 5: -5 18446744073709551610 2.5\n1 of 32 threads, 0.5\n100%d \"%s\" \\n\n");
  CHECK(output_of([&] { printer(99); }).empty());
}

TEST_CASE("an assertion that holds changes nothing, and one that fails names its line") {
  const Executable checker = build({}, check_below);
  const Tensor out = blank(DType::i32, {8});
  checker(8, out);
  check_elements(out, [](int) { return 8; });

  // Always simulated, since a trap would end this process's use of the GPU.
  std::vector<i32> host(8);
  const Verdict verdict =
      simulate(checker.program(), {}, 6, TensorView(host.data(), DType::i32, {8}));
  REQUIRE(verdict.report.has_value());
  CHECK(verdict.report->hazard == Hazard::failed_assertion);
  CHECK(verdict.report->site->thread == 6);
  CHECK(verdict.report->site->lines.front().line == assertion_line);
  CHECK_THAT(verdict.report->message, ContainsSubstring("the thread is below the limit"));
  CHECK(occurrences(ptx_of(checker), "trap") > 0);
}

TEST_CASE("inline PTX gives one result, several or none, and means the same on the simulator") {
  const InlinePtx<u32(u32, u32)> distance{"sad.u32 %0, %1, %2, 0;",
                                          [](u32 a, u32 b) { return a > b ? a - b : b - a; }};
  const InlinePtx<std::tuple<u16, u16>(u32)> halves{
      "mov.b32 {%0, %1}, %2;",
      [](u32 word) { return std::tuple{static_cast<u16>(word), static_cast<u16>(word >> 16)}; }};
  const InlinePtx<f64(f32, f64)> scaled{
      "{ .reg .f64 wide; cvt.f64.f32 wide, %1; mul.rn.f64 %0, wide, %2; }",
      [](f32 a, f64 b) { return a * b; }};
  const InlinePtx<void(u32)> sleep{"nanosleep.u32 %0;", [](u32) {}};
  Sheet::run({}, {}, [&](Scope& s, Sheet& t) {
    const auto x = cast<u32>(s.lane());
    sleep(20);
    t.expect(distance(x, 10), [](int i) { return i > 10 ? i - 10 : 10 - i; });
    t.expect(distance.with_effects()(x, 0), [](int i) { return i; });
    const auto [low, high] = halves(x * 0x30001);
    t.expect(low, [](int i) { return i; });
    t.expect(high, [](int i) { return 3 * i; });
    t.expect(scaled(cast<f32>(x), 0.1), [](int i) { return i * 0.1; });
  });
}

TEST_CASE("inline PTX with no meaning compiles, but leaves a simulation incomplete") {
  const auto kernel = [](Scope& s, Out<u32> out) {
    s.grid(1, 32);
    out(s.lane()) = InlinePtx<u32()>{"mov.u32 %0, %laneid;"}();
  };
  const Executable lanes = build({}, kernel);
  std::vector<u32> host(32);
  CHECK(simulate(lanes.program(), {}, TensorView(host.data(), DType::u32, {32})).outcome ==
        Outcome::incomplete);
  if (!device().is_simulator()) {
    const Tensor out = blank(DType::u32, {32});
    lanes(out);
    CHECK(device().download<u32>(out) == tabulate<u32>(32, [](int i) { return i; }));
  }
}

TEST_CASE("a lost update names two threads, and an atomic as its remedy") {
  const auto count = [](Scope& s, InOut<i32> total) {
    s.grid(1, 32);
    total(0) += 1;
  };
  const Tensor total = allocate_on_host(DType::i32, {1});
  const Verdict verdict = simulate(expand(sm_90a, count), {}, total);
  REQUIRE(verdict.report.has_value());
  const Report& report = verdict.report.value();
  CHECK(report.site.value().thread != report.other.value().thread);
  CHECK(report.remedy.find("atomic_add") != std::string::npos);
}
