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

/// Of each row.
Partial total_of(const Fold& fold, const Partial& tile) {
  if (fold.commutes) {
    return row_reduce(tile, fold.combine);
  }
  const UntypedTile scanned = row_scan(tile, fold.combine).parts[0];
  return {{scanned.column(scanned.columns() - 1)}};
}

/// Look-back on two levels. A row's tiles form groups, with a tile for each of the row's threads.
/// Each tile publishes its total, and the last of a group that of the group, which therefore waits
/// for no other group. The groups form sets of the same size, whose last publishes its prefix.
class LookBack {
 public:
  LookBack(Scope& s, const Fold& fold, const RowTiling& tiling, i64 tiles, const Value<i32>& down,
           const Value<i32>& across, const Partial& own)
      : fold_(fold),
        size_(tiling.window.threads_across),
        tiles_(tiles),
        pitch_(tiling.tiles_down() * tiling.rows),
        status_(s, (tiles + tiles / size_) * pitch_, fold.identity()),
        first_row_(cast<i64>(down) * tiling.rows),
        tile_(across),
        own_(own) {
    s.if_(!is_last(tile_), [&] { publish(0, tile_, own_); });
  }

  /// The total of all earlier tiles. In `layout`, each of a row's threads has one column.
  [[nodiscard]] Partial prefix(Scope& s, const TileLayout& layout) const {
    Partial in_group = total(layout, 0, tile_ - tile_ % size_, tile_);
    if (tiles_ <= size_) {
      return in_group;
    }
    const Value<i32> group = tile_ / size_;
    const Partial of_group = fold_.combine(in_group, own_);
    s.if_(is_last(tile_) & (!is_last(group)), [&] { publish(tiles_, group, of_group); });
    const Partial before = total(layout, tiles_, group - group % size_ - 1, group);
    s.if_(is_last(tile_) & is_last(group),
          [&] { publish(tiles_, group, fold_.combine(before, of_group)); });
    return fold_.combine(before, in_group);
  }

 private:
  [[nodiscard]] Value<bool> is_last(const Value<i32>& number) const {
    return number % size_ == size_ - 1;
  }

  /// `level` is the first slot of the tiles, or of the groups.
  void publish(i64 level, const Value<i32>& number, const Partial& totals) const {
    status_.publish((cast<i64>(number) + level) * pitch_ + first_row_, totals);
  }

  [[nodiscard]] Partial total(const TileLayout& layout, i64 level, const Value<i32>& first,
                              const Value<i32>& end) const {
    const RegisterTile<i32> number = arange(layout.columns) + first;
    const RegisterTile<i64> row = cast<i64>(arange(layout.rows).transposed()) + first_row_;
    const RegisterTile<i64> slots =
        select((number >= 0) & (number < end), (cast<i64>(number) + level) * pitch_ + row, -1);
    return total_of(fold_, status_.wait(slots.with_layout(layout)));
  }

  const Fold& fold_;
  int size_;
  i64 tiles_;
  i64 pitch_;
  StatusArray status_;
  Value<i64> first_row_;
  Value<i32> tile_;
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
