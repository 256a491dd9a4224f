// An address stays within the array that it was made from, whatever lies next to that.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;
using namespace cubist::testing;

namespace {

/// A kernel that is clean with a `slip` of 0, and with 1 leaves `array` for its neighbour.
template <class Kernel, class... Tensors>
void check_strays_from(const std::string& array, const Kernel& kernel, const Tensors&... tensors) {
  const Program program = expand(sm_90a, kernel, tensors...);
  const Verdict within = simulate(program, {}, tensors..., 0);
  const Verdict beyond = simulate(program, {}, tensors..., 1);
  INFO(describe(within) << '\n' << describe(beyond));
  CHECK(within.outcome == Outcome::clean);
  REQUIRE(beyond.report);
  CHECK(beyond.report->hazard == Hazard::out_of_bounds);
  CHECK(beyond.report->buffer == array);
}

/// What a use of shared memory has to hand. `a` has 512 words, and written ones follow it.
struct Parts {
  Scope& s;
  InOut<u32, 2> x;
  InOut<u32> a;
  MBarrier landed;
  Value<i32> slip;

  void by_one(const std::function<void()>& body) const { s.if_(s.thread_index() == 0, body); }

  /// The start of the last `words`, or what lies 128 bytes further.
  [[nodiscard]] Pointer<u32> last(int words) const { return a.pointer(512 - words) + slip * 32; }
};

void multiply(const Parts& p, const Pointer<u32>& a, const Pointer<u32>& b) {
  constexpr MatrixStrides strides{.leading_bytes = 128, .stride_bytes = 256};
  Var<Line<f32, 4>> sums = Line<f32, 4>{0.0F};
  wgmma_fence();
  wgmma<bf16>(sums, matrix_descriptor(a, strides), matrix_descriptor(b, strides));
  wgmma_commit();
  wgmma_wait();
  p.by_one([&] { p.x(0, 0) = bit_cast<u32>(sums.read()[0]); });
}

std::map<std::string, std::function<void(const Parts&)>> uses_of_shared_memory() {
  const auto await = [](const Parts& p, int bytes) {
    p.landed.arrive_and_expect(bytes);
    p.landed.wait(0);
  };
  const auto flush = [] {
    bulk_commit();
    bulk_wait();
  };
  return {
      {"load", [](const Parts& p) { p.by_one([&] { p.x(0, 0) = p.last(1).load(); }); }},
      {"store", [](const Parts& p) { p.by_one([&] { p.last(1).store(1U); }); }},
      {"unchecked", [](const Parts& p) { p.by_one([&] { p.a.unchecked()(511 + p.slip) = 1U; }); }},
      {"atomic", [](const Parts& p) { atomic_add(p.last(1), 1U); }},
      {"peer",
       [](const Parts& p) {
         p.by_one([&] { p.last(1).on_peer(1 - p.s.cluster_rank()).store(1U); });
       }},
      {"cp.async",
       [](const Parts& p) {
         p.by_one([&] { copy_async(p.last(4), p.x.pointer(0, 0), 16); });
         copy_async_commit();
         copy_async_wait();
       }},
      {"bulk load",
       [=](const Parts& p) {
         p.by_one([&] {
           bulk_load(p.last(64), p.x.pointer(0, 0), 256, p.landed);
           await(p, 256);
         });
       }},
      {"bulk store",
       [=](const Parts& p) {
         p.by_one([&] { bulk_store(p.x.pointer(0, 0), p.last(64), 256), flush(); });
       }},
      {"TMA load",
       [=](const Parts& p) {
         p.by_one([&] {
           TensorMap{p.x, {4, 16}}.load(p.last(64), {0, 0}, p.landed);
           await(p, 256);
         });
       }},
      {"TMA store",
       [=](const Parts& p) {
         p.by_one([&] { TensorMap{p.x, {4, 16}}.store({0, 0}, p.last(64)), flush(); });
       }},
      {"ldmatrix", [](const Parts& p) { load_matrix<1>(p.last(32) + p.s.lane() % 8 * 4); }},
      {"stmatrix",
       [](const Parts& p) {
         p.s.if_(p.s.warp() == 0,
                 [&] { store_matrix(p.last(32) + p.s.lane() % 8 * 4, Line<u32, 1>{0U}); });
       }},
      {"wgmma A", [](const Parts& p) { multiply(p, p.last(512), p.a.pointer(0)); }},
      {"wgmma B", [](const Parts& p) { multiply(p, p.a.pointer(0), p.last(64)); }},
  };
}

Tensor words(const Extents& extents) {
  return zeros_on(Device::simulator(), DType::u32, extents);
}

}  // namespace

TEST_CASE("no operation strays from one shared array into the next", "[arrays]") {
  for (const auto& entry : uses_of_shared_memory()) {
    INFO(entry.first);
    const auto kernel = [&](Scope& s, InOut<u32, 2> x, Value<i32> slip) {
      s.grid(2, 128);
      s.set_cluster_size(2);
      const auto a = s.aligned_shared<u32>("a", 1024, 512);
      const auto b = s.aligned_shared<u32>("b", 1024, 512);
      const MBarrier landed = s.mbarrier("landed", 1);
      for (const auto i : s.range(s.thread_index(), 512, 128)) {
        a(i) = 0U;
        b(i) = 0U;
      }
      proxy_fence();
      s.sync_cluster();
      s.if_(s.cluster_rank() == 0, [&] { entry.second({s, x, a, landed, slip}); });
      s.sync_cluster();
    };
    check_strays_from("a", kernel, words({4, 16}));
  }
}

TEST_CASE("an unchecked mbarrier is one of its own array", "[arrays]") {
  const bool is_of_a_copy = GENERATE(false, true);
  const auto kernel = [&](Scope& s, In<u32> x, Value<i32> slip) {
    s.grid(1, 1);
    const MBarriers first = s.mbarriers("first", 2, 1).unchecked();
    static_cast<void>(s.mbarriers("second", 2, 1));
    if (is_of_a_copy) {
      bulk_load(s.shared<u32>("a", 4).pointer(0), x.pointer(0), 16, first[1 + slip]);
      first[1].arrive_and_expect(16);
    } else {
      first[1 + slip].arrive();
    }
    first[1].wait(0);
  };
  check_strays_from("first", kernel, words({4}));
}

TEST_CASE("a pointer does not stray from one argument into another", "[arrays]") {
  const Tensor whole = words({2, 8});
  const auto reads = [](Scope& s, In<u32> x, In<u32> /*next*/, Out<u32> y, Value<i32> slip) {
    s.grid(1, 1);
    y(0) = (x.slice(0, 4, 4).pointer(3) + slip).load();
  };
  check_strays_from("input0_u32", reads, whole.select(0, 0), whole.select(0, 1), words({1}));

  const auto writes = [](Scope& s, Out<u32> /*before*/, Out<u32> y, Value<i32> slip) {
    s.grid(1, 1);
    y.unchecked()(-slip) = 1U;
  };
  check_strays_from("output1_u32", writes, whole.select(0, 0), whole.select(0, 1));
}

TEST_CASE("inputs that overlap each keep their own bounds", "[arrays]") {
  const Tensor whole = words({8});
  const auto kernel = [](Scope& s, In<u32> part, In<u32> all, Out<u32> y, Value<i32> slip) {
    s.grid(1, 1);
    y(0) = (part.pointer(3) + slip).load() + (all.pointer(0) + 7).load();
  };
  check_strays_from("input0_u32", kernel, whole.slice(0, 0, 4), whole, words({1}));
}

TEST_CASE("an unchecked access stays in its workspace or local array", "[arrays]") {
  const bool is_local = GENERATE(false, true);
  const auto kernel = [&](Scope& s, Out<u32> y, Value<i32> slip) {
    s.grid(1, 1);
    const auto make = [&](const char* name) {
      return is_local ? s.local<u32>(name, 64) : s.workspace<u32>(name, 64);
    };
    const auto first = make("first");
    const auto second = make("second");
    first(63) = 1U;
    second(0) = 2U;
    y(0) = first.unchecked()(63 + slip) + second(0);
  };
  check_strays_from("first", kernel, words({1}));
}
