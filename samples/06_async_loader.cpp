// Lesson 6: the GEMM ladder, with copies that overlap the products.
//
// Rung 2 waited for every copy. Here each operand has two buffers, and one is filled while the
// other is multiplied. This is how a GEMM is written for a GPU without TMA: cp.async and mma.sync.
#include <optional>
#include <string>

import cubist;
import cubist.kernels.components;
import samples.lesson;

using namespace cubist;

namespace {

// Policies are types: the elements, how a copy ends, and which thread copies what.
using MP = Precision<bf16>;
using Loader = AsyncBufferLoader<MP, Stage, AsyncCopyGroups, AsyncCyclicLoading>;
using Warps = WarpPerTile<TensorCoreTile>;

// Numbers are constexpr values. `checked` makes a stage that breaks a rule a compile error.
constexpr MatmulShape warp_tile{.m = 64, .n = 64, .k = 64};
constexpr Stage stage = checked<MP>(Stage{warp_tile, /*warp_rows=*/2, /*warp_columns=*/4}, sm_89);

// Rung 3.
void double_buffered(Scope& s, In<bf16, 2> a, In<bf16, 2> b, Out<bf16, 2> d) {
  constexpr int rows = stage_extent(stage, InputIdent::lhs);
  constexpr int columns = stage_extent(stage, InputIdent::rhs);
  s.grid({ceil_div(d.extent(0), rows), ceil_div(d.extent(1), columns)});

  const auto work = [&] {
    const auto row = s.block_index(0) * rows;
    const auto column = s.block_index(1) * columns;
    AsyncCopyGroups copies{s};
    Loader lhs{a, row, 0, std::nullopt, InputIdent::lhs, stage};
    Loader rhs{b, 0, column, std::nullopt, InputIdent::rhs, stage};
    auto sum = accumulator(warp_tile.m, warp_tile.n);

    // A loader only starts copies. Past the end of K, this strategy fills in zeros.
    const auto start_filling = [&](BufferId id) {
      lhs.fill_stage(copies, id);
      rhs.fill_stage(copies, id);
      copies.commit();
    };

    // The one barrier does two jobs: every thread's share of `full` has landed, and every warp has
    // finished with `spare`. Take it out, and the simulator names both lines of the race.
    const auto step = [&](BufferId full, BufferId spare) {
      copies.wait();
      s.sync_block();
      start_filling(spare);
      Warps::multiply(stage, sum, lhs.reader(full), rhs.reader(full));
    };

    start_filling(BufferId::a);
    for ([[maybe_unused]] const auto pair : s.range(ceil_div(a.extent(1), 2 * warp_tile.k))) {
      step(BufferId::a, BufferId::b);
      lhs.advance_view(2 * warp_tile.k);
      rhs.advance_view(2 * warp_tile.k);
      step(BufferId::b, BufferId::a);
    }
    copies.wait();  // no copy may outlive the block

    // A limit on rows makes the threads store, so no staging buffer for TMA is set aside.
    const GridPosition own = Warps::corner(stage);
    copy(d.at(row + own.row, column + own.column).rows_below(d.extent(0)), cast<bf16>(sum));
  };

  // Each warp is a team of its own, and so has an accumulator of its own.
  roles(s, consumers(stage.warp_rows * stage.warp_columns, work).with_warps(1));
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 6: AsyncBufferLoader"};
  samples::Ladder{lesson}.climb("rung 3, two buffers", double_buffered);
  return lesson.status();
}
