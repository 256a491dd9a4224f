// Unwritten data, bounds and alignment.
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist.testing.sim;

using namespace cubist;
using namespace cubist::testing;

namespace {

/// Writes the first 20 of 32 shared elements, and hands each lane's element to `use`.
Kernel with_tail(const std::function<void(Scope&, X, Y, const Value<i32>&)>& use) {
  return [=](Scope& s, X x, Y y) {
    s.grid(1, 32);
    auto buffer = s.shared<i32>("buffer", 32);
    s.if_(s.lane() < 20, [&] { buffer(s.lane()) = s.lane(); });
    use(s, x, y, buffer(s.lane()));
  };
}

}  // namespace

TEST_CASE("unwritten data is reported where it reaches an output") {
  const Report report = run_faulty(with_tail([](Scope& s, X x, Y y, const Value<i32>& value) {
                                     y(0, s.lane()) = value * x(0, 0);
                                   }),
                                   {Hazard::unwritten_data, "buffer", {"store", "load"}});
  CHECK(report.element == std::vector<i64>{20});
  CHECK(report.site->thread == 20);
  CHECK(report.message.find("y[0, 20]") != std::string::npos);
}

TEST_CASE("unwritten data is reported where it reaches an address or a branch") {
  run_faulty(with_tail([](Scope& s, X x, Y y, const Value<i32>& value) {
               y(0, s.lane()) = x.unchecked()(0, value % 4);
             }),
             {Hazard::unwritten_data, "buffer", {"load", "load"}});
  run_faulty(with_tail([](Scope& s, X, Y y, const Value<i32>& value) {
               s.if_(value > 0, [&] { y(0, s.lane()) = 1; });
             }),
             {Hazard::unwritten_data, "buffer", {"branch", "load"}});
}

TEST_CASE("unwritten data may be masked away") {
  const Run run = run_clean(with_tail([](Scope& s, X, Y y, const Value<i32>& value) {
    const auto inside = s.lane() < 20;
    y(0, s.lane()) = select(inside, value, -1);
    y(1, s.lane()) = value & select(inside, Value<i32>{-1}, 0);
    y(2, s.lane()) = shuffle(value, s.lane() % 20);
    y(3, s.lane()) = ((value << 16) | s.lane()) & 0xFFFF;
    s.if_(inside & (value > 3), [&] { y(4, s.lane()) = value; });
  }));
  CHECK(run.at(0, 25) == -1);
  CHECK(run.at(2, 25) == 5);
  CHECK(run.at(3, 25) == 25);
}

TEST_CASE("unwritten data is followed through variables, scratch, kernels and copies") {
  const Pair pair = run_twins(
      [](Scope& s, X x, Y y, bool mended) {
        auto scratch = s.workspace<i32>("scratch", 4);
        s.kernel("first", [&] {
          s.grid(1, 1);
          auto array = s.local<i32>("array", 4);
          for (auto i : s.range(x(0, mended ? 4 : 3))) {
            array(i) = i;
          }
          for (auto i : s.range(4)) {
            scratch(i) = array(i);
          }
        });
        s.kernel("second", [&] {
          s.grid(1, 1);
          auto full = s.mbarrier("full", 1);
          auto buffer = s.shared<i32>("buffer", 4);
          full.arrive_and_expect(16);
          bulk_load(buffer.pointer(0), scratch.pointer(0), 16, full);
          full.wait(0);
          bulk_store(y.pointer(0, 0), buffer.pointer(0), 16);
          bulk_commit();
          bulk_wait();
        });
      },
      {Hazard::unwritten_data, "array", {"bulk_store", "read_variable"}});
  CHECK(pair.report.element == std::vector<i64>{3});
  CHECK(pair.mended.at(0, 3) == 3);
}

TEST_CASE("scratch is unwritten unless it is zeroed") {
  run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 1);
        auto count = mended ? s.zeroed_workspace<i32>("count", 1) : s.workspace<i32>("count", 1);
        y(0, 0) = atomic_add(count.pointer(0), 1);
      },
      {Hazard::unwritten_data, "count", {"store", "atomic"}});
}

TEST_CASE("an index out of bounds is reported, checked or not") {
  const Report checked = run_faulty(
      [](Scope& s, X x, Y y) {
        s.grid(1, 64);
        y(0, s.thread_index()) = x(3, s.thread_index() + 1);
      },
      {Hazard::out_of_bounds, "x", {"checked_index"}});
  CHECK(checked.site->thread == 63);

  const Report unchecked = run_faulty(
      [](Scope& s, X, Y y) {
        s.grid(1, 64);
        y.unchecked()(63, s.thread_index() + 1) = 0;
      },
      {Hazard::out_of_bounds, "y", {"store"}}, {.checks = false});
  CHECK(unchecked.element == std::vector<i64>{64, 0});

  run_faulty(
      [](Scope& s, X, Y) {
        s.grid(1, 64);
        s.shared<i32>("buffer", 60).unchecked()(s.thread_index()) = 0;
      },
      {Hazard::out_of_bounds, "buffer", {"store"}});
}

TEST_CASE("the gaps of a strided view are not its elements") {
  const Program program = expand(
      sm_90a,
      [](Scope& s, Out<i32, 2> view, Value<i32> columns) {
        s.grid(1, 4);
        for (auto column : s.range(columns)) {
          view.unchecked()(s.lane(), column) = 1;
        }
      },
      any_tensor("view"));
  std::vector<i32> whole(32);
  const TensorView view = TensorView(whole.data(), DType::i32, {4, 8}).slice(1, 2, 5);
  CHECK(simulate(program, {}, view, 5).outcome == Outcome::clean);
  const Verdict verdict = simulate(program, {}, view, 6);
  REQUIRE(verdict.report);
  CHECK(verdict.report->hazard == Hazard::out_of_bounds);
  CHECK(verdict.report->element == std::vector<i64>{0, 5});
  CHECK(whole[7] == 0);
}

TEST_CASE("a misaligned vector is reported") {
  run_twins(
      [](Scope& s, X x, Y y, bool mended) {
        s.grid(1, 1);
        y.store({0, 0}, x.pointer(0, mended ? 4 : 2).load<4>());
      },
      {Hazard::misaligned, "x", {"load"}});
}

TEST_CASE("a failed assertion is reported with its text") {
  const Report report = run_faulty(
      [](Scope& s, X x, Y) {
        s.grid(1, 64);
        s.assert_(x(0, s.thread_index()) != 41, "not that one");
      },
      {Hazard::failed_assertion, "", {"assertion"}});
  CHECK(report.site->thread == 41);
  CHECK(report.message.find("not that one") != std::string::npos);
}

TEST_CASE("a tensor of 3.3e9 elements costs only the pages that are touched") {
  constexpr i64 length = 3'300'000'000;
  const Device device = Device::simulator();
  const Tensor huge = device.allocate(DType::u8, {3, length / 3});
  const auto kernel = [](Scope& s, Out<u8, 2> bytes) {
    s.grid(1, 3);
    bytes(s.lane(), bytes.extent(1) - 1) = 7;
  };
  compile(device, kernel)(huge);
  CHECK(device.download<u8>(huge.select(1, length / 3 - 1)) == std::vector<u8>{7, 7, 7});
}
