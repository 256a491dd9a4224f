// Correct code that looks like the mistakes of refused.cpp. It must compile as it stands.
// expected-no-diagnostics
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

import cubist;
import staging_check.helpers;

using namespace cubist;

namespace accepted {

using X = const In<i32>&;
using Y = const InOut<i32>&;

struct Moments {
  Var<i32> sum = 0;
  Var<i32> squares = 0;
};

struct Running {
  int width = 4;
  Var<i32> total = 0;
  std::vector<Var<i32>> parts;

  void add(const Value<i32>& value) { total += value * width; }
  void add_elsewhere(const Value<i32>& value);
  int columns() { return width; }
};

void add_elsewhere(Scope& s, Var<i32>& total, Running& running, std::vector<Var<i32>>& all);

void device_variables(Scope& s, X x, Y y) {
  Var<i32> a = 0;
  Var<i32> b = 0;
  Moments moments;
  Moments other;
  Running running;
  std::array<Var<i32>, 2> front{0, 0};
  std::array<Var<i32>, 2> back{0, 0};
  std::vector<Var<i32>> all(2, 0);
  std::vector<Var<i32>> saved(2, 0);
  std::optional<Var<i32>> maybe{0};
  std::map<int, Var<i32>> keyed{{0, a}};
  const auto owned = std::make_unique<Var<i32>>(0);
  auto local = s.local<i32>("local", 4);
  for (const auto k : s.range(x(0))) {
    a = b + k;
    y(k) += a;
    local(0) = k;
    std::swap(a, b);
    std::tie(a, b) = std::pair{b.read(), a.read()};
    moments.sum += k;
    moments = other;
    std::swap(moments, other);
    running.add(running.columns());
    running.add_elsewhere(k);
    running.parts.at(0) = k;
    std::swap(front, back);
    front.swap(back);
    front.fill(a);
    saved = all;
    all.back() = k;
    std::ranges::fill(all, k);
    std::ranges::copy(front, all.begin());
    std::rotate(all.begin(), all.begin() + 1, all.end());
    for (auto& each : all) {
      each += 1;
    }
    *maybe += k;
    maybe = k;
    keyed.at(0) += k;
    *owned += k;
    add_elsewhere(s, a, running, all);
  }
  helpers::count_trips(s, x(0), a);
}

void bump(int& number) {
  ++number;
}

int doubled(int number) {
  return number *= 2;
}

int only_reads(std::vector<int>& numbers) {
  return numbers.front();
}

int factorial(int n) {
  return n > 1 ? n * factorial(n - 1) : 1;
}

struct Context {
  const int& limit;
  int& count;
  int own = 0;
};

void declared_inside(Scope& s, X x, Y y) {
  int limit = 4;
  std::vector<int> numbers{1, 2};
  std::map<int, int> table{{0, 1}};
  std::optional<int> maybe = 1;
  const auto sum_to = [](int last) {
    int sum = 0;
    while (last > 0) {
      sum += last--;
    }
    return sum;
  };
  const auto advance = [](int& place) { place += 2; };
  for (const auto k : s.range(x(0))) {
    int n = limit;
    for (int i = 0; i < limit; ++i) {
      bump(n);
      advance(n);
    }
    std::invoke(advance, n);
    [&] { ++n; }();
    [limit]() mutable { return ++limit; }();
    Context context{.limit = limit, .count = n};
    context.own = ++context.count;
    std::vector<int> copy = numbers;
    copy[0] = 1;
    copy.push_back(n);
    std::ranges::sort(copy);
    std::ranges::copy(numbers, copy.begin());
    std::copy(numbers.begin(), numbers.end(), std::back_inserter(copy));
    std::ranges::transform(numbers, copy.begin(), doubled);
    for (int each : numbers) {
      n += ++each;
    }
    for (auto [key, value] : table) {
      n += ++value + key;
    }
    for (const int each : numbers | std::views::reverse | std::views::transform(doubled)) {
      n += each;
    }
    for (const int each : std::views::transform(std::views::reverse(numbers), doubled)) {
      n += each;
    }
    auto next = numbers.begin();
    std::advance(next, 1);
    const int* cursor = numbers.data();
    std::span<int> rest{numbers};
    rest = rest.subspan(1);
    const auto shared = std::make_shared<int>(limit);
    *shared += *next++ + *cursor++;
    std::vector<Value<i32>> values;
    values.emplace_back(limit);
    values.push_back(k);
    std::string name = "row";
    name += std::to_string(limit);
    n += doubled(limit) + sum_to(limit) + factorial(limit) + only_reads(numbers);
    n += numbers[0] + table[0] + maybe.value() + std::max(limit, n);
    y(k) = n + std::accumulate(numbers.begin(), numbers.end(), 0);
    std::cout << name;
    std::fprintf(stderr, "%d", n);
  }
  ++limit;
}

template <class Body>
void repeat(int count, const Body& body) {
  for (int i = 0; i < count; ++i) {
    body();
  }
}

Range<> four_times(Scope& s) {
  return s.range(4).unrolled();
}

void repeated_on_the_host(Scope& s, const Ring<f32>& ring, Y y) {
  int n = 0;
  for (const auto k : s.range(4).unrolled()) {
    y(k) = n++;
  }
  const auto named = s.range(4).unrolled(true).map([](const auto& k) { return k * 2; });
  for (const auto k : named) {
    y(k) = n++;
  }
  for (const auto k : four_times(s)) {
    y(k) = n++;
  }
  repeat(2, [&] { ++n; });
  y.store({0}, Line<i32, 4>::generate([&](int) { return Value<i32>{n++}; }));
  s.kernel("second", [&] { ++n; });
  ring.fill([&](SlotLoads&, const auto&) { ++n; });
  s.if_(y(n++) > 0, [&] {
    if constexpr (sizeof(n) == 1) {
      ++n;
    }
  });
}

// NOLINTBEGIN(modernize-loop-convert)
void iterator_loops(Scope& s, Y y) {
  int n = 0;
  Var<i32> total = 0;
  const auto staged = s.range(4);
  for (auto it = staged.begin(); it != staged.end(); ++it) {
    s.if_(total > 4, [&] { s.break_(); });
    total += *it;
  }
  const auto unrolled = staged.unrolled();
  for (auto it = unrolled.begin(); it != unrolled.end(); ++it) {
    y(*it) = n++;
  }
}
// NOLINTEND(modernize-loop-convert)

struct Ticket {
  Ticket(int& first, int& next) : number(first + next++) {}
  int number;
};

void through_the_standard_library(Scope& s, X x, Y y) {
  int limit = 4;
  std::tuple numbers{1, 2};
  std::tuple<Var<i32>, Var<i32>> sums{0, 0};
  const auto add_one = [](auto&... each) { ((each += 1), ...); };
  s.if_(x(0) > 0, [&] { y(0) = std::rand(); });
  for (const auto k : s.range(x(0))) {
    auto copy = numbers;
    std::apply(add_one, copy);
    std::apply(add_one, sums);
    y(k) = std::apply([](int& first, int second) { return first + ++second; }, numbers);
    int n = 0;
    std::vector<Ticket> tickets;
    tickets.emplace_back(limit, n);
    y(k) += std::make_unique<Ticket>(limit, n)->number;
    std::vector<int*> pointers;
    pointers.push_back(&limit);
    pointers.push_back(&n);
    *pointers[1] += *pointers[0];
  }
}

void counters_declared_first(Scope& s, X x, Y y) {
  int i;
  int j;
  for (j = 0; j < 3; ++j) {
    y(j) = 0;
  }
  for (const auto k : s.range(x(0))) {
    for (j = 0; j < 3; ++j) {
      s.if_(k > j, [&] {
        for (i = j; i < 3; ++i) {
          y(k) += i;
        }
      });
    }
    for (i = 0, j = 3; i < j; ++i, --j) {
      y(k) += i * j;
    }
  }
}

void loop_elsewhere(Scope& s, const std::function<void()>& body);

void jumps(Scope& s, X x) {
  const auto stop = [&] { s.break_(); };
  s.loop([&] {
    for (int j = 0; j < 4; ++j) {
      for (const auto k : s.range(x(j))) {
        s.if_(k > j, [&] { s.continue_(); });
      }
      s.while_([&] { return x(j) > 0; }, stop);
      loop_elsewhere(s, stop);
    }
    do {
      s.if_(x(0) > 0, stop);
    } while (false);
  });
}

void handed_to_the_next_role(Scope& s) {
  std::optional<SharedTile<f32>> tile;
  roles(s, producer([&] { tile = SharedTile<f32>{s, "tile", {8, 32}}; }), consumers(1, [] {}));
}

void marked(Scope& s, X x, bool skip) {
  int expansions = 0;
  std::vector<int> log;
  for ([[maybe_unused]] const auto k : s.range(x(0))) {
    at_expansion(expansions) += 1;
    bump(at_expansion(expansions));
    at_expansion(log).push_back(1);
    at_expansion(log[0]) = at_expansion(std::rand)();
    for (int j = 0; j < 4; ++j) {
      s.if_(x(j) > 0, [&] { at_expansion(s).break_(); });
    }
  }
  s.if_(x(0) > 0, [&] {
    if (skip) {
      return leave_lambda();
    }
  });
}

template <class Body>
decltype(auto) forward_to(Scope& s, const Body& body) {
  const auto arm = [&] { return body(); };
  return s.if_(s.lane() == 0, arm, arm);
}

void returns(Scope& s, X x, Y y, bool skip) {
  const auto c = x(0) > 0;
  const auto store = [&] {
    if (skip) {
      return;
    }
    y(0) = 1;
  };
  y(0) = s.if_(c, [&] { return x(1); }, [] { return 0; });
  y(1) = s.switch_(x(0), case_(0, [] { return 1; }), [] { return 2; });
  s.while_([&] { return s.and_then(c, [&] { return x(1) > 0; }); }, [&] { store(); });
  s.loop([&] { s.if_(c, [&] { return s.break_(); }); });
  s.if_(c, [&] {
    if (skip) {
      s.return_();
      return;
    }
    y(0) = 2;
  });
  forward_to(s, store);
  roles(s, producer(store));
}

}  // namespace accepted
