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
                                Out<bf16> dbias) {
  const int width = x.extent(1).fixed();
  s.require((dy.extent(0) == x.extent(0)) & (dy.extent(1) == width), "dy must be shaped as x");

  // An SM has eight consumer warps. They take eight narrow rows at a time, two middling ones in two
  // blocks, or a wide one. Their registers hold rows of up to about 8,192.
  const int rows = width <= 1024 ? 8 : 1;
  const int per_sm = rows * width <= 4096 ? 2 : 1;
  const Size blocks = s.sm_count() * per_sm;
  const auto parts = s.workspace<f32>("parts", 2, blocks, width);

  s.kernel("rows", [&] {
    s.grid(blocks);
    s.set_blocks_per_sm(per_sm);
    const Size share = ceil_div(x.extent(0), blocks * rows) * rows;
    const auto first = s.block_index() * share;

    // What `num_stages` hints at in Triton is spelt out: a producer keeps a ring of slots in shared
    // memory full, so that later rows are on their way while a consumer works on these.
    const Ring ring{s, 3, tile_of(dy, rows, width), tile_of(x, rows, width)};
    const auto load = [&] {
      for (const auto row : s.range(first, first + share, rows)) {
        ring.load(dy.at(row, 0), x.at(row, 0));
      }
    };
    const auto work = [&] {
      const auto w = cast<f32>(to_registers(weight.at(0), 1, width));

      // A tile never changes. What a loop carries from one trip to the next is a `Var`.
      Var sum_w = RegisterTile<f32>::filled(rows, width, 0);
      Var sum_b = RegisterTile<f32>::filled(rows, width, 0);
      for (const auto row : s.range(first, first + share, rows)) {
        const auto mean = to_registers(means.at(row), 1, rows).transposed();
        const auto rstd = to_registers(rstds.at(row), 1, rows).transposed();
        const auto slot = ring.acquire();
        const auto d = cast<f32>(to_registers(slot.tile<0>()));
        const auto n = (cast<f32>(to_registers(slot.tile<1>())) - mean) * rstd;
        const auto g = d * w;
        const auto shift = fma(n, row_sum(g * n) / width, row_sum(g) / width);
        slot.release();  // before the stores, for which it would wait
        copy(dx.at(row, 0), cast<bf16>((g - shift) * rstd));
        sum_w = fma(d, n, sum_w);
        sum_b += d;
      }
      copy(parts.at(0, s.block_index(), 0), column_sum(sum_w));
      copy(parts.at(1, s.block_index(), 0), column_sum(sum_b));
    };
    roles(s, producer(load), consumers(1, work).with_warps(8 / per_sm));
  });

  s.kernel("columns", [&] {
    s.grid({ceil_div(width, 32), 2});
    s.wait_for_previous_kernel();  // so its launch overlaps the end of the first
    const auto column = s.block_index(0) * 32;
    Var sum = RegisterTile<f32>::filled(256, 32, 0);
    for (const auto row : s.range(0, blocks, 256)) {
      sum += to_registers(parts.at(s.block_index(1), row, column), 256, 32);
    }
    const auto total = cast<bf16>(column_sum(sum));
    s.if_(s.block_index(1) == 0, [&] { copy(dweight.at(column), total); });
    s.if_(s.block_index(1) == 1, [&] { copy(dbias.at(column), total); });
  });
}

/// Gives dx, dweight and dbias.
auto layer_norm_backward(const Device& device, const TensorView& dy, const TensorView& x,
                         const TensorView& weight, const TensorView& means,
                         const TensorView& rstds) {
  const TensorView dx = device.allocate(x.dtype(), x.extents());
  const TensorView dweight = device.allocate(x.dtype(), weight.extents());
  const TensorView dbias = device.allocate(x.dtype(), weight.extents());
  const auto program =
      compile(device, layer_norm_backward_kernel, dy, x, weight, means, rstds, dx, dweight, dbias);
  program(dy, x, weight, means, rstds, dx, dweight, dbias);
  return std::tuple{dx, dweight, dbias};
}

}  // namespace samples
