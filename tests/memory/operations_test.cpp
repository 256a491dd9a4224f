// What follows from the descriptions: candidates, references, inferred outputs and tuning.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

import cubist.dispatch;
import cubist.reference;
import memory.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

/// Each candidate has code of its own and is right, and the first is the library's own tiling.
void check_candidates(const MemoryJob& job) {
  INFO(job.formula() << " for " << job.operands().front().view.describe());
  const Target& target = device().target();
  const std::vector<Candidate> candidates = job.candidates(target);
  REQUIRE(candidates.size() >= 3);
  CHECK(describe(candidates.front().expand()) == describe(job.program(target, {})));
  CHECK(candidates.front().name == "default");
  std::set<std::string> programs;
  for (const Candidate& candidate : candidates) {
    INFO(candidate.name);
    const Program program = candidate.expand();
    CHECK(programs.insert(describe(program)).second);
    run_and_compare(job, [&] { device().load(program).launch({}, job.arguments()); });
  }
}

/// A norm of `a * b + 1` that stores those values too. Its padding would not be 0.
void normalise_product(Scope& s, library::rowwise::Forms forms, MemoryTiling tiling, UntypedIn a,
                       UntypedIn b, UntypedOut out, UntypedOut product) {
  const auto combine = [](std::span<const RegisterTile<f32>> two) { return two[0] * two[1] + 1; };
  library::rowwise::kernel(s, library::rowwise::Kind::rms_norm, forms, tiling,
                           {{a, b}, {out, product}, {.eps = 1e-5F}, combine});
}

}  // namespace

TEST_CASE("every candidate of softmax and the norms is right") {
  const Placed x = Placed::normal(DType::bf16, {{3, 3001}});
  const Placed weight = Placed::normal(DType::bf16, {{3001}}, 2);
  check_candidates(layer_norm_job(x, Placed{DType::bf16, {{3, 3001}}}, {.weight = weight}));
  check_candidates(
      softmax_job(Placed::normal(DType::f32, {{1, 4200}}), Placed{DType::f32, {{1, 4200}}}));
}

TEST_CASE("every candidate of the other operations is right") {
  const Placed x = Placed::normal(DType::f32, {{3, 2500}});
  const Placed out{DType::f32, {{3, 2500}}};
  check_candidates(reduce_job(Reduction::mean, x, Placed{DType::f32, {{3}}}));
  check_candidates(scan_job(Reduction::max, x, out, {.exclusive = true}));
  check_candidates(gelu_job(x, out));
  check_candidates(random_job(Distribution::uniform, {.seed = 3}, out));
  for (const i64 side : {40, 41}) {
    check_candidates(convert_job(Placed::normal(DType::f32, {{side, 72}}).transposed(),
                                 Placed{DType::f32, {{72, side}}}));
  }
  check_candidates(pool_job(Pooling::max, Placed::normal(DType::f16, {{2, 6, 6, 8}}),
                            Placed{DType::f16, {{2, 3, 3, 8}}}));
}

TEST_CASE("the references of reductions and scans take any axis and a user's operator") {
  const Placed x = Placed::integers(DType::i32, {{3, 4, 5}});
  const Operator any_bits{0, [](Value<i32> a, Value<i32> b) { return a | b; }};
  for (const AnyOperator& op :
       std::vector<AnyOperator>{Reduction::sum, Reduction::min, Reduction::argmax, any_bits}) {
    run_and_compare(reduce_job(op, x, Placed{DType::i64, {{3, 5}}}, 1));
    run_and_compare(reduce_job(op, x, Placed{DType::i64, {{3, 4, 1}}}));
    run_and_compare(scan_job(op, x, Placed{DType::i64, {{3, 4, 5}}}, {.axis = 0}));
  }
  run_and_compare(scan_job(Reduction::min, x, x, {.axis = 1, .exclusive = true}));
}

TEST_CASE("a reference finds a wrong element") {
  const Tensor x = reference::random_normal(DType::f32, {1, 2, 2, 4}, 1);
  const Tensor out = reference::random_normal(DType::f32, {1, 2, 2, 4}, 2);
  const Elementwise twice{[](Value<f32> v) { return v * 2; }};
  for (const MemoryJob& job :
       {softmax_job(x, out), rms_norm_job(x, out), scan_job(Reduction::sum, x, out),
        gelu_job(x, out), convert_job(x, out), map_job(twice, {x}, out),
        random_job(Distribution::normal, {}, out),
        pool_job(Pooling::max, x, out, {.window = {1, 1}})}) {
    INFO(job.formula());
    NamedTensors tensors;
    for (const op::Operand& operand : job.operands()) {
      tensors[operand.name] = operand.view;
    }
    CHECK_FALSE(job.compare(tensors).front().second.passed());
  }
}

TEST_CASE("an output that is left out is inferred") {
  const auto out_of = [](const op::Operation& operation, DType dtype,
                         const op::SettingValues& settings = {}) {
    const op::Request request{.tensors = {{"x", {nullptr, dtype, {3, 8}}}}, .settings = settings};
    return operation.check(request).operands().back().view.describe();
  };
  CHECK(out_of(library::sum_operation(), DType::i8) == "i64[3]");
  CHECK(out_of(library::sum_operation(), DType::u64) == "u64[3]");
  CHECK(out_of(library::sum_operation(), DType::e4m3) == "bf16[3]");
  CHECK(out_of(op::operation<library::Reduce>(), DType::f16,
               {{"reduction", "argmax"}, {"axis", i64{0}}}) == "i64[8]");
}

TEST_CASE("a map whose inputs repeat its output can be tuned") {
  const ScratchFolder folder;
  const ScopedVariable cache{"CUBIST_CACHE_DIR", folder.path().c_str()};
  const Elementwise add{[](Value<f32> a, Value<f32> b, Value<f32> c) { return a + b + c; }};
  const Placed x = Placed::integers(DType::f32, {{600}});
  const Placed y = Placed::integers(DType::f32, {{600}}, 2);
  const MemoryJob job = map_job(add, {x, x, y}, x);
  job.tune(device(), {.shortlist = 2});
  CHECK(job.pick(device()).is_tuned);
  run_and_compare(job);
}

TEST_CASE("another kernel can normalise rows that it makes from several inputs, in place") {
  const auto [length, tiling] = GENERATE(table<i64, MemoryTiling>(
      {{101, {}}, {5001, {}}, {5001, {.threads = 64, .vectors = 2, .cluster = 1}}}));
  const Placed a = Placed::integers(DType::f32, {{2, length}});
  const Placed b = Placed::integers(DType::bf16, {{2, length}}, 2);
  const Placed out{DType::bf16, {{2, length}}};
  Numbers products = a.values();
  for (std::size_t i = 0; const f64 factor : b.values()) {
    products[i] = products[i] * factor + 1;
    ++i;
  }

  library::rowwise::Forms forms{{TensorForm::of(a), TensorForm::of(b)},
                                {TensorForm::of(out), TensorForm::of(a)}};
  forms.outputs[1].in_place_with = "a";
  const auto spec = [](const TensorForm& form, const char* name) {
    return TypedSpec{form.dtype, form.spec(name)};
  };
  compile(device(), normalise_product, forms, tiling, spec(forms.inputs[0], "a"),
          spec(forms.inputs[1], "b"), spec(forms.outputs[0], "out"),
          spec(forms.outputs[1], "product"))(a, b, out, a);
  expect(a, products);
  expect(out, reference::rms_norm(a.host()));
}
