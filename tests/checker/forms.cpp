// The forms that a kernel may have, other than a plain function. A comment at the end of a line
// says what becomes of the kernel there.
import cubist;

using namespace cubist;

namespace {

void fill(Scope& s, Out<i32> y, int value) {
  s.grid(y.extent(0), 1);
  y(s.block_index()) = value;
}

struct Racy {  // hazard: Racy
  void operator()(Scope& s, Out<i32> y) const {
    s.grid(1, 32);
    y(0) = s.lane();
  }
};

struct Ones {  // clean: Ones
  int value = 1;
  void operator()(Scope& s, Out<i32> y) const { fill(s, y, value); }
};

struct Heir : Racy {};  // hazard: Heir

struct Lanes {
  int threads;
  void operator()(Scope& s, Out<i32> y) const {
    s.grid(1, threads);
    y(0) = s.lane();
  }
};

constexpr Lanes one_lane{1};   // clean: one_lane
constexpr Lanes two_lanes{2};  // hazard: two_lanes

struct Stateful {  // skipped: Stateful
  int value;
  void operator()(Scope& s, Out<i32> y) const { fill(s, y, value); }
};

template <int Number>
struct Constant {  // clean: Constant<3>
  void operator()(Scope& s, Out<i32> y) const { fill(s, y, Number); }
};

template <int Number>
struct Unused {  // skipped: Unused
  void operator()(Scope& s, Out<i32> y) const { fill(s, y, Number); }
};

template <int Number>
void constant(Scope& s, Out<i32> y) {
  fill(s, y, Number);
}

constexpr auto fours = constant<4>;  // clean: fours

template <int Number>
struct Holder {
  static void member(Scope& s, Out<i32> y) { fill(s, y, Number); }
};

auto filler(int value) {
  return [value](Scope& s, Out<i32> y) { fill(s, y, value); };
}

const auto sixes = filler(6);  // clean: sixes

struct Clear {
  void operator()(Scope& s, Out<i32> y) const { y(s.block_index()) = 0; }
};

void with_step(Scope& s, Out<i32> y, const auto& step) {
  s.grid(y.extent(0), 1);
  step(s, y);
}

void with_bodies(Scope& s, Out<i32> y) {  // clean: with_bodies
  const auto body = [&](Scope& inner) { with_step(inner, y, Clear{}); };
  s.kernel("only", [&] { body(s); });
}

void build(const auto& kernel) {
  compile(Device::simulator(), kernel);
}

}  // namespace

int main() {
  struct Local {  // clean: Local
    void operator()(Scope& s, Out<i32> y) const { fill(s, y, 7); }
  };
  build(Local{});
  build(Ones{});
  build(Constant<3>{});
  build(one_lane);
  build(two_lanes);
  build(fours);
  build(sixes);
  build(constant<5>);                                           // skipped: constant<5>
  build(&Holder<1>::member);                                    // skipped: member
  build([](Scope& s, Out<i32> y) { fill(s, y, 8); });           // skipped: lambda
  expand(sm_90a, [](Scope& s, Out<i32> y) { fill(s, y, 9); });  // skipped: lambda
}
