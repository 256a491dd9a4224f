#include <algorithm>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

constexpr int threads = 128;

template <class T>
T operand(int thread) {
  return static_cast<T>((0x9E3779B97F4A7C15U * (thread + 1U) | 0x0100000001000001U) &
                        ~0x0200000002000002U);
}

}  // namespace

TEMPLATE_TEST_CASE("integer atomics from two blocks all take effect", "", i32, u32, i64, u64) {
  using T = TestType;
  const auto kernel = [](Scope& s, In<T> x, InOut<T> cells, Out<T> swapped) {
    s.grid(2, threads / 2);
    const auto value = x(s.global_index());
    atomic_add(cells.pointer(0), value);
    atomic_subtract(cells.pointer(1), value, {.scope = MemoryScope::system});
    atomic(AtomicOp::min, cells.pointer(2), value);
    atomic(AtomicOp::max, cells.pointer(3), value);
    atomic(AtomicOp::bit_and, cells.pointer(4), value);
    atomic(AtomicOp::bit_or, cells.pointer(5), value);
    atomic(AtomicOp::bit_xor, cells.pointer(6), value, {.order = MemoryOrder::acq_rel});

    // Multiplies by 3, which no instruction does.
    Var seen = atomic_load(cells.pointer(7));
    s.loop([&] {
      const auto found = atomic_compare_exchange(cells.pointer(7), seen, seen * 3);
      s.if_(found == seen, [&] { s.break_(); });
      seen = found;
    });
    swapped(s.global_index()) = atomic(AtomicOp::exchange, cells.pointer(8), value);
  };

  std::vector<T> operands = tabulate<T>(threads, operand<T>);
  std::vector<T> expected{0, 0, operands[0], 0, static_cast<T>(-1), 0, 0, 1, 0};
  const Tensor cells = device().upload(expected);
  const Tensor swapped = blank(dtype_of<T>, {threads});
  build({}, kernel)(device().upload(operands), cells, swapped);

  for (const T value : operands) {
    expected[0] = static_cast<T>(to_bits(expected[0]) + to_bits(value));
    expected[1] = static_cast<T>(to_bits(expected[1]) - to_bits(value));
    expected[2] = std::min(expected[2], value);
    expected[3] = std::max(expected[3], value);
    expected[4] &= value;
    expected[5] |= value;
    expected[6] ^= value;
    expected[7] = static_cast<T>(to_bits(expected[7]) * 3);
  }
  const std::vector<T> actual = device().download<T>(cells);
  expected[8] = actual[8];
  CHECK(actual == expected);

  // Every value that was exchanged in comes out once, in some order.
  std::vector<T> seen = device().download<T>(swapped);
  seen.push_back(actual[8]);
  operands.push_back(0);
  CHECK(std::ranges::is_permutation(seen, operands));
}

TEST_CASE("floats and pairs add atomically, in global and shared memory") {
  Sheet::run({}, {.threads = threads}, [](Scope& s, Sheet& t) {
    const auto total = [&]<class T>(const Value<T>& zero, const Value<T>& addend) {
      const auto global = s.zeroed_workspace<T>("global", 1);
      const auto shared = s.shared<T>("shared", 1);
      s.if_(s.thread_index() == 0, [&] { shared(0) = zero; });
      s.sync_block();
      atomic_add(global.pointer(0), addend);
      atomic_add(shared.pointer(0), addend, {.scope = MemoryScope::block});
      s.sync_block();
      return global(0) + shared(0);
    };
    const auto x = s.thread_index() % 4;
    t.expect(total(Value<f64>{0}, cast<f64>(x)), 384);
    t.expect(total(Value<f32>{0}, cast<f32>(x)), 384);
    t.expect(total(Value<f16>{0}, cast<f16>(x)), 384);
    t.expect(total(Value<bf16>{0}, cast<bf16>(x)), 384);
    const auto pair = bit_cast<bf16x2>(Line<bf16, 2>{cast<bf16>(x), 1});
    t.expect(bit_cast<Line<bf16, 2>>(total(bit_cast<bf16x2>(Value{0}), pair)),
             [](int, int n) { return n == 0 ? 384 : 256; });
  });
}

TEST_CASE("a release and an acquire hand data from one block to another") {
  Sheet::run({}, {.blocks = 2}, [](Scope& s, Sheet& t) {
    const auto data = s.workspace<i32>("data", 2, 32);
    const auto flags = s.zeroed_workspace<i32>("flags", 2, 32);
    const auto own = s.block_index();
    data(own, s.lane()) = s.global_index();
    atomic_store(flags.pointer(own, s.lane()), 1, {.order = MemoryOrder::release});
    const auto flag = flags.pointer(1 - own, s.lane());
    s.while_([&] { return atomic_load(flag, {.order = MemoryOrder::acquire}) == 0; }, [] {});
    t.expect(data(1 - own, s.lane()), [](int i) { return i ^ 32; });
  });
}

TEST_CASE("fences let the last block to finish read what the others wrote") {
  const auto kernel = [](Scope& s, Out<i32> out) {
    s.grid(20, 1);
    const auto partial = s.workspace<i32>("partial", 20);
    const auto finished = s.zeroed_workspace<i32>("finished", 1);
    partial(s.block_index()) = s.block_index() * s.block_index();
    fence();
    s.if_(atomic_add(finished.pointer(0), 1) == 19, [&] {
      fence({.order = MemoryOrder::seq_cst});
      Var total = 0;
      for (const auto block : s.range(20)) {
        total += partial(block);
      }
      out(0) = total;
    });
  };
  const Tensor out = blank(DType::i32, {1});
  build({}, kernel)(out);
  CHECK(device().download<i32>(out) == std::vector{19 * 20 * 39 / 6});
}

TEST_CASE("an f32 atomic add flushes subnormals in global memory, and a TMA reduction does not") {
  // Subnormal operands, a subnormal result of normal ones, and both signs.
  const std::vector<u32> olds{0, 7, 0x00800001, 0x80800001, 0x00800000, 0x80000007};
  const std::vector<u32> values{7, 0, 0x80800000, 0x00800000, 0x00400000, 0x80000007};
  const std::vector<u32> flushed{0, 0, 0, 0x80000000, 0x00800000, 0x80000000};
  const std::vector<u32> exact{7, 7, 1, 0x80000001, 0x00C00000, 0x8000000E};
  constexpr int count = 6;
  const auto kernel = [&](Scope& s, In<u32> old, In<u32> value, Out<u32, 2> sums) {
    s.grid(2, count);
    s.set_cluster_size(2);
    const auto t = s.thread_index();
    const auto global = s.workspace<f32>("global", 2, count);
    const auto shared = s.shared<f32>("shared", 2, count);
    const std::vector cells{global.pointer(s.block_index(), t), shared.pointer(0, t),
                            shared.on_peer(1 - s.cluster_rank()).pointer(1, t)};
    s.sync_cluster();
    for (int i = 0; i < 3; ++i) {
      cells[i].store(bit_cast<f32>(old(t).read()));
      atomic_add(cells[i], bit_cast<f32>(value(t).read()));
      const Value<u32> sum = bit_cast<u32>(cells[i].load());
      s.if_(s.block_index() == 0, [&] { sums(i, t) = sum; });
    }
    s.sync_cluster();
  };
  const Tensor sums = blank(DType::u32, {3, count});
  build({Feature::clusters}, kernel)(device().upload(olds), device().upload(values), sums);
  CHECK(device().download<u32>(sums.select(0, 0)) == flushed);
  CHECK(device().download<u32>(sums.select(0, 1)) == exact);
  CHECK(device().download<u32>(sums.select(0, 2)) == exact);

  const auto reduce = [](Scope& s, In<u32> value, TmaOut<f32, 1> out) {
    s.grid(1, 1);
    const auto box = s.aligned_shared<f32>("box", 128, 8);
    for (int i = 0; i < 8; ++i) {
      box(i) = bit_cast<f32>(value.load_or({i}, 0));
    }
    proxy_fence();
    TensorMap(out, {8}).reduce(AtomicOp::add, {0}, box.pointer(0));
    bulk_commit();
    bulk_wait();
  };
  std::vector<u32> padded = olds;
  padded.resize(8);
  const Tensor out = device().upload(padded);
  build({Feature::tma}, reduce)(device().upload(values), TensorView(out.data(), DType::f32, {8}));
  CHECK(device().download<u32>(out.slice(0, 0, count)) == exact);
}
