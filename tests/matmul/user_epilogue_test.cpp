// A user's Epilogue in the library's call.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.reference;
import cubist.matmul_harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

using Tile = RegisterTile<f32>;

constexpr i64 n = 48;
constexpr i64 k = 72;

struct Product {
  Device device = small_device();
  Guarded a;
  Guarded b = guarded_integers(device, DType::bf16, {k, n}, 2, Storage::columns);
  Guarded out;
  std::vector<f64> exact = exact_product(a, b);

  explicit Product(i64 m, i64 columns = n)
      : a(guarded_integers(device, DType::bf16, {m, k}, 1)),
        out(Guarded::poisoned(device, DType::f32, {m, columns})) {}

  void run(const MatmulOptions& options) const {
    matmul(device, a.on_device(), b.on_device(), out.on_device(), options);
  }

  [[nodiscard]] std::vector<f64> times(f64 factor) const {
    std::vector<f64> scaled = exact;
    std::ranges::transform(exact, scaled.begin(), [=](f64 x) { return x * factor; });
    return scaled;
  }
};

}  // namespace

TEST_CASE("an epilogue comes after the activation and before the residual, with its tensors") {
  const Target target = GENERATE(sm_90a, sm_80);
  for (const i64 m : {1, 70, 101}) {
    CAPTURE(target.compute_capability, m);
    Product x{m};
    const Guarded mask = guarded_integers(x.device, DType::i8, {m, n}, 3);
    const Guarded by_row = guarded_integers(x.device, DType::f16, {m, 1}, 4);
    const Guarded bias = guarded_integers(x.device, DType::f32, {1, n}, 5);
    const Guarded skip = guarded_integers(x.device, DType::f32, {m, n}, 6);
    const Epilogue<> masked{[](auto z, auto kept) { return select(kept > 0, -z, 7); },
                            mask.on_device()};
    x.run({.bias = bias.on_device().select(0, 0),
           .activation = Activation::relu,
           .residual = skip.on_device(),
           .features = target,
           .epilogue = masked.then(Epilogue<>{std::multiplies{}, by_row.on_device()})});

    const auto kept = mask.values();
    const auto factors = by_row.values();
    const auto biases = bias.values();
    const auto skipped = skip.values();
    for (std::size_t i = 0; i < x.exact.size(); ++i) {
      const f64 z = reference::relu(x.exact[i] + biases[i % n]);
      x.exact[i] = (kept[i] > 0 ? -z : 7) * factors[i / n] + skipped[i];
    }
    check_holds(x.out, x.exact);
  }
}

TEST_CASE("an epilogue's gate halves the columns") {
  const Product x{37, n / 2};
  const Guarded shift = guarded_integers(x.device, DType::bf16, {1, n}, 3);
  const auto gate = [](const Tile& first, const Tile& second) { return max(first, 0) * second; };
  x.run({.features = GENERATE(sm_90a, sm_80),
         .epilogue = Epilogue<>{std::plus{}, shift.on_device()}.then(Epilogue<>::gated(gate))});

  const auto shifts = shift.values();
  std::vector<f64> exact;
  for (i64 i = 0; i < 37 * n / 2; ++i) {
    const auto z = [&](i64 column) { return x.exact[i / (n / 2) * n + column] + shifts[column]; };
    exact.push_back(reference::relu(z(i % (n / 2))) * z(i % (n / 2) + n / 2));
  }
  check_holds(x.out, exact);
}

TEST_CASE("an epilogue may read the output") {
  const Product x{20};
  x.run({});
  x.run({.epilogue = Epilogue<>{[](auto z, auto old) { return z + 2 * old; }, x.out.on_device()}});
  check_holds(x.out, x.times(3));
}

TEST_CASE("a call uses what its epilogue refers to at that time") {
  const Product x{20};
  f32 factor = 2;
  const MatmulOptions options{.epilogue = Epilogue<>{[&](auto z) { return z * factor; }}};
  const i64 before = op::cache_statistics().loads;
  for (const f32 value : {2.0F, 3.0F, 2.0F, 2.0000002F}) {
    factor = value;
    x.run(options);
    check_holds(x.out, x.times(value));
  }
  CHECK(op::cache_statistics().loads - before == 3);

  const auto problem =
      MatmulProblem::of(x.a.on_device(), x.b.on_device(), x.out.on_device(), options);
  const Executable kernel = x.device.load(matmul_program(x.device.target(), problem));
  const auto launch = [&] {
    kernel.launch({},
                  matmul_arguments(x.a.on_device(), x.b.on_device(), x.out.on_device(), options));
  };
  launch();
  factor = 5;
  CHECK_THROWS_WITH(launch(), ContainsSubstring("made for epilogue = the function"));
  CHECK_THROWS_WITH(matmul_program(x.device.target(), problem), ContainsSubstring("has changed"));
}

TEST_CASE("a program for any M takes an epilogue's tensors last") {
  const Epilogue<> add{std::plus{}, TensorView{nullptr, DType::f32, {64, n}}};
  auto problem = MatmulProblem::of({nullptr, DType::bf16, {64, k}}, {nullptr, DType::bf16, {k, n}},
                                   {nullptr, DType::f32, {64, n}}, {.alpha = 2, .epilogue = add});
  problem.any_m = true;
  const Device device = small_device();
  const Executable kernel = device.load(matmul_program(device.target(), problem));
  const Tensor a = device.upload(std::vector(131 * k, bf16{1.0F}), {131, k});
  const Tensor b = device.upload(std::vector(k * n, bf16{1.0F}), {k, n});
  const Tensor addend = device.upload(std::vector(131 * n, 5.0F), {131, n});
  const Tensor out = device.allocate(DType::f32, {131, n});
  kernel(a, b, out, 2.0F, addend);
  CHECK(device.download<f32>(out) == std::vector(131 * n, 2.0F * k + 5));
}

TEST_CASE("the reference follows the whole epilogue, and sees a wrong element") {
  const Device device = Device::simulator({.sm_count = 4});
  const auto layout = [](DType dtype, const Extents& extents) {
    return TensorView{nullptr, dtype, extents};
  };
  const auto [type, tf32] = GENERATE(table<DType, bool>(
      {{DType::bf16, false}, {DType::e4m3, false}, {DType::i8, false}, {DType::f32, true}}));
  const int kind = GENERATE(0, 1, 2);
  CAPTURE(type, kind);
  const auto options_for = [&](const auto& tensor) {
    MatmulOptions options{.alpha = 0.25F,
                          .beta = -1,
                          .c = tensor("c", Extents{9, n}),
                          .bias = tensor("bias", Extents{n}),
                          .row_scales = tensor("row_scales", Extents{9}),
                          .column_scales = tensor("column_scales", Extents{n}),
                          .activation = kind == 1 ? Activation::swiglu : Activation::gelu,
                          .tf32 = tf32};
    if (kind != 1) {
      options.residual = tensor("residual", Extents{2, 9, n});
    }
    if (kind == 2) {
      options.epilogue = Epilogue<>{[](auto z, auto w) { return tanh(z) * w; },
                                    tensor("epilogue_inputs0", Extents{2, 1, n})};
    }
    return options;
  };
  const auto call = matmul_call(layout(type, {2, 9, 160}), layout(type, {n, 160}).transposed(),
                                layout(DType::f32, {2, 9, kind == 1 ? n / 2 : n}),
                                options_for([&](const char*, const Extents& extents) {
                                  return layout(DType::f32, extents);
                                }));
  const std::map<std::string, Tensor> tensors = call.random_tensors(1);
  const NamedTensors views(tensors.begin(), tensors.end());
  matmul(device, views.at("a"), views.at("b"), views.at("out"),
         options_for([&](const char* name, const Extents&) { return views.at(name); }));
  const reference::Comparison comparison = call.compare(views).front().second;
  INFO(comparison.describe());
  CHECK(comparison.passed());

  static_cast<f32*>(views.at("out").data())[100] += 50;
  CHECK(call.compare(views).front().second.wrong() == 1);
}

TEST_CASE("matmul refuses an epilogue that it cannot apply, with the reason") {
  const Product x{20};
  const Product halved{20, n / 2};
  const Epilogue<> negated{[](auto z) { return -z; }};
  const auto gate = Epilogue<>::gated(std::multiplies{});
  const auto reading = [](DType dtype, const Extents& extents) {
    return Epilogue<>{std::plus{}, TensorView{nullptr, dtype, extents}};
  };
  CHECK_THROWS_WITH(x.run({.epilogue = reading(DType::f32, {20, n + 1})}),
                    ContainsSubstring("broadcast to [20, 48]"));
  CHECK_THROWS_WITH(x.run({.epilogue = reading(DType::f64, {n})}), ContainsSubstring("f64[48]"));
  CHECK_THROWS_WITH(x.run({.epilogue = gate}), ContainsSubstring("halved by its gate"));
  CHECK_THROWS_WITH(halved.run({.activation = Activation::swiglu, .epilogue = negated}),
                    ContainsSubstring("no epilogue after SwiGLU"));
  CHECK_THROWS_WITH(halved.run({.residual = halved.out.on_device(), .epilogue = gate}),
                    ContainsSubstring("no residual after a gate"));
  CHECK_THROWS_WITH(x.run({.epilogue = Epilogue<>{[](auto z) { return z - row_max(z); }}}),
                    ContainsSubstring("element by element"));
  CHECK_THROWS_WITH(
      x.run({.epilogue = Epilogue<>{[](auto z) { return select(z.column_index() < 3, z, 0); }}}),
      ContainsSubstring("element by element"));
  const TensorView bytes{nullptr, DType::i8, {16, 16}};
  CHECK_THROWS_WITH(
      MatmulProblem::of(bytes, bytes, {nullptr, DType::i32, {16, 16}}, {.epilogue = negated}),
      ContainsSubstring("ask for a float result"));
}
