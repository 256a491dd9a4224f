#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <limits>
#include <random>
#include <set>
#include <string>
#include <vector>

import cubist.test.recorder;

using namespace cubist;
using namespace cubist::ir;
using Catch::Matchers::ContainsSubstring;

namespace {

ArgumentValue matrix(u64 address, i64 rows, i64 columns, i64 pitch, i64 step = 1) {
  return {.rank = 2, .bits = address, .extents = {rows, columns}, .strides = {pitch, step}};
}

Plan copy_plan() {
  return {.arguments = {{.name = "x", .rank = 2}, {.name = "y", .rank = 2, .access = Access::out}}};
}

void bind(const Plan& plan, const std::vector<ArgumentValue>& arguments) {
  Binding().bind(plan, arguments, {132});
}

bool share_a_byte(const ArgumentValue& a, const ArgumentValue& b) {
  const auto bytes_of = [](const ArgumentValue& view) {
    std::set<u64> bytes;
    for (i64 i = 0; i < view.extents[0] * view.extents[1]; ++i) {
      const i64 element =
          (i / view.extents[1] * view.strides[0]) + (i % view.extents[1] * view.strides[1]);
      for (int byte = 0; byte < size_of(view.type); ++byte) {
        bytes.insert(view.bits + (element * size_of(view.type)) + byte);
      }
    }
    return bytes;
  };
  const auto first = bytes_of(a);
  return std::ranges::any_of(bytes_of(b), [&](u64 byte) { return first.contains(byte); });
}

}  // namespace

TEST_CASE("a binding evaluates the plan and sizes the workspace") {
  Recorder r;
  r.argument({.name = "x", .rank = 2});
  r.argument({.name = "shift", .type = DType::i8, .is_tensor = false});
  const auto rows = r.expression({.kind = ExpressionKind::extent});
  const auto shift = r.expression({.kind = ExpressionKind::scalar, .argument = 1});
  const auto sms = r.expression({.kind = ExpressionKind::sm_count});
  const auto bytes = r.expression({.kind = ExpressionKind::multiply, .operands = {rows, sms}});
  r.program.plan.scratch.push_back({.offset = r.expression({.constant = 256}), .bytes = bytes});
  r.require(rows, ExpressionKind::less_equal, sms);
  r.program.plan.checks[0].message = "{} rows are over {}.";
  r.program.plan.checks[0].values = {rows, sms};
  const std::vector arguments{matrix(4096, 5, 8, 8),
                              ArgumentValue{.type = DType::i8, .is_tensor = false, .bits = 0xFE}};

  Binding binding;
  binding.bind(r.program.plan, arguments, {10});
  CHECK(binding[shift] == -2);
  CHECK(binding.workspace_bytes() == 306);
  CHECK_THROWS_WITH(binding.bind(r.program.plan, arguments, {4}), "5 rows are over 4.");
}

TEST_CASE("arithmetic that has no value is refused wherever a launch needs it") {
  constexpr i64 most = std::numeric_limits<i64>::max();
  const auto plan_of = [](ExpressionKind kind, i64 left, i64 right) {
    const Expression result{.kind = kind, .operands = {ExpressionId{0}, ExpressionId{1}}};
    return Plan{.expressions = {{.constant = left}, {.constant = right}, result, {.constant = 0}},
                .launches = {{.blocks = ExpressionId{0}, .parameters = {ExpressionId{2}}}}};
  };
  const auto refuses = [](const Plan& plan, const std::string& reason) {
    CHECK_THROWS_WITH(bind(plan, {}), ContainsSubstring(reason));
  };
  using enum ExpressionKind;
  refuses(plan_of(add, most, 1), "the size 9223372036854775807 + 1 overflows 64 bits");
  refuses(plan_of(subtract, -2, most), "overflows");
  refuses(plan_of(multiply, i64{1} << 32, i64{1} << 31), "overflows");
  refuses(plan_of(divide, -most - 1, -1), "overflows");
  refuses(plan_of(remainder, 7, 0), "the size 7 % 0 divides 7 by zero");
  CHECK_NOTHROW(bind(plan_of(add, most - 1, 1), {}));
  CHECK_NOTHROW(bind(plan_of(remainder, -most - 1, -1), {}));

  const ExpressionId quotient{2};
  const ExpressionId zero{3};
  Plan plan = plan_of(divide, 7, 0);
  plan.launches[0].blocks = zero;
  SECTION("a skipped launch needs no parameter") {
    CHECK_NOTHROW(bind(plan, {}));
  }
  SECTION("a grid") {
    plan.launches[0].blocks = quotient;
    refuses(plan, "by zero");
  }
  SECTION("a workspace") {
    plan.scratch = {{.offset = zero, .bytes = quotient}};
    refuses(plan, "by zero");
  }
  SECTION("a check, unless another one explains it") {
    plan.checks = {{quotient, "meaningless"}};
    refuses(plan, "by zero");
    plan.checks.push_back({zero, "it is empty"});
    refuses(plan, "it is empty");
  }
}

TEST_CASE("a refused argument is named, with what was expected and given") {
  const Plan plan = copy_plan();
  const ArgumentValue x = matrix(4096, 4, 8, 8);
  const auto refuses = [&](const ArgumentValue& y, const std::string& reason) {
    CHECK_THROWS_WITH(bind(plan, {x, y}), ContainsSubstring("'y'") && ContainsSubstring(reason));
  };
  CHECK_THROWS_WITH(bind(plan, {x}), "expected 2 arguments (x, y), but got 1");
  refuses({.type = DType::f16, .rank = 2}, "rank-2 tensor of f32, but is a rank-2 tensor of f16");
  refuses({.rank = 3}, "but is a rank-3 tensor");
  refuses({.is_tensor = false}, "but is a scalar f32");
  refuses(matrix(8192, -1, 8, 8), "extents [-1, 8] and strides [8, 1], has a negative extent");
  refuses(matrix(8192, 4, 8, -8), "negative stride");
  refuses(matrix(0, 4, 8, 8), "address is null");
  refuses(matrix(8194, 4, 8, 8), "multiple of 4 bytes");
  refuses(matrix(8192, i64{1} << 40, 8, i64{1} << 40), "spans 2^60 bytes");
  refuses(matrix(8192, 4, 8, 0), "overlaps itself: axis 0");
  refuses(matrix(4096 + 124, 4, 8, 8), "overlaps argument 'x'");
}

TEST_CASE("empty tensors, broadcast inputs and column slices are accepted") {
  const Plan plan = copy_plan();
  CHECK_NOTHROW(bind(plan, {matrix(0, 0, 8, 8), matrix(0, 4, 0, 0)}));
  CHECK_NOTHROW(bind(plan, {matrix(4096, 4, 8, 0), matrix(8192, 1, 8, 0)}));
  CHECK_NOTHROW(bind(plan, {matrix(4096, 4, 8, 8), matrix(4096 + 128, 4, 8, 8)}));
  CHECK_NOTHROW(bind(plan, {matrix(4096, 4, 3, 8), matrix(4096 + 12, 4, 5, 8)}));
}

TEST_CASE("an in-place output may be the same view, but no other overlapping one") {
  Plan plan = copy_plan();
  const ArgumentValue x = matrix(4096, 8, 8, 8);
  CHECK_THROWS_AS(bind(plan, {x, x}), InputError);
  plan.arguments[1].in_place_with = 0;
  CHECK_NOTHROW(bind(plan, {x, x}));
  CHECK_THROWS_WITH(bind(plan, {x, matrix(4096, 8, 8, 1, 8)}), ContainsSubstring("very same view"));
}

TEST_CASE("may_overlap never misses a shared byte") {
  std::mt19937_64 random(std::mt19937_64::default_seed);
  const auto below = [&](u64 bound) { return static_cast<i64>(random() % bound); };
  const auto view = [&] {
    ArgumentValue result = matrix(4096 + (4 * below(12)), below(4), below(4), below(13), below(4));
    result.type = below(2) == 0 ? DType::f16 : DType::f32;
    return result;
  };
  int overlapping = 0;
  int missed = 0;
  for (int i = 0; i < 20000; ++i) {
    const std::array views{view(), view()};
    if (share_a_byte(views[0], views[1])) {
      ++overlapping;
      missed += may_overlap(views[0], views[1]) ? 0 : 1;
    }
  }
  CHECK(overlapping > 1000);
  CHECK(missed == 0);
}

TEST_CASE("may_overlap is exact for slices along any one axis") {
  const ArgumentValue whole{.rank = 3, .bits = 4100, .extents = {5, 5, 5}, .strides = {25, 5, 1}};
  for (int axis = 0; axis < 3; ++axis) {
    const auto slice = [&](i64 first, i64 count) {
      ArgumentValue part = whole;
      part.bits += 4 * first * whole.strides.at(axis);
      part.extents.at(axis) = count;
      return part;
    };
    for (i64 first = 0; first < 4; ++first) {
      for (i64 count = 1; count <= 5; ++count) {
        CHECK(may_overlap(slice(first, 2), slice(0, count)) == (first < count));
      }
    }
  }
}
