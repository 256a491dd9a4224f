#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "../dispatch/process.hpp"

import cubist.dispatch;
import cubist.testing;
import tests.shift;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using tests::Shift;
using tests::Sign;

namespace {

constexpr i64 columns = 32;

struct Tensors {
  Device device;
  Tensor x;
  Tensor out;
  Tensor total;

  Tensors(const Device& on, i64 rows)
      : device(on),
        x(on.upload(testing::integer_values<f32>(rows * columns, rows), {rows, columns})),
        out(on.allocate(DType::f32, {rows, columns})),
        total(on.allocate(DType::f32, {rows})) {}

  [[nodiscard]] op::ViewsOf<Shift> views() const { return {x, out, total}; }

  [[nodiscard]] bool is_shifted_by(f32 by) const {
    std::vector<f32> expected = device.download<f32>(x);
    std::vector<f32> totals(x.extent(0));
    for (i64 i = 0; i < std::ssize(expected); ++i) {
      totals[i / columns] += expected[i];
      expected[i] += by;
    }
    return device.download<f32>(out) == expected && device.download<f32>(total) == totals;
  }
};

op::Call<Shift::Config> layout_call(i64 rows) {
  const TensorView matrix{nullptr, DType::f32, {rows, columns}};
  return op::call<Shift>({matrix, matrix, TensorView{nullptr, DType::f32, {rows}}});
}

/// A card of its own, for which nothing is loaded or tuned.
Device new_card() {
  static int sm_count = 4;
  return Device::simulator({.sm_count = ++sm_count});
}

i64 loads_of(const std::function<void()>& work) {
  const i64 before = op::cache_statistics().loads;
  work();
  return op::cache_statistics().loads - before;
}

void add_winner(const Device& device, i64 rows, const std::string& winner) {
  TableKey key = layout_call(rows).key(device);
  key.candidate_set = "of an earlier release";
  DispatchTable table;
  table.add({key, {{.name = winner, .us = 1}, {.name = "rows 2", .us = 2}}});
  use_table(table);
}

}  // namespace

TEST_CASE("every row count runs, and classes with the same code share one kernel") {
  const Device device = new_card();
  const i64 loads = loads_of([&] {
    for (i64 rows = 0; rows <= 70; ++rows) {
      const Tensors tensors{device, rows};
      op::run<Shift>(device, tensors.views());
      REQUIRE(tensors.is_shifted_by(1));
    }
  });
  CHECK(loads == 3);  // for one row, up to 16, and more

  const Tensors tensors{device, 9};
  CHECK(loads_of([&] { op::run<Shift>(device, tensors.views(), {}, {.exact = true}); }) == 1);
  CHECK(op::call<Shift>(tensors.views()).pick(device, {.exact = true}).is_exact);
  CHECK_FALSE(op::call<Shift>(tensors.views()).pick(device).is_exact);
}

TEST_CASE("a repeated call follows its addresses, its settings and whether it is in place") {
  const Device device = testing::test_device();
  const Tensors first{device, 5};
  const Tensors second{device, 5};
  for (const f32 by : {1.0F, 2.0F, 1.0F}) {
    for (const Tensors* tensors : {&first, &second}) {
      op::run<Shift>(device, tensors->views(), {.by = by});
      CHECK(tensors->is_shifted_by(by));
      op::run<Shift>(device, tensors->views(), {.by = by, .sign = Sign::minus});
      CHECK(tensors->is_shifted_by(-by));
    }
  }
  op::run<Shift>(device, {first.x, first.x, first.total}, {.sign = Sign::minus});
  CHECK(device.download<f32>(first.x) == device.download<f32>(first.out));
}

TEST_CASE("warming loads a range's kernels, and runs nothing") {
  const Device device = new_card();
  const Tensors tensors{device, 40};
  device.fill_bytes(tensors.total, 0);
  const auto calls = [&](i64 rows) {
    op::run<Shift>(device, {tensors.x.slice(0, 0, rows),
                            tensors.out.slice(0, 0, rows),
                            tensors.total.slice(0, 0, rows),
                            {},
                            tensors.x.select(0, 0)});
  };
  TuningProgress last;
  CHECK(op::warm(1, 40, calls, {.threads = 3, .progress = [&](const auto& now) { last = now; }}) ==
        3);
  CHECK((last.done == 7 && last.total == 7));
  CHECK(device.download<f32>(tensors.total) == std::vector<f32>(40));
  CHECK(loads_of([&] { calls(1), calls(13), calls(40); }) == 0);
  CHECK(device.download<f32>(tensors.total) != std::vector<f32>(40));

  CHECK_THROWS_WITH(op::warm(40, 41, calls), ContainsSubstring("41"));
  CHECK_THROWS_WITH(op::warm(2, 1, calls), ContainsSubstring("from 2 to 1"));
  op::run<Shift>(device, tensors.views());
  CHECK(tensors.is_shifted_by(1));
}

TEST_CASE("the cache drops the kernel that was used least recently") {
  const Device device = new_card();
  const auto run = [&](i64 rows) {
    const Tensors tensors{device, rows};
    const i64 loads =
        loads_of([&] { op::run<Shift>(device, tensors.views(), {.by = 3}, {.exact = true}); });
    CHECK(tensors.is_shifted_by(3));
    return loads;
  };
  op::set_cache_limit(2);
  CHECK(run(101) + run(102) + run(101) + run(103) == 3);
  CHECK(op::cache_statistics().kernels == 2 + op::cache_statistics().captured);
  CHECK(run(101) == 0);
  CHECK(run(102) == 1);
  op::set_cache_limit(op::default_cache_limit);
}

TEST_CASE("an operation is tuned against its reference, and its winner runs exactly") {
  const Device device = new_card();
  const auto call = layout_call(11);
  const TableEntry entry = call.tune(device);
  REQUIRE(entry.scores.size() == 3);
  CHECK(entry.scores.back().name == "rows 2 wrong");
  CHECK_THAT(entry.scores.back().reason,
             ContainsSubstring("'total'") && ContainsSubstring("reference"));
  for (const op::Pick& pick : {call.pick(device), call.pick(device.target())}) {
    CHECK((pick.config == entry.winner()->name && pick.is_tuned && pick.is_exact));
  }
  CHECK_FALSE(layout_call(12).pick(device).is_exact);

  op::use_tuned_shapes(false);
  CHECK_FALSE((call.pick(device).is_tuned || call.pick(device).is_exact));
  op::use_tuned_shapes(true);
  CHECK_THROWS_WITH(layout_call(0).tune(device), ContainsSubstring("nothing to tune"));
}

TEST_CASE("a stored winner runs wherever it is valid, even if it is no candidate") {
  const Device device = new_card();
  add_winner(device, 201, "rows 8");
  add_winner(device, 202, "rows 9");
  add_winner(device, 203, "columns 8");
  CHECK(layout_call(201).pick(device).config == "rows 8");
  CHECK(layout_call(202).pick(device).config == "rows 2");
  CHECK(layout_call(203).pick(device).config == "rows 2");
  CHECK(describe(layout_call(201).program(device.target())) ==
        describe(layout_call(201).program(device.target(), {.rows = 8})));

  const Tensors tensors{device, 201};
  op::run<Shift>(device, tensors.views());
  CHECK(tensors.is_shifted_by(1));
}

TEST_CASE("a program for a target takes the first card's winner, and a simulator's last") {
  TableKey key = layout_call(204).key(new_card());
  DispatchTable table;
  table.add({key, {{.name = "rows 1", .us = 1}}});
  key.card = "Card A, sm_90a, 4 SMs";
  table.add({key, {{.name = "rows 8", .us = 1}}});
  key.card = "Card B, sm_90a, 4 SMs";
  table.add({key, {{.name = "rows 4", .us = 1}}});
  use_table(table);
  CHECK(layout_call(204).pick(sm_90a).config == "rows 8");
}

TEST_CASE("a call passes over candidates that have failed, unless all have") {
  const Device device = new_card();
  const auto fail = [&](i64 rows, const std::string& name) {
    DispatchTable table;
    table.add({layout_call(rows).key(device), {{.name = name, .standing = Standing::wrong}}});
    use_table(table);
  };
  fail(301, "rows 1");
  CHECK(layout_call(3).pick(device).config == "rows 2");
  fail(302, "rows 2");
  fail(303, "rows 2 wrong");
  CHECK_THAT(in_new_process([&] { return layout_call(3).pick(device).config; }),
             ContainsSubstring("failed when it was tuned; running 'rows 1'"));
}

TEST_CASE("a dynamic program takes any row count, and refuses other options") {
  const Device device = testing::test_device();
  const Executable kernel = device.load(layout_call(64).dynamic().program(device.target()));
  const Tensors tensors{device, 3};
  kernel.launch({}, op::call<Shift>(tensors.views(), {.by = 5}).arguments());
  CHECK(tensors.is_shifted_by(5));
  CHECK_THROWS_WITH(
      kernel.launch({}, op::call<Shift>(tensors.views(), {.sign = Sign::minus}).arguments()),
      ContainsSubstring("sign = plus"));
  CHECK_THROWS_WITH(kernel(tensors.x, tensors.out.slice(0, 0, 2), tensors.total, 1.0F),
                    ContainsSubstring("x has 3 rows, but out has 2"));
  CHECK_THROWS_WITH(layout_call(1).dynamic(), ContainsSubstring("at least 2"));
}

TEST_CASE("by names, an operation makes its inputs, infers its outputs and checks them") {
  const op::Operation& shift = op::operation<Shift>();
  const op::Request request = shift.example({.settings = {{"sign", "minus"}, {"by", i64{2}}}},
                                            {{"rows", i64{7}}}, DType::f32);
  const op::AnyCall layouts = shift.check(request);
  CHECK(layouts.operands().back().view.describe() == "f32[7]");

  const std::map<std::string, Tensor> memory = layouts.random_tensors(1);
  const NamedTensors tensors{memory.begin(), memory.end()};
  const auto passes = [&](int output) {
    return layouts.compare(tensors).at(output).second.passed();
  };
  CHECK_FALSE((passes(0) || passes(1)));
  const auto run = [&](const op::SettingValues& settings) {
    const op::AnyCall call = shift.check({tensors, settings});
    REQUIRE(simulate(call.program(sm_90a), {}, std::span<const KernelArgument>{call.arguments()})
                .outcome == Outcome::clean);
  };
  run({});
  CHECK((!passes(0) && passes(1)));
  run(request.settings);
  CHECK((passes(0) && passes(1)));
}

TEST_CASE("what an operation cannot take is refused by name") {
  const op::Operation& shift = op::operation<Shift>();
  const TensorView x{nullptr, DType::f32, {4, 8}};
  const auto refusal = [&](const op::Request& request, const char* part) {
    CHECK_THROWS_WITH(shift.check(request), ContainsSubstring(part));
  };
  refusal({}, "needs the tensor 'x'");
  refusal({{{"x", x}, {"y", x}}}, "no operand 'y'; it has x, out, total, bias");
  refusal({{{"x", x}}, {{"eps", 1.0}}}, "no setting 'eps'; it has by, sign");
  refusal({{{"x", x}}, {{"sign", "up"}}}, "one of plus, minus, not up");
  refusal({{{"x", x}}, {{"by", 1e300}}}, "that f32 holds");
  refusal({{{"x", x}, {"total", x}}}, "total is f32[4, 8], but the result has the shape [4]");
  refusal({.tensors = {{"x", x}}, .out_dtype = DType::f16}, "the result is of f32");
  refusal({{{"x", x}, {"out", x.as_strided({4, 8}, {4, 1})}}}, "overlap");
  const TensorView total{nullptr, DType::f32, {4}};
  CHECK_THROWS_WITH(op::call<Shift>({x, x}), ContainsSubstring("'total' was left out"));
  CHECK_THROWS_WITH(op::call<Shift>({x, x, total, 2.0F}),
                    ContainsSubstring("give it in the settings"));
  CHECK_THROWS_WITH(shift.example({}, {}, DType::f32), ContainsSubstring("needs its rows"));
  CHECK_THROWS_WITH(shift.example({}, {{"rows", i64{1}}, {"columns", i64{257}}}, DType::f32),
                    ContainsSubstring("from 1 to 256, not 257"));
}
