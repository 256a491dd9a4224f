#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>
#include <string>

import cubist.refusals;

using namespace cubist;
using namespace cubist::refusals;

namespace {

using Matrix = InOut<f32, 2>;

struct Walk {
  int step;
  Value<i32> position;
  static constexpr auto fields = field_list(&Walk::step, &Walk::position);
};

struct WithoutLast {
  Value<i32> score;
  Value<i32> where;
  static constexpr auto fields = field_list(&WithoutLast::score);
};

/// Padding hides the member.
struct WithoutFlag {
  int step;
  bool flag;
  Value<i32> position;
  static constexpr auto fields = field_list(&WithoutFlag::step, &WithoutFlag::position);
};

struct Longer : Walk {
  Longer() : Walk{1, 0} {}

  Value<i32> distance = 0;
};

struct Doubled {
  Value<i32> score;
  Value<i32> where;
  static constexpr auto fields = field_list(&Doubled::score, &Doubled::score);
};

struct Swapped {
  Value<f32> scale;
  Value<f32> shift;
  static constexpr auto fields = field_list(&Swapped::shift, &Swapped::scale);
};

void recurse(Scope& s, const Value<i32>& depth) {
  blame_next_line();
  s.if_(depth > 0, [&] { recurse(s, depth - 1); });
}

Value<u8> add_too_much(const Value<u8>& byte, Here here = {}) {
  const CallSite site{here};
  blame_next_line();
  return byte + 300;
}

}  // namespace

TEST_CASE("rebinding a value in a staged loop points to Var") {
  const auto kernel = [](Scope& s, Matrix x) {
    Value<f32> total = 0;
    for (const auto k : s.range(64)) {
      blame_next_line();
      total = total + x(0, k);
    }
  };
  refusal(kernel).says({"immutable value", "declare it as a Var"});
}

TEST_CASE("adding to a value in a staged branch points to Var") {
  const auto kernel = [](Scope& s, Matrix) {
    Value<i32> count = 0;
    s.if_(s.lane() == 0, [&] {
      blame_next_line();
      count += 1;
    });
  };
  refusal(kernel).says({"immutable value", "declare it as a Var"});
}

TEST_CASE("a value that escapes its block names both lines") {
  std::string made;
  const auto kernel = [&](Scope& s, Matrix x) {
    std::optional<Value<f32>> escaped;
    s.if_(s.lane() == 0, [&] {
      at_expansion(made) = next_line();
      at_expansion(escaped).emplace(x(0, 0) * 2);
    });
    blame_next_line();
    x(0, 1) = *escaped;
  };
  const Refusal refused = refusal(kernel);
  refused.says({"made at " + made, "after its staged block has ended", "assign it to a Var"});
}

TEST_CASE("a variable that outlives its block names both lines") {
  std::string declared;
  const auto kernel = [&](Scope& s, Matrix x) {
    std::optional<Var<f32>> escaped;
    for (const auto k : s.range(4)) {
      const Value<f32> element = x(0, k);
      at_expansion(declared) = next_line();
      at_expansion(escaped).emplace(element, "escaped", Here{});
    }
    blame_next_line();
    x(0, 1) = *escaped;
  };
  const Refusal refused = refusal(kernel);
  refused.says({"declared at " + declared, "declare it before the block"});
}

TEST_CASE("a C++ break cannot leave a staged loop") {
  const auto kernel = [](Scope& s, Matrix x) {
    blame_next_line();
    for (const auto k : s.range(4)) {
      if (!k.known()) {
        break;
      }
    }
    x(0, 0) = 1;
  };
  refusal(kernel).says({"C++ break or return", "s.break_()"});
}

TEST_CASE("break_ needs a loop") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    s.break_();
  };
  refusal(kernel).says({"outside any staged loop", "s.return_()"});
}

TEST_CASE("continue_ cannot leave a loop that the host unrolls") {
  const auto kernel = [](Scope& s, Matrix) {
    for (const auto k : s.range(4).unrolled()) {
      blame_next_line();
      s.if_(s.lane() == k, [&] { s.continue_(); });
    }
  };
  refusal(kernel).says({"s.continue_()", "unrolled at expansion", ".unroll(n)"});
}

TEST_CASE("unrolled() needs static bounds") {
  const auto kernel = [](Scope& s, Matrix x) {
    blame_next_line();
    for (const auto k : s.range(s.lane()).unrolled()) {
      x(0, k) = 0;
    }
  };
  refusal(kernel).says({"known at expansion", ".unroll(n)"});
}

TEST_CASE("a loop does not count down") {
  const auto kernel = [](Scope& s, Matrix x) {
    blame_next_line();
    for (const auto k : s.range(7, 0, -1)) {
      x(0, k) = 0;
    }
  };
  refusal(kernel).says({"is -1", "subtract the counter"});
}

TEST_CASE("a switch takes each label once") {
  const auto kernel = [](Scope& s, Matrix x) {
    const auto mark = [&] { x(0, 0) = 1; };
    blame_next_line();
    s.switch_(s.lane(), case_(3, mark), case_(4, mark), case_(3, mark));
  };
  refusal(kernel).says({"label 3", "twice"});
}

TEST_CASE("break_ in a case would not leave the switch") {
  const auto kernel = [](Scope& s, Matrix) {
    for (const auto k : s.range(4)) {
      blame_next_line();
      s.switch_(k, case_(0, [] {}), [&] { s.if_(s.lane() == 0, [&] { s.break_(); }); });
    }
  };
  refusal(kernel).says({"s.switch_()", "A case needs no break"});
}

TEST_CASE("field_list names every member once") {
  const auto holding = [](const auto& object) {
    return refusal([&](Scope&, Matrix) {
      blame_next_line();
      shuffle(object, 0);
    });
  };
  holding(WithoutLast{1, 2}).says({"leaves out a member"});
  holding(WithoutFlag{1, true, 2}).says({"leaves out a member"});
  holding(Longer{}).says({"leaves out a member"});
  holding(Doubled{1, 2}).says({"names a member twice"});

  const auto kernel = [](Scope& s, const Swapped&) { s.grid(1, 1); };
  CHECK_THROWS_WITH(expand(sm_90a, kernel), Catch::Matchers::ContainsSubstring("in their order"));
}

TEST_CASE("a literal must fit the value beside it") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    s.print("{}", cast<u32>(s.lane()) + -1);
  };
  refusal(kernel).says({"-1 does not fit in u32", "cast the other operand"});
}

TEST_CASE("an error in a helper names the helper's line and the caller's") {
  std::string caller;
  const auto kernel = [&](Scope& s, Matrix) {
    caller = next_line();
    add_too_much(cast<u8>(s.lane()));
  };
  const Refusal refused = refusal(kernel);
  refused.says({", called from " + caller, "300 does not fit in u8"});
}

TEST_CASE("a host field cannot vary on the device") {
  const auto kernel = [](Scope& s, Matrix) {
    Var walk = Walk{1, 0};
    s.if_(s.lane() == 0, [&] {
      blame_next_line();
      walk = Walk{2, 0};
    });
  };
  refusal(kernel).says({"host field", "make that field a Value"});
}

TEST_CASE("a line has no element past its end") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    x(0, 0) = x.load<4>({0, 0})[4];
  };
  refusal(kernel).says({"line of 4 elements has no element 4"});
}

TEST_CASE("print needs a place for each value") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    s.print("{} and {}", s.lane());
  };
  refusal(kernel).says({"2 {} for 1 values"});
}

TEST_CASE("an expansion stops at its limit of operations") {
  const auto kernel = [](Scope& s, Matrix) {
    const Value<i32> one = s.lane();
    Value total = one;
    for (int i = 0; i < max_operations; ++i) {
      blame_next_line();
      total += one;
    }
  };
  refusal(kernel).says({"more than 1000000 operations", "s.range()"});
}

TEST_CASE("an endless staged recursion stops at the limit of nesting") {
  const auto kernel = [](Scope& s, Matrix) { recurse(s, s.lane()); };
  refusal(kernel).says({"more than 64 deep", "use a loop"});
}

TEST_CASE("a value cannot pass from one kernel to the next") {
  const auto kernel = [](Scope& s, Out<i32> y) {
    std::optional<Value<i32>> kept;
    s.kernel("first", [&] {
      s.grid(1, 1);
      kept.emplace(s.thread_index());
    });
    s.kernel("second", [&] {
      s.grid(1, 1);
      blame_next_line();
      y(0) = *kept;
    });
  };
  const auto expansion = [&] { expand(sm_90a, kernel); };
  Refusal{expansion}.says({"made in another kernel", "workspace"});
}

TEST_CASE("a kernel needs a grid") {
  const auto kernel = [](Scope&, Out<i32> y) { y(0) = 1; };
  const auto expansion = [&] {
    blame_next_line();
    expand(ExpandOptions{.name = "fill"}, kernel);
  };
  Refusal{expansion}.says({"fill has no launch shape", "s.grid(blocks, threads)"});
}

TEST_CASE("staged code outside an expansion is refused, also after one has failed") {
  CHECK_THROWS_AS(expand(sm_90a, [](Scope& s) { s.break_(); }), ExpansionError);
  CHECK_THROWS_WITH(Var<i32>{0},
                    Catch::Matchers::ContainsSubstring("pass the function to expand()"));
}
