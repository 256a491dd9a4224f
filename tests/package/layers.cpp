// The library's matmul and decode, shipped. The simulator shows that each program is right, and the
// fake driver that the C library launches just what that program's plan says.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <cstring>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "decode.h"
#include "fake_driver.h"
#include "linear.h"

import cubist;
import cubist.ir;
import cubist.reference.attention;

// The `cubist_exports` of linear.cpp and decode.cpp, which this program links under these names.
void linear_exports(cubist::Exports& exports, const std::vector<cubist::Dimension>& shape);
void decode_exports(cubist::Exports& exports, const std::vector<cubist::Dimension>& shape);

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

constexpr int sm_count = 6;
constexpr i64 n = 256;
constexpr i64 k = 128;
void* const workspace = reinterpret_cast<void*>(u64{1} << 40);

Program exported(decltype(linear_exports) collect, const Target& target,
                 const std::vector<Dimension>& shape) {
  Exports exports{target};
  collect(exports, shape);
  return exports.programs().at(0);
}

cubist_tensor for_c(const TensorView& view) {
  cubist_tensor tensor{.data = view.data(), .rank = view.rank()};
  std::ranges::copy(view.extents(), tensor.extents);
  std::ranges::copy(view.strides(), tensor.strides);
  return tensor;
}

ir::Binding bound(const Program& program, const std::vector<KernelArgument>& arguments) {
  std::vector<ir::ArgumentValue> values;
  for (const KernelArgument& argument : arguments) {
    const TensorView& view = argument.tensor;
    if (!argument.is_tensor) {
      values.push_back(
          {.type = argument.scalar_type, .is_tensor = false, .bits = argument.scalar_bits});
      continue;
    }
    values.push_back(
        {.type = view.dtype(), .rank = view.rank(), .bits = reinterpret_cast<u64>(view.data())});
    std::ranges::copy(view.extents(), values.back().extents.begin());
    std::ranges::copy(view.strides(), values.back().strides.begin());
  }
  ir::Binding binding;
  binding.bind(program.plan, values, ir::modelled_capacity(program, sm_count),
               reinterpret_cast<u64>(workspace));
  return binding;
}

/// Each launch as its grid, block and shared bytes, the address and outermost extent of each of its
/// maps, and its parameters.
using Launches = std::vector<std::vector<i64>>;

Launches planned(const Program& program, const ir::Binding& binding) {
  Launches launches;
  for (std::size_t i = 0; i < program.kernels.size(); ++i) {
    const ir::Kernel& kernel = program.kernels[i];
    const ir::Launch& launch = program.plan.launches[i];
    std::vector<i64> words{binding[launch.blocks], kernel.block_size, kernel.shared_bytes()};
    for (const ir::TensorMapRecipe& map : launch.tensor_maps) {
      words.insert(words.end(), {binding[map.address], binding[map.extents.back()]});
    }
    for (const ir::ExpressionId parameter : launch.parameters) {
      words.push_back(binding[parameter]);
    }
    launches.push_back(words);
  }
  return launches;
}

Launches made_by(const std::function<cubist_status()>& call, const Program& program) {
  Launches launches;
  fake_driver().on_launch = [&](const FakeLaunch& seen) {
    const ir::Launch& launch = program.plan.launches.at(launches.size());
    std::vector<i64> words{seen.blocks, seen.threads, seen.shared_bytes};
    void* const* parameter = seen.parameters;
    for (std::size_t i = 0; i < launch.tensor_maps.size(); ++i) {
      const auto* map = static_cast<const i64*>(*parameter++);
      words.insert(words.end(), {map[0], map[2]});
    }
    for (std::size_t i = 0; i < launch.parameters.size(); ++i) {
      std::memcpy(&words.emplace_back(), *parameter++, sizeof(i64));
    }
    launches.push_back(words);
  };
  CHECK(call() == CUBIST_OK);
  fake_driver().on_launch = {};
  return launches;
}

void check_simulation(const Program& program, const std::vector<KernelArgument>& arguments) {
  const Verdict verdict = simulate(program, {.sm_count = sm_count}, std::span{arguments});
  INFO(describe(verdict));
  CHECK(verdict.outcome == Outcome::clean);
}

Tensor poisoned(const Extents& extents) {
  Tensor tensor = Device::simulator().allocate(DType::bf16, extents);
  Device::simulator().fill_bytes(tensor, 0xFF);
  return tensor;
}

}  // namespace

TEST_CASE("a shipped matmul takes its static shape's kernel, and the dynamic one for any other M") {
  const Target target = GENERATE(sm_90a, sm_80);
  const i64 m = GENERATE(16, 1, 17, 700);
  CAPTURE(target.compute_capability, m);
  const Program program =
      exported(linear_exports, target, {m == 16 ? Dimension{16} : dynamic, n, k});
  const Tensor a = reference::random_integers(DType::bf16, {m, k}, 1);
  const Tensor weight = reference::random_integers(DType::bf16, {n, k}, 2);
  const TensorView b = weight.transposed();
  const Tensor out = poisoned({m, n});

  check_simulation(program, {a, b, out});
  const reference::Comparison comparison = reference::check_matmul(a, b, out);
  INFO(comparison.describe());
  CHECK(comparison.passed());

  fake_driver() = {.capability = target.compute_capability};
  const ir::Binding binding = bound(program, {a, b, out});
  std::size_t bytes = 1;
  REQUIRE(linear_workspace(for_c(a), for_c(b), for_c(out), &bytes) == CUBIST_OK);
  CHECK(static_cast<i64>(bytes) == binding.workspace_bytes());
  const auto call = [&] {
    return linear(for_c(a), for_c(b), for_c(out), workspace, bytes, nullptr);
  };
  CHECK(made_by(call, program) == planned(program, binding));
}

TEST_CASE("a shipped decode splits its keys through the workspace, and refuses other shapes") {
  const auto [batch, keys] = GENERATE(table<i64, i64>({{1, 4096}, {2, 3072}}));
  const Program program = exported(decode_exports, sm_90a, {batch, keys});
  REQUIRE(program.kernels.size() == 2);
  const Tensor q = reference::random_normal(DType::bf16, {batch, 8, 1, 64}, 1);
  const Tensor key = reference::random_normal(DType::bf16, {batch, 2, keys, 64}, 2);
  const Tensor value = reference::random_normal(DType::bf16, {batch, 2, keys, 64}, 3);
  const Tensor lengths =
      Device::simulator().upload(std::vector<i32>(batch, static_cast<i32>(keys) - 1000));
  const Tensor out = poisoned(q.extents());
  const f32 scale = 0.125F;
  const std::vector<KernelArgument> arguments{q, key, value, out, scale, lengths};

  check_simulation(program, arguments);
  const reference::Comparison comparison =
      reference::check_attention({.q = q, .k = key, .v = value, .lengths = lengths}, out);
  INFO(comparison.describe());
  CHECK(comparison.passed());

  fake_driver() = {};
  const ir::Binding binding = bound(program, arguments);
  std::size_t bytes = 0;
  REQUIRE(decode_workspace(for_c(q), for_c(key), for_c(value), for_c(out), scale, for_c(lengths),
                           &bytes) == CUBIST_OK);
  CHECK(bytes > 0);
  CHECK(static_cast<i64>(bytes) == binding.workspace_bytes());
  const auto call_with = [&](const TensorView& cache) {
    return decode(for_c(q), for_c(cache), for_c(value), for_c(out), scale, for_c(lengths),
                  workspace, bytes, nullptr);
  };
  CHECK(made_by([&] { return call_with(key); }, program) == planned(program, binding));

  fake_driver() = {};
  CHECK(call_with(key.slice(2, 0, 100)) == CUBIST_BAD_ARGUMENT);
  CHECK_THAT(decode_last_error(), ContainsSubstring("none of the 2 specialisations fits"));
  CHECK(fake_driver().calls.empty());
  CHECK(linear_last_error() == std::string());
}
