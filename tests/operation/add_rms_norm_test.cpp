#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

import cubist.kernels.add_rms_norm;
import cubist.operation;
import cubist.testing;

using namespace cubist;

TEST_CASE("add + RMS norm gives both outputs, apart or in place, in rows of every length") {
  const auto [rows, columns] =
      GENERATE(std::pair<i64, i64>{1, 4096}, std::pair<i64, i64>{37, 101},
               std::pair<i64, i64>{3, 20000}, std::pair<i64, i64>{2, 300001});
  const bool in_place = GENERATE(false, true);
  const Device device = testing::test_device();
  const op::Operation& operation = op::operation<library::AddRmsNorm>();
  const op::AnyCall call = operation.check(
      operation.example({}, {{"rows", rows}, {"cols", columns}, {"weight", true}}, DType::bf16));
  const std::map<std::string, Tensor> host = call.random_tensors(1);
  const auto upload = [&](const char* name) { return TensorView{device.upload(host.at(name))}; };
  const TensorView x = upload("x");
  const TensorView residual = upload("residual");
  const TensorView out = in_place ? x : upload("out");
  const TensorView sum = in_place ? residual : upload("sum");

  add_rms_norm(device, x, residual, out, sum, {.weight = upload("weight")});
  device.download(out, host.at("out"));
  device.download(sum, host.at("sum"));
  const op::Comparisons comparisons = call.compare({host.begin(), host.end()});
  REQUIRE(comparisons.size() == 2);
  for (const auto& [name, comparison] : comparisons) {
    INFO(name << ": " << comparison.describe());
    CHECK((comparison.passed() && comparison.checked() == rows * columns));
  }
}

TEST_CASE("add + RMS norm gives the values that its formula does") {
  const Device device = testing::test_device();
  const Tensor x = device.upload(std::vector<f32>{1, 2, 3, -3});
  const Tensor residual = device.upload(std::vector<f32>{1, -4, -1, 1});
  add_rms_norm(device, x, residual, x, residual, {.eps = 0});
  CHECK(device.download<f32>(residual) == std::vector<f32>{2, -2, 2, -2});
  for (int i = 0; const f32 found : device.download<f32>(x)) {
    CHECK(std::abs(found - (i++ % 2 == 0 ? 1.0F : -1.0F)) < 1e-6F);
  }
  CHECK_THROWS_WITH(add_rms_norm(device, x, residual.slice(0, 0, 3), x, residual),
                    Catch::Matchers::ContainsSubstring("f32[3]"));
}
