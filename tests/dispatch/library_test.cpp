// Tuning matmul, conv2d and attention, and what their calls then run.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.kernels.tuning;
import cubist.reference;
import cubist.testing;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using reference::random_normal;

/// Written by `cubist tune --device sim` with version 1's candidates. Two winners were then renamed
/// to configs that are valid, but on no list.
const std::string version_1 = "tests/dispatch/version_1.json";

TensorView layout(const Extents& extents, DType dtype = DType::bf16) {
  return {nullptr, dtype, extents};
}

/// The reference is written apart from the kernels, so agreement speaks for both.
void check_all_ranked(const TableEntry& entry) {
  INFO(describe(entry));
  REQUIRE_FALSE(entry.scores.empty());
  for (const Score& score : entry.scores) {
    CHECK(score.standing == Standing::ranked);
    CHECK(score.error < 0x1p-8);
  }
}

/// Makes a candidate the winner of a problem, for the rest of the process.
void plant(const TableKey& key, const std::string& name, Standing standing = Standing::ranked) {
  DispatchTable table;
  table.add({key, {{.name = name, .standing = standing}}});
  use_table(table);
}

/// A call with it needs a workspace, which shows from outside that it was picked.
template <class Config>
Config first_that_splits(const std::vector<Config>& configs) {
  const auto found = std::ranges::find_if(configs, [](const Config& config) {
    const auto* pipeline = std::get_if<PipelineConfig>(&config);
    return pipeline != nullptr && pipeline->splits > 1;
  });
  REQUIRE((found != configs.end()));
  return *found;
}

}  // namespace

TEST_CASE("tune_matmul finds the library's candidates right, with every kind of epilogue") {
  const Device device = testing::test_device();
  const TensorView a = layout({2, 24, 72});
  const TensorView b = layout({48, 72}).transposed();
  const TensorView out = layout({2, 24, 48});

  const TableEntry entry = tune_matmul(device, a, b, out, {}, {.shortlist = 3});
  check_all_ranked(entry);
  CHECK(entry.scores.size() == 3);
  CHECK(describe(matmul_pick(device, MatmulProblem::of(a, b, out))) == entry.winner()->name);

  const MatmulOptions everything{.alpha = 3,
                                 .beta = 2,
                                 .c = layout({24, 48}),
                                 .bias = layout({48}),
                                 .row_scales = layout({24}, DType::f32),
                                 .column_scales = layout({1}, DType::f32),
                                 .activation = Activation::gelu,
                                 .residual = out};
  check_all_ranked(tune_matmul(device, a, b, out, everything, {.shortlist = 1}));
  check_all_ranked(tune_matmul(device, a, b, layout({2, 24, 24}),
                               {.bias = layout({48}), .activation = Activation::swiglu},
                               {.shortlist = 1}));
  const Epilogue<> masked{[](auto x, auto mask) { return select(mask > 0, tanh(x), x); },
                          layout({2, 24, 48}, DType::f32)};
  const auto gate = Epilogue<>::gated([](auto first, auto second) { return first * second; });
  check_all_ranked(
      tune_matmul(device, a, b, out, {.residual = out, .epilogue = masked}, {.shortlist = 1}));
  check_all_ranked(tune_matmul(device, a, b, layout({2, 24, 24}), {.epilogue = masked.then(gate)},
                               {.shortlist = 1}));
  check_all_ranked(tune_matmul(device, layout({24, 64}, DType::i8),
                               layout({48, 64}, DType::i8).transposed(),
                               layout({24, 48}, DType::i32), {.alpha = 3}, {.shortlist = 1}));
  CHECK_THROWS_WITH(tune_matmul(device, layout({0, 72}), b, layout({0, 48})),
                    ContainsSubstring("nothing to tune"));
}

TEST_CASE("tune_conv2d finds the library's candidates right, by every method") {
  const Device device = testing::test_device();
  const auto check = [&](int channels, int filters, Conv2dOptions options) {
    CAPTURE(channels, filters);
    const TensorView x = layout({2, 7, 6, channels});
    const TensorView weight = layout({filters, 3, 2, channels / options.groups});
    const TensorView out = layout(conv2d_extents(x, weight, options));
    options.bias = layout({filters});
    options.scales = layout({filters});
    options.pixel_scales = layout({2, out.extent(1), out.extent(2)});
    if (options.beta != 0) {
      options.c = out;
      options.residual = out;
    }
    const TableEntry entry = tune_conv2d(device, x, weight, out, options, {.shortlist = 2});
    check_all_ranked(entry);
    const Conv2dProblem problem = Conv2dProblem::of(x, weight, out, options);
    CHECK(describe_conv2d(conv2d_pick(device, problem)) == entry.winner()->name);
  };
  check(64, 16, {.stride = {2, 1}, .padding = {1, 0}, .alpha = 2, .beta = 1});
  check(32, 32, {.dilation = {1, 2}, .groups = 2, .activation = Activation::relu});
  check(16, 32, {.activation = Activation::swiglu});
  check(3, 16, {.padding = {1, 1}});
  check(8, 8, {.groups = 8, .activation = Activation::silu});
}

TEST_CASE("tune_attention finds its candidates right, and the call then takes the winner") {
  const Device device = testing::test_device();
  const TensorView q = layout({1, 2, 40, 64});
  const TensorView keys = layout({1, 1, 72, 64});
  const TableEntry entry =
      tune_attention(device, q, keys, keys, q, {.causal = true}, {.shortlist = 2});
  check_all_ranked(entry);
  const op::Pick pick = attention_call(q, keys, keys, q, {.causal = true}).pick(device);
  CHECK(pick.config == entry.winner()->name);
  CHECK(pick.is_tuned);
}

TEST_CASE("matmul takes up a new winner at once, on any addresses and factors") {
  const Device device = Device::simulator({.sm_count = 17});
  const Tensor a = random_normal(DType::bf16, {2, 16, 512}, 1);
  const Tensor b = random_normal(DType::bf16, {512, 64}, 2);
  const Tensor out = device.allocate(DType::bf16, {2, 16, 64});
  const auto run = [&](int batch, f32 alpha) {
    const TensorView rows = a.select(0, batch);
    const TensorView result = out.select(0, batch);
    device.fill_bytes(out, 0xFF);
    matmul(device, rows, b, result, {.alpha = alpha});
    CHECK(reference::check_matmul(rows, b, result, {.alpha = alpha}).passed());
    return matmul_workspace_bytes(device, rows, b, result, {.alpha = alpha});
  };
  CHECK(run(0, 2) == 0);
  CHECK(run(1, 3) == 0);

  const auto problem = MatmulProblem::of(a.select(0, 0), b, out.select(0, 0), {.alpha = 2});
  plant(matmul_call(a.select(0, 0), b, out.select(0, 0), {.alpha = 2}).key(device),
        describe(first_that_splits(matmul_candidates(device.target(), problem))));
  CHECK(run(1, 2) > 0);
  CHECK(run(0, 5) > 0);
}

TEST_CASE("conv2d takes up a new winner at once, on any addresses and factors") {
  const Device device = Device::simulator({.sm_count = 18});
  const Tensor x = random_normal(DType::f16, {2, 4, 4, 192}, 1);
  const Tensor weight = random_normal(DType::f16, {16, 3, 3, 192}, 2);
  const Tensor out = device.allocate(DType::f16, {2, 2, 2, 16});
  const auto run = [&](int image, f32 alpha) {
    const TensorView input = x.slice(0, image, 1);
    const TensorView result = out.slice(0, image, 1);
    device.fill_bytes(out, 0xFF);
    conv2d(device, input, weight, result, {.alpha = alpha});
    const auto call = conv2d_call(input, weight, result, {.alpha = alpha});
    CHECK(call.compare({{"x", input}, {"weight", weight}, {"out", result}})[0].second.passed());
    return conv2d_workspace_bytes(device, input, weight, result, {.alpha = alpha});
  };
  CHECK(run(0, 2) == 0);
  CHECK(run(1, 3) == 0);

  const TensorView image = x.slice(0, 0, 1);
  const auto problem = Conv2dProblem::of(image, weight, out.slice(0, 0, 1), {.alpha = 2});
  plant(conv2d_call(image, weight, out.slice(0, 0, 1), {.alpha = 2}).key(device),
        describe_conv2d(first_that_splits(conv2d_candidates(device.target(), problem))));
  CHECK(run(1, 2) > 0);
  CHECK(run(0, 5) > 0);
}

TEST_CASE("a matmul's winner carries over only to near shapes that it suits") {
  const Device device = Device::simulator({.sm_count = 132});
  const auto call = [](i64 m, i64 k) {
    return matmul_call(layout({m, k}), layout({4096, k}).transposed(), layout({m, 4096}));
  };
  const auto candidate = [&](i64 m, i64 k, std::size_t place) {
    return call(m, k).candidates(device.target()).at(place).name;
  };
  const auto pick = [&](i64 m, i64 k) { return call(m, k).pick(device, {.exact = true}).config; };
  const TableKey key = call(4096, 4096).key(device);
  const std::string second = candidate(4096, 4096, 1);

  plant(key, second);
  CHECK(pick(4096, 4096) == second);
  CHECK(pick(4096, 4160) == second);
  CHECK(pick(4096, 65536) == candidate(4096, 65536, 0));
  CHECK(pick(1, 4096) == candidate(1, 4096, 0));

  const std::string slowest = call(4096, 4096).candidates(device.target()).back().name;
  plant(key, slowest);
  CHECK(pick(4096, 4096) == slowest);
  CHECK(pick(4096, 4160) == candidate(4096, 4160, 0));

  plant(key, "a config of another release");
  CHECK(pick(4096, 4096) == candidate(4096, 4096, 0));
  plant(key, candidate(4096, 4096, 0), Standing::wrong);
  CHECK(pick(4096, 4096) == second);
}

TEST_CASE("the shipped table names a config that each of its matmuls can run") {
  const Device device = Device::simulator({.sm_count = 132});
  const DispatchTable table = DispatchTable::load("modules/dispatch/shipped.json");
  REQUIRE(!table.entries().empty());
  for (const TableEntry& entry : table.entries()) {
    const i64 m = entry.key.shape.at(1);
    const i64 n = entry.key.shape.at(2);
    const i64 k = entry.key.shape.at(3);
    CAPTURE(m, n, k);
    const auto problem =
        MatmulProblem::of(layout({m, k}), layout({n, k}).transposed(), layout({m, n}));
    const TableKey key = library::Matmul::key(device.target(), problem);
    CHECK(key.variant == entry.key.variant);
    CHECK(key.size_class == entry.key.size_class);
    CHECK(key.layout == entry.key.layout);
    REQUIRE(entry.winner() != nullptr);
    const auto config = library::Matmul::parse(device.target(), problem, entry.winner()->name);
    REQUIRE(config);
    if (const auto* pipeline = std::get_if<PipelineConfig>(&*config)) {
      CHECK(pipeline->validate(device.target(), DType::bf16) == nullptr);
    }
  }
}

TEST_CASE("a version 1 table keeps its entries through a merge") {
  const DispatchTable old = DispatchTable::load(version_1);
  const Device device = Device::simulator({.sm_count = 20});
  DispatchTable fresh;
  fresh.add(tune_matmul(device, layout({8, 64}), layout({64, 16}), layout({8, 16}), {},
                        {.shortlist = 1}));
  const std::filesystem::path path = std::filesystem::temp_directory_path() /
                                     ("cubist-version-1-" + std::to_string(getpid()) + ".json");
  std::filesystem::copy_file(version_1, path, std::filesystem::copy_options::overwrite_existing);
  fresh.merge_into(path);
  const DispatchTable merged = DispatchTable::load(path);
  std::filesystem::remove(path);
  std::filesystem::remove(path.string() + ".lock");

  CHECK(merged.entries().size() == old.entries().size() + 1);
  for (const TableEntry& entry : old.entries()) {
    CHECK(std::ranges::count(merged.entries(), entry) == 1);
  }
}

TEST_CASE("a version 1 table's winners run, whether or not they are candidates") {
  const Device device = Device::simulator({.sm_count = 19});
  const DispatchTable old = DispatchTable::load(version_1);
  use_table(old);
  int no_longer_listed = 0;
  for (const TableEntry& entry : old.entries()) {
    const std::string& variant = entry.key.variant;
    const std::string& winner = entry.winner()->name;
    CAPTURE(variant, winner);
    const auto has = [&](const char* word) { return variant.find(word) != std::string::npos; };
    const DType type = has("bf16") ? DType::bf16 : has("f16") ? DType::f16 : DType::f32;
    const i64 m = entry.key.shape.at(1);
    const i64 n = entry.key.shape.at(2);
    const i64 k = entry.key.shape.at(3);
    const Tensor a = random_normal(type, {m, k}, 1);
    const Tensor stored = random_normal(type, has("mn-major") ? Extents{k, n} : Extents{n, k}, 2);
    const TensorView b = has("mn-major") ? TensorView{stored} : stored.transposed();
    const Tensor c = random_normal(type, {m, n}, 3);
    const Tensor bias = random_normal(type, {n}, 4);
    const Tensor out = device.allocate(type, {m, n});
    MatmulOptions options{.activation = has("gelu") ? Activation::gelu : Activation::linear};
    reference::Epilogue exact{.activation = has("gelu") ? reference::gelu : reference::linear};
    if (has("relu")) {
      options = {.alpha = 2, .beta = 1, .c = c, .bias = bias, .activation = Activation::relu};
      exact = {.alpha = 2, .beta = 1, .c = c, .bias = bias, .activation = reference::relu};
    }

    const auto call = matmul_call(a, b, out, options);
    CHECK(call.pick(device).config == winner);
    CHECK(call.pick(device).is_exact);
    matmul(device, a, b, out, options);
    CHECK(reference::check_matmul(a, b, out, exact).passed());

    const auto problem = MatmulProblem::of(a, b, out, options);
    const auto config = library::Matmul::parse(device.target(), problem, winner);
    REQUIRE(config);
    CHECK(describe(matmul_program(device.target(), problem)) ==
          describe(matmul_program(device.target(), problem, config)));
    no_longer_listed +=
        std::ranges::count(call.candidates(device.target()), winner, &Candidate::name) == 0 ? 1 : 0;
  }
  CHECK(no_longer_listed >= 2);
}
