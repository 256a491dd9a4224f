module;
#include <algorithm>
#include <bit>
#include <deque>
#include <functional>
#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :column_order;
import :convert;
import :digits;
import :node;
import :partials;
import :state;

namespace cubist::detail {
namespace {

constexpr int word_bytes = 4;

/// A larger exchange shares the team's scratch memory, at the price of a second barrier.
constexpr int largest_own_buffer = 1024;

void append_words(const AnyValue& value, std::vector<AnyValue>& words) {
  const Bundle whole =
      value.type == DType::boolean
          ? convert(Bundle::of(value), DType::u32)
          : Bundle::of(value).broadcast_to(std::max(word_bytes / size_of(value.type), 1));
  const Bundle own = reinterpret(whole, DType::u32);
  words.insert(words.end(), own.values.begin(), own.values.end());
}

AnyValue take_value(std::span<const AnyValue>& words, DType type) {
  const std::span own = words.first(std::max(size_of(type) / word_bytes, 1));
  words = words.subspan(own.size());
  return type == DType::boolean ? convert(Bundle::of(own.front()), type).values.front()
                                : reinterpret(own, type).front();
}

/// Tiles that have no layout yet get one that suits a direction across their contiguous axis.
TileLayout layout_to_combine(const Parts& parts, Over over) {
  const TileLayout layout = common_layout(parts);
  const Preference wish = common_preference(parts, common_shape(parts));
  if (wish.layout || is_fragment(layout) ||
      over != (wish.column_major ? Over::each_row : Over::each_column)) {
    return layout;
  }
  return wish.column_major ? stacked(layout.transposed()).transposed() : stacked(layout);
}

/// A buffer that the team can write at once, and read after one barrier. In a loop it is
/// double-buffered: no warp can be two exchanges ahead of another.
Address own_buffer(int bytes) {
  const Team team = current_team();
  const int turns = is_inside_loop() ? 2 : 1;
  const int pitch = static_cast<int>(ceil_div(bytes, vector_bytes)) * vector_bytes;
  const AnyTensor buffer = Scope::allocate_shared(
      "partial results", DType::u32, {team.count, turns, pitch / word_bytes}, vector_bytes);
  const Address start = std::get<Address>(buffer.storage).plus_bytes(team.index * (turns * pitch));
  if (turns == 1) {
    return start;
  }
  const AnyVariable turn = kernel_counter("partials_turn", 0);
  const Value<u32> now = read(turn);
  turn.write((now ^ 1).bundle());
  return start.plus_bytes(now * pitch);
}

}  // namespace

Parts choose_parts(const Bundle& condition, const Parts& if_true, Parts if_false) {
  for (std::size_t i = 0; i < if_false.size(); ++i) {
    if_false[i] = choose(condition, if_true[i], if_false[i]);
  }
  return if_false;
}

Partial merge(const Partial& earlier, const Partial& later, Combine combine) {
  if (earlier.is_present.known() == false) {
    return later;
  }
  if (later.is_present.known() == false) {
    return earlier;
  }
  const Parts after =
      choose_parts(later.is_present.bundle(), combine(earlier.parts, later.parts), earlier.parts);
  const bool is_certain = earlier.is_present.known() || later.is_present.known();
  return {.parts = choose_parts(earlier.is_present.bundle(), after, later.parts),
          .is_present = is_certain ? Value<bool>{true} : earlier.is_present | later.is_present};
}

Partial only_if(const Value<bool>& condition, const Partial& partial) {
  return {.parts = partial.parts, .is_present = both(condition, partial.is_present)};
}

Partial shuffled(ir::ShuffleMode mode, const Partial& partial, const Value<i32>& lane) {
  if (partial.is_present.known() == false) {
    return partial;
  }
  Partial moved = partial;
  for (Bundle& part : moved.parts) {
    part = shuffle(mode, part, lane);
  }
  if (!partial.is_present.known()) {
    moved.is_present = Value<bool>{shuffle(mode, partial.is_present.bundle(), lane)};
  }
  return moved;
}

Items Items::of(const Parts& parts, Over over, const std::optional<AnyValue>& identity) {
  if (std::ranges::none_of(parts, [](const Bundle& part) { return part.tile != nullptr; })) {
    if (over != Over::team || parts.empty()) {
      refuse("this needs a register tile, or a tuple or a struct of them");
    }
    const int threads = current_team().size();
    return {.layout = TileLayout::blocked(1, threads, threads / warp_size, 1, threads),
            .registers = {{.parts = parts}},
            .over = over,
            .are_tiles = false};
  }
  for (const Bundle& part : over == Over::each_column ? parts : Parts{}) {
    check_plain_columns(part, "a column_ function");
  }
  const TileLayout layout = layout_to_combine(parts, over);
  Items items{.layout = over == Over::each_column ? layout.transposed() : layout,
              .registers = std::vector<Partial>(layout.registers()),
              .over = over,
              .order = common_order(parts),
              .are_tiles = true};
  for (const Bundle& part : parts) {
    const Bundle values = registers_in(part, layout);
    for (int place = 0; place < layout.registers(); ++place) {
      items.registers[place].parts.push_back(Bundle::of(values.at(place)));
    }
  }
  const Placement placement{items.layout};
  for (int place = 0; Partial& own : items.registers) {
    own.is_present = over == Over::team ? placement.holds(place) : placement.holds_column(place);
    if (identity && !own.is_present.known()) {
      own.parts = choose_parts(own.is_present.bundle(), own.parts, {Bundle::of(*identity)});
      own.is_present = true;
    }
    ++place;
  }
  return items;
}

Parts Items::results(const TileLayout& result, std::span<const Partial> values) const {
  if (!are_tiles) {
    return values.front().parts;
  }
  Parts tiles;
  for (std::size_t part = 0; part < values.front().parts.size(); ++part) {
    tiles.push_back(fixed_tile(over == Over::each_column ? result.transposed() : result,
                               Bundle::generate(result.registers(), [&](int place) {
                                 return values[place].parts[part].values.front();
                               })));
    with_order(tiles.back(), order);
  }
  return tiles;
}

WarpExchange::WarpExchange(const TileLayout& layout, const Digits& members, const Digits& agreeing,
                           std::span<const Partial> own)
    : model_(own.front().parts), has_flags_(std::ranges::any_of(own, [](const Partial& partial) {
        return partial.is_present.known() != true;
      })) {
  for (const Digit& digit : members) {
    own_member_ += own_digit(digit) * members_;
    members_ *= digit.extent;
  }
  Value<i32> group = 0;
  Value<bool> writes = true;
  int agreeing_lanes = 1;
  for (const Digit& digit : thread_digits(layout)) {
    const auto is_among = [&](const Digits& digits) {
      return std::ranges::find(digits, digit.step, &Digit::step) != digits.end();
    };
    if (digit.replicates() || is_among(agreeing)) {
      writes = both(writes, own_digit(digit) == 0);
      agreeing_lanes *= digit.is_of_lanes() ? digit.extent : 1;
    } else if (!is_among(members)) {
      group += own_digit(digit) * groups_;
      groups_ *= digit.extent;
    }
  }
  suits_lanes_ = agreeing_lanes == warp_size && members_ > 8;

  std::vector<AnyValue> words;
  for (const Partial& partial : own) {
    for (const Bundle& part : partial.parts) {
      std::ranges::for_each(part.values,
                            [&](const AnyValue& value) { append_words(value, words); });
    }
    if (has_flags_) {
      append_words(partial.is_present.any(), words);
    }
  }
  words_ = static_cast<int>(words.size() / own.size());
  const int bytes = static_cast<int>(words.size()) * groups_ * members_ * word_bytes;
  const bool has_own_buffer = bytes <= largest_own_buffer;
  start_ = (has_own_buffer ? own_buffer(bytes) : team_scratch(bytes))
               .plus_bytes(group * (members_ * word_bytes));
  if (!has_own_buffer) {
    sync_team();
  }
  Scope::current().if_(writes, [&] {
    for (int i = 0; i < std::ssize(words); ++i) {
      address(0, i)
          .plus_bytes(own_member_ * word_bytes)
          .store_bundle(Bundle::of(words[i]), word_bytes);
    }
  });
  sync_team();
}

std::vector<Partial> WarpExchange::read_all(int item) const {
  std::vector<std::vector<AnyValue>> words(members_);
  for (int word = 0; word < words_; ++word) {
    const Bundle line =
        address(item, word)
            .load_bundle(DType::u32, members_, std::gcd(members_ * word_bytes, vector_bytes));
    for (int member = 0; member < members_; ++member) {
      words[member].push_back(line.values[member]);
    }
  }
  std::vector<Partial> all;
  all.reserve(words.size());
  for (const std::vector<AnyValue>& of_member : words) {
    all.push_back(unpack(of_member));
  }
  return all;
}

Partial WarpExchange::read_by_lanes(int item) const {
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<u32>(members_)));
  const Value<i32> lane = Scope::current().lane() % lanes;
  const Value<i32> member = lanes == members_ ? lane : min(lane, members_ - 1);
  const Bundle words = Bundle::generate(words_, [&](int word) {
    const Address place = address(item, word).plus_bytes(member * word_bytes);
    return place.load_bundle(DType::u32, 1, word_bytes).values.front();
  });
  return only_if(lanes == members_ ? Value<bool>{true} : lane < members_, unpack(words.values));
}

Address WarpExchange::address(int item, int word) const {
  return start_->plus_bytes((item * words_ + word) * groups_ * members_ * word_bytes);
}

Partial WarpExchange::unpack(std::span<const AnyValue> words) const {
  Partial partial{.parts = model_};
  for (Bundle& part : partial.parts) {
    for (AnyValue& value : part.values) {
      value = take_value(words, value.type);
    }
  }
  if (has_flags_) {
    partial.is_present = Value<bool>{take_value(words, DType::boolean)};
  }
  return partial;
}

Parts apply_built_in(BuiltIn operation, const Parts& a, const Parts& b) {
  using ir::Opcode;
  const bool is_bool = a.front().type() == DType::boolean;
  if (operation == BuiltIn::sum && is_bool) {
    refuse("bools have no sum; cast<i32>() them first, or take their maximum for any");
  }
  const Opcode larger = is_bool ? Opcode::bit_or : Opcode::max;
  const Opcode smaller = is_bool ? Opcode::bit_and : Opcode::min;
  const Opcode order = operation == BuiltIn::max ? larger : smaller;
  return {apply(operation == BuiltIn::sum ? Opcode::add : order, a.front(), b.front())};
}

AnyValue identity_of(BuiltIn operation, DType type) {
  constexpr f64 endless = std::numeric_limits<f64>::infinity();
  if (is_float(type)) {
    const f64 extreme = operation == BuiltIn::max ? -endless : endless;
    return AnyValue::real(type, operation == BuiltIn::sum ? -0.0 : extreme);
  }
  const u64 ones = type == DType::boolean ? 1 : ~u64{0} >> (64 - 8 * size_of(type));
  const u64 highest = is_signed_integer(type) ? ones / 2 : ones;
  const u64 extreme = operation == BuiltIn::max ? ones ^ highest : highest;
  return AnyValue::constant(type, operation == BuiltIn::sum ? 0 : extreme);
}

}  // namespace cubist::detail
