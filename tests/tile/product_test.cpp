#include <algorithm>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <functional>
#include <random>
#include <string>
#include <variant>
#include <vector>

import cubist.tile_harness;

using namespace cubist;

namespace {

enum class Place : u8 {
  row_major,
  column_major,
  padded,
  part,  ///< of a larger shared tile, at a staged position
  loaded,
  blocked,
  transposed,
  variable,
  count
};

enum class Use : u8 { dot, dot_with_addend, mma, mma_into_blocked, mma_side_by_side, count };

struct Trial {
  int m;
  int n;
  int k;
  int warps;
  Place a;
  Place b;
  Use use;
};

template <class T>
using Operand = std::variant<SharedTile<T>, RegisterTile<T>>;

template <class T>
Operand<T> placed(Scope& s, const In<T, 2>& x, int rows, int columns, Place place) {
  const int warps = current_team().warps;
  RegisterTile<T> loaded = to_registers(x.at(0, 0), rows, columns);
  const TileSpec<T> spec{rows, columns};
  const auto shared = [&](const SharedTile<T>& tile) {
    copy(tile, loaded);
    return tile;
  };
  switch (place) {
    case Place::row_major:
      return shared({s, "rows", spec});
    case Place::column_major:
      return shared({s, "columns", spec.column_major()});
    case Place::padded:
      return shared({s, "padded", spec.padded()});
    case Place::part:
      return shared(SharedTile<T>{s, "whole", {rows + 8, columns + 16}}
                        .rows(s.block_index() * 8 + 8, rows)
                        .columns(s.block_index() * 16 + 16, columns));
    case Place::blocked:
      return loaded.with_layout(TileLayout::blocked(rows, columns, warps, 4));
    case Place::transposed:
      return loaded.with_layout(TileLayout::fragment(columns, rows, warps).transposed());
    case Place::variable:
      return Var{loaded}.read();
    default:
      return loaded;
  }
}

template <class T, class Sum = AccumulatorOf<T>>
void product(Scope& s, Trial c, In<T, 2> a, In<T, 2> b, In<Sum, 2> addend, Out<Sum, 2> d) {
  s.grid(1, c.warps * warp_size);
  const Operand<T> lhs = placed(s, a, c.m, c.k, c.a);
  const Operand<T> rhs = placed(s, b, c.k, c.n, c.b);
  const RegisterTile<Sum> before = to_registers(addend.at(0, 0), c.m, c.n);
  const auto multiply = [&](const auto& left, const auto& right) -> RegisterTile<Sum> {
    if (c.use == Use::dot) {
      return dot(left, right) + before;
    }
    if (c.use == Use::dot_with_addend) {
      return dot(left, right, before);
    }
    const TileLayout layout = c.use == Use::mma_into_blocked
                                  ? TileLayout::blocked(c.m, c.n, c.warps, 2)
                                  : TileLayout::fragment(c.m, c.n, c.warps, 2 - c.warps % 2);
    Var sum = c.use == Use::mma ? before : before.with_layout(layout);
    mma_wait(mma_async(sum, left, right));
    return sum;
  };
  copy(d.at(0, 0), std::visit(multiply, lhs, rhs));
}

Trial draw_trial(std::mt19937& random) {
  const auto among = [&](const std::vector<int>& all) { return all[random() % all.size()]; };
  const auto place = [&] { return static_cast<Place>(random() % static_cast<u32>(Place::count)); };
  // Half of the cases have extents at which shared operands are read in place.
  const bool is_ragged = random() % 2 == 0;
  const std::vector<int> ragged{1, 2, 5, 8, 16, 24, 33, 48, 64, 70};
  return {.m = among(is_ragged ? ragged : std::vector{16, 32, 64, 64, 128}),
          .n = among(is_ragged ? ragged : std::vector{16, 32, 64, 96}),
          .k = among(is_ragged ? ragged : std::vector{32, 64}),
          .warps = among({1, 2, 3, 4, 4, 4, 6, 8, 8}),
          .a = place(),
          .b = place(),
          .use = static_cast<Use>(random() % static_cast<u32>(Use::count))};
}

}  // namespace

TEMPLATE_TEST_CASE("a product is exact for any extents, team and places of its operands",
                   "[products]", bf16, tf32, f32, e4m3, i8) {
  const Device device = testing::test_device();
  const DType type = dtype_of<TestType>;
  const DType sum_type = dtype_of<AccumulatorOf<TestType>>;
  std::mt19937 random{static_cast<u32>(type)};
  for (int round = 0; round < (device.is_simulator() ? 100 : 6); ++round) {
    const Trial c = draw_trial(random);
    const Target target = round % 3 != 2 ? sm_90a : (type == DType::e4m3 ? sm_89 : sm_80);
    CAPTURE(round, name_of(target), c.m, c.n, c.k, c.warps, c.a, c.b, c.use);
    const Tensor a = testing::integers_on(device, type, {c.m, c.k}, 1);
    const Tensor b = testing::integers_on(device, type, {c.k, c.n}, 2);
    const Tensor addend = testing::integers_on(device, sum_type, {c.m, c.n}, 3);
    const Tensor d = device.allocate(sum_type, {c.m, c.n});
    device.load(expand(target, product<TestType>, c, a, b, addend, d))(a, b, addend, d);

    std::vector<f64> exact =
        testing::product_of(testing::values_on(device, a), testing::values_on(device, b), c.k);
    std::ranges::transform(exact, testing::values_on(device, addend), exact.begin(), std::plus{});
    CHECK((testing::values_on(device, d) == exact));
  }
}

TEST_CASE("f32 operands keep all their bits, or are rounded to the nearest tf32", "[products]") {
  const bool rounds = GENERATE(false, true);
  const int warps = GENERATE(1, 4);
  const auto kernel = [&](Scope& s, In<f32, 2> x, Out<f32, 2> y) {
    s.grid(1, warps * warp_size);
    const SharedTile a{s, "a", tile_of(x, 64, 8)};
    copy(a, x.at(0, 0));
    auto sum = accumulator(64, 8);
    const auto identity = cast<f32>(arange(8) == arange(8).transposed());
    mma(sum, a, identity, {.tf32 = rounds});
    copy(y.at(0, 0), sum);
  };
  const Device device = testing::test_device();
  const f32 number = 1 + 0x1.cp-11F;
  const Tensor x = device.upload(std::vector<f32>(64 * 8, number));
  const Tensor y = device.allocate(DType::f32, {64, 8});
  testing::run_on(device, sm_90a, kernel, x.reshaped({64, 8}), y.view());
  CHECK(testing::values_on(device, y) == std::vector<f64>(64 * 8, rounds ? 1 + 0x1p-10 : number));
}

TEST_CASE("a chain of products shares one buffer, and says how each runs", "[products]") {
  const auto chain = [](Scope& s, int length, In<f16, 2> x, Out<f16, 2> y) {
    s.grid(1, 128);
    const auto step = to_registers(x.at(0, 0), 64, 64);
    RegisterTile<f16> power = step;
    for (int i = 0; i < length; ++i) {
      power = cast<f16>(dot(step, power));
    }
    copy(y.at(0, 0), power);
  };
  const Device device = testing::test_device();
  const auto rotation = [](int places) {
    std::vector<f16> elements(64 * 64);
    for (int row = 0; row < 64; ++row) {
      elements[row * 64 + (row + places) % 64] = f16{1.0F};
    }
    return elements;
  };
  const Tensor x = device.upload(rotation(1));
  const Tensor y = device.allocate(DType::f16, {64, 64});
  const Program program = expand(sm_90a, chain, 17, shape(64, 64), shape(64, 64));
  testing::run(device, program, x.reshaped({64, 64}), y);
  CHECK(testing::values_on(device, y) == testing::values_on(device, device.upload(rotation(18))));

  const Program single = expand(sm_90a, chain, 1, shape(64, 64), shape(64, 64));
  CHECK(program.kernels.front().shared_bytes() == single.kernels.front().shared_bytes());
  CHECK(std::ranges::any_of(single.kernels.front().remarks, [](const auto& remark) {
    return remark.text.ends_with("by wgmma; B goes through scratch memory, as it is in registers");
  }));
}

TEST_CASE("a result is either operand of the next product, also transposed", "[products]") {
  const int side = GENERATE(16, 32, 64);
  const int warps = GENERATE(1, 4, 8);
  CAPTURE(side, warps);
  const auto kernel = [&](Scope& s, In<f16, 2> x, Out<f32, 2> y) {
    s.grid(1, warps * warp_size);
    const auto loaded = to_registers(x.at(0, 0), side, side);
    const auto square = cast<f16>(dot(loaded, loaded));
    const auto with_bias = dot(square, square.transposed(), cast<f32>(loaded.row(0)));
    copy(y.at(0, 0), dot(square.transposed(), square, with_bias));
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f16, {side, side}, 1);
  const Tensor y = device.allocate(DType::f32, {side, side});
  device.load(expand(sm_90a, kernel, x, y))(x, y);

  const std::vector<f64> values = testing::values_on(device, x);
  const std::vector<f64> square = testing::product_of(values, values, side);
  std::vector<f64> exact;
  for (int row = 0; row < side; ++row) {
    for (int column = 0; column < side; ++column) {
      f64& sum = exact.emplace_back(values[column]);
      for (int k = 0; k < side; ++k) {
        sum += square[row * side + k] * square[column * side + k] +
               square[k * side + row] * square[k * side + column];
      }
    }
  }
  CHECK((testing::values_on(device, y) == exact));
}

TEST_CASE("a transposed product is stored in whole vectors", "[products]") {
  const auto kernel = [](Scope& s, In<f16, 2> x, Out<f16, 2> y) {
    s.grid(1, 128);
    const auto loaded = to_registers(x.at(0, 0), 64, 64);
    copy(y.at(0, 0), cast<f16>(dot(loaded, loaded)).transposed());
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f16, {64, 64}, 1);
  const Tensor y = device.allocate(DType::f16, {64, 64});
  const Program program = expand(sm_90a, kernel, x, y);
  testing::run(device, program, x, y);
  const std::vector<f64> values = testing::values_on(device, x);
  CHECK((testing::values_on(device, y.transposed()) == testing::product_of(values, values, 64)));
  CHECK(std::ranges::any_of(program.kernels.front().remarks, [](const auto& remark) {
    return remark.text.find("16-byte stores") != std::string::npos;
  }));
}

TEST_CASE("a wait counts a product that wgmma could not take", "[products]") {
  const auto kernel = [](Scope& s, In<f16, 2> x, Out<f32, 2> y) {
    s.grid(1, 128);
    const SharedTile a{s, "a", tile_of(x, 64, 64)};
    copy(a, x.at(0, 0));
    auto whole = accumulator(64, 64);
    auto top = accumulator(16, 64);
    mma_async(whole, a, a);
    mma_async(top, a.rows(0, 16), a);
    mma_wait(1);
    copy(y.at(0, 0), whole);
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f16, {64, 64}, 1);
  const Tensor y = device.allocate(DType::f32, {64, 64});
  testing::run_on(device, sm_90a, kernel, x, y);
  const std::vector<f64> values = testing::values_on(device, x);
  CHECK((testing::values_on(device, y) == testing::product_of(values, values, 64)));
}
