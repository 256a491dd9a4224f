// A reduction goes through each thread's registers, then a butterfly of shuffles, then shared
// memory if several warps take part.
module;
#include <bit>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

module cubist.tile;

import cubist.ir;
import :digits;
import :node;
import :partials;

namespace cubist::detail {
namespace {

struct Reduction {
  Combine combine;
  std::optional<AnyValue> identity;  ///< of a built-in one, which also commutes to the last bit

  [[nodiscard]] Partial in_order(std::span<const Partial> partials) const {
    Partial total = partials.front();
    for (const Partial& next : partials.subspan(1)) {
      total = merge(total, next, combine);
    }
    return total;
  }

  /// Pairwise summation over short sequential chains, which keeps a long sum's error low.
  [[nodiscard]] Partial by_pairs(std::span<const Partial> partials) const {
    constexpr std::size_t longest_chain = 8;
    if (partials.size() <= longest_chain) {
      return in_order(partials);
    }
    const Partial first = by_pairs(partials.first(partials.size() / 2));
    return merge(first, by_pairs(partials.subspan(partials.size() / 2)), combine);
  }

  /// Every lane gets the same bits: if the order could matter, the lower lane goes first in both.
  [[nodiscard]] Partial across_lanes(Partial total, const Digit& digit) const {
    for (int mask = digit.step; mask < digit.step * digit.extent; mask *= 2) {
      const Partial other = shuffled(ir::ShuffleMode::butterfly, total, mask);
      if (identity) {
        total = merge(total, other, combine);
        continue;
      }
      const Value<bool> is_lower = (Scope::current().lane() & mask) == 0;
      const Partial lower = chosen(is_lower, total, other);
      total = merge(lower, chosen(is_lower, other, total), combine);
    }
    return total;
  }

  static Partial chosen(const Value<bool>& condition, const Partial& if_true, Partial if_false) {
    if_false.parts = choose_parts(condition.bundle(), if_true.parts, if_false.parts);
    if (!if_false.is_present.known()) {
      if_false.is_present = select(condition, if_true.is_present, if_false.is_present);
    }
    return if_false;
  }

  [[nodiscard]] Parts of(const Parts& parts, Over over) const {
    const Items items = Items::of(parts, over, identity);
    const TileLayout& layout = items.layout;
    const TileLayout result = resized(layout, over == Over::team ? 1 : layout.rows, 1);
    std::vector<std::vector<Partial>> groups(result.registers());
    for (int place = 0; const int group : broadcast_registers(layout, result.rows, 1)) {
      groups[group].push_back(items.registers[place++]);
    }
    Digits lanes;
    Digits warps;
    for (const Digit& digit : thread_digits(layout)) {
      if (items.combines(digit)) {
        (digit.is_of_lanes() ? lanes : warps).push_back(digit);
      }
    }

    // Beside an MMA's accumulator, too few registers are left for a tree's partial results.
    const bool is_tight = is_fragment(layout) || is_fragment(layout.transposed());
    std::vector<Partial> totals;
    for (const std::vector<Partial>& group : groups) {
      Partial& total = totals.emplace_back(is_tight ? in_order(group) : by_pairs(group));
      for (const Digit& digit : lanes) {
        total = across_lanes(total, digit);
      }
    }
    if (!warps.empty()) {
      const WarpExchange exchange{layout, warps, lanes, totals};
      const Digit members{.extent = static_cast<int>(std::bit_ceil<u32>(exchange.members()))};
      for (int item = 0; Partial& total : totals) {
        total = exchange.suits_lanes() ? across_lanes(exchange.read_by_lanes(item), members)
                                       : by_pairs(exchange.read_all(item));
        ++item;
      }
    }
    return items.results(result, totals);
  }
};

}  // namespace

Parts reduce_parts(const Parts& parts, Over over, Combine combine) {
  return Reduction{.combine = combine}.of(parts, over);
}

Bundle reduce_part(const Bundle& part, Over over, BuiltIn operation) {
  const auto combine = [&](const Parts& a, const Parts& b) {
    return apply_built_in(operation, a, b);
  };
  return Reduction{combine, identity_of(operation, part.type())}.of({part}, over).front();
}

}  // namespace cubist::detail
