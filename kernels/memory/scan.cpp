// Single-pass scan with look-back. A block scans one tile of its rows, and reads the totals of the
// tiles before it. Which totals those are never depends on timing, so neither does the rounding.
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

/// Of each row. A user's operator need not commute, as that of `row_reduce` must.
Partial total_of(const Fold& fold, const Partial& tile) {
  if (!fold.sample) {
    return row_reduce(tile, fold.combine);
  }
  const UntypedTile scanned = row_scan(tile, fold.combine).parts[0];
  return {{scanned.column(scanned.columns() - 1)}};
}

/// The tiles of a row form groups, with a tile for each of the row's threads. The last of a group
/// publishes the total from the row's start, and the others only their own.
class LookBack {
 public:
  LookBack(Scope& s, const Fold& fold, const RowTiling& tiling, i64 tiles, const Value<i32>& down,
           const Value<i32>& across, const Partial& own)
      : fold_(fold),
        pitch_(tiling.tiles_down() * tiling.rows),
        status_(s, tiles * pitch_, fold.identity()),
        first_row_(cast<i64>(down) * tiling.rows),
        across_(across),
        place_(across % tiling.window.threads_across),
        ends_group_(place_ == tiling.window.threads_across - 1),
        own_(own) {
    s.if_(!ends_group_, [&] { publish(own_); });
  }

  /// The total of all earlier tiles. In `layout`, each of a row's threads has one column.
  [[nodiscard]] Partial prefix(Scope& s, const TileLayout& layout) const {
    const RegisterTile<i32> source = arange(layout.columns) + (across_ - place_ - 1);
    const RegisterTile<i64> row = cast<i64>(arange(layout.rows).transposed()) + first_row_;
    const RegisterTile<i64> slots =
        select((source >= 0) & (source < across_), cast<i64>(source) * pitch_ + row, -1);
    Partial before = total_of(fold_, status_.wait(slots.with_layout(layout)));
    s.if_(ends_group_, [&] { publish(fold_.combine(before, own_)); });
    return before;
  }

 private:
  void publish(const Partial& totals) const {
    status_.publish(cast<i64>(across_) * pitch_ + first_row_, totals);
  }

  const Fold& fold_;
  i64 pitch_;
  StatusArray status_;
  Value<i64> first_row_;
  Value<i32> across_;
  Value<i32> place_;
  Value<bool> ends_group_;
  Partial own_;
};

void scan_rows(Scope& s, const Fold& fold, bool exclusive, const Views& layouts,
               const MemoryTiling& given, const UntypedTensor& x, const UntypedTensor& out) {
  const RowTiling vectors = RowTiling::along_or_down(layouts, true);
  // Blocks that look back spend time waiting, so they are small enough for several to share an SM.
  const RowTiling tiling =
      vectors.spread(layouts, given, given_or(given.vectors, 4),
                     vectors.vectors() * vectors.window.vector > 8192 ? 128 : 256);
  const int columns =
      tiling.columns(given_or(given.vectors, std::min(64 / tiling.window.vector, 8)));
  const i64 tiles = ceil_div(tiling.length, columns);
  begin_kernel(s, tiling.tiles_down() * tiles, tiling.threads);
  const Value<i32> across = s.block_index() / tiling.tiles_down();
  const Value<i32> down = s.block_index() % tiling.tiles_down();

  const RowWindow window = tiling.at(x, down, tiles == 1 ? 0 : across, columns);
  const Partial elements = fold.load(window, x, true);
  std::optional<LookBack> look_back;
  if (tiles > 1) {
    look_back.emplace(s, fold, tiling, tiles, down, across, total_of(fold, elements));
  }
  const Partial scanned = exclusive ? row_exclusive_scan(elements, fold.identity(), fold.combine)
                                    : row_scan(elements, fold.combine);
  if (!look_back) {
    fold.store(window, out, scanned);
    return;
  }
  const TileLayout layout = window.slices(window.has_column()).front().layout();
  fold.store(window, out, fold.combine(look_back->prefix(s, layout), scanned));
}

}  // namespace
}  // namespace cubist::memory

namespace cubist {

MemoryJob scan_job(const AnyOperator& op, const TensorView& x, const TensorView& out,
                   const ScanOptions& options) {
  using namespace memory;
  const int axis = axis_of(x, options.axis);
  check_same_extents("scan", x, out);
  const Fold fold = Fold::of("scan", op, x, out, x.extent(axis));
  if (const auto* reduction = std::get_if<Reduction>(&op);
      reduction && *reduction == Reduction::mean) {
    reject("scan takes no mean; scan the sum, and divide");
  }
  if (fold.position_type && options.exclusive) {
    reject("an exclusive scan has no position to give its first element; make it inclusive");
  }
  if (x.size() == 0) {
    return {};
  }
  const Views rows = as_rows({x, out}, axis);
  const bool in_place = is_in_place(x, out);
  const auto program = [=](const ExpandOptions& request, const MemoryTiling& tiling) {
    const auto kernel = [&](Scope& s, UntypedIn from, UntypedOut to) {
      scan_rows(s, fold, options.exclusive, rows, tiling, from, to);
    };
    return expand(request, kernel, spec_of(rows[0], "x"),
                  spec_of(rows[1], "out", in_place ? "x" : ""));
  };
  std::vector<i64> settings = fold.settings;
  settings.insert(settings.end(), {options.exclusive, in_place});
  return MemoryJob{"scan", settings, {rows[0], rows[1]}, program}.following(fold.sample);
}

}  // namespace cubist
