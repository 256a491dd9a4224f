module;
#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.tile;

import :column_order;
import :convert;
import :node;
import :state;

namespace cubist::detail {
namespace {

/// 16-bit floats are kept in pairs, as conversions make them and as products and stores take them.
Bundle packed(const Bundle& values) {
  const bool in_pairs =
      (values.type() == DType::f16 || values.type() == DType::bf16) && values.size() % 2 == 0;
  return in_pairs ? reinterpret(values, DType::u32) : values;
}

Bundle unpacked(const Bundle& values, DType type) {
  return values.type() == type ? values : reinterpret(values, type);
}

}  // namespace

TileVariable::TileVariable(const TileShape& shape, std::string_view name, int levels_up)
    : shape_(shape),
      name_(name),
      levels_up_(levels_up),
      warps_(warps_for(shape.rows, shape.columns)),
      mark_(Mark::here()),
      role_(&current_role()) {}

Bundle TileVariable::read() {
  if (layout_) {
    return with_order(fixed_tile(*layout_, unpacked(registers_->read(), shape_.type)), order_);
  }
  mark_.check_is_open(true);
  const std::shared_ptr<TileVariable> self = shared_from_this();
  const auto read_in = [self](const TileLayout& layout) {
    const TileLayout& own = self->fix_layout(layout);
    return convert_layout(
        {.layout = own, .values = unpacked(self->registers_->read(), self->shape_.type)}, layout);
  };
  return with_order(lazy_tile(shape_, {.make = read_in,
                                       .prefer = [self] { return self->preference(); },
                                       .repeats = false,
                                       .depth = node_of(*initial_)->depth() + 1}),
                    order_);
}

void TileVariable::write(const Bundle& source) {
  const Bundle plain = without_promotion(source);
  if (const ColumnOrder order = common_order({&plain, 1}); order.kind != ColumnOrder::Kind::any) {
    order_ = order;
  }
  if (!initial_ && !layout_) {
    // The result of a branch is declared outside it, where no mark was left.
    initial_ = plain;
    if (levels_up_ > 0 || preference().strength == Preference::Strength::fixed) {
      static_cast<void>(registers());
    }
    return;
  }
  if (const int warps = warps_for(1, 1); warps != warps_) {
    refuse("this variable is spread over ", warps_, " warps, but the team here has ", warps);
  }
  if (!layout_) {
    const Preference wish = merged(common_preference({&plain, 1}, shape_), preference());
    fix_layout(default_layout(shape_, wish));
  }
  registers_->write(packed(registers_in(plain, *layout_)));
}

const AnyVariable& TileVariable::registers() {
  fix_layout(default_layout(shape_, preference()));
  return *registers_;
}

const TileLayout& TileVariable::fix_layout(const TileLayout& wish) {
  if (layout_) {
    return *layout_;
  }
  mark_.check_is_open(true);
  const bool is_accumulator = name_ == "acc";  // as accumulator() calls each
  const std::string description =
      name_.empty() || is_accumulator
          ? concat(is_accumulator ? "accumulator_" : "tile_", shape_.rows, 'x', shape_.columns, '_',
                   name_of(shape_.type))
          : std::string{};
  const auto declare = [&] {
    const Bundle values = packed(registers_in(*initial_, wish));
    registers_.emplace(values, name_, levels_up_, description).write(values);
  };
  if (levels_up_ > 0) {
    declare();
  } else {
    record_at(mark_, role_, declare);
  }
  initial_.reset();
  ++kernel_tile_state().layouts_chosen;
  return layout_.emplace(wish);
}

Preference TileVariable::preference() const {
  if (layout_) {
    return {.strength = Preference::Strength::fixed, .layout = layout_};
  }
  return node_of(*initial_)->preference();
}

}  // namespace cubist::detail
