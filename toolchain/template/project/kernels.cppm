export module kernels;

import cubist;

using namespace cubist;

/// The sum of each row of a matrix, with one block for each row.
///
/// This function runs once, on the host. What it does to staged values becomes the kernel.
export void row_sums(Scope& s, In<f32, 2> x, Out<f32> sums) {
  constexpr int threads = 128;
  s.require(sums.extent(0) == x.extent(0), "sums must have an element for each row of x");
  s.grid(x.extent(0), threads);

  const auto row = s.block_index();
  Var<f32> own = 0;
  for (const auto column : s.range(s.thread_index(), x.extent(1), threads)) {
    own += x(row, column);
  }

  const auto of_warps = s.shared<f32>("of_warps", threads / warp_size);
  const auto of_warp = warp_sum(own);
  s.if_(s.lane() == 0, [&] { of_warps(s.warp()) = of_warp; });
  s.sync_block();  // take this line away, and both tests report the race
  const auto total = warp_sum(of_warps.load_or({s.lane()}, 0));
  s.if_(s.thread_index() == 0, [&] { sums(row) = total; });
}
