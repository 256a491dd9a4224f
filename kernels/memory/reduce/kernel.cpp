// Row reduction. Each thread accumulates its own elements of a row's tiles, and a `row_reduce` ends
// the row. Where rows are too few to fill the device it is a two-stage split reduction: several
// blocks share each row, and a second kernel combines their results.
module;
#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :partials;
import :reducer;
import :row_tiling;
import :size_classes;

namespace cubist::memory {
namespace {

/// Of the block's rows, `count` tiles from the one that is `first` across.
Partial reduce_tiles(Scope& s, const Reducer& reducer, const RowTiling& tiling,
                     const UntypedTensor& x, const Value<i32>& down, const Value<i32>& first,
                     const Size& count, int columns) {
  if (tiling.rows == 1) {
    tiling.end_past_last_row(down, {x});
  }
  Var<Partial> own{reducer.identity(tiling.rows, tiling.window.threads_across)};
  for (const auto tile : s.range(count).unrolled(count.is(1))) {
    const RowWindow window = tiling.at(x, down, first + tile, columns);
    const std::vector<Partial> slices = window.slices(reducer.load(window, x, false));
    const Partial more = reducer.combine_many ? reducer.combine_many(slices)
                                              : by_pairs<Partial>(slices, reducer.combine);
    own = reducer.combine(own.read(), more);
  }
  return row_reduce(own.read(), reducer.combine);
}

/// `partials` is [words, rows, splits], with up to `most_splits`.
void combine_splits(Scope& s, const Reducer& reducer, const In<u32, 3>& partials, int most_splits,
                    const UntypedTensor& out) {
  // Far fewer splits than the most would leave a whole block to each row for nothing.
  const int across = power_of_two(most_splits, 1, partials.extent(2).known() ? 256 : warp_size);
  const RowTiling tiling = RowTiling{.window = {.vector = 1}}.with_threads(256, across);
  begin_kernel(s, ceil_div(partials.extent(1), tiling.rows), tiling.threads);
  const RowWindow window{
      partials.select(0, 0), tiling.first_row(s.block_index()), 0, tiling.rows, most_splits,
      tiling.window};
  std::vector<RegisterTile<u32>> words;
  for (int word = 0; word < partials.extent(0).fixed(); ++word) {
    words.push_back(window.load(partials.select(0, word)));
  }
  const Partial identity = reducer.identity();
  const Partial all = select(window.has_column(), identity.from_words(words), identity);
  reducer.store(tiling.at(out, s.block_index(), 0, 1), out, row_reduce(all, reducer.combine));
}

constexpr int fewest_to_split = 8;  // of a row's tiles

struct Schedule {
  RowTiling tiling;
  int columns;  ///< of a tile
  i64 tiles;    ///< in a typical row

  static Schedule of(const TensorForm& x, const MemoryTiling& given) {
    const int depth = given_or(given.vectors, 8);
    const RowTiling tiling = RowTiling::along_or_down({x}).spread(x, given, depth, 256);
    const int columns = tiling.columns(depth);
    return {tiling, columns, std::max<i64>(ceil_div(tiling.length, columns), 1)};
  }

  [[nodiscard]] Size tiles_of(const UntypedTensor& x) const {
    return max(ceil_div(x.extent(-1), columns), 1);
  }

  [[nodiscard]] bool has_long_rows() const { return tiles >= fewest_to_split; }

  [[nodiscard]] bool splits_rows(const Target& target) const {
    return has_long_rows() && ceil_div(tiling.typical_rows, tiling.rows) <= target.sm_count;
  }
};

/// `out` has one column.
void whole_rows(Scope& s, const Reducer& reducer, const Schedule& schedule, const Size& rows,
                const UntypedTensor& x, const UntypedTensor& out) {
  const RowTiling& tiling = schedule.tiling;
  begin_kernel(s, ceil_div(rows, tiling.rows), tiling.threads);
  const Partial totals = reduce_tiles(s, reducer, tiling, x, s.block_index(), 0,
                                      schedule.tiles_of(x), schedule.columns);

  // Results lie in the threads as the rows that they come from do.
  RowTiling of_results = tiling;
  of_results.window.vector = tiling.window.column_major ? tiling.window.vector : 1;
  reducer.store(of_results.at(out, s.block_index(), 0, 1), out, totals);
}

/// Cuts the rows into enough splits for two blocks on each SM, of two tiles or more.
void split_rows(Scope& s, const Reducer& reducer, const Schedule& schedule, const Size& rows,
                const UntypedTensor& x, const UntypedTensor& out) {
  const RowTiling& tiling = schedule.tiling;
  const Size blocks = ceil_div(rows, tiling.rows);
  const i64 wanted_blocks = i64{2} * s.target().sm_count;
  const auto splits_for = [&](const Size& row_blocks, const Size& row_tiles) {
    return max(min(wanted_blocks / max(row_blocks, 1), row_tiles / 2), 1);
  };
  // A short loop is unrolled, with all its loads in flight at once, only if its count is static.
  const Size tiles = schedule.tiles_of(x);
  const Size typical =
      ceil_div(tiles, splits_for(ceil_div(tiling.typical_rows, tiling.rows), tiles));
  const Size count = typical.known() && *typical.known() <= 4
                         ? typical
                         : ceil_div(tiles, splits_for(blocks, tiles));
  const Size splits = ceil_div(tiles, count);
  const Size most_splits = splits.known() ? splits
                                          : splits_for(blocks.known().value_or(1),
                                                       tiles.known().value_or(narrow_extent));

  int words = 0;
  for (const UntypedLine& part : reducer.identity_parts()) {
    words += size_of(part.dtype()) / 4;
  }
  const auto partials = s.workspace<u32>("partials", words, rows, splits);
  s.kernel("reduce_splits", [&] {
    // No PDL: these blocks are one wave that leaves room on each SM. Started beside the previous
    // kernel's, they would pile up on the SMs that happen to be free.
    s.grid(blocks * splits, tiling.threads);
    s.release_next_kernel();
    const auto [split, down] = divided(s.block_index(), blocks);
    const Partial totals =
        reduce_tiles(s, reducer, tiling, x, down, split * count, count, schedule.columns);
    for (int word = 0; const RegisterTile<u32>& column : totals.words()) {
      copy(partials.at(word++, tiling.first_row(down), split), column);
    }
  });
  s.kernel("combine_splits",
           [&] { combine_splits(s, reducer, partials, most_splits.fixed(), out); });
}

}  // namespace
}  // namespace cubist::memory

namespace cubist::library {

/// Where vectors run down the columns, the axis that they run along stays static.
Reduce::Problem Reduce::dynamic(Problem problem, op::Range range) {
  using namespace memory;
  if (has_varying_length(problem)) {
    const i64 tile = Schedule::of(problem.x.with_dynamic(-1, many_tiles), {}).columns;
    const bool is_long = problem.x.view().extent(-1) > (fewest_to_split - 1) * tile;
    make_length_dynamic({&problem.x}, range, is_long ? many_tiles : tile);
    return problem;
  }
  const Schedule schedule = Schedule::of(problem.x, {});
  const bool runs_down = schedule.tiling.window.column_major;
  const RowClasses of_long_rows{.fewest = 2, .most = many_blocks};
  make_rows_dynamic({&problem.x, &problem.out}, problem.out.extents.size() - (runs_down ? 1 : 0),
                    range, schedule.has_long_rows() ? of_long_rows : RowClasses{});
  return problem;
}

std::vector<MemoryTiling> Reduce::candidates(const Target& /*target*/, const Problem& problem) {
  return memory::distinct_tilings([&](const MemoryTiling& tiling) {
    const auto schedule = memory::Schedule::of(problem.x, tiling);
    return std::vector<i64>{schedule.tiling.threads, schedule.tiling.rows, schedule.columns};
  });
}

void Reduce::kernel(Scope& s, const Problem& problem, const Config& tiling,
                    const Operands<op::Staged>& x) {
  using namespace memory;
  check_tiling(s.target(), tiling);
  const Schedule schedule = Schedule::of(problem.x, tiling);
  if (!problem.user.function && problem.reduction != Reduction::sum &&
      problem.reduction != Reduction::mean) {
    s.require(x.x.extent(-1) > 0, "the axis is empty, so it has no least or greatest element");
  }
  const Size rows = schedule.tiling.row_count(s, {x.x, x.out});
  (schedule.splits_rows(s.target()) ? split_rows : whole_rows)(
      s, Reducer::of(problem, x.x.extent(-1)), schedule, rows, x.x,
      x.out.broadcast(x.out.rank(), 1));
}

}  // namespace cubist::library
