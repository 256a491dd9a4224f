module;
#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <limits>
#include <optional>
#include <random>
#include <string>
#include <variant>
#include <vector>

module cubist.fuzz;

namespace cubist::fuzz {
namespace {

using ir::Opcode;

bool is_sound(const Form& form) {
  ir::Kernel kernel;
  ir::Operation operation{.opcode = form.opcode,
                          .results = {kernel.add_value(form.result)},
                          .attributes = form.attributes};
  for (const DType type : form.operands) {
    operation.operands.push_back(kernel.add_value(type));
  }
  return !ir::find_fault(sm_90a, kernel, {}, operation);
}

std::vector<Form> forms_of(Opcode opcode) {
  std::vector<ir::Attributes> choices(1);
  if (opcode == Opcode::math) {
    choices.clear();
    for (int f = 0; ir::is_exact({.opcode = opcode, .function = static_cast<ir::MathFunction>(f)});
         ++f) {
      choices.emplace_back(static_cast<ir::MathFunction>(f));
    }
  }
  std::vector<Form> forms;
  for (int i = 0; i < type_count * type_count; ++i) {
    const auto operand = static_cast<DType>(i / type_count);
    const auto result = static_cast<DType>(i % type_count);
    for (std::size_t arity = 1; arity <= 3; ++arity) {
      for (const ir::Attributes& attributes : choices) {
        Form form{opcode, std::vector(arity, operand), result, attributes};
        form.operands[0] = opcode == Opcode::select ? DType::boolean : operand;
        if (is_sound(form)) {
          forms.push_back(form);
        }
      }
    }
  }
  return forms;
}

std::vector<u64> integer_edges(DType type) {
  std::vector<u64> edges;
  for (const i64 small : {0, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, -1, -2, -5}) {
    edges.push_back(small);
  }
  for (const int power : {1, 7, 8, 15, 16, 24, 31, 32, 53, 63}) {
    for (const int offset : {-1, 0, 1}) {
      edges.push_back((u64{1} << power) + offset);
    }
  }
  // These round differently once than twice on their way to f32, bf16 and e4m3.
  edges.insert(edges.end(), {0x1000'0010'0000'0001, 0x4040'0001, 0x8440'0001});
  for (u64& bits : edges) {
    bits = ir::wrap_to(type, static_cast<i64>(bits));
  }
  return edges;
}

std::vector<u64> float_edges(DType type) {
  constexpr f64 infinity = std::numeric_limits<f64>::infinity();
  std::vector<u64> edges;
  for (const f64 x : {0.0, 0.5, 1.0, 1.5, 2.5, 3.0, 128.0, 32768.0, 0x1p31, 0x1p63, infinity}) {
    edges.insert(edges.end(), {encode(type, x), encode(type, -x)});
  }
  for (const f64 x :
       {1.0 / 3, 255.5, 464.0, 61440.0, 65520.0, 0x1p32, 0x1p64, 0x1p-10, 0x1p-14, 0x1p-25,
        0x1p-126, 0x1p-1022, 0x1.1p0, 0x1.08p0, 0x1.04p0, 0x1.01p0, 0x1.002p0, 0x1.0020000001p0}) {
    edges.push_back(encode(type, x));
  }
  // The least subnormals, the neighbours of one and of infinity, and NaNs of every kind.
  const u64 sign = u64{1} << ((8 * size_of(type)) - 1);
  const u64 one = encode(type, 1);
  const u64 top = encode(type, infinity);
  edges.insert(edges.end(), {1, 3, sign + 1, one - 1, one + 1, top - 1, sign + top - 1, top + 1,
                             sign - 1, sign + (sign - 1)});
  return edges;
}

/// Any bits, or a number of modest size, whose low bits are often cleared to make ties.
u64 random_bits(DType type, std::mt19937_64& random) {
  const u64 any = random();
  const u64 width = 8 * static_cast<u64>(size_of(type));
  const u64 kept = random() % 2 == 0 ? ~u64{0} : ~u64{0} << random() % width;
  if (random() % 3 == 0) {
    return ir::wrap_to(type, static_cast<i64>(any));
  }
  if (!is_float(type)) {
    return ir::wrap_to(type, static_cast<i64>(any & kept) >> random() % 64);
  }
  const int exponent = static_cast<int>(random() % 64) - 92;
  return encode(type, std::ldexp(static_cast<f64>(static_cast<i64>(any)), exponent)) & kept;
}

std::vector<u64> samples_of(DType type) {
  if (is_pair(type)) {
    const std::vector<u64> halves = samples_of(ir::half_of(type));
    std::vector<u64> pairs = halves;
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      pairs[i] |= halves[i ^ 21] << 16;
    }
    return pairs;
  }
  std::vector<u64> values = is_float(type) ? float_edges(type) : integer_edges(type);
  if (size_of(type) == 1) {
    for (i64 bits = 0; bits < 256; ++bits) {
      values.push_back(ir::wrap_to(type, bits * 37));
    }
  }
  std::mt19937_64 random(ir::index(type));
  while (values.size() < sample_count) {
    values.push_back(random_bits(type, random));
  }
  return values;
}

}  // namespace

ir::Arithmetic Form::arithmetic() const {
  const auto* function = std::get_if<ir::MathFunction>(&attributes);
  return {opcode, operands.back(), result, function != nullptr ? *function : ir::MathFunction{}};
}

std::string Form::describe(const std::array<u64, 3>& bits) const {
  std::vector<std::string> parts;
  parts.reserve(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    parts.push_back(detail::concat(name_of(operands[i]), ' ', hex(bits.at(i))));
  }
  return detail::concat(
      opcode == Opcode::math ? ir::name_of(arithmetic().function) : ir::info(opcode).name, '(',
      detail::join(parts), ") -> ", name_of(result));
}

const std::vector<std::vector<Form>>& exact_forms() {
  static const auto forms = [] {
    std::vector<std::vector<Form>> all;
    while (ir::is_arithmetic(static_cast<Opcode>(all.size()))) {
      all.push_back(forms_of(static_cast<Opcode>(all.size())));
    }
    return all;
  }();
  return forms;
}

const std::vector<u64>& samples() {
  static const auto table = [] {
    std::vector<u64> all;
    for (int type = 0; type < type_count; ++type) {
      const std::vector<u64> values = samples_of(static_cast<DType>(type));
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }();
  return table;
}

u64 sample(DType type, std::size_t position) {
  return samples()[(ir::index(type) * sample_count) + position];
}

bool same_number(DType type, u64 a, u64 b) {
  if (is_pair(type)) {
    const DType half = ir::half_of(type);
    return same_number(half, a & 0xFFFF, b & 0xFFFF) && same_number(half, a >> 16, b >> 16);
  }
  return a == b || (std::isnan(decode(type, a)) && std::isnan(decode(type, b)));
}

std::string hex(u64 bits) {
  std::array<char, 16> digits{};
  return "0x" +
         std::string(digits.data(),
                     std::to_chars(digits.data(), digits.data() + digits.size(), bits, 16).ptr);
}

}  // namespace cubist::fuzz
