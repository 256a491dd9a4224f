// Kernels that must not pass with no options. The file has no cubist_exports.
#include <cstdlib>

import cubist;

using namespace cubist;

// Faults.

void no_guard(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(ceil_div(x.extent(0), 256), 256);
  y(s.global_index()) = x(s.global_index());
}

void no_guard_with_count(Scope& s, Size count, In<f32> x, Out<f32> y) {
  s.grid(ceil_div(count, 256), 256);
  y(s.global_index()) = x(s.global_index());
}

void no_guard_on_store(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(ceil_div(x.extent(0), 32), 32);
  y.unchecked()(s.global_index()) = x.load_or({s.global_index()}, 0);
}

void rows_for_columns(Scope& s, In<f32, 2> x, Out<f32, 2> y) {
  s.grid(x.extent(1), 32);
  for (const auto column : s.range(s.thread_index(), x.extent(1), 32)) {
    y(s.block_index(), column) = x(s.block_index(), column);
  }
}

void small_buffer(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(1, 256);
  const auto buffer = s.shared<f32>("buffer", 1024);
  for (const auto i : s.range(s.thread_index(), x.extent(0), 256)) {
    buffer(i) = x(i);
    y(i) = buffer(i);
  }
}

void race_between_blocks(Scope& s, In<f32> x, InOut<f32> total) {
  s.grid(ceil_div(x.extent(0), 4096), 128);
  s.if_(s.thread_index() == 0, [&] { total(0) += x(s.block_index() * 4096); });
}

void race_on_second_trip(Scope& s, In<f32, 2> x, Out<f32, 2> y) {
  s.grid(x.extent(0), 128);
  const auto buffer = s.shared<f32>("buffer", 128);
  const auto own = s.thread_index();
  for (const auto first : s.range(0, x.extent(1), 128)) {
    buffer(own) = x.load_or({s.block_index(), first + own}, 0);
    s.sync_block();
    y.store_if({s.block_index(), first + own}, buffer(127 - own));
  }
}

void race_under_a_count(Scope& s, Value<i32> count, Out<f32> y) {
  s.grid(ceil_div(y.extent(0), 128), 128);
  s.if_(s.global_index() >= count, [&] { s.return_(); });
  y(s.global_index() % 100) = 1;
}

void race_of_a_shift(Scope& s, Value<i32> shift, InOut<f32> x) {
  s.grid(x.extent(0), 1);
  const auto i = s.block_index();
  s.if_(i >= shift, [&] { x(i) = x(i - shift); });
}

void race_on_equal_indices(Scope& s, In<i32> x, InOut<i32> bins) {
  s.grid(x.extent(0), 1);
  bins(x(s.block_index())) += 1;
}

void deadlock(Scope& s, Out<i32> y) {
  s.grid(1, 32);
  const MBarrier full = s.mbarrier("full", 33);
  full.arrive();
  full.wait(0);
  y(s.thread_index()) = 1;
}

void unwritten(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(ceil_div(x.extent(0), 64), 64);
  const auto buffer = s.shared<f32>("buffer", 64);
  s.if_(s.global_index() < x.extent(0), [&] { buffer(s.thread_index()) = x(s.global_index()); });
  s.sync_block();
  y.store_if({s.global_index()}, buffer(63 - s.thread_index()));
}

// Right for some arguments, which the hints name.

void short_grid(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(y.extent(0) / 128, 128);
  y(s.global_index()) = x(s.global_index());
}

void short_grid_of_bytes(Scope& s, Size count, In<u8> x, Out<u8> y) {
  s.grid(count / 96, 96);
  s.if_(s.global_index() < count, [&] { y(s.global_index()) = x(s.global_index()); });
}

void short_loop(Scope& s, In<f32, 2> x, Out<f32, 2> y) {
  s.grid(x.extent(0), 32);
  for (const auto first : s.range(0, x.extent(1) / 32 * 32, 32)) {
    y(s.block_index(), first + s.lane()) = x(s.block_index(), first + s.lane());
  }
}

void short_tiles(Scope& s, Out<f32, 2> y) {
  s.grid({y.extent(0) / 8, y.extent(1) / 8}, 64);
  y(s.block_index(0) * 8 + s.thread_index() / 8, s.block_index(1) * 8 + s.thread_index() % 8) = 1;
}

void short_flat_grid(Scope& s, Out<f32, 2> y) {
  s.grid(y.extent(0) * y.extent(1) / 64, 64);
  y(s.global_index() / y.extent(1), s.global_index() % y.extent(1)) = 1;
}

void scatter(Scope& s, In<i32> places, In<f32> x, Out<f32> y) {
  s.grid(x.extent(0), 1);
  y(places(s.block_index())) = x(s.block_index());
}

void differences(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(y.extent(0), 1);
  y(s.block_index()) = x(s.block_index() + 1) - x(s.block_index());
}

void wide_indices(Scope& s, In<i32> pages, In<f32> x, Out<f32> y) {
  s.grid(y.extent(0), 1);
  y(s.block_index()) = x(pages(s.block_index()) * 4);
}

void shifted(Scope& s, In<f32> x, Value<i32> first, Out<f32> y) {
  s.grid(y.extent(0), 1);
  s.require(x.extent(0) == y.extent(0), "x and y must be equally long");
  y(s.block_index()) = x(first + s.block_index());
}

// Not simulated, or not run.

void opaque(Scope& s, Out<u32> y) {
  s.grid(1, 1);
  y(0) = InlinePtx<u32()>{"mov.u32 %0, %%clock;"}();
}

void impossible(Scope& s, In<f32> x, Out<f32> y) {
  s.require(x.extent(0) * x.extent(0) == 2, "x has no such length");
  s.grid(1, 1);
  y(0) = x(0);
}

void empty_grid(Scope& s, Out<f32> y) {
  s.grid(y.extent(0) / 1'000'000'000, 1);
  y(0) = 1;
}

// These are right, given a host value or a static extent.

Value<f32> first_of(Scope& s, In<f32> x) {
  return x(s.block_index());
}

void power(Scope& s, In<f32> x, int exponent, Out<f32> y) {
  s.grid(x.extent(0), 1);
  Value<f32> product = 1.0F;
  for (int i = 0; i < exponent; ++i) {
    product = product * first_of(s, x);
  }
  y(s.block_index()) = product;
}

void softmax(Scope& s, In<f32, 2> x, Out<f32, 2> y) {
  s.grid(x.extent(0));
  const auto row = to_registers(x.at(s.block_index(), 0), 1, x.extent(1).fixed());
  const auto weights = exp(row - row_max(row));
  copy(y.at(s.block_index(), 0), weights / row_sum(weights));
}

void first_half(Scope& s, In<f32> x, Out<f32> y) {
  s.require(x.extent(0).fixed() == 2 * y.extent(0), "x must be twice as long as y");
  s.grid(1, y.extent(0).fixed());
  y(s.thread_index()) = x(s.thread_index());
}

int main() {
  std::abort();
}
