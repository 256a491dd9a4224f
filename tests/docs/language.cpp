// The examples of the README and of the pages on the language, with what they take for granted.
#include <cstdio>
#include <limits>
#include <string>
#include <vector>

import cubist;
import cubist.safetensors;
import cubist.untyped;

using namespace cubist;

namespace examples {

constexpr f32 infinity = std::numeric_limits<f32>::infinity();

void scale_rows(Scope& s, In<f32, 2> x, In<f32> gain, Out<f32, 2> y) {
  s.grid(x.extent(0), 256);
  const auto row = s.block_index();
  for (const auto column : s.range(s.thread_index(), x.extent(1), s.block_size())) {
    y(row, column) = x(row, column) * gain(row);
  }
}

void first_launch(const TensorView& x, const TensorView& gain, const TensorView& y) {
  const Device device = Device::best();
  const Executable kernel = compile(device, scale_rows);
  kernel(x, gain, y);
}

void shortest_launch(const TensorView& x, const TensorView& gain, const TensorView& y) {
  const Executable kernel = compile(Device::best(), scale_rows);
  kernel(x, gain, y);
}

void variables(In<f32> x) {
  const auto first = x(0);
  Var<f32> total = 0;
  Var copy = total;
  copy += first;
}

void twice(Scope& s, UntypedIn x, UntypedOut y) {
  s.grid(ceil_div(x.extent(0), 256), 256);
  const Indices at{s.global_index()};
  y.store_if(at, x.load_or(at, Value<f32>{0}).value<f32>() * 2);
}

void untyped(const Device& device, DType from, DType to) {
  compile(device, twice, TypedSpec{from, shape(dynamic)}, TypedSpec{to, shape(dynamic)});
}

void control(Scope& s, In<i32> x, Out<i32> y, Value<i32> i, Value<i32> n, Value<i32> kind,
             Value<i32> first, Value<i32> last, Value<i32> step, Var<i32>& rest) {
  s.if_(i < n, [&] { y(i) = 0; });
  const auto safe = s.if_(i < n, [&] { return x(i); }, [] { return 0; });
  const auto cost = s.switch_(kind, case_(0, [] { return 1; }), [&] { return kind * 2; });
  const auto starts = s.or_else(i == 0, [&] { return x(i - 1) != x(i); });

  for (const auto k : s.range(first, last, step)) {
    s.if_(x(k) < 0, [&] { s.break_(); });
  }
  s.while_([&] { return rest > 0; }, [&] { rest /= 2; });
}

struct Best {
  Value<f32> score;
  Value<i32> where;
  static constexpr auto fields = field_list(&Best::score, &Best::where);
};

Best better(const Best& one, const Best& other) {
  return select(one.score >= other.score, one, other);
}

void structs(Scope& s, In<f32> x, Value<i32> n) {
  Var best = Best{-infinity, -1};
  for (const auto i : s.range(s.lane(), n, 32)) {
    best = better(best.read(), Best{x(i), i});
  }
  const Best winner = warp_reduce(best, better);
}

void instructions(Scope& s, In<f32, 2> x, Value<i32> row) {
  const auto stage = s.shared<f32>("stage", 16, 32);
  const MBarrier landed = s.mbarrier("landed", 1);
  const TensorMap map{x, {16, 32}};
  s.if_(s.thread_index() == 0, [&] {
    landed.arrive_and_expect(map.box_bytes());
    map.load(stage.pointer(0, 0), {row, 0}, landed);
  });
  landed.wait(0);
}

void inline_ptx(In<u32> x, Out<u32> y, Value<i32> i) {
  const InlinePtx<u32(u32, u32)> distance{"sad.u32 %0, %1, %2, 0;",
                                          [](u32 a, u32 b) { return a > b ? a - b : b - a; }};
  y(i) = distance(x(i), 10);
}

void layouts() {
  constexpr Layout blocked = tiled(Layout::row_major(2, 4), Layout::column_major(3, 2));
  static_assert(blocked.is_compact() && blocked(3, 5) == 37);
  describe(blocked);
  compose(Swizzle::of(SwizzleWidth::b128, 2), blocked);
}

void rings(Scope& s, TmaIn<bf16> a, TmaIn<bf16> b, Accumulator<f32>& sum, Value<i32> row,
           Value<i32> column, Value<i32> k, Value<i32> steps) {
  const Ring ring{s, 4, tile_of(a, 128, 64), tile_of(b, 64, 256).multicast()};
  const auto load = [&] { ring.load(a.at(row, k), b.at(k, column)); };
  const auto multiply = [&] {
    ring.consume(steps, [&](auto lhs, auto rhs) { mma_async(sum, lhs, rhs); });
  };
  roles(s, producer(load), consumers(2, multiply));
}

void hand_over(Scope& s, Accumulator<f32>& sum, const RegisterTile<f32>& weights,
               const RegisterTile<f32>& decay, const SharedTile<bf16>& values) {
  const Ring handoff{
      s, {.depth = 1, .name = "weights"}, TileSpec<bf16>{64, 64}, TileSpec<f32>{64, 1}};
  handoff.store(cast<bf16>(weights), decay);
  const auto slot = handoff.acquire();
  const auto [p, factor] = slot.tiles();
  sum *= to_registers(factor);
  slot.release(mma_async(sum, p, values));
}

void my_kernel(Scope& s, In<bf16, 2> x, Out<bf16, 2> y, Value<f32> factor);

void launches(const std::vector<bf16>& values, Stream stream, const TensorView& scratch) {
  const Device device = Device::best();
  const Tensor x = device.upload(values, {128, 64});
  const Tensor y = device.allocate(DType::bf16, {64, 128});
  const Executable kernel = compile(device, my_kernel);
  kernel(x, y.transposed(), 0.5);
  const std::vector<bf16> result = device.download<bf16>(y);

  kernel.launch({.stream = stream}, x, y, 0.5);
  kernel.launch({.stream = stream, .workspace = scratch}, x, y, 0.5);
}

void simulation(void (*kernel)(Scope&, In<f32>, Out<f32>), const Program& program,
                const TensorView& x, const TensorView& y) {
  auto device = Device::simulator({.seed = 7});
  compile(device, kernel)(x, y);

  Verdict verdict = simulate(program, {.seed = 7}, x, y);
  if (verdict.outcome != Outcome::clean) {
    std::puts(describe(verdict).c_str());
  }
}

void files() {
  const cubist::SafetensorsFile file("in.safetensors");
  const cubist::Tensor a = file.read("a");
  cubist::write_safetensors("out.safetensors", {{"a", a.transposed()}});
}

}  // namespace examples
