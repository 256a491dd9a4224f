// Split reduction. Each thread accumulates its own elements of a row's tiles, and a `row_reduce`
// ends the row. Where rows are too few to fill the device, each is split among several blocks, and
// a second kernel combines their results.
module;
#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.memory;

import :fold;
import :partials;
import :tiling;
import :views;

namespace cubist::memory {
namespace {

/// Of the block's rows, `count` tiles from the one that is `first` across.
Partial reduce_tiles(Scope& s, const Fold& fold, const RowTiling& tiling, const UntypedTensor& x,
                     const Value<i32>& down, const Value<i32>& first, int count, int columns) {
  Var<Partial> own{fold.identity(tiling.rows, tiling.window.threads_across)};
  for (const auto tile : s.range(count).unrolled(count == 1)) {
    const RowWindow window = tiling.at(x, down, first + tile, columns);
    const std::vector<Partial> slices = window.slices(fold.load(window, x, false));
    const Partial more =
        fold.combine_many ? fold.combine_many(slices) : by_pairs<Partial>(slices, fold.combine);
    own = fold.combine(own.read(), more);
  }
  return row_reduce(own.read(), fold.combine);
}

/// `partials` is [words, rows, splits].
void combine_splits(Scope& s, const Fold& fold, const In<u32, 3>& partials,
                    const UntypedTensor& out) {
  const int splits = partials.extent(2).fixed();
  const RowTiling tiling =
      RowTiling{.window = {.vector = 1}, .row_count = *partials.extent(1).known()}.with_threads(
          256, power_of_two(splits, 1, 256));
  begin_kernel(s, tiling.tiles_down(), tiling.threads);
  const RowWindow window{
      partials.select(0, 0), tiling.first_row(s.block_index()), 0, tiling.rows, splits,
      tiling.window};
  std::vector<RegisterTile<u32>> words;
  for (int word = 0; word < partials.extent(0).fixed(); ++word) {
    words.push_back(window.load(partials.select(0, word)));
  }
  const Partial identity = fold.identity();
  const Partial all = select(window.has_column(), identity.from_words(words), identity);
  fold.store(tiling.at(out, s.block_index(), 0, 1), out, row_reduce(all, fold.combine));
}

/// `out` has one column.
void reduce_rows(Scope& s, const Fold& fold, const TensorView& layout, const MemoryTiling& given,
                 const UntypedTensor& x, const UntypedTensor& out) {
  const int depth = given_or(given.vectors, 8);
  const RowTiling tiling = RowTiling::along_or_down({layout}).spread({layout}, given, depth, 256);
  const int columns = tiling.columns(depth);
  const i64 tiles = std::max<i64>(ceil_div(tiling.length, columns), 1);
  const i64 blocks = tiling.tiles_down();
  const int sm_count = s.target().sm_count;
  const i64 most_splits =
      blocks <= sm_count && tiles >= 8 ? std::min(tiles / 2, 2 * sm_count / blocks) : 1;
  const auto count = static_cast<int>(ceil_div(tiles, most_splits));
  const i64 splits = ceil_div(tiles, count);

  // Results lie in the threads as the rows that they come from do.
  RowTiling of_results = tiling;
  of_results.window.vector = tiling.window.column_major ? tiling.window.vector : 1;
  if (splits == 1) {
    begin_kernel(s, blocks, tiling.threads);
    const Partial totals = reduce_tiles(s, fold, tiling, x, s.block_index(), 0, count, columns);
    fold.store(of_results.at(out, s.block_index(), 0, 1), out, totals);
    return;
  }
  int words = 0;
  for (const UntypedLine& part : fold.identity_parts()) {
    words += size_of(part.dtype()) / 4;
  }
  const auto partials = s.workspace<u32>("partials", words, tiling.row_count, splits);
  s.kernel("reduce_splits", [&] {
    begin_kernel(s, blocks * splits, tiling.threads);
    const Value<i32> split = s.block_index() / blocks;
    const Value<i32> down = s.block_index() % blocks;
    const Partial totals = reduce_tiles(s, fold, tiling, x, down, split * count, count, columns);
    for (int word = 0; const RegisterTile<u32>& column : totals.words()) {
      copy(partials.at(word++, tiling.first_row(down), split), column);
    }
  });
  s.kernel("combine_splits", [&] { combine_splits(s, fold, partials, out); });
}

/// `out` without the reduced axis.
TensorView results_of(const TensorView& x, const TensorView& out, int axis) {
  const bool keeps_axis = out.rank() == x.rank() && out.extent(axis) == 1;
  const TensorView results = keeps_axis ? without_axis(out, axis) : out;
  if (results.extents() != without_axis(x, axis).extents()) {
    reject("reducing axis ", axis, " of ", x.describe(), " gives [",
           detail::join(without_axis(x, axis).extents()), "], but out is ", out.describe());
  }
  return results;
}

}  // namespace
}  // namespace cubist::memory

namespace cubist {

MemoryJob reduce_job(const AnyOperator& op, const TensorView& x, const TensorView& out, int axis) {
  using namespace memory;
  axis = axis_of(x, axis);
  const TensorView results = results_of(x, out, axis);
  const Fold fold = Fold::of("reduce", op, x, out, x.extent(axis));
  const auto* reduction = std::get_if<Reduction>(&op);
  if (x.extent(axis) == 0 && reduction != nullptr && *reduction != Reduction::sum &&
      *reduction != Reduction::mean) {
    reject("axis ", axis, " of ", x.describe(),
           " is empty, so it has no least or greatest element");
  }
  if (out.size() == 0) {
    return {};
  }
  const Views outer = sorted_and_merged({without_axis(x, axis), results});
  const TensorView from = with_axis_of(outer[0], x, axis);
  const TensorView& to = outer[1];
  const auto program = [fold, from, to](const ExpandOptions& request, const MemoryTiling& tiling) {
    const auto kernel = [&](Scope& s, UntypedIn source, UntypedOut target) {
      reduce_rows(s, fold, from, tiling, source, target.broadcast(target.rank(), 1));
    };
    return expand(request, kernel, spec_of(from, "x"), spec_of(to, "out"));
  };
  return MemoryJob{"reduce", fold.settings, {from, to}, program}.following(fold.sample);
}

}  // namespace cubist
