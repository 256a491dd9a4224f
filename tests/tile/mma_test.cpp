#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;

namespace {

struct Form {
  int threads = 128;
  SwizzleWidth swizzle = SwizzleWidth::b128;
  bool a_in_registers = false;
  bool k_major = true;
  int columns = 64;
};

template <class T>
void product(Scope& s, Form form, In<T, 2> a, In<T, 2> b, Out<AccumulatorOf<T>, 2> d) {
  s.grid(1, form.threads);
  const auto depth = static_cast<int>(*a.extent(1).known());
  const SharedTile lhs{s, "lhs", tile_of(a, 128, depth).swizzled(form.swizzle)};
  const SharedTile rhs{s, "rhs", tile_of(b, depth, form.columns).swizzled(form.swizzle)};
  copy(lhs, a.at(0, 0));
  copy(rhs, b.at(0, 0));
  auto sum = accumulator<AccumulatorOf<T>>(128, form.columns);
  sum += 7;
  if (form.a_in_registers) {
    mma(sum, to_registers(lhs), rhs, {.accumulate = false});
  } else {
    mma(sum, lhs, rhs, {.accumulate = false});
  }
  copy(d.at(0, 0), sum);
}

template <class T>
void check_product(const Target& target, const Form& form) {
  CAPTURE(name_of(target), form.threads, form.swizzle, form.a_in_registers, form.k_major);
  const Device device = testing::test_device();
  const int depth = 256 / sizeof(T);
  const Tensor a = testing::integers_on(
      device, dtype_of<T>, form.k_major ? Extents{128, depth} : Extents{depth, 128}, 1);
  const Tensor b = testing::integers_on(
      device, dtype_of<T>,
      form.k_major ? Extents{form.columns, depth} : Extents{depth, form.columns}, 2);
  const TensorView lhs = form.k_major ? a.view() : a.transposed();
  const TensorView rhs = form.k_major ? b.transposed() : b.view();
  const Tensor d = device.allocate(dtype_of<AccumulatorOf<T>>, {128, form.columns});
  testing::run(device, expand(target, product<T>, form, lhs, rhs, d), lhs, rhs, d);
  CHECK((testing::values_on(device, d) == testing::product_of(testing::values_on(device, lhs),
                                                              testing::values_on(device, rhs),
                                                              depth)));
}

}  // namespace

TEST_CASE("mma is exact in each swizzle and major") {
  const SwizzleWidth swizzle =
      GENERATE(SwizzleWidth::none, SwizzleWidth::b32, SwizzleWidth::b64, SwizzleWidth::b128);
  check_product<bf16>(GENERATE(sm_90a, sm_80),
                      {.swizzle = swizzle, .k_major = GENERATE(true, false)});
}

TEMPLATE_TEST_CASE("mma is exact in each type, with A in shared memory or in registers", "", f16,
                   tf32, e4m3, e5m2, i8) {
  const bool is_fp8 = sizeof(TestType) == 1 && !Integer<TestType>;
  const bool hopper = GENERATE(true, false);
  check_product<TestType>(hopper ? sm_90a : (is_fp8 ? sm_89 : sm_80),
                          {.a_in_registers = GENERATE(true, false)});
}

TEST_CASE("mma takes teams of two warps and of two warpgroups") {
  check_product<f16>(sm_90a, {.threads = GENERATE(64, 256), .k_major = GENERATE(true, false)});
}

TEST_CASE("an integer product takes widths that no one instruction has") {
  check_product<i8>(sm_90a, {.columns = GENERATE(24, 40, 56)});
}

TEST_CASE("an accumulator is the next product's operand") {
  const auto kernel = [](Scope& s, In<f16, 2> q, In<f16, 2> k, In<f16, 2> v, Out<f32, 2> out) {
    s.grid(1, 128);
    const SharedTile keys{s, "keys", tile_of(k, 32, 16)};
    const SharedTile values{s, "values", tile_of(v, 32, 24)};
    copy(keys, k.at(0, 0));
    copy(values, v.at(0, 0));
    auto scores = accumulator(64, 32);
    auto sum = accumulator(64, 24);
    mma(scores, to_registers(q.at(0, 0), 64, 16), keys.transposed());
    mma(sum, cast<f16>(scores), values);
    copy(out.at(0, 0), sum);
  };
  const Device device = testing::test_device();
  const Tensor q = testing::integers_on(device, DType::f16, {64, 16}, 1);
  const Tensor k = testing::integers_on(device, DType::f16, {32, 16}, 2);
  const Tensor v = testing::integers_on(device, DType::f16, {32, 24}, 3);
  const Tensor out = device.allocate(DType::f32, {64, 24});
  testing::run_on(device, GENERATE(sm_90a, sm_80), kernel, q, k, v, out);

  const auto scores = testing::product_of(testing::values_on(device, q),
                                          testing::values_on(device, k.transposed()), 16);
  CHECK((testing::values_on(device, out) ==
         testing::product_of(scores, testing::values_on(device, v), 32)));
}

TEST_CASE("4-bit weights are dequantised into a register tile that feeds an MMA") {
  // The weights are stored in the order in which threads hold them: one word for each thread.
  const auto kernel = [](Scope& s, In<u32> words, In<bf16, 2> x, Out<f32, 2> out) {
    s.grid(1, 128);
    const auto weights = cast<bf16>(unpack_nibbles<i8>(words(s.thread_index()))) * 0.5;
    std::vector<Value<bf16>> elements;
    elements.reserve(8);
    for (int i = 0; i < 8; ++i) {
      elements.push_back(weights[i]);
    }
    const SharedTile rhs{s, "rhs", tile_of(x, 16, 8)};
    copy(rhs, x.at(0, 0));
    auto sum = accumulator(64, 8);
    mma(sum, RegisterTile<bf16>::from_elements(64, 16, elements), rhs);
    copy(out.at(0, 0), sum);
  };
  std::vector<f64> weights(64 * 16);
  std::vector<u32> words(128);
  for (int i = 0; i < 128 * 8; ++i) {
    const int weight = i * 7 % 15 - 8;
    words[i / 8] |= (static_cast<u32>(weight) & 15U) << (i % 8 * 4);
    weights[fragment_layout(64, 16)(i / 8, i % 8)] = weight * 0.5;
  }
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::bf16, {16, 8}, 1);
  const Tensor out = device.allocate(DType::f32, {64, 8});
  testing::run_on(device, GENERATE(sm_90a, sm_80), kernel, device.upload(words), x, out);
  CHECK((testing::values_on(device, out) ==
         testing::product_of(weights, testing::values_on(device, x), 16)));
}
