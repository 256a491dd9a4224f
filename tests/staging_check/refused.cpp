// Each mistake here must give its one error, and nothing else may give any.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

import cubist;
import staging_check.helpers;

using namespace cubist;

using X = const In<i32>&;
using Y = const InOut<i32>&;

// ---- The messages, whole ----

// clang-format off
#line 100
void offset_in_a_loop(Scope& s, X x, Y y) {
  int offset = 0;                       // expected-note {{'offset' is declared here}}
  for (const auto k : s.range(x(3))) {  // expected-note {{the staged block is here}}
    y(k) = x(offset);
    offset += 2;  // expected-error {{host variable 'offset' from outside the staged loop at line 102 is changed here once, at expansion, however often the loop runs; use a Var or declare it inside, or write at_expansion(offset) if that is meant}}
  }
}

#line 200
void return_as_a_guard(Scope& s, X x, Y y) {
  s.if_(x(1) > 0, [&] { return; });  // expected-error {{this return leaves only the lambda of the staged branch at line 201, and the kernel goes on; use s.return_() to end the thread or s.break_() to leave a loop, or write 'return leave_lambda();' if that is meant}}
  y(0) = 1;
}

#line 300
void break_in_a_host_loop(Scope& s, X x) {
  for (const auto k : s.range(x(3))) {
    for (int j = 0; j < 4; ++j) {  // expected-note {{the C++ loop is here}}
      s.if_(j > k, [&] { s.break_(); });  // expected-error {{s.break_() cannot act on the C++ loop at line 302, only on a staged loop around it; make the C++ loop an s.range(n) or skip its work with a Var flag, or write at_expansion(s).break_() if the staged loop is meant}}
    }
  }
}

#line 400
void random_numbers(Scope& s, Y y) {
  for (const auto k : s.range(4)) {
    y(k) = std::rand();  // expected-error {{'rand' is called on the host, at expansion, and not for each trip of the staged loop at line 401; pass its results to the kernel in a tensor, or write at_expansion(rand)(...) if that is meant}}
  }
}

// ---- Every kind of block ----

void control_flow(Scope& s, X x) {
  const auto c = x(0) > 0;
  int n = 0;
  bool found = false;
  s.if_(c, [&] { found = true; });                     // expected-error {{'found' from outside the staged branch}}
  s.if_(c, [] {}, [&] { ++n; });                       // expected-error {{'n' from outside the staged branch}}
  s.while_([&] { return x(n++) > 0; }, [] {});         // expected-error {{'n' from outside the staged loop}}
  s.while_([&] { return c; }, [&] { --n; });           // expected-error {{'n' from outside the staged loop}}
  s.loop([&] { n = 1; });                              // expected-error {{'n' from outside the staged loop}}
  s.switch_(x(0), case_(0, [&] { n = 2; }));           // expected-error {{'n' from outside the staged branch}}
  s.switch_(x(0), case_(0, [] {}), [&] { n = 3; });    // expected-error {{'n' from outside the staged branch}}
  s.and_then(c, [&] { return x(++n) > 0; });           // expected-error {{'n' from outside the staged branch}}
  s.or_else(c, [&] { return x(++n) > 0; });            // expected-error {{'n' from outside the staged branch}}
}

void loops(Scope& s, const TileSchedule& schedule, const Range<>& given, bool unrolls) {
  int n = 0;
  for (const auto k : s.range(4).unroll(4)) ++n;           // expected-error {{'n'}}
  for (const auto k : s.range(4).unrolled(false)) ++n;     // expected-error {{'n'}}
  for (const auto k : s.range(4).unrolled(unrolls)) ++n;   // expected-error {{'n'}}
  for (const auto k : persistent_range(s, 4)) ++n;         // expected-error {{'n'}}
  for (const auto [batch, row, column, layer] : schedule.tiles()) ++n;  // expected-error {{'n'}}
  for (int m = 0; const auto k : given) ++m;               // expected-error {{'m'}}
  for (const auto i : s.range(4)) {
    int inner = 0;
    for (const auto j : s.range(4).unrolled()) ++n;        // expected-error {{'n'}}
    s.if_(i > 0, [&] { ++inner; });                        // expected-error {{'inner'}}
  }
}

void iterator_loops(Scope& s, Y y) {
  int n = 0;
  const auto range = s.range(4);
  for (auto it = range.begin(); it != range.end(); ++it) y(*it) = n++;  // expected-error {{'n' from outside the staged loop}}
  for (auto it = range.begin(); it != range.end(); ++it, ++n) y(*it) = n;  // expected-error {{'n'}}
  auto next = range.begin();
  while (next != range.end()) {
    y(*next) = n++;  // expected-error {{'n'}}
    ++next;
  }
}

void tile_level(Scope& s, const Ring<f32>& ring, const RegisterTile<f32>& tile) {
  int n = 0;
  roles(s, producer([&] { n = 1; }),                       // expected-error {{'n' from outside the staged role}}
        consumers(2, [&](auto team) { n = 2; }));          // expected-error {{'n' from outside the staged role}}
  roles(s, Role{RoleShape{}, [&] { n = 3; }});             // expected-error {{'n' from outside the staged role}}
  ring.consume(4, [&](const auto& slot) { n ^= 1; });      // expected-error {{'n' from outside the staged loop}}
  in_leader([&] { ++n; });                                 // expected-error {{'n' from outside the staged branch}}
  ring.fill([&](SlotLoads& loads, const auto&) {
    loads.load(16, [&](const MBarrier&) { ++n; });         // expected-error {{'n' from outside the staged branch}}
  });
  tile.for_each([&](const Value<f32>&) { ++n; });          // expected-error {{'n' from outside the staged element function}}
}

// ---- Every way to change ----

struct Position {
  int row = 0;
  Var<i32> column = 0;

  void next_row() { ++row; }  // expected-error {{'position'}}
};

struct Counter {
  int count;
  void advance();
};

void unseen(int& number);
void unseen(int* number);
int global = 0;

void scalars_and_members(Scope& s, X x, int& parameter, int* out) {
  int n = 0, m = 0, table[2]{};
  int& alias = n;
  const int* cursor = table;
  Position position, other;
  Counter counter{};
  auto [first, second] = std::pair{1, 2};
  Var<i32> a = 0, b = 0;
  Var<i32>* current = &a;
  for (const auto k : s.range(x(0))) {
    parameter = 1;                        // expected-error {{'parameter'}}
    *out = 1;                             // expected-error {{'out'}}
    alias *= 2;                           // expected-error {{'n'}}
    table[1] = 1;                         // expected-error {{'table'}}
    ++cursor;                             // expected-error {{'cursor'}}
    current = &b;                         // expected-error {{'current'}}
    position.row += 1;                    // expected-error {{'position'}}
    position = other;                     // expected-error {{'position'}}
    position.next_row();
    counter.advance();                    // expected-error {{'counter'}}
    second = first;                       // expected-error {{host variable}}
    (n > 0 ? n : m) = 1;                  // expected-error {{'n'}}
    std::tie(n, m) = std::pair{m, n};     // expected-error {{'n'}}
    std::swap(n, m);                      // expected-error {{'n'}}
    std::exchange(m, 1);                  // expected-error {{'m'}}
    unseen(n);                            // expected-error {{'n'}}
    unseen(&m);                           // expected-error {{'m'}}
    std::memset(table, 0, sizeof table);  // expected-error {{'table'}}
    ++global;                             // expected-error {{'global'}}
    static int calls = 0;
    ++calls;                              // expected-error {{'calls'}}
    int& inner_alias = m;
    inner_alias = 1;                      // expected-error {{'m'}}
    int* inner_pointer = &n;
    *inner_pointer = 1;                   // expected-error {{'n'}}
    for (int* each : {&n, &m}) ++*each;   // expected-error {{'n'}}
  }
}

void containers(Scope& s, X x, Y y) {
  std::vector<int> numbers(4);
  std::array<int, 2> pair{};
  std::vector<bool> flags(4);
  std::map<int, int> table;
  std::string text;
  auto next = numbers.begin();
  const auto owned = std::make_unique<int>();
  for (const auto k : s.range(x(0))) {
    numbers.push_back(1);                                // expected-error {{'numbers'}}
    numbers[0] = 1;                                      // expected-error {{'numbers'}}
    numbers.back()++;                                    // expected-error {{'numbers'}}
    std::get<0>(pair) = 1;                               // expected-error {{'pair'}}
    pair.fill(0);                                        // expected-error {{'pair'}}
    flags[0] = true;                                     // expected-error {{'flags'}}
    table[0] += 1;                                       // expected-error {{'table'}}
    table.find(0)->second = 1;                           // expected-error {{'table'}}
    text += "a";                                         // expected-error {{'text'}}
    y(k) = *next++;                                      // expected-error {{'next'}}
    *owned = 1;                                          // expected-error {{'owned'}}
    for (int& each : numbers) each += 1;                 // expected-error {{'numbers'}}
    for (auto& [key, value] : table) value = key;        // expected-error {{'table'}}
    std::span{numbers}.first(2)[0] = 1;                  // expected-error {{'numbers'}}
    std::iota(pair.begin(), pair.end(), 0);              // expected-error {{'pair'}}
    std::ranges::rotate(numbers, numbers.begin() + 1);   // expected-error {{'numbers'}}
    std::ranges::copy(pair, numbers.begin());            // expected-error {{'numbers'}}
    std::ranges::for_each(pair, [](int& each) { ++each; });  // expected-error {{'pair'}}
    const std::vector<int> taken = std::move(numbers);   // expected-error {{'numbers'}}
  }
}

void owners_of_handles(Scope& s, X x, Y y) {
  std::optional<Value<i32>> previous;
  std::vector<Var<i32>> front(2, 0), back(2, 0);
  std::vector<Size> sizes;
  std::list<Value<i32>> values;
  std::function<void()> now, later;
  for (const auto k : s.range(x(3))) {
    if (previous) y(k) = *previous;
    previous = x(k + 1);     // expected-error {{'previous'}}
    previous.emplace(k);     // expected-error {{'previous'}}
    previous.reset();        // expected-error {{'previous'}}
    std::swap(front, back);  // expected-error {{'front'}}
    front.swap(back);        // expected-error {{'front'}}
    std::ranges::swap(front, back);  // expected-error {{'front'}}
    std::vector<Var<i32>>{}.swap(back);  // expected-error {{'back'}}
    sizes.push_back(4);      // expected-error {{'sizes'}}
    values.reverse();        // expected-error {{'values'}}
    std::swap(now, later);   // expected-error {{'now'}}
  }
}

class Emitter {
 public:
  void run(Scope& s) {
    s.loop([this] { stage_ ^= 1; });       // expected-error {{'stage_'}}
    for (const auto k : s.range(4)) flip();
  }

 private:
  void flip() { this->phase_ = !phase_; }  // expected-error {{'phase_'}}

  int stage_ = 0;
  bool phase_ = false;
};

// ---- Through helpers ----

void bump(int& number) { ++number; }  // expected-error {{'n'}}
void bump_global() { ++global; }      // expected-error {{'global'}}
int& the_global() { return global; }

void when(Scope& s, const Value<bool>& condition, const std::function<void()>& body) {
  s.if_(condition, [&] { body(); });
}

struct Cursor {
  explicit Cursor(int& place) : place_(place) {}
  void step() const { ++place_; }  // expected-error {{'n'}}
  int& place_;
};

void through_helpers(Scope& s, X x) {
  int n = 0;
  const auto as_block = [&] { n = 1; };                  // expected-error {{'n'}}
  const auto called = [&](auto step) { n += step; };     // expected-error {{'n'}}
  const std::function<void()> erased = [&] { n = 2; };   // expected-error {{'n'}}
  auto numbered = [next = 0]() mutable { return next++; };  // expected-error {{'numbered'}}
  s.if_(x(0) > 0, as_block);
  s.if_(x(1) > 0, as_block);
  s.if_(x(0) > 0, &bump_global);
  for (const auto k : s.range(x(0))) {
    bump(n);  // expected-note {{it makes the change through this call}}
    called(1);
    called(1L);
    erased();
    numbered();
    Cursor{n}.step();
    std::invoke([](int& number) { number = 0; }, n);  // expected-error {{'n'}}
    the_global() = 1;  // expected-error {{'global'}}
  }
  when(s, x(0) > 0, [&] { n = 3; });          // expected-error {{'n'}}
  const auto if_positive = [&](auto body) { s.if_(x(0) > 0, body); };
  if_positive([&] { n = 5; });                // expected-error {{'n'}}
  helpers::in_first_lane(s, [&] { n = 4; });  // expected-error {{'n'}}
}

// ---- Through the standard library ----

struct Ticket {
  explicit Ticket(int& next, int step = 1) : number(next += step) {}  // expected-error {{'n'}}
  int number;
};

struct TicketElsewhere {
  explicit TicketElsewhere(int& next);
};

void constructors(Scope& s) {
  int n = 0;
  s.loop([&] {
    std::vector<Ticket>{}.emplace_back(n);
    std::make_unique<TicketElsewhere>(n);                // expected-error {{'n'}}
    std::make_shared<TicketElsewhere>(n);                // expected-error {{'n'}}
    std::optional<TicketElsewhere>{}.emplace(n);         // expected-error {{'n'}}
    std::list<TicketElsewhere>{}.emplace_front(n);       // expected-error {{'n'}}
    std::map<int, TicketElsewhere>{}.emplace(0, n);      // expected-error {{'n'}}
  });
}

void callbacks_and_hidden_state(Scope& s, X x, const RegisterTile<f32>& tile) {
  int n = 0;
  std::tuple both{0, 1};
  std::variant<int, long> either;
  std::vector<int> numbers(4);
  const std::vector<int*> outer{&n};
  for (const auto k : s.range(x(0))) {
    std::apply([](auto&... each) { (++each, ...); }, both);               // expected-error {{'both'}}
    std::apply([](int, int& second) { second = 0; }, both);               // expected-error {{'both'}}
    std::visit([](auto& held) { ++held; }, either);                       // expected-error {{'either'}}
    std::ranges::count_if(numbers, [](int& each) { return ++each > 0; }); // expected-error {{'numbers'}}
    std::vector<int*> inner;
    inner.push_back(&n);
    *inner[0] += 1;                                                       // expected-error {{'n'}}
    for (int* each : outer) *each += 1;                                   // expected-error {{'n'}}
    s.if_(k > 0, [] { std::strtok(nullptr, " "); });                      // expected-error {{'strtok'}}
  }
  tile.for_each([](const Value<f32>&) { std::rand(); });  // expected-error {{each element of the staged element function}}
}

// ---- Counters that are declared outside, and whose values matter there ----

void counters(Scope& s, X x, Y y) {
  int read_after = 0, read_before = 0, resumed = 0, skipped, shared;
  for (const auto k : s.range(x(0))) {
    for (read_after = 0; false;) {}            // expected-error {{'read_after'}}
    y(k) = read_before;
    for (read_before = 1; false;) {}           // expected-error {{'read_before'}}
    for (resumed = resumed + 1; false;) {}     // expected-error {{'resumed'}}
    for (skipped = 0; skipped < 4; ++skipped) {
      s.if_(k > 0, [&] { ++skipped; });        // expected-error {{'skipped'}}
    }
  }
  y(0) = read_after;
  for (shared = 0; shared < 4; ++shared) {
    s.if_(x(0) > 0, [&] { for (shared = 4; false;) {} });  // expected-error {{'shared'}}
  }
}

// ---- Jumps in C++ loops ----

void stop_if(Scope& s, const Value<bool>& condition) {
  s.if_(condition, [&] { s.break_(); });  // expected-error {{s.break_() cannot act on the C++ loop}}
}

void called_from_another_file(Scope& s, X x) {
  for (int j = 0; j < 4; ++j) s.if_(x(j) > 0, [&] { s.break_(); });  // expected-error {{C++ loop}}
}

void jumps(Scope& s, X x) {
  s.loop([&] {
    int j = 0;
    while (++j < 4) s.if_(x(j) > 0, [&] { s.continue_(); });           // expected-error {{s.continue_() cannot}}
    do s.if_(x(j) > 0, [&] { s.break_(); }); while (--j > 0);          // expected-error {{C++ loop}}
    for (const int i : {1, 2}) s.if_(x(i) > 0, [&] { s.break_(); });   // expected-error {{C++ loop}}
    s.if_(x(0) > 0, [&] { for (int i = 0; i < 4; ++i) stop_if(s, x(i) > 0); });
  });
}

// ---- In templates, and in kernels that are lambdas ----

template <class T>
struct Summing {
  static void run(Scope& s) {
    T sum = 0;
    for (const auto k : s.range(4)) sum += 1;  // expected-error {{'sum'}}
  }
};

void instantiate(Scope& s) {
  Summing<Var<i32>>::run(s);
  Summing<int>::run(s);
  Summing<float>::run(s);
  int trips = 0;
  helpers::count_trips(s, 4, trips);  // expected-error@helpers.cppm:* {{'count'}}
}

const auto at_namespace_scope = [](Scope& s) {
  int n = 0;
  s.loop([&] { ++n; });  // expected-error {{'n'}}
};

auto in_a_function() {
  return [](Scope& s) {
    int n = 0;
    s.loop([&] { ++n; });  // expected-error {{'n'}}
  };
}

// ---- Returns ----

void returns(Scope& s, X x, Y y, const Ring<f32>& ring, bool skip) {
  const auto c = x(0) > 0;
  s.while_([&] { return c; }, [&] {
    y(0) = 1;
    return;  // expected-error {{only the lambda of the staged loop}}
  });
  s.loop([&] { s.if_(c, [&] { return; }); });          // expected-error {{of the staged branch}}
  s.if_(c, [] {}, [&] { if (skip) return; });          // expected-error {{of the staged branch}}
  s.if_(c, [&] { return bump_global(); });             // expected-error {{of the staged branch}}
  s.switch_(x(0), case_(0, [] { return; }));           // expected-error {{of the staged branch}}
  in_leader([] { return; });                           // expected-error {{of the staged branch}}
  helpers::in_first_lane(s, [] { return; });           // expected-error {{of the staged branch}}
  ring.consume(4, [](const auto&) { return false; });  // expected-error {{its value is dropped}}
  s.if_(c, [] { return 1; },                           // expected-error {{its value is dropped}}
        [] { return 2; });                             // expected-error {{its value is dropped}}
  const auto guard = [] { return; };                   // expected-error {{of the staged branch}}
  s.if_(c, guard);
}
