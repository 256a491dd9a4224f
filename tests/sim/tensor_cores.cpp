// wgmma, mma.sync, ldmatrix and stmatrix.
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist.testing.sim;

using namespace cubist;
using namespace cubist::testing;

namespace {

struct Faults {
  bool no_proxy_fence = false;
  bool no_wgmma_fence = false;
  bool no_commit = false;
  bool reads_early = false;
  bool overwrites_early = false;
  bool one_warp_abstains = false;
};

/// Element (row, k) of an unswizzled, K-major operand with a K of 16.
Value<i32> operand_index(const Value<i32>& row, const Value<i32>& k) {
  return row / 8 * 128 + k / 8 * 64 + row % 8 * 8 + k % 8;
}

constexpr MatrixStrides unswizzled{.leading_bytes = 128, .stride_bytes = 256};

void store_fragment(Scope& s, Y y, const Line<f32, 4>& sums) {
  for (int i = 0; i < 4; ++i) {
    y(s.warp() * 16 + s.lane() / 4 + i / 2 * 8, s.lane() % 4 * 2 + i % 2) = cast<i32>(sums[i]);
  }
}

/// A 64 x 8 x 16 product of a[m, k] = m + k and b[n, k] = (k == n or k == 15).
Kernel product(Faults faults) {
  return [=](Scope& s, X, Y y) {
    s.grid(1, 128);
    auto a = s.shared<bf16>("a", 64 * 16);
    auto b = s.shared<bf16>("b", 8 * 16);
    const auto row = s.thread_index() / 16;
    const auto k = s.thread_index() % 16;
    for (auto m : s.range(row, 64, 8)) {
      a(operand_index(m, k)) = cast<bf16>(m + k);
    }
    b(operand_index(row, k)) = cast<bf16>(cast<i32>((k == row) | (k == 15)));
    if (!faults.no_proxy_fence) {
      proxy_fence();
    }
    s.sync_block();

    Var<Line<f32, 4>> sums{Line<f32, 4>{1000.0F}, "sums"};
    if (!faults.no_wgmma_fence) {
      wgmma_fence();
    }
    s.if_(s.warp() >= (faults.one_warp_abstains ? 1 : 0), [&] {
      wgmma<bf16>(sums, matrix_descriptor(a.pointer(0), unswizzled),
                  matrix_descriptor(b.pointer(0), unswizzled));
    });
    if (!faults.no_commit) {
      wgmma_commit();
    }
    if (faults.overwrites_early) {
      s.sync_block();
      b(s.thread_index()) = 0;
    }
    wgmma_wait(faults.reads_early ? 1 : 0);
    store_fragment(s, y, sums);
  };
}

/// `old + first * first + 15 * (small * small)`, as one wgmma sums it.
f32 rounded_sum(f32 old, f64 first, f64 small, bool exact) {
  const Run run = run_clean(
      [=](Scope& s, X, Y y) {
        s.grid(1, 128);
        auto both = s.shared<bf16>("both", 64 * 16);
        const auto k = s.thread_index() % 16;
        for (auto m : s.range(s.thread_index() / 16, 64, 8)) {
          both(operand_index(m, k)) = cast<bf16>(select(k == 0, Value<f64>{first}, small));
        }
        proxy_fence();
        s.sync_block();
        Var<Line<f32, 4>> sums = Line<f32, 4>{old};
        const auto descriptor = matrix_descriptor(both.pointer(0), unswizzled);
        wgmma_fence();
        wgmma<bf16>(sums, descriptor, descriptor);
        wgmma_commit();
        wgmma_wait();
        s.if_(s.thread_index() == 0, [&] { y(0, 0) = bit_cast<i32>(sums.read()[0]); });
      },
      {.exact_mma = exact});
  return from_bits<f32>(run.y[0]);
}

}  // namespace

TEST_CASE("wgmma multiplies what its descriptors point to") {
  const Run run = run_clean(product({}));
  for (int m = 0; m < 64; ++m) {
    for (int n = 0; n < 8; ++n) {
      REQUIRE(run.at(m, n) == 1000 + (m + n) + (m + 15));
    }
  }
}

TEST_CASE("wgmma needs its fences") {
  run_faulty(product({.no_proxy_fence = true}),
             {Hazard::missing_proxy_fence, "a", {"wgmma", "store"}});
  run_faulty(product({.no_wgmma_fence = true}),
             {Hazard::missing_wgmma_fence, "sums", {"wgmma", "write_variable"}});
}

TEST_CASE("a wgmma's operands are not overwritten before its wait") {
  run_faulty(product({.overwrites_early = true}), {Hazard::source_in_use, "b", {"wgmma", "store"}});
}

TEST_CASE("an accumulator is not read before its wait") {
  const Expected in_use{Hazard::register_in_use, "sums", {"wgmma", "read_variable"}};
  run_faulty(product({.reads_early = true}), in_use);
  run_faulty(product({.no_commit = true}), in_use);
}

TEST_CASE("all four warps issue a wgmma") {
  run_faulty(product({.one_warp_abstains = true}), {Hazard::divergence, "", {"wgmma_wait"}});
}

TEST_CASE("registers that hold A are not written before the wait") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 128);
        auto b = s.shared<bf16>("b", 128);
        b(s.thread_index()) = 2;
        proxy_fence();
        s.sync_block();
        Var<Line<f32, 4>> sums = Line<f32, 4>{0.0F};
        Var<Line<u32, 4>> a{Line<u32, 4>{0U}, "a"};
        for ([[maybe_unused]] auto step : s.range(3)) {
          a ^= 0x40004000U;  // 2, 0, 2
          wgmma_fence();
          wgmma<bf16>(sums, a, matrix_descriptor(b.pointer(0), unswizzled));
          wgmma_commit();
          wgmma_wait(mended ? 0 : 1);
        }
        wgmma_wait();
        store_fragment(s, y, sums);
      },
      {Hazard::register_in_use, "a", {"wgmma", "write_variable"}});
  CHECK(pair.mended.at(40, 3) == 16 * 2 * (2 + 0 + 2));
}

TEST_CASE("the exact mode cuts each term to 25 fraction bits, and the sum toward zero") {
  const f64 bit = std::ldexp(1.0, -23);
  // Fifteen terms of 2^-26 vanish one by one, though together they would round up to two bits.
  CHECK(rounded_sum(1, 0, std::ldexp(1.0, -13), true) == 1.0F);
  CHECK(rounded_sum(1, 0, std::ldexp(1.0, -13), false) > 1.0F);
  // Fifteen terms of 2^-24 are kept, and their 7.5 bits become 7.
  CHECK(f64{rounded_sum(0, 1, std::ldexp(1.0, -12), true)} == 1 + 7 * bit);
  CHECK(f64{rounded_sum(-1, 0, std::ldexp(1.0, -12), true)} == -1 + 7.5 * bit);
}

TEST_CASE("ldmatrix feeds mma.sync, and stmatrix undoes it") {
  const Run run = run_clean([](Scope& s, X, Y y) {
    s.grid(1, 32);
    auto a = s.shared<f16>("a", 16, 16);
    auto b = s.shared<f16>("b", 16, 8);
    auto copy = s.shared<f16>("copy", 16, 16);
    const auto lane = s.lane();
    for (auto i : s.range(lane, 256, 32)) {
      a(i / 16, i % 16) = cast<f16>(i);
    }
    for (auto i : s.range(lane, 128, 32)) {
      b(i / 8, i % 8) = cast<f16>(cast<i32>(i / 8 == i % 8 * 2));
    }
    s.sync_warp();
    const auto lhs = load_matrix<4>(a.pointer(lane % 16, lane / 16 * 8));
    const auto rhs = load_matrix<2>(b.pointer(lane % 16, 0), true);
    store_fragment(s, y, mma_sync<f16>(lhs, rhs, Line<f32, 4>{0.0F}));
    store_matrix(copy.pointer(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8), lhs, true);
    s.sync_warp();
    y(20, lane) = cast<i32>(copy(lane / 2, 3 + lane % 2 * 8));
  });
  for (int i = 0; i < 16 * 8; ++i) {
    REQUIRE(run.at(i / 8, i % 8) == i / 8 * 16 + i % 8 * 2);
  }
  for (int lane = 0; lane < 32; ++lane) {
    REQUIRE(run.at(20, lane) == (3 + lane % 2 * 8) * 16 + lane / 2);
  }
}

TEST_CASE("the synchronisation-only mode keeps skipped products apart from unwritten data") {
  const Run run = run_once(
      [](Scope& s, X, Y y) {
        s.grid(1, 32);
        auto staging = s.shared<i32>("staging", 32);
        staging(s.lane()) = mma_sync<i8>(Line<u32, 4>{1U}, Line<u32, 2>{1U}, Line<i32, 4>{0})[0];
        s.sync_warp();
        y(0, s.lane()) = staging(31 - s.lane());
      },
      {.synchronisation_only = true});
  CHECK(run.verdict.outcome == Outcome::clean);
  CHECK(run.at(0, 0) == 0);
}

TEST_CASE("unwritten rows of an MMA operand spoil only their own rows") {
  run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 32);
        auto a = s.shared<f16>("a", 16, 16);
        const auto lane = s.lane();
        for (auto i : s.range(lane, 9 * 16, 32)) {
          a(i / 16, i % 16) = 1;
        }
        s.sync_warp();
        const auto sums = mma_sync<f16>(load_matrix<4>(a.pointer(lane % 16, lane / 16 * 8)),
                                        Line<u32, 2>{0U}, Line<f32, 4>{0.0F});
        s.if_(lane / 4 + 8 < (mended ? 9 : 10), [&] { y(0, lane) = cast<i32>(sums[2]); });
      },
      {Hazard::unwritten_data, "a", {"load_matrix", "store"}});
}
