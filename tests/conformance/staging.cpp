#include <catch2/catch_test_macros.hpp>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

void add_one(Scope& s, InOut<f32> x) {
  s.grid(1, 32);
  x(s.lane()) += 1;
}

void sum_rows(Scope& s, In<i32, 2> x, Out<i32> sums) {
  s.grid(x.extent(0), 1);
  Var total = 0;
  for (const auto column : s.range(x.extent(1))) {
    total += x(s.block_index(), column);
  }
  sums(s.block_index()) = total;
}

}  // namespace

TEST_CASE("a lazy guard loads nothing where its first part decides") {
  const auto kernel = [](Scope& s, In<i32> a, Out<i32> starts) {
    s.grid(1, 6);
    const auto i = cast<u32>(s.thread_index());
    starts(i) = cast<i32>(s.or_else(i == 0, [&] { return a(i - 1) != a(i); }));
  };
  const Tensor starts = blank(DType::i32, {6});
  build({}, kernel)(device().upload(std::vector{4, 4, 5, 6, 6, 6}), starts);
  CHECK(device().download<i32>(starts) == std::vector{1, 0, 1, 1, 0, 0});
}

TEST_CASE("a load is a snapshot, and is not repeated after a store") {
  const auto kernel = [](Scope& s, InOut<i32> a, Out<i32> b) {
    s.grid(1, 1);
    const auto t = max(a(0), 1);
    const auto element = a(0);
    a(0) = 2 * t;
    b(0) = t / 2;
    b(1) = element;
    b(2) = a(0);
  };
  const Tensor a = device().upload(std::vector{4});
  const Tensor b = blank(DType::i32, {3});
  build({}, kernel)(a, b);
  CHECK(device().download<i32>(a) == std::vector{8});
  CHECK(device().download<i32>(b) == std::vector{2, 4, 8});
}

TEST_CASE("a variable that is copied, swapped or moved by a vector keeps its own contents") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    Var a = 1;
    const Var b = a;
    const Value snapshot = a;
    a = 2;
    const Var d = a;
    t.expect(b, 1);
    t.expect(snapshot, 1);
    t.expect(d, 2);

    Var left = s.lane();
    Var right = -s.lane();
    for ([[maybe_unused]] const auto trip : s.range(s.lane())) {
      std::swap(left, right);
    }
    t.expect(left, [](int i) { return i % 2 == 0 ? i : -i; });
    t.expect(right, [](int i) { return i % 2 == 0 ? -i : i; });

    std::vector<Var<i32>> grown;
    for (int n = 0; n < 9; ++n) {
      grown.emplace_back(n);
      s.if_(s.lane() < 4, [&] { grown.front() += 10; });
    }
    grown.erase(grown.begin() + 1);
    t.expect(grown[0], [](int i) { return i < 4 ? 90 : 0; });
    t.expect(grown[1], 2);
    t.expect(grown[7], 8);
  });
}

TEST_CASE("a value can be rebound in its own block, and every compound assignment works") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const auto work = [](auto&& place) {
      place() += 100;
      place() -= 3;
      place() *= 7;
      place() /= 2;
      place() %= 101;
      place() <<= 3;
      place() |= 5;
      place() ^= 0x33;
      place() &= 0x1FB;
      place() >>= 1;
    };
    const auto expected = [&](int i) {
      work([&]() -> int& { return i; });
      return i;
    };
    Value value = s.lane();
    Var variable = s.lane();
    const auto array = s.local<i32>("array", 1);
    array(0) = s.lane();
    work([&]() -> auto& { return value; });
    work([&]() -> auto& { return variable; });
    work([&] { return array(0); });
    t.expect(value, expected);
    t.expect(variable, expected);
    t.expect(array(0), expected);
  });
}

TEST_CASE("handles and their containers change freely in the block that made them") {
  const auto kernel = [](Scope& s, In<i32> x, Out<i32> y) {
    s.grid(1, 1);
    auto start = x.pointer(0);
    for ([[maybe_unused]] const auto trip : s.range(2).unrolled()) {
      start = start + 1;
    }
    for (const auto k : s.range(y.extent(0))) {
      auto pointer = start;
      In<i32> rest = x;
      Size left = x.extent(0);
      std::vector<Value<i32>> seen;
      std::optional<Value<i32>> last;
      for (int step = 0; step < 3; ++step) {
        pointer = pointer + k;
        left = left - 1;
        rest = rest.slice(0, 1, left);
        seen.push_back(pointer.load());
        last = seen.back();
      }
      seen = std::vector{seen[0] + *last};
      s.if_(k >= 0, [&] {
        const auto scratch = s.workspace<i32>("scratch", left);
        scratch(0) = seen[0] + 100 * rest(0);
        y(k) = scratch(0) + 1000 * left;
      });
    }
  };
  const Tensor y = blank(DType::i32, {3});
  build({}, kernel)(counting({16}), y);
  check_elements(y, [](int k) { return (3 + k) + (3 + 3 * k) + 400 + 13'000; });
}

TEST_CASE("an atomic that is used twice happens once") {
  const auto kernel = [](Scope& s, InOut<i32> counter, Out<i32> slots) {
    s.grid(2, 32);
    const auto p = atomic_add(counter.pointer(0), 1);
    s.if_(p < slots.extent(0), [&] { slots(p) = p; });
  };
  const Tensor counter = zeros(DType::i32, {1});
  const Tensor slots = blank(DType::i32, {50});
  build({}, kernel)(counter, slots);
  CHECK(device().download<i32>(counter) == std::vector{64});
  check_elements(slots, [](int i) { return i; });
}

TEST_CASE("a variable with a constant initialiser still varies") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    Var distance = Value{256} / 2;
    Var trips = 0;
    s.while_([&] { return distance > 0; },
             [&] {
               distance /= 2;
               trips += 1;
             });
    t.expect(trips, 8);
  });
}

TEST_CASE("the folder and the device agree") {
  Sheet::run({}, {}, [](Scope&, Sheet& t) {
    for (const auto& [a, b] :
         {std::pair{Value{-5}, Value{3}}, std::pair{t.input<i32>({-5}), t.input<i32>({3})}}) {
      t.expect(a % b, -2);
      t.expect(a / b, -1);
      t.expect(a / (b - 3), 0);
      t.expect(a >> (b * 20), -1);
      t.expect(cast<u8>(cast<f32>(a)), 0);
    }
  });
}

TEST_CASE("float literals come back with the same bits") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const auto round_trip = [&]<class T, class Bits>(T literal, Bits bits) {
      // Only a staged select keeps the literal a float all the way to the device.
      const auto kept = select(s.lane() < 16, literal, t.input<T>({literal}));
      t.expect(bit_cast<Bits>(kept), bits);
    };
    round_trip(1e-40F, 0x000116C2U);
    round_trip(-0.0F, 0x80000000U);
    round_trip(infinity, 0x7F800000U);
    round_trip(-infinity, 0xFF800000U);
    round_trip(from_bits<f32>(0x7FC12345), 0x7FC12345U);
    round_trip(std::numeric_limits<f32>::max(), 0x7F7FFFFFU);
    round_trip(std::numeric_limits<f64>::denorm_min(), u64{1});
    round_trip(0.1, u64{0x3FB999999999999A});
    round_trip(f16{-0.0}, u16{0x8000});
  });
}

TEST_CASE("a kernel's cache key does not depend on what was expanded before it") {
  const testing::ScratchFolder folder;
  const testing::ScopedVariable cache("CUBIST_CACHE_DIR", folder.path().c_str());
  const auto is_cached = [](const auto& kernel) {
    return compile_to_cubin(expand(sm_80, kernel)).from_cache;
  };
  CHECK_FALSE(is_cached(add_one));
  CHECK_FALSE(is_cached(sum_rows));
  CHECK(is_cached(sum_rows));
  CHECK(is_cached(add_one));

  const auto filling = [](int number) {
    return [number](Scope& s, Out<i32> x) {
      s.grid(1, 1);
      x(0) = number;
    };
  };
  CHECK_FALSE(is_cached(filling(128)));
  CHECK_FALSE(is_cached(filling(256)));
  CHECK(is_cached(filling(128)));
}
