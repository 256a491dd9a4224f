// A hierarchical scan over the digits of a column's number: register, lane or warp. The up-sweep
// totals ever longer runs, and the down-sweep gives each run its prefix.
module;
#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

module cubist.tile;

import cubist.ir;
import :column_order;
import :digits;
import :node;
import :partials;

namespace cubist::detail {
namespace {

struct Level {
  Digit digit;
  bool is_of_registers;
};

/// By the number of a run's first register.
using Runs = std::map<int, Partial>;

class Scan {
 public:
  Scan(const Items& items, Combine combine, bool reverse, Runs initial)
      : layout_(items.layout), combine_(combine), reverse_(reverse), initial_(std::move(initial)) {
    for (const bool is_of_registers : {true, false}) {
      for (const Digit& digit :
           is_of_registers ? register_digits(layout_) : thread_digits(layout_)) {
        if (digit.column != 0) {
          levels_.push_back({digit, is_of_registers});
        }
      }
    }
    std::ranges::sort(levels_, {}, [](const Level& level) { return level.digit.column; });
  }

  /// For each run, all that comes before it in its row. The runs span the levels below `level`.
  [[nodiscard]] Runs prefixes(const Runs& runs, int level = 0) const {
    if (level == std::ssize(levels_)) {
      return initial_;
    }
    const auto& [digit, is_of_registers] = levels_[level];
    if (is_of_registers) {
      return over_registers(runs, level);
    }
    Runs within;
    Runs totals;
    const bool is_last = level + 1 == std::ssize(levels_);
    if (digit.is_of_lanes()) {
      for (const auto& [place, run] : runs) {
        const Partial inclusive = over_lanes(run, digit);
        within[place] = from_earlier_lane(inclusive, digit, 1);
        totals[place] = is_last ? inclusive : from_last_lane(inclusive, digit);
      }
    } else {
      over_warps(runs, level, within, totals);
    }
    Runs result = prefixes(totals, level + 1);
    for (auto& [place, prefix] : result) {
      prefix = merge(prefix, within.at(place), combine_);
    }
    return result;
  }

 private:
  [[nodiscard]] int nth(int index, int count) const { return reverse_ ? count - 1 - index : index; }

  [[nodiscard]] Runs over_registers(const Runs& runs, int level) const {
    const Digit& digit = levels_[level].digit;
    const auto member = [&](int first, int i) { return first + nth(i, digit.extent) * digit.step; };
    Runs totals;
    for (const auto& [place, run] : runs) {
      for (int i = 0; digit.of(place) == 0 && i < digit.extent; ++i) {
        const Partial& next = runs.at(member(place, i));
        totals[place] = i == 0 ? next : merge(totals[place], next, combine_);
      }
    }
    Runs result;
    for (auto [first, prefix] : prefixes(totals, level + 1)) {
      for (int i = 0; i < digit.extent; ++i) {
        result[member(first, i)] = prefix;
        prefix = merge(prefix, runs.at(member(first, i)), combine_);
      }
    }
    return result;
  }

  [[nodiscard]] Partial from_earlier_lane(const Partial& own, const Digit& digit,
                                          int distance) const {
    const Value<i32> index = own_digit(digit);
    const auto mode = reverse_ ? ir::ShuffleMode::down : ir::ShuffleMode::up;
    const Partial other = shuffled(mode, own, distance * digit.step);
    return only_if(reverse_ ? index < digit.extent - distance : index >= distance, other);
  }

  [[nodiscard]] Partial from_last_lane(const Partial& own, const Digit& digit) const {
    const int bits = (digit.extent - 1) * digit.step;
    const Value<i32> lane = Scope::current().lane();
    return shuffled(ir::ShuffleMode::index, own, reverse_ ? lane & ~bits : lane | bits);
  }

  /// A Kogge-Stone inclusive scan.
  [[nodiscard]] Partial over_lanes(Partial own, const Digit& digit) const {
    for (int distance = 1; distance < digit.extent; distance *= 2) {
      own = merge(from_earlier_lane(own, digit, distance), own, combine_);
    }
    return own;
  }

  void over_warps(const Runs& runs, int level, Runs& within, Runs& totals) const {
    Digits agreeing;
    for (const Level& lower : std::span{levels_}.first(level)) {
      if (!lower.is_of_registers) {
        agreeing.push_back(lower.digit);
      }
    }
    std::vector<Partial> own;
    for (const auto& [place, run] : runs) {
      own.push_back(run);
    }
    const WarpExchange exchange{layout_, {levels_[level].digit}, agreeing, own};
    const Value<i32>& self = exchange.own_member();
    const int members = exchange.members();
    for (int item = 0; const auto& [place, run] : runs) {
      if (exchange.suits_lanes()) {
        const Digit lanes{.extent = static_cast<int>(std::bit_ceil<u32>(members))};
        const Partial inclusive = over_lanes(exchange.read_by_lanes(item++), lanes);
        within[place] = only_if(self != nth(0, members),
                                shuffled(ir::ShuffleMode::index, inclusive,
                                         (reverse_ ? self + 1 : self - 1) & (warp_size - 1)));
        totals[place] = from_last_lane(inclusive, lanes);
        continue;
      }
      const std::vector<Partial> all = exchange.read_all(item++);
      within[place] = totals[place] = only_if(false, run);
      for (int i = 0; i < members; ++i) {
        const int member = nth(i, members);
        const Value<bool> is_earlier = reverse_ ? self < member : self > member;
        if (i + 1 < members) {
          within[place] = merge(within[place], only_if(is_earlier, all[member]), combine_);
        }
        totals[place] = merge(totals[place], all[member], combine_);
      }
    }
  }

  TileLayout layout_;
  Combine combine_;
  bool reverse_;
  Runs initial_;
  std::vector<Level> levels_;
};

/// The carry into each row, by the row's first register.
Runs initial_runs(const Items& items, const Parts* initial) {
  const TileLayout& layout = items.layout;
  const bool is_turned = items.over == Over::each_column;
  Parts values;
  for (const Bundle& part : initial != nullptr ? *initial : Parts{}) {
    if ((is_turned ? tile_rows(part) : tile_columns(part)) != 1) {
      refuse("a scan's initial value is one for each ", is_turned ? "column" : "row",
             ", not a tile of ", tile_rows(part), " x ", tile_columns(part));
    }
    values.push_back(items.are_tiles ? registers_in(part, is_turned ? layout.transposed() : layout)
                                     : part);
  }
  Runs runs;
  for (int place = 0; const Position& offset : register_offsets(layout)) {
    if (offset.column == 0) {
      Partial& first =
          runs[place] = {.parts = items.registers[place].parts, .is_present = initial != nullptr};
      for (std::size_t i = 0; i < values.size(); ++i) {
        first.parts[i] = items.are_tiles ? Bundle::of(values[i].at(place)) : values[i];
      }
    }
    ++place;
  }
  return runs;
}

Parts scan_items(const Items& items, Combine combine, const Parts* initial, bool reverse) {
  if (items.over == Over::team && items.are_tiles) {
    refuse(
        "a team's scan takes a value from each thread; for a tile, use row_scan() or "
        "column_scan()");
  }
  if (items.order.kind == ColumnOrder::Kind::permuted) {
    refuse("a scan needs its columns in order; make the RowWindow with {.in_order = true}");
  }
  Runs runs;
  for (int place = 0; const Partial& own : items.registers) {
    runs[place++] = own;
  }
  const Scan scan{items, combine, reverse, initial_runs(items, initial)};
  std::vector<Partial> results;
  for (const auto& [place, prefix] : scan.prefixes(runs)) {
    results.push_back(initial != nullptr ? prefix : merge(prefix, runs.at(place), combine));
  }
  return items.results(items.layout, results);
}

}  // namespace

Parts scan_parts(const Parts& parts, Over over, Combine combine, const Parts* initial,
                 const TileScanOptions& options) {
  return scan_items(Items::of(parts, over, {}), combine, initial, options.reverse);
}

Bundle cumulative_sum(const Bundle& tile, Over over, const TileScanOptions& options) {
  const auto add = [](const Parts& a, const Parts& b) {
    return apply_built_in(BuiltIn::sum, a, b);
  };
  const Items items = Items::of({tile}, over, identity_of(BuiltIn::sum, tile.type()));
  return scan_items(items, add, nullptr, options.reverse).front();
}

}  // namespace cubist::detail
