// Single-pass scan with decoupled look-back. A block scans one tile of its rows, and reads the
// totals of the tiles before it. Which totals those are never depends on timing, so neither does
// the rounding.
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

/// Of each row.
Partial total_of(const Reducer& reducer, const Partial& tile) {
  if (reducer.commutes) {
    return row_reduce(tile, reducer.combine);
  }
  const UntypedTile scanned = row_scan(tile, reducer.combine).parts[0];
  return {{scanned.column(scanned.columns() - 1)}};
}

/// Look-back on two levels. A row's tiles form groups, with a tile for each of the row's threads.
/// Each tile publishes its total, and the last of a group that of the group, which therefore waits
/// for no other group. The groups form sets of the same size, whose last publishes its prefix.
class LookBack {
 public:
  LookBack(Scope& s, const Reducer& reducer, const RowTiling& tiling, const Size& tiles_down,
           const Size& tiles, bool has_groups, const Value<i32>& down, const Value<i32>& across,
           const Partial& own)
      : reducer_(reducer),
        size_(tiling.window.threads_across),
        has_groups_(has_groups),
        tiles_(tiles),
        pitch_(tiles_down * tiling.rows),
        status_(s, (tiles + tiles / size_) * pitch_, reducer.identity()),
        first_row_(cast<i64>(down) * tiling.rows),
        tile_(across),
        own_(own) {
    s.if_(!is_last(tile_), [&] { publish(0, tile_, own_); });
  }

  /// The total of all earlier tiles. In `layout`, each of a row's threads has one column.
  [[nodiscard]] Partial prefix(Scope& s, const TileLayout& layout) const {
    Partial in_group = total(layout, 0, tile_ - tile_ % size_, tile_);
    if (!has_groups_) {
      return in_group;
    }
    const Value<i32> group = tile_ / size_;
    const Partial of_group = reducer_.combine(in_group, own_);
    s.if_(is_last(tile_) & (!is_last(group)), [&] { publish(tiles_, group, of_group); });
    const Partial before = total(layout, tiles_, group - group % size_ - 1, group);
    s.if_(is_last(tile_) & is_last(group),
          [&] { publish(tiles_, group, reducer_.combine(before, of_group)); });
    return reducer_.combine(before, in_group);
  }

 private:
  [[nodiscard]] Value<bool> is_last(const Value<i32>& number) const {
    return number % size_ == size_ - 1;
  }

  /// `level` is the first slot of the tiles, or of the groups.
  void publish(const Size& level, const Value<i32>& number, const Partial& totals) const {
    status_.publish((cast<i64>(number) + level) * pitch_ + first_row_, totals);
  }

  [[nodiscard]] Partial total(const TileLayout& layout, const Size& level, const Value<i32>& first,
                              const Value<i32>& end) const {
    const RegisterTile<i32> number = arange(layout.columns) + first;
    const RegisterTile<i64> row = cast<i64>(arange(layout.rows).transposed()) + first_row_;
    const RegisterTile<i64> slots =
        select((number >= 0) & (number < end), (cast<i64>(number) + level) * pitch_ + row, -1);
    return total_of(reducer_, status_.wait(slots.with_layout(layout)));
  }

  const Reducer& reducer_;
  int size_;
  bool has_groups_;
  Size tiles_;
  Size pitch_;
  StatusArray status_;
  Value<i64> first_row_;
  Value<i32> tile_;
  Partial own_;
};

struct Schedule {
  RowTiling tiling;
  int columns;  ///< of a tile

  static Schedule of(const library::ReduceProblem& problem, const MemoryTiling& given) {
    const RowTiling vectors = RowTiling::along_or_down({problem.x, problem.out}, true);
    // Blocks that look back spend time waiting, so several of them should share an SM.
    const RowTiling tiling =
        vectors.spread(problem.x, given, given_or(given.vectors, 4),
                       vectors.vectors() * vectors.window.vector > 8192 ? 128 : 256);
    return {tiling,
            tiling.columns(given_or(given.vectors, std::min(64 / tiling.window.vector, 8)))};
  }
};

void scan_rows(Scope& s, const Reducer& reducer, bool exclusive, const Schedule& schedule,
               const UntypedTensor& x, const UntypedTensor& out) {
  const auto& [tiling, columns] = schedule;
  const i64 typical_tiles = ceil_div(tiling.length, columns);
  const bool has_groups = typical_tiles > tiling.window.threads_across;
  const Size tiles = typical_tiles == 1 ? 1 : ceil_div(x.extent(-1), columns);
  require_same_extents(s, {x, out}, x.rank());
  if (!has_groups) {
    s.require(x.extent(-1) <= typical_tiles * columns,
              "this program scans up to {} elements, but is given {}", typical_tiles * columns,
              x.extent(-1));
  }
  const Size tiles_down = ceil_div(tiling.row_count(s, {x}), tiling.rows);
  begin_kernel(s, tiles_down * tiles, tiling.threads);
  const auto [across, down] =
      tiles.is(1) ? FastDivisor::Result{0, s.block_index()} : divided(s.block_index(), tiles_down);

  const RowWindow window = tiling.at(x, down, across, columns);
  const Partial elements = reducer.load(window, x, true);
  std::optional<LookBack> look_back;
  if (!tiles.is(1)) {
    look_back.emplace(s, reducer, tiling, tiles_down, tiles, has_groups, down, across,
                      total_of(reducer, elements));
  }
  const Partial scanned = exclusive
                              ? row_exclusive_scan(elements, reducer.identity(), reducer.combine)
                              : row_scan(elements, reducer.combine);
  if (!look_back) {
    reducer.store(window, out, scanned);
    return;
  }
  const TileLayout layout = window.slices(window.has_column()).front().layout();
  reducer.store(window, out, reducer.combine(look_back->prefix(s, layout), scanned));
}

}  // namespace
}  // namespace cubist::memory

namespace cubist::library {

/// Where vectors run down the columns, the axis that they run along stays static.
Scan::Problem Scan::dynamic(Problem problem, op::Range range) {
  using namespace memory;
  if (has_varying_length(problem)) {
    // The classes are one tile, one group of tiles, and more.
    Problem longest = problem;
    make_length_dynamic({&longest.x, &longest.out}, range);
    const auto [tiling, tile] = Schedule::of(longest, {});
    const i64 group = i64{tile} * tiling.window.threads_across;
    const i64 length = problem.x.view().extent(-1);
    const i64 typical = length > tile ? group : typical_short_length(problem, tile);
    make_length_dynamic({&problem.x, &problem.out}, range,
                        range == op::Range::any || length > group ? many_tiles : typical);
  }
  make_tiled_rows_dynamic({&problem.x, &problem.out}, Schedule::of(problem, {}).tiling,
                          problem.has_fixed_rows, range);
  return problem;
}

std::vector<MemoryTiling> Scan::candidates(const Target& /*target*/, const Problem& problem) {
  return memory::distinct_tilings([&](const MemoryTiling& tiling) {
    const auto schedule = memory::Schedule::of(problem, tiling);
    return std::vector<i64>{schedule.tiling.threads, schedule.tiling.rows, schedule.columns};
  });
}

void Scan::kernel(Scope& s, const Problem& problem, const Config& tiling,
                  const Operands<op::Staged>& x) {
  using namespace memory;
  check_tiling(s.target(), tiling);
  scan_rows(s, Reducer::of(problem, x.x.extent(-1)), problem.exclusive,
            Schedule::of(problem, tiling), x.x, x.out);
}

}  // namespace cubist::library
