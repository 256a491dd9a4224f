// The rules for the host plan.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.ir;

import :rules;

namespace cubist::ir {
namespace {

using detail::join;

bool all_exist(const Plan& plan, std::span<const ExpressionId> ids) {
  return std::ranges::all_of(ids,
                             [&](ExpressionId id) { return index(id) < plan.expressions.size(); });
}

bool all_within(std::span<const int> numbers, int low, int high) {
  return std::ranges::all_of(numbers, [&](int number) { return number >= low && number <= high; });
}

bool is_argument(const Plan& plan, int position) {
  return position >= 0 && position < std::ssize(plan.arguments);
}

bool is_sound(const Plan& plan, const Expression& expression, std::size_t position) {
  if (expression.is_binary()) {
    return index(expression.operands[0]) < position && index(expression.operands[1]) < position;
  }
  if (expression.kind < ExpressionKind::address || expression.kind > ExpressionKind::scalar) {
    return true;
  }
  if (!is_argument(plan, expression.argument)) {
    return false;
  }
  const Argument& argument = plan.arguments[expression.argument];
  if (expression.kind == ExpressionKind::extent || expression.kind == ExpressionKind::stride) {
    return argument.is_tensor && expression.axis >= 0 && expression.axis < argument.rank;
  }
  return argument.is_tensor == (expression.kind == ExpressionKind::address);
}

Fault find_argument_fault(const Plan& plan, const Argument& argument) {
  if (argument.rank < 0 || argument.rank > max_rank) {
    return fault("argument '", argument.name, "' has rank ", argument.rank, "; the most is ",
                 max_rank);
  }
  if (argument.in_place_with && !is_argument(plan, *argument.in_place_with)) {
    return fault("argument '", argument.name, "' is in place with one that does not exist");
  }
  return {};
}

Fault find_scratch_fault(const Plan& plan) {
  std::vector<bool> uses_address;
  uses_address.reserve(plan.expressions.size());
  for (const Expression& expression : plan.expressions) {
    const auto [left, right] = expression.operands;
    uses_address.push_back(expression.is_binary()
                               ? uses_address[index(left)] || uses_address[index(right)]
                               : expression.kind == ExpressionKind::address ||
                                     expression.kind == ExpressionKind::workspace);
  }
  for (const Scratch& scratch : plan.scratch) {
    if (!all_exist(plan, std::array{scratch.offset, scratch.bytes}) ||
        uses_address[index(scratch.offset)] || uses_address[index(scratch.bytes)]) {
      return fault("the size and offset of scratch '", scratch.name,
                   "' must be known at launch, and depend on no address");
    }
  }
  return {};
}

Fault find_layout_fault(const Plan& plan, const TensorMapRecipe& map) {
  const std::size_t rank = map.extents.size();
  const std::size_t least = map.im2col ? 3 : 1;
  if (rank < least || rank > max_tensor_map_rank) {
    return fault("it has ", rank, " axes, but TMA takes ", least, " to ", max_tensor_map_rank);
  }
  if (map.byte_strides.size() != rank - 1 || map.element_strides.size() != rank ||
      map.box.size() != (map.im2col ? 0 : rank)) {
    return fault("its strides and box do not fit its ", rank, " axes");
  }
  if (!all_exist(plan, {&map.address, 1}) || !all_exist(plan, map.extents) ||
      !all_exist(plan, map.byte_strides)) {
    return fault("it names an expression that does not exist");
  }
  bool may_be_empty = false;
  for (const ExpressionId id : map.extents) {
    const bool known = plan[id].kind == ExpressionKind::constant;
    may_be_empty = may_be_empty || (known && plan[id].constant == 0);
    if (known && (plan[id].constant < 0 || plan[id].constant > i64{1} << 32)) {
      return fault("an extent is ", plan[id].constant, ", but TMA takes at most 2^32");
    }
  }
  for (const ExpressionId id : map.byte_strides) {
    const i64 pitch = plan[id].kind == ExpressionKind::constant ? plan[id].constant : 0;
    if (!may_be_empty && (pitch < 0 || pitch % 16 != 0 || pitch >= i64{1} << 40)) {
      return fault("a pitch is ", pitch,
                   " bytes, but TMA needs a multiple of 16 bytes below 2^40; pad the rows");
    }
  }
  return {};
}

Fault find_window_fault(const Im2col& window, std::size_t rank) {
  constexpr std::array corner_bits{16, 8, 5};
  const int limit = 1 << (corner_bits.at(rank - 3) - 1);
  for (const auto* corner : {&window.lower_corner, &window.upper_corner}) {
    if (corner->size() != rank - 2 || !all_within(*corner, -limit, limit - 1)) {
      return fault("an im2col corner is [", join(*corner), "], but needs ", rank - 2,
                   " numbers from ", -limit, " to ", limit - 1);
    }
  }
  if (window.channels < 1 || window.channels > 256 || window.pixels < 1 || window.pixels > 1024) {
    return fault("im2col loads 1 to 256 channels of 1 to 1024 pixels, not ", window.channels,
                 " of ", window.pixels);
  }
  return {};
}

Fault find_box_fault(const TensorMapRecipe& map) {
  if (!all_within(map.box, 1, 256)) {
    return fault("its box is [", join(map.box), "], innermost first, but each side must be from 1 ",
                 "to 256");
  }
  if (!all_within(map.element_strides, 1, 8)) {
    return fault("its element strides are [", join(map.element_strides),
                 "], but each must be from 1 to 8");
  }
  const int row_bytes = (map.im2col ? map.im2col->channels : map.box[0]) * size_of(map.type);
  if (row_bytes % 16 != 0) {
    return fault("a row of its box has ", row_bytes, " bytes, but TMA needs a multiple of 16");
  }
  const int width = static_cast<int>(map.swizzle);
  if (map.swizzle != SwizzleWidth::none && row_bytes > width) {
    return fault("a row of its box has ", row_bytes, " bytes, more than its swizzle's ", width,
                 "; copy narrower boxes");
  }
  return {};
}

}  // namespace

Fault find_tensor_map_fault(const Plan& plan, const TensorMapRecipe& map) {
  if (auto found = find_layout_fault(plan, map)) {
    return found;
  }
  if (auto found = map.im2col ? find_window_fault(*map.im2col, map.extents.size()) : Fault()) {
    return found;
  }
  const int promotion = map.l2_promotion_bytes;
  if (promotion != 0 && promotion != 64 && promotion != 128 && promotion != 256) {
    return fault("L2 promotion is 0, 64, 128 or 256 bytes, not ", promotion);
  }
  if (map.fills_nan && (!is_float(map.type) || size_of(map.type) == 1)) {
    return fault("TMA fills with NaN only floats of 16 bits or more, not ", name_of(map.type));
  }
  return find_box_fault(map);
}

Fault find_plan_fault(const Plan& plan) {
  for (const Argument& argument : plan.arguments) {
    if (auto found = find_argument_fault(plan, argument)) {
      return found;
    }
  }
  for (std::size_t i = 0; i < plan.expressions.size(); ++i) {
    if (const Expression& asked = plan.expressions[i];
        asked.kind == ExpressionKind::resident_clusters &&
        (asked.argument < 0 || asked.argument >= std::ssize(plan.launches))) {
      return fault("s.resident_clusters() is called after the last kernel; call it inside one");
    }
    if (!is_sound(plan, plan.expressions[i], i)) {
      return fault("plan expression ", i, " names a missing operand, argument or axis");
    }
  }
  for (const Check& check : plan.checks) {
    if (!all_exist(plan, {&check.condition, 1}) || !all_exist(plan, check.values)) {
      return fault("the check '", check.message, "' names an expression that does not exist");
    }
  }
  for (const Launch& launch : plan.launches) {
    if (!all_exist(plan, {&launch.blocks, 1}) || !all_exist(plan, launch.parameters)) {
      return fault("a launch names an expression that does not exist");
    }
  }
  return find_scratch_fault(plan);
}

}  // namespace cubist::ir
