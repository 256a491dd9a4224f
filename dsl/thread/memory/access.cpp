// From a view's indices to an element: bounds checks, offsets, loads and stores.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

using ir::Opcode;

constexpr i64 i32_limit = std::numeric_limits<i32>::max();

bool is_small(const Size& size) {
  return size.known() && *size.known() <= i32_limit && *size.known() >= -i32_limit;
}

bool needs_64_bits(const Index& index) {
  return index.staged ? size_of(index.staged->type) == 8 : !is_small(index.host);
}

/// One axis of an access, with the type that its arithmetic needs.
struct Step {
  const Axis* axis;
  const Index* index;
  DType type;
};

std::vector<Step> steps_of(const AnyTensor& tensor, Indices indices) {
  tensor.check_index_count(indices.size());
  std::vector<Step> steps;
  const auto add_step = [&](const Axis& axis, const Index& index) {
    const bool wide = needs_64_bits(index) || (axis.origin && needs_64_bits(*axis.origin)) ||
                      axis.root_extent.known() > i32_limit;
    steps.push_back({.axis = &axis, .index = &index, .type = wide ? DType::i64 : DType::i32});
  };
  for (const FixedAxis& entry : tensor.fixed) {
    add_step(entry.axis, entry.index);
  }
  for (std::size_t i = 0; i < indices.size(); ++i) {
    add_step(tensor.axes[i], indices[i]);
  }
  return steps;
}

/// Calls `bound(position, extent)` for the view's axis and then for its root, and gives the
/// position on the root.
AnyValue position_on_root(const Step& step, FunctionRef<AnyValue(AnyValue, const Size&)> bound) {
  const AnyValue position = bound(step.index->as(step.type), step.axis->extent);
  if (!step.axis->origin) {
    return position;
  }
  return bound(compute(Opcode::add, step.type, {step.axis->origin->as(step.type), position}),
               step.axis->root_extent);
}

/// The alignment in bytes of a run from `first`; 0 if it is not contiguous memory. An index that is
/// not a constant is trusted to be a multiple of the run's length.
int run_alignment(const AnyTensor& tensor, const Index& first) {
  const int row = tensor.row_alignment();
  const std::optional<u64> index =
      first.staged ? first.staged->bits() : std::optional<u64>{first.host.known()};
  return row > 0 && index ? std::gcd(row, static_cast<int>(*index % 16) * size_of(tensor.type))
                          : row;
}

/// Whether a run of `count` elements is either all in range or all out. One that starts off a
/// multiple of `count` could straddle the end, unless it is a single vector, which then faults.
bool cannot_straddle(const AnyTensor& tensor, const Axis& axis, const Index& first, int count) {
  if (count == 1) {
    return true;
  }
  const bool is_one_vector = tensor.type != DType::boolean &&
                             std::has_single_bit(static_cast<u32>(count)) &&
                             run_alignment(tensor, first) >= count * size_of(tensor.type);
  return axis.extent.is_multiple_of(count) && !axis.origin &&
         (is_one_vector || first.is_multiple_of(count));
}

/// Refuses a check that every thread is certain to reach and to fail.
void refuse_if_doomed(const AnyValue& position, const Size& starts, const Size& extent,
                      const std::string& what) {
  if (!position.bits() || !(extent.known() > 0) || recorder().depth() > 0) {
    return;
  }
  const i64 index = ir::to_integer(position.type, position.payload);
  if ((index < 0 || index >= starts.known()) && recorder().count_in_block(Opcode::exit) == 0) {
    refuse("the access at index ", index, " does not fit ", what, ", whose extent is ",
           extent.describe(), "; load_or() and store_if() are the masked forms");
  }
}

/// The position on the root, checked for a run of `count` elements.
AnyValue coordinate(const AnyTensor& tensor, const Step& step, int count) {
  return position_on_root(step, [&](AnyValue position, const Size& extent) {
    if (!tensor.checked) {
      return position;
    }
    const bool whole_runs = cannot_straddle(tensor, *step.axis, *step.index, count);
    const Size starts = whole_runs ? extent : max(extent - (count - 1), 0);
    const std::string what = step.axis->root < 0
                                 ? concat("a broadcast axis of ", tensor.name)
                                 : concat("axis ", step.axis->root, " of ", tensor.name);
    refuse_if_doomed(position, starts, extent, what);
    return compute(Opcode::checked_index, step.type, {position, AnyValue::of(step.type, starts)},
                   ir::Text{what});
  });
}

/// The most that a sum of products of extents and strides can be, given the launch checks so far
/// that hold one of those to a constant. Infinite for any other expression.
f64 upper_bound(const ir::Plan& plan, ir::ExpressionId id) {
  using Kind = ir::ExpressionKind;
  const ir::Expression& expression = plan[id];
  if (expression.kind == Kind::constant && expression.constant >= 0) {
    return static_cast<f64>(expression.constant);
  }
  f64 bound = std::numeric_limits<f64>::infinity();
  if (expression.kind == Kind::add || expression.kind == Kind::multiply) {
    const f64 left = upper_bound(plan, expression.operands[0]);
    const f64 right = left < bound ? upper_bound(plan, expression.operands[1]) : bound;
    return right == bound ? bound : (expression.kind == Kind::add ? left + right : left * right);
  }
  if (expression.kind == Kind::extent || expression.kind == Kind::stride) {
    for (const ir::Check& check : plan.checks) {
      const ir::Expression& condition = plan[check.condition];
      if (condition.kind == Kind::less_equal && condition.operands[0] == id &&
          plan[condition.operands[1]].kind == Kind::constant) {
        bound = std::min(bound, upper_bound(plan, condition.operands[1]));
      }
    }
  }
  return bound;
}

/// 32 bits if every byte offset is known to fit.
DType offset_type(const AnyTensor& tensor, const std::vector<Step>& steps) {
  Size span = 1;
  for (const Step& step : steps) {
    span = span + step.axis->root_extent * step.axis->stride;
  }
  if (!tensor.is_global()) {
    return DType::i32;
  }
  const Size bytes = span * size_of(tensor.type);
  const bool fits = bytes.known() ? is_small(bytes)
                                  : upper_bound(Expansion::current().program.plan,
                                                bytes.expression()) <= i32_limit;
  return fits ? DType::i32 : DType::i64;
}

AnyValue offset_of(const AnyTensor& tensor, Indices indices, int count, int element_bytes) {
  const std::vector<Step> steps = steps_of(tensor, indices);
  const DType type = offset_type(tensor, steps);
  AnyValue offset = AnyValue::integer(type, 0);
  for (const Step& step : steps) {
    const AnyValue position =
        convert(coordinate(tensor, step, &step == &steps.back() ? count : 1), type);
    const AnyValue term =
        compute(Opcode::multiply, type, {position, AnyValue::of(type, step.axis->stride)});
    offset = compute(Opcode::add, type, {offset, term});
  }
  return compute(Opcode::multiply, type, {offset, AnyValue::integer(type, element_bytes)});
}

Address address_of(const AnyTensor& tensor, Indices indices, int count) {
  const Index offset{offset_of(tensor, indices, count, size_of(tensor.type))};
  if (const auto* global = std::get_if<GlobalStorage>(&tensor.storage)) {
    const ir::MemoryAccess access{
        .space = ir::Space::global, .cache = tensor.cache, .read_only = !tensor.written_as()};
    return Address{AnyValue::of(DType::u64, global->address), access, tensor.writable}.plus_bytes(
        offset);
  }
  if (const auto* shared = std::get_if<Address>(&tensor.storage)) {
    return Address{shared->any(), shared->access(), tensor.writable}.plus_bytes(offset);
  }
  refuse(tensor.name, " has no address: only global and shared memory do");
}

std::vector<Value<i32>> root_coordinates(const AnyTensor& tensor, Indices indices) {
  std::vector<Step> steps = steps_of(tensor, indices);
  std::erase_if(steps, [](const Step& step) { return step.axis->root < 0; });
  std::ranges::sort(steps, {}, [](const Step& step) { return step.axis->root; });
  std::vector<Value<i32>> coordinates;
  coordinates.reserve(steps.size());
  for (const Step& step : steps) {
    coordinates.emplace_back(convert(coordinate(tensor, step, 1), DType::i32));
  }
  return coordinates;
}

AnyValue load_one(const AnyTensor& tensor, Indices indices) {
  if (const auto* variable = std::get_if<AnyVariable>(&tensor.storage)) {
    return compute(Opcode::read_variable, tensor.type, {offset_of(tensor, indices, 1, 1)},
                   variable->id());
  }
  if (const auto* table = std::get_if<ir::TableId>(&tensor.storage)) {
    if (tensor.kernel != recorder().serial()) {
      refuse("the constant array ", tensor.name, " belongs to another kernel");
    }
    return compute(Opcode::read_table, tensor.type, {offset_of(tensor, indices, 1, 1)}, *table);
  }
  if (const auto* computed = std::get_if<ComputedStorage>(&tensor.storage)) {
    return computed->read(root_coordinates(tensor, indices));
  }
  return address_of(tensor, indices, 1).load_bundle(tensor.type, 1, 1).values.front();
}

void store_one(const AnyTensor& tensor, Indices indices, const AnyValue& value) {
  if (const auto* variable = std::get_if<AnyVariable>(&tensor.storage)) {
    record(Opcode::write_variable, {offset_of(tensor, indices, 1, 1), value}, variable->id());
  } else if (const auto* computed = std::get_if<ComputedStorage>(&tensor.storage)) {
    computed->write(root_coordinates(tensor, indices), value);
  } else {
    address_of(tensor, indices, 1).store_bundle(Bundle::of(value), 1);
  }
}

void check_run(const AnyTensor& tensor, Indices indices, int count) {
  tensor.check_index_count(indices.size());
  if (count > 1 && indices.empty()) {
    refuse(tensor.name, " has rank 0, so it holds no line of ", count, " elements");
  }
}

std::vector<Index> further_along(Indices indices, int distance) {
  std::vector<Index> moved{indices.begin(), indices.end()};
  if (distance != 0) {
    moved.back() = add(moved.back(), distance);
  }
  return moved;
}

/// Runs `whole` if all `count` elements are in range, and else `one` for each that is.
void for_elements_in_range(const AnyTensor& tensor, Indices indices, int count,
                           FunctionRef<void()> whole, FunctionRef<void(Indices, int)> one) {
  check_run(tensor, indices, count);
  if (count == 1 || cannot_straddle(tensor, tensor.axes.back(), indices.back(), count)) {
    branch(tensor.contains(indices), whole);
    return;
  }
  const Value<bool> first = tensor.contains(indices);
  branch(first & tensor.contains(further_along(indices, count - 1)), whole, [&] {
    for (int i = 0; i < count; ++i) {
      const std::vector<Index> element = further_along(indices, i);
      branch(tensor.contains(element), [&] { one(element, i); });
    }
  });
}

}  // namespace

Index add(const Index& a, const Index& b) {
  if (!a.staged && !b.staged) {
    return a.host + b.host;
  }
  if (needs_64_bits(a) || needs_64_bits(b)) {
    return Value<i64>{a.as(DType::i64)} + Value<i64>{b.as(DType::i64)};
  }
  return Value<i32>{a.as(DType::i32)} + Value<i32>{b.as(DType::i32)};
}

Value<bool> AnyTensor::contains(Indices indices) const {
  Value<bool> inside = true;
  for (const Step& step : steps_of(*this, indices)) {
    position_on_root(step, [&](AnyValue position, const Size& extent) {
      const AnyValue zero = AnyValue::integer(step.type, 0);
      const AnyValue end = AnyValue::of(step.type, extent);
      inside = inside & Value<bool>{compute(Opcode::less_equal, DType::boolean, {zero, position})};
      inside = inside & Value<bool>{compute(Opcode::less, DType::boolean, {position, end})};
      return position;
    });
  }
  return inside;
}

bool AnyTensor::may_be_read() const {
  const auto* global = std::get_if<GlobalStorage>(&storage);
  if (global == nullptr || global->argument < 0) {
    return true;
  }
  const ir::Argument& argument = Expansion::current().program.plan.arguments[global->argument];
  return argument.access != Access::out || argument.in_place_with.has_value();
}

std::optional<std::string> AnyTensor::written_as() const {
  const auto* global = std::get_if<GlobalStorage>(&storage);
  if (global == nullptr || global->argument < 0) {
    return std::holds_alternative<ir::TableId>(storage) ? std::nullopt : std::optional{name};
  }
  const std::vector<ir::Argument>& arguments = Expansion::current().program.plan.arguments;
  if (arguments[global->argument].access != Access::in) {
    return name;
  }
  const auto output = std::ranges::find_if(arguments, [&](const ir::Argument& other) {
    return other.in_place_with == global->argument;
  });
  return output == arguments.end() ? std::nullopt : std::optional{output->name};
}

Address AnyTensor::address(Indices indices) const {
  return address_of(*this, indices, 1);
}

Bundle AnyTensor::load(Indices indices, int count) const {
  check_run(*this, indices, count);
  if (count > 1 && row_alignment() > 0) {
    return address_of(*this, indices, count)
        .load_bundle(type, count, run_alignment(*this, indices.back()));
  }
  return Bundle::generate(count, [&](int i) { return load_one(*this, further_along(indices, i)); });
}

void AnyTensor::store(Indices indices, const Bundle& line) const {
  if (!writable) {
    refuse(name, " is read-only; declare it Out or InOut");
  }
  check_run(*this, indices, line.size());
  if (line.size() > 1 && row_alignment() > 0) {
    address_of(*this, indices, line.size())
        .store_bundle(line, run_alignment(*this, indices.back()));
    return;
  }
  for (int i = 0; i < line.size(); ++i) {
    store_one(*this, further_along(indices, i), line.values[i]);
  }
}

Bundle AnyTensor::load_or(Indices indices, const Bundle& fallback) const {
  // Narrow elements stay in whole registers, or the branch's end would unpack and repack them.
  const int count = fallback.size();
  const int per_word = type != DType::boolean && size_of(type) < 4 && count * size_of(type) % 4 == 0
                           ? 4 / size_of(type)
                           : 1;
  const auto to_words = [&](const Bundle& line) {
    return per_word == 1 ? line : Bundle::line(reinterpret(line.values, DType::u32));
  };
  const Bundle initial = to_words(fallback);
  const AnyVariable words{initial, name};
  words.write(initial);
  const auto contents = [&] { return Bundle::line(reinterpret(words.read().values, type)); };

  const AnyTensor trusted = unchecked();
  for_elements_in_range(
      *this, indices, count, [&] { words.write(to_words(trusted.load(indices, count))); },
      [&](Indices element, int i) {
        Bundle line = contents();
        line.values[i] = load_one(trusted, element);
        words.write(to_words(line));
      });
  return contents();
}

void AnyTensor::store_if(Indices indices, const Bundle& line) const {
  const AnyTensor trusted = unchecked();
  for_elements_in_range(
      *this, indices, line.size(), [&] { trusted.store(indices, line); },
      [&](Indices element, int i) { trusted.store(element, Bundle::of(line.values[i])); });
}

}  // namespace cubist::detail

cubist::detail::AnyValue cubist::Index::saturated() const {
  using Limits = std::numeric_limits<i32>;
  if (!staged) {
    return detail::AnyValue::of(DType::i32, max(min(host, Limits::max()), Limits::min()));
  }
  if (size_of(staged->type) < 8) {
    return as(DType::i32);
  }
  return cast<i32>(clamp(Value<i64>{as(DType::i64)}, Limits::min(), Limits::max())).any();
}
