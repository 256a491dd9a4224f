// The values of scalars, and the elements of tensors.
module;
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

module cubist.checker;

import cubist.command.spellings;

namespace cubist::checker {
namespace {

using Order = Values::Order;

/// As much as any spec asks for.
constexpr i64 alignment = 4096;

bool is_whole(DType type) {
  return is_integer(type) || type == DType::boolean;
}

/// Parses both ends of what `--values` gave.
auto given_range(const ir::Argument& argument, const Values& values, const auto& parse) {
  try {
    const std::pair range{parse(values.range->first), parse(values.range->second)};
    if (range.first > range.second) {
      throw InputError("a range is LOWEST:HIGHEST");
    }
    return range;
  } catch (const InputError& error) {
    throw InputError(concat("--values ", argument.name, ": ", error.what()));
  }
}

Range given_integers(const ir::Argument& argument, const Values& values) {
  return given_range(argument, values,
                     [&](const std::string& text) { return parse_whole(text, argument.type); });
}

i64 draw(const Range& range, Random& random) {
  return std::uniform_int_distribution(range.first, range.second)(random);
}

u64 bits_of(DType type, i64 number) {
  return type == DType::boolean ? number : ir::wrap_to(type, number);
}

/// Both halves of a pair hold the number.
u64 encode_real(DType type, f64 number) {
  return is_pair(type) ? encode(type == DType::f16x2 ? DType::f16 : DType::bf16, number) * 0x10001
                       : encode(type, number);
}

std::string describe_range(const std::string& lowest, const std::string& highest) {
  return lowest == highest ? "all " + lowest : concat("from ", lowest, " to ", highest);
}

/// If the range has too few numbers, they repeat as seldom as they can.
std::vector<i64> draw_distinct(const Range& range, i64 count, Random& random) {
  std::vector<i64> numbers;
  const u64 width = static_cast<u64>(range.second) - static_cast<u64>(range.first);
  if (width / 4 > static_cast<u64>(count)) {
    for (std::set<i64> seen; std::ssize(numbers) < count;) {
      if (const i64 number = draw(range, random); seen.insert(number).second) {
        numbers.push_back(number);
      }
    }
    return numbers;
  }
  std::vector<i64> all(width + 1);
  std::iota(all.begin(), all.end(), range.first);
  while (std::ssize(numbers) < count) {
    std::ranges::shuffle(all, random);
    numbers.insert(numbers.end(), all.begin(), all.end());
  }
  numbers.resize(count);
  return numbers;
}

class Filler {
 public:
  Filler(const ir::Argument& argument, const TensorView& host, Random& random)
      : argument_(argument), host_(host), random_(random) {}

  /// Each of these gives a description of the elements.
  std::string integers(const Values& values, const ElementUse& use, const Sizes& sizes,
                       bool are_offsets) {
    Range range = guess_range(argument_, use, sizes);
    if (values.range) {
      range = given_integers(argument_, values);
    } else if (are_offsets && range.second < range_of(argument_.type).second) {
      ++range.second;  // the last run ends at the extent
    }
    const Order order =
        values.order.value_or(use.steers && use.starts_runs ? Order::sorted : Order::random);
    std::vector<i64> numbers(host_.size());
    if (order == Order::distinct) {
      numbers = draw_distinct(range, host_.size(), random_);
    } else {
      std::ranges::generate(numbers, [&] { return draw(range, random_); });
    }
    if (order == Order::sorted) {
      std::ranges::sort(numbers);
    }
    if (order == Order::sorted && are_offsets && !numbers.empty()) {
      numbers.back() = range.second;
      numbers.front() = range.first;
    }
    fill([&](i64 i) { return bits_of(argument_.type, numbers[i]); });
    const std::string text = describe_range(concat(range.first), concat(range.second));
    return order == Order::random ? text
                                  : concat(order == Order::sorted ? "sorted " : "distinct ", text);
  }

  std::string reals(const Values& values) {
    if (values.order) {
      throw InputError(
          concat("--values ", argument_.name, ": only integers are sorted or distinct"));
    }
    // Rounding each element afresh would take longer than the simulation.
    std::vector<u64> pool(std::min<i64>(host_.size(), 1024));
    std::normal_distribution<f64> normal;
    for (u64& bits : pool) {
      bits = values.range ? draw_given(argument_, values, random_)
                          : encode_real(argument_.type, normal(random_));
    }
    fill([&](i64 i) { return pool[i < std::ssize(pool) ? i : random_() % 1024]; });
    return values.range ? describe_range(values.range->first, values.range->second) : "";
  }

 private:
  void fill(const auto& bits_at) {
    const int size = size_of(host_.dtype());
    auto* const elements = static_cast<std::byte*>(host_.data());
    for (i64 i = 0, count = host_.size(); i < count; ++i) {
      const u64 bits = bits_at(i);
      std::memcpy(elements + (i * size), &bits, size);
    }
  }

  const ir::Argument& argument_;
  const TensorView& host_;
  Random& random_;
};

Extents first_of(const auto& numbers, int count) {
  return std::vector(numbers.begin(), numbers.begin() + count);
}

/// On the simulator, and not written.
TensorView allocate(const ir::ArgumentValue& layout) {
  const int size = size_of(layout.type);
  const i64 count = layout.span_bytes() / size;
  const Tensor memory = Device::simulator().allocate(layout.type, {count + (alignment / size)});
  const auto gap = static_cast<i64>(-reinterpret_cast<u64>(memory.data()) % alignment);
  return memory.slice(0, gap / size, count)
      .as_strided(first_of(layout.extents, layout.rank), first_of(layout.strides, layout.rank));
}

void upload(const TensorView& to, const TensorView& host) {
  Device::simulator().fill_bytes(to, 0);  // which marks the bytes as written
  copy_on_host(to, host);
}

std::string describe_scalar(DType type, u64 bits) {
  std::ostringstream text;
  if (is_whole(type)) {
    text << ir::to_integer(type, bits);
  } else {
    text << (is_pair(type) ? decode(type == DType::f16x2 ? DType::f16 : DType::bf16, bits & 0xFFFF)
                           : decode(type, bits));
  }
  return text.str();
}

/// Passes one view for both, wherever a spec allows that.
void put_in_place(const ir::Plan& plan, Call& call) {
  for (std::size_t number = 0; number < plan.arguments.size(); ++number) {
    const ir::Argument& argument = plan.arguments[number];
    if (!argument.in_place_with) {
      continue;
    }
    TensorView& own = call.arguments[number].tensor;
    const TensorView& partner = call.arguments[*argument.in_place_with].tensor;
    if (own.describe() == partner.describe() && own.strides() == partner.strides()) {
      own = partner;
      call.descriptions[number] =
          concat(argument.name, " = ", plan.arguments[*argument.in_place_with].name);
    }
  }
}

}  // namespace

Range range_of(DType type) {
  if (type == DType::boolean) {
    return {0, 1};
  }
  const int bits = std::min((8 * size_of(type)) - (is_signed_integer(type) ? 1 : 0), 63);
  const auto highest = static_cast<i64>((u64{1} << bits) - 1);
  return {is_signed_integer(type) ? -highest - 1 : 0, highest};
}

i64 parse_whole(const std::string& text, DType type) {
  if (type == DType::boolean && (text == "true" || text == "false")) {
    return text == "true" ? 1 : 0;
  }
  return cli::parse_integer(text, range_of(type).first, range_of(type).second);
}

u64 draw_given(const ir::Argument& argument, const Values& values, Random& random) {
  if (!argument.is_tensor && values.order) {
    throw InputError(concat("--values ", argument.name, ": a scalar takes a number or a range"));
  }
  if (is_whole(argument.type)) {
    return bits_of(argument.type, draw(given_integers(argument, values), random));
  }
  const auto [lowest, highest] = given_range(argument, values, cli::parse_real);
  return encode_real(argument.type, std::uniform_real_distribution<f64>(lowest, highest)(random));
}

std::optional<i64> highest_given(const ir::Argument& argument, const Given& given) {
  if (!argument.is_tensor || !is_integer(argument.type)) {
    return std::nullopt;
  }
  if (const auto file = given.tensors.find(argument.name); file != given.tensors.end()) {
    const TensorView& dense = file->second;
    const int size = size_of(dense.dtype());
    i64 highest = 0;
    for (i64 i = 0, count = dense.dtype() == argument.type ? dense.size() : 0; i < count; ++i) {
      u64 bits = 0;
      std::memcpy(&bits, static_cast<const std::byte*>(dense.data()) + (i * size), size);
      highest = std::max(highest, ir::to_integer(argument.type, bits));
    }
    return highest;
  }
  const auto values = given.values.find(argument.name);
  return values != given.values.end() && values->second.range
             ? std::optional{given_integers(argument, values->second).second}
             : std::nullopt;
}

Range guess_range(const ir::Argument& argument, const ElementUse& use, const Sizes& sizes) {
  i64 limit = use.fixed_limit;
  for (const int unknown : members_of(use.steers ? use.limits : Set{})) {
    limit = std::min(limit, sizes[unknown]);
  }
  const Range type = range_of(argument.type);
  if (limit != std::numeric_limits<i64>::max()) {
    return {0, std::clamp<i64>(limit - 1, 0, type.second)};
  }
  // Bytes are packed data as a rule, and wider integers are counts.
  return size_of(argument.type) == 1 && !use.steers ? type : Range{0, 99};
}

Call make_call(const Program& program, const Uses& uses, const Given& given, const Sizes& sizes,
               const std::vector<ir::ArgumentValue>& layouts, u64 seed) {
  Call call;
  for (int number = 0; number < std::ssize(layouts); ++number) {
    const ir::Argument& argument = program.plan.arguments[number];
    const ElementUse& use = uses.arguments[number];
    Random random(seed + (static_cast<u64>(number + 1) << 32));
    const auto found = given.values.find(argument.name);
    Values values = found != given.values.end() ? found->second : Values{};

    if (!argument.is_tensor) {
      KernelArgument& scalar = call.arguments.emplace_back(u8{});
      scalar.scalar_type = argument.type;
      scalar.scalar_bits = layouts[number].bits;
      if (!is_whole(argument.type)) {
        values.range = values.range.value_or(std::pair{"0.1", "0.9"});
        scalar.scalar_bits = draw_given(argument, values, random);
      }
      call.descriptions.push_back(
          concat(argument.name, " = ", describe_scalar(argument.type, scalar.scalar_bits)));
      continue;
    }

    // A caller zeroes a counter or a lock, and an output that atomics add to.
    const bool is_output = argument.access == Access::out;
    if (found == given.values.end() && use.is_atomic && argument.access != Access::in &&
        (is_output || is_whole(argument.type))) {
      values.range = {"0", "0"};
    }

    const TensorView tensor = allocate(layouts[number]);
    std::string elements;
    if (const auto file = given.tensors.find(argument.name); file != given.tensors.end()) {
      if (file->second.dtype() != argument.type) {
        throw InputError(concat("--inputs: ", argument.name, " must have elements of ",
                                name_of(argument.type), ", but is ", file->second.describe()));
      }
      upload(tensor, file->second);
      elements = "from its file";
    } else if (!is_output || values.range || values.order) {
      const Tensor host = allocate_on_host(argument.type, tensor.extents());
      Filler filler(argument, host, random);
      elements = is_whole(argument.type)
                     ? filler.integers(values, use, sizes, uses.holds_offsets(number))
                     : filler.reals(values);
      upload(tensor, host);
    }
    call.arguments.emplace_back(tensor);
    call.descriptions.push_back(
        concat(argument.name, " = ", tensor.describe(),
               tensor.is_dense() ? "" : concat(" with strides [", join(tensor.strides()), "]"),
               elements.empty() ? "" : " ", elements));
  }
  if (seed % 2 == 1) {
    put_in_place(program.plan, call);
  }
  return call;
}

}  // namespace cubist::checker
