// Each element becomes an unsigned key that also holds its index, so that no two are equal. A few
// of the largest are found by as many reductions, and more by a bitonic sort.
module;
#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

module cubist.tile;

import cubist.ir;
import :column_order;
import :convert;
import :digits;
import :node;
import :partials;

namespace cubist::detail {
namespace {

using ir::Opcode;

constexpr int most_reductions = 16;

DType unsigned_like(DType type) {
  const DType narrow = size_of(type) == 1 ? DType::u8 : DType::u16;
  const DType wide = size_of(type) == 4 ? DType::u32 : DType::u64;
  return size_of(type) <= 2 ? narrow : wide;
}

Bundle constant(DType type, u64 bits) {
  return Bundle::of(AnyValue::constant(type, bits));
}

/// Between elements and keys, of which the larger comes first. A key is one word with the index in
/// its low half; or, for elements of 64 bits, two. No key is 0, so 0 marks an element as taken.
class Keys {
 public:
  Keys(DType type, int columns, Order order)
      : type_(type),
        bits_(unsigned_like(type)),
        word_(size_of(type) <= 2 && columns < 0xFFFF ? DType::u32 : DType::u64),
        sign_(constant(bits_, u64{1} << (8 * size_of(type) - 1))),
        half_(constant(word_, u64{4} * size_of(word_))),
        last_index_(constant(word_, (u64{1} << (4 * size_of(word_))) - 1)),
        order_(order) {}

  [[nodiscard]] Parts of(const Bundle& tile, const Bundle& columns) const {
    const Bundle index = apply(Opcode::subtract, last_index_, convert(columns, word_));
    const Bundle rank = convert(rank_of(tile), word_);
    if (size_of(type_) == 8) {
      return {rank, index.broadcast_like(rank)};
    }
    return {apply(Opcode::bit_or, apply(Opcode::shift_left, rank, half_), index)};
  }

  [[nodiscard]] Bundle indices(const Parts& keys) const {
    return convert(apply(Opcode::bit_and, apply(Opcode::bit_not, keys.back()), last_index_),
                   DType::i32);
  }

  [[nodiscard]] Bundle values(const Parts& keys) const {
    Bundle rank = convert(
        keys.size() == 1 ? apply(Opcode::shift_right, keys.front(), half_) : keys.front(), bits_);
    rank = order_ == Order::descending ? rank : apply(Opcode::bit_not, rank);
    if (is_float(type_)) {
      rank = choose(apply(Opcode::less, rank, sign_), apply(Opcode::bit_not, rank),
                    apply(Opcode::bit_xor, rank, sign_));
    } else if (is_signed_integer(type_)) {
      rank = apply(Opcode::bit_xor, rank, sign_);
    }
    return reinterpret(rank, type_);
  }

 private:
  [[nodiscard]] Bundle rank_of(const Bundle& tile) const {
    const auto directed = [&](const Bundle& rank) {
      return order_ == Order::descending ? rank : apply(Opcode::bit_not, rank);
    };
    const Bundle bits = reinterpret(tile, bits_);
    if (!is_float(type_)) {
      return directed(is_signed_integer(type_) ? apply(Opcode::bit_xor, bits, sign_) : bits);
    }
    // Both zeros get the rank of +0.
    const Bundle rank = choose(apply(Opcode::less, sign_, bits), apply(Opcode::bit_not, bits),
                               apply(Opcode::bit_or, bits, sign_));
    const Bundle none = constant(bits_, 0);
    return choose(apply(Opcode::not_equal, tile, tile),
                  order_ == Order::ascending ? none : apply(Opcode::bit_not, none), directed(rank));
  }

  DType type_;
  DType bits_;
  DType word_;
  Bundle sign_;
  Bundle half_;
  Bundle last_index_;
  Order order_;
};

Bundle is_less(const Parts& a, const Parts& b) {
  const Bundle by_first = apply(Opcode::less, a.front(), b.front());
  return a.size() == 1 ? by_first
                       : choose(apply(Opcode::equal, a.front(), b.front()),
                                apply(Opcode::less, a.back(), b.back()), by_first);
}

Parts blank_like(const Parts& keys, int columns) {
  return Parts(keys.size(),
               filled_tile(tile_rows(keys.front()), columns, constant(keys.front().type(), 0)));
}

/// The largest key of each row; or the largest that is less than `last`.
Parts next_largest(const Parts& keys, const Parts& last) {
  if (keys.size() == 1 && last.empty()) {
    return {reduce_part(keys.front(), Over::each_row, BuiltIn::max)};
  }
  if (keys.size() == 1) {
    // The lesser keys wrap round to the top, in their order, so none needs a comparison.
    const Bundle wrapped = apply(Opcode::subtract, keys.front(), last.front());
    return {apply(Opcode::add, last.front(), reduce_part(wrapped, Over::each_row, BuiltIn::max))};
  }
  const auto larger = [](const Parts& a, const Parts& b) {
    return choose_parts(is_less(a, b), b, a);
  };
  const Parts left =
      last.empty() ? keys : choose_parts(is_less(keys, last), keys, blank_like(keys, 1));
  return reduce_parts(left, Over::each_row, larger);
}

Parts largest_by_reductions(const Parts& keys, int count) {
  Parts best = next_largest(keys, {});
  if (count == 1) {
    return best;
  }
  // In the threads that hold each row's result, so that none has to move.
  const TileLayout layout = widened(layout_of(best.front()), count, 1);
  Parts found;
  for (const Bundle& part : best) {
    found.push_back(fixed_tile(layout, registers_in(part, layout)));
  }
  for (int i = 1; i < count; ++i) {
    best = next_largest(keys, best);
    found = choose_parts((RegisterTile<i32>{index_row(count)} == i).bundle(), best, found);
  }
  return found;
}

Parts bitonic_sort(const Parts& unpadded) {
  const auto columns = static_cast<int>(std::bit_ceil<u32>(tile_columns(unpadded.front())));
  Parts keys = unpadded;
  for (Bundle& part : keys) {
    part = columns == tile_columns(part)
               ? part
               : with_part(blank_like(unpadded, columns).front(), 0, 0, part);
  }
  const TileLayout layout = common_layout(keys);
  const RegisterTile<i32> column{index_row(columns)};
  for (int sorted = 2; sorted <= columns; sorted *= 2) {
    for (int distance = sorted / 2; distance > 0; distance /= 2) {
      const auto partner = [distance]<class I>(const PositionOf<I>& at) {
        return PositionOf<I>{at.row, at.column ^ distance};
      };
      Parts others;
      for (const Bundle& part : keys) {
        others.push_back(
            fixed_tile(layout, permute_elements("sort", {layout, registers_in(part, layout)},
                                                layout, PositionMap::of(partner), distance)));
      }
      const auto wants_larger = ((column & distance) == 0) == ((column & sorted) == 0);
      keys = choose_parts(apply(Opcode::equal, is_less(keys, others), wants_larger.bundle()),
                          others, keys);
    }
  }
  return keys;
}

}  // namespace

std::pair<Bundle, Bundle> first_in_rows(const Bundle& tile, int count, Order order) {
  const int columns = tile_columns(tile);
  if (count < 1 || count > columns) {
    refuse("the top ", count, " cannot be taken from ", columns, " elements");
  }
  const ColumnOrder window = common_order({&tile, 1});
  const Keys code{tile.type(), window.is_of_window() ? std::numeric_limits<int>::max() : columns,
                  order};
  const Bundle numbers = window.is_of_window() ? window.numbers() : index_row(columns);
  Parts keys = code.of(tile, numbers);
  if (window.is_of_window()) {
    if (count == columns && count > 1) {
      check_plain_columns(tile, "a sort");
    }
    keys = choose_parts((RegisterTile<i32>{numbers} < 0).bundle(), blank_like(keys, 1), keys);
    for (Bundle& part : keys) {
      with_order(part, {});  // each key holds its column, so their order does not matter
    }
  }
  if (count <= most_reductions && (count < columns || count == 1)) {
    keys = largest_by_reductions(keys, count);
  } else {
    keys = bitonic_sort(keys);
    for (Bundle& part : keys) {
      part = part_of(part, 0, 0, tile_rows(tile), count);
    }
  }
  return {code.values(keys), code.indices(keys)};
}

}  // namespace cubist::detail
