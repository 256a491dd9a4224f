module;
#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

using ir::Opcode;

const AnyTile* tile_among(Bundles operands) {
  for (const Bundle* operand : operands) {
    if (operand->tile) {
      return operand->tile.get();
    }
  }
  return nullptr;
}

std::optional<DType> pair_of(DType type) {
  if (type == DType::f16) {
    return DType::f16x2;
  }
  return type == DType::bf16 ? std::optional{DType::bf16x2} : std::nullopt;
}

bool works_on_pairs(Opcode opcode) {
  constexpr std::array packed{Opcode::add, Opcode::subtract, Opcode::multiply, Opcode::fma,
                              Opcode::min, Opcode::max,      Opcode::negate,   Opcode::abs};
  return std::ranges::find(packed, opcode) != packed.end();
}

bool compares(Opcode opcode) {
  return opcode >= Opcode::equal && opcode <= Opcode::less_equal;
}

/// Two neighbouring 16-bit floats at a time, so that one instruction serves both.
Bundle apply_to_pairs(Opcode opcode, int count, Bundles operands) {
  const DType half = operands.front()->type();
  const DType pair = *pair_of(half);
  AnyValue both;
  return Bundle::generate(count, [&](int place) {
    if (place % 2 == 1) {
      return compute(Opcode::high_half, half, {both});
    }
    std::vector<AnyValue> packed;
    for (const Bundle* operand : operands) {
      packed.push_back(compute(Opcode::pack, pair, {operand->at(place), operand->at(place + 1)}));
    }
    both = compute(opcode, pair, packed);
    return compute(Opcode::low_half, half, {both});
  });
}

Bundle apply_to_all(Opcode opcode, Bundles operands, const ir::Attributes& attributes = {}) {
  const DType type = compares(opcode) ? DType::boolean : operands.back()->type();
  if (const AnyTile* tile = tile_among(operands)) {
    return tile->apply(operands, type, [opcode, attributes](Bundles lines) {
      return apply_to_all(opcode, lines, attributes);
    });
  }
  const int count = std::ranges::max(operands, {}, &Bundle::size)->size();
  if (pair_of(type) && works_on_pairs(opcode) && count % 2 == 0) {
    return apply_to_pairs(opcode, count, operands);
  }
  return Bundle::generate(count, [&](int place) {
    std::array<AnyValue, 3> scalars;
    std::ranges::transform(operands, scalars.begin(),
                           [&](const Bundle* operand) { return operand->at(place); });
    return compute(opcode, type, std::span{scalars}.first(operands.size()), attributes);
  });
}

DType unsigned_of_size(int bytes) {
  constexpr std::array types{DType::u8, DType::u16, DType::u32, DType::u64};
  return *std::ranges::find(types, bytes, [](DType type) { return size_of(type); });
}

AnyValue same_bits(const AnyValue& value, DType type) {
  return value.type == type ? value : compute(Opcode::bit_cast, type, {value});
}

AnyValue join_bits(std::span<const AnyValue> parts, DType type) {
  const DType part_type = parts.front().type;
  if (pair_of(part_type) && parts.size() == 2) {
    return same_bits(compute(Opcode::pack, *pair_of(part_type), parts), type);
  }
  const DType word = unsigned_of_size(size_of(type));
  AnyValue joined = AnyValue::integer(word, 0);
  i64 shift = 0;
  for (const AnyValue& part : parts) {
    const AnyValue wide = convert(same_bits(part, unsigned_of_size(size_of(part_type))), word);
    const AnyValue placed =
        compute(Opcode::shift_left, word, {wide, AnyValue::integer(word, shift)});
    joined = compute(Opcode::bit_or, word, {joined, placed});
    shift += i64{8} * size_of(part_type);
  }
  return same_bits(joined, type);
}

void split_bits(const AnyValue& whole, DType type, std::vector<AnyValue>& parts) {
  if (pair_of(type) && size_of(whole.type) == 4) {
    const AnyValue pair = same_bits(whole, *pair_of(type));
    parts.push_back(compute(Opcode::low_half, type, {pair}));
    parts.push_back(compute(Opcode::high_half, type, {pair}));
    return;
  }
  const DType word = unsigned_of_size(size_of(whole.type));
  const AnyValue bits = same_bits(whole, word);
  for (i64 byte = 0; byte < size_of(word); byte += size_of(type)) {
    const AnyValue low =
        compute(Opcode::shift_right, word, {bits, AnyValue::integer(word, 8 * byte)});
    parts.push_back(same_bits(convert(low, unsigned_of_size(size_of(type))), type));
  }
}

}  // namespace

Bundle Bundle::line(std::vector<AnyValue> values) {
  return {.values = std::move(values)};
}

Bundle Bundle::generate(int count, FunctionRef<AnyValue(int)> make) {
  Bundle made;
  made.values.reserve(count);
  for (int place = 0; place < count; ++place) {
    made.values.push_back(make(place));
  }
  return made;
}

DType Bundle::type() const {
  return tile ? tile->element_type() : values.front().type;
}

Bundle Bundle::broadcast_to(int count) const {
  return generate(count, [&](int place) { return at(place); });
}

Bundle Bundle::broadcast_like(const Bundle& shape) const {
  return shape.tile ? shape.tile->fit(*this) : broadcast_to(shape.size());
}

Bundle elementwise(Bundles operands, DType result, const LineFunction& function) {
  const AnyTile* tile = tile_among(operands);
  return tile != nullptr ? tile->apply(operands, result, function) : function(operands);
}

Bundle apply(Opcode opcode, const Bundle& a) {
  return apply_to_all(opcode, std::array{&a});
}

Bundle apply(Opcode opcode, const Bundle& a, const Bundle& b) {
  return apply_to_all(opcode, std::array{&a, &b});
}

Bundle apply(Opcode opcode, const Bundle& a, const Bundle& b, const Bundle& c) {
  return apply_to_all(opcode, std::array{&a, &b, &c});
}

Bundle apply(ir::MathFunction function, const Bundle& x, const Bundle* y) {
  if (pair_of(x.type())) {
    const Bundle wide_x = convert(x, DType::f32);
    const Bundle wide_y = y != nullptr ? convert(*y, DType::f32) : Bundle{};
    return convert(apply(function, wide_x, y != nullptr ? &wide_y : nullptr), x.type());
  }
  const std::array operands{&x, y};
  return apply_to_all(Opcode::math, std::span{operands}.first(y != nullptr ? 2 : 1), function);
}

Bundle convert(const Bundle& source, DType type) {
  if (source.type() == type) {
    return without_promotion(source);
  }
  if (source.tile) {
    return source.tile->apply(std::array{&source}, type,
                              [type](Bundles lines) { return convert(*lines[0], type); });
  }
  return Bundle::generate(source.size(), [&](int i) { return convert(source.at(i), type); });
}

Bundle divide_rounding_up(const Bundle& a, const Bundle& b) {
  const Bundle quotient = apply(Opcode::divide, a, b);
  const Bundle falls_short = apply(Opcode::less, apply(Opcode::multiply, quotient, b), a);
  return apply(Opcode::add, quotient, convert(falls_short, a.type()));
}

std::vector<AnyValue> reinterpret(std::span<const AnyValue> source, DType type) {
  const int from = size_of(source.front().type);
  const int to = size_of(type);
  std::vector<AnyValue> result;
  for (std::size_t i = 0; i < source.size(); i += std::max(1, to / from)) {
    if (from == to) {
      result.push_back(same_bits(source[i], type));
    } else if (from < to) {
      result.push_back(join_bits(source.subspan(i, to / from), type));
    } else {
      split_bits(source[i], type, result);
    }
  }
  return result;
}

Bundle reinterpret(const Bundle& source, DType type) {
  return elementwise(std::array{&source}, type, [type](Bundles lines) {
    return Bundle::line(reinterpret(lines[0]->values, type));
  });
}

void set_name(const Bundle& bundle, std::string_view name) {
  if (bundle.tile) {
    bundle.tile->set_name(name);
  }
  KernelRecorder& kernel = recorder();
  for (const AnyValue& value : bundle.values) {
    if (value.kind == AnyValue::Kind::result && value.owner == kernel.serial()) {
      kernel.kernel.values[value.payload].name = name;
    }
  }
}

}  // namespace cubist::detail
