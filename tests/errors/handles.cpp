// Handles, and containers of them, that change in a staged block which did not make them.
#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

import cubist.refusals;
import cubist.untyped;

using namespace cubist;
using namespace cubist::refusals;

namespace {

using Matrix = InOut<f32, 2>;

struct Best {
  Value<i32> score;
  static constexpr auto fields = field_list(&Best::score);
};

/// `make(s, x)` gives a handle, which is assigned to in a loop and in a branch.
template <class Make>
void check_rebinding(const Make& make) {
  using Handle = decltype(make(std::declval<Scope&>(), std::declval<Matrix>()));
  STATIC_CHECK_FALSE(std::is_assignable_v<Handle, Handle>);

  std::string block;
  const auto in_a_loop = [&](Scope& s, Matrix x) {
    Handle handle = make(s, x);
    Handle other = handle;
    handle = other;
    block = next_line();
    for ([[maybe_unused]] const auto k : s.range(s.lane())) {
      Handle inner = handle;
      inner = other;
      blame_next_line();
      handle = inner;
    }
  };
  const Refusal refused = refusal(in_a_loop);
  refused.says({"from outside the staged block at " + block, "only rename it", "a Var"});

  const auto in_a_branch = [&](Scope& s, Matrix x) {
    Handle handle = make(s, x);
    Handle other = handle;
    blame_next_line();
    s.if_(s.lane() == 0, [&] { std::swap(handle, other); });
  };
  refusal(in_a_branch).says({"from outside the staged block"});
}

/// `change(container, element)` runs in a loop, on a container from outside it.
template <class Container, class Change>
Refusal changing(const Container& initial, const Change& change) {
  const auto kernel = [&](Scope& s, Matrix) {
    Container container = initial;
    for (const auto k : s.range(s.lane())) {
      blame_next_line();
      change(at_expansion(container), k + 1);
    }
  };
  return refusal(kernel);
}

}  // namespace

TEST_CASE("sizes and conditions change only in the block that made them") {
  check_rebinding([](Scope&, Matrix x) { return x.extent(0); });
  check_rebinding([](Scope& s, Matrix) { return s.sm_count() > 4; });
  check_rebinding([](Scope& s, Matrix) { return FastDivisor{s.sm_count()}; });
}

TEST_CASE("pointers and views change only in the block that made them") {
  check_rebinding([](Scope&, Matrix x) { return x.pointer(0, 0); });
  check_rebinding([](Scope&, Matrix x) { return x.pointer(0, 0).plus_bytes(4); });
  check_rebinding([](Scope&, Matrix x) { return x.select(0, 1); });
  check_rebinding([](Scope&, Matrix x) { return x.at(0, 0); });
  check_rebinding([](Scope& s, Matrix) { return UntypedTensor::shared(s, "t", DType::u8, {4}); });
  check_rebinding([](Scope& s, Matrix) { return UntypedLine{s.lane()}; });
}

TEST_CASE("barriers, maps, tiles and slots change only in the block that made them") {
  check_rebinding([](Scope& s, Matrix) { return s.mbarrier("one", 1); });
  check_rebinding([](Scope& s, Matrix) { return s.mbarriers("two", 2, 1); });
  check_rebinding([](Scope& s, Matrix) { return s.named_barrier(64); });
  check_rebinding([](Scope& s, Matrix) { return s.named_barriers(2, 64); });
  check_rebinding([](Scope&, Matrix x) { return TensorMap{x, {8, 32}}; });
  check_rebinding([](Scope& s, Matrix) { return SharedTile<f32>{s, "tile", {8, 32}}; });
  check_rebinding([](Scope& s, Matrix) { return Ring{s, 2, TileSpec<f32>{8, 32}}; });
  check_rebinding([](Scope& s, Matrix x) {
    const Ring ring{s, 2, TileSpec<f32>{8, 32}};
    ring.load(x.at(0, 0));
    return ring.acquire();
  });
}

TEST_CASE("a container from outside a staged block keeps its elements") {
  using Values = std::vector<Value<i32>>;
  const Values one{Value{1}};
  const auto replaced = "is replaced, resized or cleared";
  changing(one, [](Values& all, const auto& k) { all = Values{k}; }).says({replaced, "Vars"});
  changing(one, [](Values& all, const auto&) { all.clear(); }).says({replaced});
  changing(one, [](Values& all, const auto& k) { Values{k}.swap(all); }).says({replaced});
  changing(std::optional<Size>{4}, [](auto& size, const auto&) { size.reset(); }).says({replaced});
  changing(std::optional<Size>{4}, [](auto& size, const auto&) {
    size.emplace(5);
  }).says({replaced});

  const auto assigned = "only rename it";
  changing(std::array<Size, 2>{1, 2}, [](auto& all, const auto&) { all.fill(3); }).says({assigned});
  changing(std::tuple<int, Size>{1, 2}, [](auto& both, const auto&) {
    both = {3, 4};
  }).says({assigned});
}

TEST_CASE("a container from outside a staged block gains no elements") {
  const auto gained = "is put into a container from outside the staged block";
  changing(std::vector<Value<i32>>{}, [](auto& all, const auto& k) {
    all.push_back(k);
  }).says({gained, "declare a Var"});
  changing(std::optional<Value<i32>>{}, [](auto& last, const auto& k) { last = k; }).says({gained});
  changing(std::map<int, Size>{}, [](auto& all, const auto&) { all.emplace(0, 4); }).says({gained});

  const auto in_a_branch = [](Scope& s, Matrix x) {
    std::optional<InOut<f32>> row;
    blame_next_line();
    s.if_(s.lane() == 0, [&] { at_expansion(row) = x.select(0, 1); });
    row.value_or(x.select(0, 0))(0) = 1;
  };
  refusal(in_a_branch).says({gained});
}

TEST_CASE("vectors of handles are swapped only in the block that made them") {
  const auto exchange = [](auto make) {
    return refusal([&](Scope& s, Matrix x) {
      auto front = make(x);
      auto back = make(x);
      swap(front, back);
      blame_next_line();
      s.if_(s.lane() == 0, [&] { swap(front, back); });
    });
  };
  exchange([](Matrix x) { return std::vector{x}; }).says({"only rename it"});
  exchange([](Matrix) { return std::vector{Value{1}}; }).says({"only rename it"});
  exchange([](Matrix) { return std::vector<Var<i32>>(1, 0); }).says({"swap their elements"});

  const std::vector<std::vector<Value<i32>>> rows{{Value{1}}, {Value{2}}};
  changing(rows, [](auto& all, const auto&) {
    std::ranges::rotate(all, all.begin() + 1);
  }).says({"only rename it"});
}

TEST_CASE("a static table of sizes may be first used in a staged block") {
  const auto width = [](int level) {
    static const std::vector<Size> widths{4, 5};
    return widths.at(level);
  };
  CHECK_NOTHROW(expand(sm_90a, [&](Scope& s, Out<i32> y) {
    s.grid(1, 32);
    s.if_(s.lane() == 0, [&] { y(0) = width(1); });
  }));
}

TEST_CASE("an assignment that would store nothing does not compile") {
  const auto assignable = []<class Place, class Source>(Place&& /*place*/, Source&& /*source*/) {
    return std::is_assignable_v<Place, Source>;
  };
  expand(sm_90a, [&](Scope& s, Out<i32> y) {
    s.grid(1, 32);
    const Var<std::array<Value<i32>, 2>> pair = std::array{s.lane(), s.lane()};
    const UntypedLine line = s.lane();
    CHECK(assignable(y(0), s.lane()));
    CHECK_FALSE(assignable(y(0), y(1)));
    CHECK_FALSE(assignable(pair.read(), pair.read()));
    CHECK_FALSE(assignable(pair.read()[0], s.lane()));
    CHECK_FALSE(assignable(line.values<i32>()[0], s.lane()));

    const Best best{s.lane()};
    const auto give = [&] { return Best{s.lane()}; };
    const auto first = [](const Best& a, const Best& /*b*/) { return a; };
    CHECK_FALSE(assignable(select(s.lane() > 0, best, best), best));
    CHECK_FALSE(assignable(s.if_(s.lane() > 0, give, give), best));
    CHECK_FALSE(assignable(s.switch_(s.lane(), case_(0, give), case_(1, give), give), best));
    CHECK_FALSE(assignable(shuffle(best, 0), best));
    CHECK_FALSE(assignable(warp_reduce(best, first), best));
    CHECK_FALSE(assignable(warp_exclusive_scan(best, best, first), best));
  });
}
