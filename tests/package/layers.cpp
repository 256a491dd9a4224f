// Operations, shipped. The simulator shows that each program is right, and the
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
#include "norms.h"
#include "shipped_quantise.h"

import cubist;
import cubist.ir;
import cubist.kernels.memory;
import cubist.reference.attention;
import samples.quantise;

// The `cubist_exports` of those libraries, which this program links under these names.
void linear_exports(cubist::Exports& exports, const std::vector<cubist::Dimension>& shape);
void decode_exports(cubist::Exports& exports, const std::vector<cubist::Dimension>& shape);
void norms_exports(cubist::Exports& exports);
void quantise_exports(cubist::Exports& exports);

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

Program exported(decltype(norms_exports) collect) {
  Exports exports{sm_90a};
  collect(exports);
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

void check_call(const Program& program, const op::AnyCall& call) {
  check_simulation(program, call.arguments());
  NamedTensors tensors;
  for (const op::Operand& operand : call.operands()) {
    tensors[operand.name] = operand.view;
  }
  for (const auto& [output, comparison] : call.compare(tensors)) {
    INFO(output << ": " << comparison.describe());
    CHECK(comparison.passed());
  }
}

Tensor poisoned(const Extents& extents, DType dtype = DType::bf16) {
  Tensor tensor = Device::simulator().allocate(dtype, extents);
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

TEST_CASE("a shipped norm takes any count of rows") {
  const i64 rows = GENERATE(0, 1, 7, 2051);
  const Program program = exported(norms_exports);
  const Tensor x = reference::random_normal(DType::bf16, {rows, 512}, 1);
  const Tensor weight = reference::random_normal(DType::bf16, {512}, 2);
  const Tensor out = poisoned(x.extents());
  const f32 eps = 0.25F;
  const auto call = op::call<library::RmsNorm>({.x = x, .out = out, .weight = weight}, {eps});
  check_call(program, call);

  fake_driver() = {};
  const auto launch = [&] {
    return norm_rows(for_c(x), for_c(out), eps, for_c(weight), nullptr, 0, nullptr);
  };
  const Launches plan = planned(program, bound(program, call.arguments()));
  CHECK(made_by(launch, program) == (rows == 0 ? Launches{} : plan));
}

TEST_CASE("a user's operation ships with its two outputs, which must have the input's rows") {
  const i64 rows = GENERATE(1, 6, 515);
  const Program program = exported(quantise_exports);
  const Tensor x = reference::random_normal(DType::bf16, {rows, 256}, 1);
  const Tensor codes = poisoned(x.extents(), DType::e4m3);
  const Tensor scales = poisoned({rows}, DType::f32);
  const f32 least_max = 3;
  const auto call = op::call<samples::Quantise>({x, codes, scales}, {least_max});
  check_call(program, call);

  fake_driver() = {};
  const auto launch_with = [&](const TensorView& some) {
    return quantise(for_c(x), for_c(codes), for_c(some), least_max, nullptr, 0, nullptr);
  };
  CHECK(made_by([&] { return launch_with(scales); }, program) ==
        planned(program, bound(program, call.arguments())));
  CHECK(launch_with(scales.slice(0, 0, rows - 1)) == CUBIST_BAD_ARGUMENT);
}
