// Layer norm's gradients. With n = (x - mean) * rstd and g = dy * weight:
//
//   dx = (g - n * row_mean(g * n) - row_mean(g)) * rstd
//   dweight = the sum of dy * n over all rows, and dbias that of dy
//
// Sums over all rows cross blocks. Atomics would add in a different order in each run, so each
// block keeps sums of its own, and a second kernel adds those up. Both kernels are one program.
module;
#include <tuple>
#include <vector>

export module samples.layer_norm_backward;

import cubist;

using namespace cubist;

export namespace samples {

void layer_norm_backward_kernel(Scope& s, In<bf16, 2> dy, In<bf16, 2> x, In<bf16> weight,
                                In<f32> means, In<f32> rstds, Out<bf16, 2> dx, Out<bf16> dweight,
                                Out<bf16> dbias, int per_thread, int per_sm, int ahead) {
  const int width = x.extent(1).fixed();
  const int rows = width <= 1024 ? 4 : 1;
  const int threads = rows * static_cast<int>(ceil_div(width, 32 * per_thread)) * 32;
  const Size blocks = s.sm_count() * std::max(1, per_sm / threads);
  const auto parts = s.workspace<f32>("parts", 2, blocks, width);

  s.kernel("rows", [&] {
    s.grid(blocks, threads);
    s.set_blocks_per_sm(std::max(1, per_sm / threads));
    const auto load = [&](In<bf16, 2> t, Value<i32> row) {
      return to_registers(t.at(row, 0), rows, width);
    };
    const auto column = [&](In<f32> v, Value<i32> row) {
      return to_registers(v.at(row), 1, rows).transposed();
    };
    const auto w = to_registers(weight.at(0), 1, width);
    const auto first = s.block_index() * rows;

    // A tile never changes. What a loop carries from one trip to the next is a `Var`.
    Var sum_w = RegisterTile<f32>::filled(rows, width, 0);
    Var sum_b = RegisterTile<f32>::filled(rows, width, 0);
    Var next_x = load(x, first);
    Var next_dy = load(dy, first);
    for (const auto row : s.range(first, x.extent(0), blocks * rows)) {
      const auto rstd = column(rstds, row);
      const auto n = (cast<f32>(ahead ? next_x.read() : load(x, row)) - column(means, row)) * rstd;
      const auto d = cast<f32>(ahead ? next_dy.read() : load(dy, row));

      // The next rows are on their way while these are worked on.
      if (ahead) {
        next_x = load(x, row + blocks * rows);
        next_dy = load(dy, row + blocks * rows);
      }
      const auto g = d * cast<f32>(w);
      const auto shift = n * (row_sum(g * n) / width) + row_sum(g) / width;
      copy(dx.at(row, 0), cast<bf16>((g - shift) * rstd));
      sum_w = fma(d, n, sum_w);
      sum_b += d;
    }
    copy(parts.at(0, s.block_index(), 0), column_sum(sum_w));
    copy(parts.at(1, s.block_index(), 0), column_sum(sum_b));
  });

  s.kernel("columns", [&] {
    s.grid({ceil_div(width, 32), 2});
    const auto column = s.block_index(0) * 32;
    Var sum = RegisterTile<f32>::filled(256, 32, 0);
    for (const auto row : s.range(0, blocks, 256)) {
      sum += to_registers(parts.at(s.block_index(1), row, column), 256, 32);
    }
    const auto total = cast<bf16>(column_sum(sum));
    s.if_(
        s.block_index(1) == 0, [&] { copy(dweight.at(column), total); },
        [&] { copy(dbias.at(column), total); });
  });
}

/// Gives dx, dweight and dbias.
auto layer_norm_backward(const Device& device, const TensorView& dy, const TensorView& x,
                         const TensorView& weight, const TensorView& means,
                         const TensorView& rstds) {
  const TensorView dx = device.allocate(x.dtype(), x.extents());
  const TensorView dweight = device.allocate(x.dtype(), weight.extents());
  const TensorView dbias = device.allocate(x.dtype(), weight.extents());
  const auto program = compile(device, layer_norm_backward_kernel, dy, x, weight, means, rstds, dx,
                               dweight, dbias, 16, 512, 1);
  program(dy, x, weight, means, rstds, dx, dweight, dbias);
  return std::tuple{dx, dweight, dbias};
}

}  // namespace samples
