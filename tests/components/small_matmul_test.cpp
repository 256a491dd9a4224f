// The kernel for many small matrices. On small integers, every result must be exact.
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

import cubist.kernels.components;
import cubist.reference;
import cubist.testing;

using namespace cubist;

namespace {

constexpr SmallConfig by_thread{.rows = 1, .columns = 1, .depth = 4};
constexpr SmallConfig by_warp{.rows = 16, .columns = 16, .depth = 32};

template <MatmulPrecision MP>
void product(Scope& s, InMatrices<typename MP::Input> a, InMatrices<typename MP::Input> b,
             OutMatrices<typename MP::Output> out, const SmallConfig& config) {
  small_matmul<MP>(s, config, a, b, out);
}

std::vector<f64> values_on(const Device& device, const TensorView& view) {
  const Tensor host = Device::simulator().allocate(view.dtype(), view.extents());
  device.download(view, host);
  return reference::values_of(host);
}

/// Integers, on the host and on the device, stored transposed if `is_turned`.
struct Matrices {
  Tensor stored_on_host;
  Tensor stored;
  TensorView on_host;
  TensorView on_device;

  Matrices(const Device& device, DType dtype, Extents extents, u64 seed, bool is_turned = false) {
    const int last = extents.size() - 1;
    if (is_turned) {
      std::swap(extents[last - 1], extents[last]);
    }
    stored_on_host = reference::random_integers(dtype, extents, seed, 2);
    stored = device.upload(stored_on_host);
    on_host = is_turned ? stored_on_host.transposed() : TensorView{stored_on_host};
    on_device = is_turned ? stored.transposed() : TensorView{stored};
  }
};

std::vector<f64> exact_product(const Matrices& a, const Matrices& b) {
  return reference::values_of(reference::matmul(a.on_host, b.on_host));
}

}  // namespace

TEMPLATE_TEST_CASE("small matmuls are exact in each type, on each target", "", Precision<bf16>,
                   Precision<f32>, (Precision<f32, f32, tf32>), (Precision<e4m3, f16>),
                   (Precision<i8, i32>)) {
  const SmallConfig config = GENERATE(by_thread, by_warp);
  const Target target = GENERATE(sm_90a, sm_80);
  INFO(describe(config) << " on " << name_of(target));
  const Device device = testing::test_device();
  constexpr DType input = dtype_of<typename TestType::Input>;
  const Matrices a{device, input, {5, 17, 37}, 1};
  const Matrices b{device, input, {5, 37, 9}, 2};
  const Tensor out = device.allocate(dtype_of<typename TestType::Output>, {5, 17, 9});
  device.load(expand(target, product<TestType>, a.on_device, b.on_device, out, config))(
      a.on_device, b.on_device, out);
  CHECK(values_on(device, out) == exact_product(a, b));
}

TEST_CASE("small matmuls are exact in each layout, and with one matrix for all batches") {
  const SmallConfig config = GENERATE(by_thread, by_warp, SmallConfig{32, 40, 16});
  const int turned = GENERATE(0, 1, 2, 7);
  CAPTURE(describe(config), turned);
  const Device device = testing::test_device();
  const Matrices a{device, DType::bf16, {2, 3, 24, 16}, 1, (turned & 1) != 0};
  const Matrices b{device, DType::bf16, turned == 1 ? Extents{16, 40} : Extents{2, 3, 16, 40}, 2,
                   (turned & 2) != 0};
  const Matrices out{device, DType::bf16, {2, 3, 24, 40}, 3, (turned & 4) != 0};
  compile(device, product<Precision<bf16>>, a.on_device, b.on_device, out.on_device, config)(
      a.on_device, b.on_device, out.on_device);
  CHECK(values_on(device, out.on_device) == exact_product(a, b));
}

TEST_CASE("one small matmul takes any extents and any number of batches") {
  const SmallConfig config = GENERATE(by_thread, by_warp);
  const Device device = testing::test_device();
  const TensorSpec any = shape(dynamic, dynamic, dynamic);
  const Executable kernel = compile(device, product<Precision<bf16>>, any, any, any, config);
  for (const Extents& size :
       {Extents{131, 1, 1, 2}, Extents{3, 20, 18, 33}, Extents{0, 2, 2, 2}, Extents{2, 3, 3, 0}}) {
    const Matrices a{device, DType::bf16, {size[0], size[1], size[3]}, 1};
    const Matrices b{device, DType::bf16, {size[0], size[3], size[2]}, 2};
    const Tensor out = device.allocate(DType::bf16, {size[0], size[1], size[2]});
    kernel(a.on_device, b.on_device, out);
    CHECK(values_on(device, out) == exact_product(a, b));
  }
}

TEST_CASE("a small matmul's epilogue reads its output in place, a bias, or the other half") {
  const SmallConfig config = GENERATE(by_thread, by_warp);
  const bool gates = GENERATE(false, true);
  const i64 m = GENERATE(1, 5);
  const i64 n = gates ? 4 : 8;
  const Device device = testing::test_device();
  const Matrices a{device, DType::bf16, {7, m, 6}, 1};
  const Matrices b{device, DType::bf16, {7, 6, 8}, 2};
  const Matrices bias{device, DType::f32, {1, 8}, 3};
  const Matrices out{device, DType::bf16, {7, m, n}, 4};
  const auto fused = [&](Scope& s, In<bf16, 3> x, In<bf16, 3> y, In<f32, 2> shift,
                         InOut<bf16, 3> result) {
    const Epilogue<> shifted{[](auto sum, auto term) { return sum + term; }, shift};
    const Epilogue<> add{[](auto sum, auto old) { return sum + old; }, In<bf16, 3>{result}};
    const auto difference = Epilogue<>::gated([](auto left, auto right) { return left - right; });
    small_matmul<Precision<bf16>>(s, config, x, y, result, shifted.then(gates ? difference : add));
  };
  compile(device, fused, a.on_device, b.on_device, bias.on_device, out.on_device)(
      a.on_device, b.on_device, bias.on_device, out.on_device);

  std::vector<f64> sums = exact_product(a, b);
  const std::vector<f64> shifts = reference::values_of(bias.on_host);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i] += shifts[i % 8];
  }
  std::vector<f64> exact = reference::values_of(out.on_host);
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const std::size_t left = i / 4 * 8 + i % 4;
    exact[i] = gates ? sums[left] - sums[left + 4] : exact[i] + sums[i];
  }
  CHECK(values_on(device, out.on_device) == exact);
}

TEST_CASE("a small config and its name give each other") {
  CHECK(describe(by_warp) == "16x16x32 small");
  CHECK(parse_small_config("1x1x4 small") == by_thread);
  CHECK_FALSE(parse_small_config("128x256 solo").has_value());
}
