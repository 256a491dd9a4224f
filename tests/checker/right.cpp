// Correct kernels as people write them, with their assumptions unstated. Each passes with no
// options.
#include <vector>

import cubist;

using namespace cubist;

namespace {

void add(Scope& s, In<f32> x, In<f32> y, Out<f32> sum) {
  s.grid(ceil_div(sum.extent(0), 256), 256);
  const auto i = s.global_index();
  s.if_(i < sum.extent(0), [&] { sum(i) = x(i) + y(i); });
}

void saxpy(Scope& s, Value<i32> count, Value<f32> a, In<f32> x, InOut<f32> y) {
  s.grid(s.sm_count(), 128);
  for (const auto i : s.range(s.global_index(), count, s.global_size())) {
    y(i) = a * x(i) + y(i);
  }
}

void flat_matrix(Scope& s, Size rows, Size columns, In<f32> x, In<f32> bias, Out<f32> y) {
  s.grid(rows, 64);
  for (const auto column : s.range(s.thread_index(), columns, 64)) {
    const auto i = s.block_index() * columns + column;
    y(i) = x(i) + bias(column);
  }
}

void transpose(Scope& s, In<f32, 2> x, Out<f32, 2> y) {
  s.grid({ceil_div(x.extent(1), 32), x.extent(0)}, 32);
  const auto column = s.block_index(0) * 32 + s.thread_index();
  s.if_(column < x.extent(1), [&] { y(column, s.block_index(1)) = x(s.block_index(1), column); });
}

void matmul(Scope& s, In<f32, 2> a, In<f32, 2> b, Out<f32, 2> d) {
  s.grid(ceil_div(d.extent(0) * d.extent(1), 64), 64);
  const auto row = s.global_index() / d.extent(1);
  const auto column = s.global_index() % d.extent(1);
  s.if_(row < d.extent(0), [&] {
    Var<f32> sum = 0;
    for (const auto k : s.range(a.extent(1))) {
      sum += a(row, k) * b(k, column);
    }
    d(row, column) = sum;
  });
}

void by_pointer(Scope& s, In<f32, 2> x, Out<f32, 2> y) {
  s.grid(x.extent(0), 32);
  for (const auto column : s.range(s.thread_index(), x.extent(1), 32)) {
    y.unchecked()(s.block_index(), column) = x.unchecked()(s.block_index(), column);
  }
}

void one_block(Scope& s, In<i32> x, Out<i32> y) {
  s.grid(1, 128);
  y(s.thread_index()) = x(127 - s.thread_index());
}

void embedding(Scope& s, In<i64> tokens, In<f32, 2> table, Out<f32, 2> out) {
  s.grid(tokens.extent(0), 32);
  for (const auto column : s.range(s.thread_index(), table.extent(1), 32)) {
    out(s.block_index(), column) = table(tokens(s.block_index()), column);
  }
}

void histogram(Scope& s, In<i32> x, Out<i32> bins) {
  s.grid(ceil_div(x.extent(0), 128), 128);
  const auto own = s.shared<i32>("own", 40);
  const auto lane = s.thread_index();
  s.if_(lane < 40, [&] { own(lane) = 0; });
  s.sync_block();
  s.if_(s.global_index() < x.extent(0), [&] { atomic_add(own.pointer(x(s.global_index())), 1); });
  s.sync_block();
  s.if_(lane < 40, [&] { atomic_add(bins.pointer(lane), own(lane)); });
}

void compact(Scope& s, In<f32> x, InOut<i32> count, Out<f32> kept) {
  s.grid(ceil_div(x.extent(0), 64), 64);
  const auto i = s.global_index();
  s.if_(i < x.extent(0),
        [&] { s.if_(x(i) > 0, [&] { kept(atomic_add(count.pointer(0), 1)) = x(i); }); });
}

void sparse_product(Scope& s, In<i32> offsets, In<i32> columns, In<f32> values, In<f32> x,
                    Out<f32> y, Out<f32> terms) {
  s.grid(ceil_div(y.extent(0), 32), 32);
  const auto row = s.global_index();
  s.if_(row < y.extent(0), [&] {
    Var<f32> sum = 0;
    for (const auto k : s.range(offsets(row), offsets(row + 1))) {
      const auto term = values(k) * x(columns(k));
      terms(k) = term;
      sum += term;
    }
    y(row) = sum;
  });
}

void ragged_sum(Scope& s, In<f32, 2> x, In<i32> lengths, Out<f32> sums) {
  s.grid(x.extent(0), 1);
  Var<f32> sum = 0;
  for (const auto i : s.range(lengths(s.block_index()))) {
    sum += x(s.block_index(), i);
  }
  sums(s.block_index()) = sum;
}

void pair_sums(Scope& s, In<f32> x, Size group, Out<f32> y) {
  s.require((x.extent(0) == 2 * y.extent(0)) & (y.extent(0) % 3 == 0) & (y.extent(0) <= 999) &
                (group >= 100),
            "x must be twice as long as y");
  s.grid(y.extent(0), 1);
  y(s.block_index()) = x(2 * s.block_index()) + x(2 * s.block_index() + 1);
}

void by_tma(Scope& s, TmaIn<bf16> x, TmaOut<bf16> y) {
  s.grid({ceil_div(x.extent(0), 64), ceil_div(x.extent(1), 64)}, 128);
  const auto row = s.block_index(0) * 64;
  const auto column = s.block_index(1) * 64;
  const SharedTile tile{s, "tile", tile_of(x, 64, 64)};
  copy(tile, x.at(row, column));
  copy(y.at(row, column), tile);
}

void two_kernels(Scope& s, In<f32> x, Out<f32> y) {
  const auto doubled = s.workspace<f32>("doubled", x.extent(0));
  s.kernel("first", [&] {
    s.grid(x.extent(0), 1);
    doubled(s.block_index()) = 2 * x(s.block_index());
  });
  s.kernel("second", [&] {
    s.grid(x.extent(0), 1);
    y(s.block_index()) = doubled(x.extent(0) - 1 - s.block_index());
  });
}

// These leave the end of an output unwritten, by design.

void block_firsts(Scope& s, In<f32> x, Out<f32> firsts) {
  s.grid(ceil_div(x.extent(0), 2), 1);
  firsts(s.block_index()) = x(2 * s.block_index());
}

void all_but_last(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(x.extent(0), 1);
  const auto i = s.block_index();
  s.if_(i + 1 < x.extent(0), [&] { y(i) = x(i + 1) - x(i); });
}

void first_ten(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(x.extent(0), 1);
  s.if_(s.block_index() < 10, [&] { y(s.block_index()) = x(s.block_index()); });
}

void mostly_kept(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(x.extent(0), 1);
  s.if_(x(s.block_index()) > -1.5F, [&] { y(s.block_index()) = x(s.block_index()); });
}

}  // namespace

void cubist_exports(Exports& exports) {
  exports.add("add", add, any_tensor("x"), any_tensor("y"), any_tensor("sum"));
  exports.add("add_aligned", add, shape(dynamic.multiple_of(8)).aligned(1024), shape(dynamic),
              shape(dynamic.multiple_of(12)));
  exports.add("saxpy", saxpy);
  exports.add("flat_matrix", flat_matrix);
  exports.add("transpose", transpose);
  exports.add("transpose_fixed", transpose, shape(70, 100));
  exports.add("transpose_strided", transpose, shape(dynamic, dynamic).column_major(),
              any_tensor().strides({512, 1}));
  exports.add("matmul", matmul);
  exports.add("by_pointer", by_pointer);
  exports.add("one_block", one_block);
  exports.add("embedding", embedding);
  exports.add("histogram", histogram);
  exports.add("compact", compact);
  exports.add("sparse_product", sparse_product);
  exports.add("ragged_sum", ragged_sum);
  exports.add("pair_sums", pair_sums);
  exports.add("by_tma", by_tma);
  exports.add("two_kernels", two_kernels);
  exports.add("block_firsts", block_firsts);
  exports.add("all_but_last", all_but_last);
  exports.add("first_ten", first_ten);
  exports.add("mostly_kept", mostly_kept);
}

// Only --shape reaches these. The second claims to work in place, and does not.
void cubist_exports(Exports& exports, const std::vector<Dimension>& extents) {
  const TensorSpec square = shape(extents.at(0), extents.at(0));
  exports.add("transpose", transpose, square.named("x"), square.named("y"));
  exports.add("in_place", transpose, square.named("x"), square.named("y").in_place_with("x"));
}
