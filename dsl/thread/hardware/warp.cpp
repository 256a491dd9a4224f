module;
#include <array>
#include <bit>
#include <span>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {

detail::Bundle detail::shuffle(ir::ShuffleMode mode, const Bundle& source, const Value<i32>& lane) {
  if (source.tile) {
    refuse(
        "a shuffle moves values between lanes, which a register tile hides; move its elements "
        "with row_gather(), column_gather() or a reduction such as row_sum()");
  }
  const DType type = source.type();
  const auto move = [&](const AnyValue& word) {
    return compute(ir::Opcode::shuffle, word.type, {word, lane.any()}, mode);
  };
  return Bundle::generate(source.size(), [&](int place) {
    const AnyValue& value = source.at(place);
    if (size_of(type) == 4) {
      return move(value);
    }
    if (size_of(type) == 8) {
      const std::vector<AnyValue> words = reinterpret({&value, 1}, DType::u32);
      return reinterpret(std::array{move(words[0]), move(words[1])}, type).front();
    }
    if (type == DType::boolean) {
      return convert(move(convert(value, DType::u32)), type);
    }
    const std::vector<AnyValue> repeated(4 / size_of(type), value);
    const AnyValue moved = move(reinterpret(repeated, DType::u32).front());
    return reinterpret({&moved, 1}, type).front();
  });
}

void detail::check_group_width(int width) {
  if (width < 1 || width > warp_size || !std::has_single_bit(static_cast<u32>(width))) {
    refuse("a group of lanes is 1, 2, 4, 8, 16 or 32 wide, not ", width);
  }
}

Value<u32> ballot(const Value<bool>& condition, Here here) {
  const CallSite site{here};
  return Value<u32>{detail::compute(ir::Opcode::ballot, DType::u32, {condition.any()})};
}

Value<bool> warp_any(const Value<bool>& condition, Here here) {
  const CallSite site{here};
  return ballot(condition) != 0;
}

Value<bool> warp_all(const Value<bool>& condition, Here here) {
  const CallSite site{here};
  return ballot(!condition) == 0;
}

Value<bool> elect(Here here) {
  const CallSite site{here};
  const Scope& s = Scope::current();
  if (!s.target().has(Feature::elect)) {
    return s.lane() == 0;
  }
  return Value<bool>{detail::compute(ir::Opcode::elect, DType::boolean)};
}

}  // namespace cubist
