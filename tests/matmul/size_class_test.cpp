// The ordinary call, whose kernels each serve a size class of M and of the batch count.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cstddef>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

import cubist.reference;
import cubist.matmul_harness;

using namespace cubist;
using namespace cubist::testing;

namespace {

using library::Matmul;

TensorView layout(const Extents& extents) {
  return {nullptr, DType::bf16, extents};
}

i64 loads() {
  return op::cache_statistics().loads;
}

MatmulProblem class_of(const MatmulProblem& problem) {
  return Matmul::dynamic(problem, op::Range::size_class);
}

/// All of a call but its M and its batch count.
struct Layer {
  DType dtype;
  Target target;
  i64 n;
  i64 k;
  bool is_batched;
  bool shares_b;
  Storage a;
  Storage out;
  Storage addends;
  bool has_c;
  bool has_residual;
  bool has_row_scales;

  static Layer draw(std::mt19937& engine) {
    const auto among = [&]<class T>(const std::vector<T>& choices) {
      return choices[engine() % choices.size()];
    };
    const auto coin = [&] { return engine() % 2 == 0; };
    const std::vector storages{Storage::rows, Storage::rows, Storage::columns,
                               Storage::unaligned_rows, Storage::unaligned_columns};
    return {among(std::vector{DType::bf16, DType::bf16, DType::f32}),
            among(std::vector{sm_90a, sm_90a, sm_80}),
            among(std::vector<i64>{8, 21, 40}),
            among(std::vector<i64>{24, 67, 520}),
            coin(),
            coin(),
            among(storages),
            among(storages),
            among(storages),
            coin(),
            coin(),
            coin()};
  }
};

/// Runs one call in exactly the workspace that it asks for, checks it, and gives its class.
MatmulProblem check_call(const Device& device, const Layer& layer, i64 batches, i64 m) {
  const auto extents = [&](i64 rows, i64 columns, bool is_batched = true) {
    return layer.is_batched && is_batched ? Extents{batches, rows, columns}
                                          : Extents{rows, columns};
  };
  const DType type = layer.dtype;
  const Guarded a = guarded_integers(device, type, extents(m, layer.k), 1, layer.a);
  const Guarded b = guarded_integers(device, type, extents(layer.k, layer.n, !layer.shares_b), 2,
                                     Storage::columns);
  const Guarded c = guarded_integers(device, type, extents(m, layer.n), 3, layer.addends);
  const Guarded skip = guarded_integers(device, type, {m, layer.n}, 4, layer.addends);
  const Guarded scales = guarded_integers(device, DType::f32, {1, m}, 5);
  const Guarded out = Guarded::poisoned(device, type, extents(m, layer.n), layer.out);
  const auto only_if = [](bool is_wanted, const TensorView& view) {
    return is_wanted ? std::optional{view} : std::nullopt;
  };
  MatmulOptions options{
      .beta = layer.has_c ? 2.0F : 0.0F,
      .c = only_if(layer.has_c, c.on_device()),
      .row_scales = only_if(layer.has_row_scales, scales.on_device().select(0, 0)),
      .residual = only_if(layer.has_residual, skip.on_device()),
      .features = layer.target};
  const Tensor workspace = device.allocate(
      DType::u8,
      {matmul_workspace_bytes(device, a.on_device(), b.on_device(), out.on_device(), options)});
  options.workspace = workspace;
  matmul(device, a.on_device(), b.on_device(), out.on_device(), options);

  std::vector<f64> exact = exact_product(a, b);
  const std::vector<f64> factors = scales.values();
  const std::vector<f64> addends = c.values();
  const std::vector<f64> skipped = skip.values();
  for (std::size_t i = 0; i < exact.size(); ++i) {
    exact[i] = exact[i] * (layer.has_row_scales ? factors[i / layer.n % m] : 1) +
               (layer.has_c ? 2 * addends[i] : 0) +
               (layer.has_residual ? skipped[i % skipped.size()] : 0);
  }
  check_holds(out, exact);
  return class_of(MatmulProblem::of(a.on_device(), b.on_device(), out.on_device(), options));
}

}  // namespace

TEST_CASE("a size class's kernel is exact for each of its M and batch counts, in any layout") {
  const int seed = GENERATE(range(0, 20));
  std::mt19937 engine(seed);
  const Layer layer = Layer::draw(engine);
  const Device device = small_device();
  const i64 before = loads();
  std::set<MatmulProblem> classes;
  const auto top_of = [&](i64 m) {
    return class_of(MatmulProblem::of(layout({m, layer.k}), layout({layer.k, layer.n}),
                                      layout({m, layer.n})))
        .most_m;
  };
  const i64 top = top_of((i64{5} << seed % 6) + 1);
  i64 bottom = top;
  while (bottom > 2 && top_of(bottom - 1) == top) {
    --bottom;
  }
  for (const i64 m : {top - 1, bottom, top, bottom + static_cast<i64>(engine() % (top - bottom))}) {
    const i64 batches = 3 + m % 2;
    CAPTURE(seed, batches, m);
    classes.insert(check_call(device, layer, batches, m));
  }
  CHECK(loads() - before <= std::ssize(classes));
  if (!layer.is_batched && layer.out != Storage::columns &&
      layer.out != Storage::unaligned_columns) {
    CHECK(classes.size() == 1);
  }
}

TEST_CASE("dense batches that share b are stacked into a size class") {
  const Device device = small_device();
  const Tensor host_b = reference::random_integers(DType::bf16, {72, 24}, 1);
  const Tensor b = device.upload(host_b);
  const i64 before = loads();
  for (const auto& [batches, m] : {std::pair{64, 1}, {2, 29}, {1, 57}, {7, 9}}) {
    CAPTURE(batches, m);
    const Tensor host_a = reference::random_integers(DType::bf16, {batches, m, 72}, 2);
    const Tensor host_c = reference::random_integers(DType::bf16, {batches, m, 24}, 3);
    const Tensor out = device.upload(host_c);
    matmul(device, device.upload(host_a), b, out, {.beta = 1, .c = out});
    const Tensor found = Device::simulator().allocate(DType::bf16, out.extents());
    device.download(out, found);
    CHECK(reference::check_matmul(host_a, host_b, found, {.beta = 1, .c = host_c}).passed());
  }
  CHECK(loads() - before == 1);
}

TEST_CASE("a dense column-major a and out are right at every M, whose pitch follows it") {
  const Device device = small_device();
  const DType type = GENERATE(DType::bf16, DType::f32);
  const Tensor host_b = reference::random_integers(type, {40, 16}, 1);
  const Tensor b = device.upload(host_b);
  for (const i64 m : {32, 24, 28, 20, 17, 31}) {
    CAPTURE(m);
    const Tensor host_a = reference::random_integers(type, {40, m}, 2);
    const Tensor a = device.upload(host_a);
    const Tensor out = device.allocate(type, {16, m});
    matmul(device, a.transposed(), b, out.transposed());
    const Tensor found = Device::simulator().allocate(type, out.extents());
    device.download(out, found);
    CHECK(reference::check_matmul(host_a.transposed(), host_b, found.transposed()).passed());
  }
}

TEST_CASE("every M up to 4096 falls in one of a few classes, whose top bounds it") {
  std::set<MatmulProblem> classes;
  for (i64 m = 2; m <= 4096; ++m) {
    const MatmulProblem problem = class_of(MatmulProblem::of(
        layout({1, m, 4096}), layout({6144, 4096}).transposed(), layout({1, m, 6144})));
    REQUIRE(problem.most_m >= m);
    classes.insert(problem);
  }
  CHECK(classes.size() <= 128);
}

TEST_CASE("the last row of a sequence is one class, whatever the sequence's length") {
  const auto last_of = [](i64 length) {
    return class_of(
        MatmulProblem::of(layout({1, length, 64}).slice(1, length - 1, 1).at_address({}),
                          layout({64, 32}), layout({1, 1, 32})));
  };
  CHECK((last_of(5) == last_of(300)));
}

TEST_CASE("with .exact, each M has a kernel of its own") {
  const Device device = small_device();
  const Tensor a = device.allocate(DType::bf16, {32, 88});
  const Tensor b = device.allocate(DType::bf16, {88, 56});
  const Tensor out = device.allocate(DType::bf16, {32, 56});
  const auto loads_for = [&](bool exact) {
    const i64 before = loads();
    for (const i64 m : {29, 30, 31}) {
      static_cast<void>(matmul_workspace_bytes(device, a.slice(0, 0, m), b, out.slice(0, 0, m),
                                               {.exact = exact}));
    }
    return loads() - before;
  };
  CHECK(loads_for(false) == 1);
  CHECK(loads_for(true) == 3);
}

TEST_CASE("the buffered kernel has the same candidates for a size class as for its top") {
  const Target target = GENERATE(sm_80, sm_120);
  const TensorView square = layout({4096, 4096});
  const auto problem = MatmulProblem::of(square, square.transposed(), square);
  CHECK(describe(matmul_candidates(target, class_of(problem)).front()) ==
        describe(matmul_candidates(target, problem).front()));
}
