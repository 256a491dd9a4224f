// C++ computes `row * 100000LL` in 64 bits, and narrows the result where it is stored in an int.
// Here both results are recorded, and the simplifier removes the one that nothing uses. So a wide
// host operand costs a kernel nothing unless the high bits may matter.
module;
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

using ir::Opcode;

DType type_in_cxx(const Bundle& bundle) {
  return bundle.promotion.value_or(bundle.type());
}

DType common_type(const Bundle& a, const Bundle& b) {
  const auto rank = [](DType type) { return std::pair{size_of(type), !is_signed_integer(type)}; };
  return rank(type_in_cxx(a)) < rank(type_in_cxx(b)) ? type_in_cxx(b) : type_in_cxx(a);
}

Bundle widen(const Bundle& bundle, DType type) {
  return convert(convert(bundle.promoted ? *bundle.promoted : bundle, type_in_cxx(bundle)), type);
}

/// Whether converting the staged values to `type` gives what `widen` does.
bool is_exact(const Bundle& bundle, DType type) {
  return !bundle.promotion || (!bundle.promoted && (size_of(*bundle.promotion) >= size_of(type) ||
                                                    !is_signed_integer(bundle.type())));
}

Bundle promote(Bundle narrow, DType type, std::optional<Bundle> wide = {}) {
  if (narrow.type() != DType::boolean) {
    narrow.promotion = type;
    narrow.promoted = wide ? std::make_shared<Bundle>(std::move(*wide)) : nullptr;
  }
  return narrow;
}

bool can_overflow(Opcode opcode) {
  return opcode == Opcode::add || opcode == Opcode::subtract || opcode == Opcode::multiply ||
         opcode == Opcode::shift_left;
}

bool is_bitwise(Opcode opcode) {
  return opcode == Opcode::bit_and || opcode == Opcode::bit_or || opcode == Opcode::bit_xor;
}

Bundle constant(DType type, i64 number) {
  return Bundle::of(AnyValue::integer(type, number));
}

/// Whether `wide` lies from `lowest` to `highest`.
Bundle lies_in(const Bundle& wide, i64 lowest, i64 highest) {
  const Bundle number = convert(wide, DType::i64);
  const Bundle above = apply(Opcode::less_equal, constant(DType::i64, lowest), number);
  return apply(Opcode::bit_and, above,
               apply(Opcode::less_equal, number, constant(DType::i64, highest)));
}

/// Whether the staged values are the very numbers that `widen` gives.
Bundle is_unchanged(const Bundle& bundle, DType type) {
  const auto [lowest, highest] = range_of(bundle.type());
  return lies_in(widen(bundle, type), is_signed_integer(type) ? lowest : 0, highest);
}

/// `wide`, which equals `narrow` where `agree` holds. If the simplifier proves that it always does,
/// only the narrow arithmetic is left.
Bundle either(const Bundle& agree, const Bundle& narrow, const Bundle& wide) {
  const Bundle staged = choose(agree, narrow, convert(wide, narrow.type()));
  return promote(staged, wide.type(), choose(agree, convert(narrow, wide.type()), wide));
}

/// C++ has no `max(i - size, 0)`, so such functions keep the sign of the staged type.
DType type_for_order(DType staged, DType common) {
  return is_signed_integer(staged) && common == DType::u64 ? DType::i64 : common;
}

}  // namespace

Bundle without_promotion(Bundle bundle) {
  bundle.promotion.reset();
  bundle.promoted.reset();
  return bundle;
}

Bundle apply_promoted(Opcode opcode, const Bundle& a) {
  if (!a.promotion) {
    return apply(opcode, a);
  }
  if (opcode == Opcode::abs) {
    const DType type = type_for_order(a.type(), *a.promotion);
    const Bundle wide = apply(opcode, widen(a, type));
    return promote(convert(wide, a.type()), type, wide);
  }
  const DType type = *a.promotion;
  return promote(apply(opcode, a), type, apply(opcode, widen(a, type)));
}

Bundle apply_promoted(Opcode opcode, const Bundle& a, const Bundle& b) {
  // The type of a shift's count does not affect the type of its result.
  const bool shifts = opcode == Opcode::shift_left || opcode == Opcode::shift_right;
  if (!a.promotion && (shifts || !b.promotion)) {
    return apply(opcode, a, b);
  }
  DType type = shifts ? type_in_cxx(a) : common_type(a, b);
  if (opcode == Opcode::min || opcode == Opcode::max) {
    type = type_for_order(a.type(), type);
  }
  const bool sign_matters = is_signed_integer(a.type()) && !is_signed_integer(type) &&
                            !is_bitwise(opcode) && opcode != Opcode::equal &&
                            opcode != Opcode::not_equal;
  if (!can_overflow(opcode) && !sign_matters && is_exact(a, type) &&
      (shifts || is_exact(b, type))) {
    return promote(apply(opcode, a, b), type);
  }
  const Bundle left = widen(a, type);
  const Bundle wide = apply(opcode, left, widen(b, type));
  const Bundle narrow = apply(opcode, a, b);
  if (can_overflow(opcode) || is_bitwise(opcode)) {
    return promote(narrow, type, wide);
  }
  const Bundle left_agrees = is_unchanged(a, type);
  return either(shifts ? left_agrees : apply(Opcode::bit_and, left_agrees, is_unchanged(b, type)),
                narrow, wide);
}

Bundle choose_promoted(const Bundle& condition, const Bundle& if_true, const Bundle& if_false) {
  Bundle narrow = choose(condition, if_true, if_false);
  if (!if_true.promotion && !if_false.promotion) {
    return narrow;
  }
  const DType type = common_type(if_true, if_false);
  if (is_exact(if_true, type) && is_exact(if_false, type)) {
    return promote(narrow, type);
  }
  const Bundle first = widen(if_true, type);
  return promote(narrow, type, choose(condition, first, widen(if_false, type)));
}

Bundle branch_promoted(const Value<bool>& condition, FunctionRef<Bundle()> if_true,
                       FunctionRef<Bundle()> if_false, Here here) {
  if (const std::optional<bool> known = condition.known()) {
    const Bundle taken = *known ? if_true() : if_false();
    return taken.promotion ? taken : promote(taken, DType::i64);
  }
  // The common type is known only after both arms, and an i64 holds the bits of any.
  std::optional<AnyVariable> narrow;
  std::optional<AnyVariable> wide;
  Bundle first;
  Bundle second;
  const auto write = [&](const Bundle& given) {
    narrow->write(given);
    wide->write(widen(given, DType::i64));
  };
  const auto take_true = [&] {
    first = if_true();
    narrow.emplace(first, "", 1);
    wide.emplace(widen(first, DType::i64), "", 1);
    write(first);
  };
  const auto take_false = [&] {
    second = if_false();
    write(second);
  };
  branch(condition, take_true, take_false, here);
  const DType type = common_type(first, second);
  const Bundle result = narrow->read();
  return promote(result, type, convert(wide->read(), type));
}

Bundle convert_promoted(const Bundle& source, DType type) {
  const bool drops_high_bits = is_integer(type) && size_of(type) <= size_of(source.type());
  Bundle narrow = convert(source, type);
  if (!source.promotion || drops_high_bits) {
    return narrow;
  }
  const Bundle agree = is_unchanged(source, *source.promotion);
  return choose(agree, narrow, widen(source, type));
}

Bundle apply_compound(Opcode opcode, const Bundle& place, const Bundle& operand) {
  return without_promotion(apply_promoted(opcode, without_promotion(place), operand));
}

Bundle promote_like(const Bundle& source, const Bundle& place) {
  const DType type = type_in_cxx(place);
  const Bundle narrow = source.broadcast_like(place);
  return is_exact(source, type) ? promote(narrow, type)
                                : promote(narrow, type, widen(source, type).broadcast_like(place));
}

Bundle narrow_checked(const Bundle& bundle) {
  if (is_exact(bundle, DType::i64) || size_of(type_in_cxx(bundle)) == size_of(bundle.type())) {
    return without_promotion(bundle);
  }
  const std::string message =
      concat("a wide host operand gives a result that does not fit in ", name_of(bundle.type()),
             ", the type that it has here; cast<i64>() it, or cast<", name_of(bundle.type()),
             ">() it to have it wrap");
  const auto [lowest, highest] = range_of(bundle.type());
  const Bundle all_fit = lies_in(widen(bundle, DType::i64), lowest, highest);
  const Bundle narrow = without_promotion(bundle);
  return elementwise(std::array{&narrow, &all_fit}, narrow.type(), [message](Bundles lines) {
    for (const AnyValue& fits : lines[1]->values) {
      if (fits.bits() == 0) {
        refuse(message);
      }
      if (!fits.bits()) {
        record(Opcode::assertion, {fits}, ir::Text{message});
      }
    }
    return *lines[0];
  });
}

}  // namespace cubist::detail
