#include <array>
#include <catch2/catch_test_macros.hpp>
#include <optional>
#include <tuple>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

struct Best {
  Value<f32> score;
  Value<i64> where;
  static constexpr auto fields = field_list(&Best::score, &Best::where);
};

Best better(const Best& a, const Best& b) {
  return select((a.score > b.score) | ((a.score == b.score) & (a.where < b.where)), a, b);
}

/// Every kind of field.
struct Cursor {
  int step;
  Size limit;
  Best best;
  Line<i16, 2> pair;
  std::optional<Value<i32>> present;
  std::optional<Value<i32>> absent;
  std::vector<Value<u8>> bytes;
  static constexpr auto fields =
      field_list(&Cursor::step, &Cursor::limit, &Cursor::best, &Cursor::pair, &Cursor::present,
                 &Cursor::absent, &Cursor::bytes);
};

struct Affine {
  Value<i32> scale;
  std::optional<In<i32>> bias;
  static constexpr auto fields = field_list(&Affine::scale, &Affine::bias);
};

struct Layer {
  In<i32> x;
  Affine affine;
  bool negates;
  static constexpr auto fields = field_list(&Layer::x, &Layer::affine, &Layer::negates);
};

void apply_layer(Scope& s, const Layer& layer, Out<i32> y) {
  s.grid(1, 8);
  const auto i = s.thread_index();
  Value result = layer.x(i) * layer.affine.scale;
  if (layer.affine.bias) {
    result += (*layer.affine.bias)(i);
  }
  y(i) = layer.negates ? -result : result;
}

int score_at(int position) {
  return position * 37 % 101 / 2;
}

int best_position(int first, int stop, int step) {
  int best = first;
  for (int position = first; position < stop; position += step) {
    best = score_at(position) > score_at(best) ? position : best;
  }
  return best;
}

}  // namespace

TEST_CASE("a struct is carried round a loop, shuffled, reduced and scanned") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const auto at = [](const Value<i32>& position) {
      return Best{cast<f32>(position * 37 % 101 / 2), cast<i64>(position)};
    };
    Var best = Best{-infinity, -1};
    for (const auto position : s.range(s.lane(), 200, 32)) {
      best = better(best.read(), at(position));
    }
    t.expect(best.read().where, [](int i) { return best_position(i, 200, 32); });
    t.expect(shuffle_xor(best, 5).score,
             [](int i) { return score_at(best_position(i ^ 5, 200, 32)); });
    t.expect(warp_reduce(best, better).where, best_position(0, 200, 1));
    t.expect(warp_inclusive_scan(at(s.lane()), better).where,
             [](int i) { return best_position(0, i + 1, 1); });
  });
}

TEST_CASE("a struct, a tuple or an array is the result of an if_") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const auto x = s.lane();
    const Best chosen = s.if_(
        x < 7, [&] { return Best{1.5, cast<i64>(x)}; }, [&] { return Best{cast<f32>(x), 0}; });
    t.expect(chosen.score, [](int i) { return i < 7 ? 1.5 : i; });
    t.expect(chosen.where, [](int i) { return i < 7 ? i : 0; });

    const auto [low, high] = s.if_(
        x < 31 - x, [&] { return std::tuple{x, 31 - x}; }, [&] { return std::tuple{31 - x, x}; });
    t.expect(high - low, [](int i) { return i < 16 ? 31 - 2 * i : 2 * i - 31; });

    const auto both =
        s.if_(x < 3, [&] { return std::array{x, -x}; }, [&] { return std::array{x + 1, x + 2}; });
    t.expect(both[1], [](int i) { return i < 3 ? -i : i + 2; });
  });
}

TEST_CASE("a variable keeps a struct's host fields on the host, and varies the staged ones") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    Var cursor = Cursor{.step = 3,
                        .limit = s.sm_count(),
                        .best = {0, 0},
                        .pair = {1, 2},
                        .present = Value{10},
                        .bytes = {Value<u8>{1}, Value<u8>{2}}};
    for (const auto k : s.range(s.lane())) {
      Cursor next = cursor.read();
      next.best.where += next.step;
      next.pair = next.pair + 1;
      *next.present += k;
      next.bytes[1] *= 2;
      cursor = next;
    }
    const Cursor last = cursor.read();
    CHECK(last.step == 3);
    CHECK_FALSE(last.absent.has_value());
    t.expect(last.best.where, [](int i) { return 3 * i; });
    t.expect(last.pair, [](int i, int n) { return i + n + 1; });
    t.expect(*last.present, [](int i) { return 10 + i * (i - 1) / 2; });
    t.expect(last.bytes[1], [](int i) { return u64{2} << i; });
  });
}

TEST_CASE("a struct is a kernel's argument, and its optional parts are settled at expansion") {
  const Tensor x = counting({8});
  const Tensor bias = counting({16});
  const Tensor y = blank(DType::i32, {8});

  build({}, apply_layer, shape(8), scalar("scale"), shape(8), false)(x, 10, bias.slice(0, 8, 8), y);
  check_elements(y, [](int i) { return 10 * (i + 1) + i + 9; });

  build({}, apply_layer, std::nullopt, true)(x, 7, y);
  check_elements(y, [](int i) { return -7 * (i + 1); });
}
