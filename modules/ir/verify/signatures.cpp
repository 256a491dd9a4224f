// Reads the signatures of opcode.cpp.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module cubist.ir;

import :rules;

namespace cubist::ir {
namespace {

using detail::concat;

/// One bit for each dtype.
using TypeSet = u32;

template <class... Types>
constexpr TypeSet set_of(Types... types) {
  return ((1U << index(types)) | ...);
}

constexpr TypeSet integers = set_of(DType::i8, DType::i16, DType::i32, DType::i64, DType::u8,
                                    DType::u16, DType::u32, DType::u64);
constexpr TypeSet floats = set_of(DType::f16, DType::bf16, DType::f32, DType::f64);
constexpr TypeSet pairs = set_of(DType::f16x2, DType::bf16x2);
constexpr TypeSet all_types = ~TypeSet{0};

struct TypeClass {
  std::string_view name;
  TypeSet types;
  std::string_view description;
};

constexpr std::array<TypeClass, 11> classes{{
    {"integer", integers, "an integer"},
    {"bits", integers | set_of(DType::boolean), "an integer or a bool"},
    {"number", integers | floats, "an integer, f16, bf16, f32 or f64"},
    {"comparable", integers | floats | set_of(DType::boolean),
     "a bool, an integer, f16, bf16, f32 or f64"},
    {"lanes", integers | floats | pairs, "an integer, f16, bf16, f32, f64, f16x2 or bf16x2"},
    {"floats", floats | pairs, "f16, bf16, f32, f64, f16x2 or bf16x2"},
    {"real", set_of(DType::f32, DType::f64), "f32 or f64"},
    {"pair", pairs, "f16x2 or bf16x2"},
    {"word", set_of(DType::i32, DType::u32, DType::tf32, DType::f32) | pairs, "32 bits wide"},
    {"address", set_of(DType::u32, DType::u64), "a u32 or u64 address"},
    {"any", all_types, ""},
}};

struct Slot {
  TypeSet types = all_types;
  std::string_view description;
  std::optional<std::size_t> type_class;
  bool optional = false;
  bool repeats = false;

  [[nodiscard]] bool takes(DType type) const { return (types & set_of(type)) != 0; }
};

struct Signature {
  std::vector<Slot> operands;
  std::vector<Slot> results;
};

Slot parse_slot(std::string_view word) {
  Slot slot;
  slot.repeats = word.ends_with('*');
  slot.optional = slot.repeats || word.ends_with('?');
  word.remove_suffix(slot.optional ? 1 : 0);
  if (const auto type = parse_dtype(word)) {
    slot.types = set_of(*type);
    slot.description = word;
  } else if (word != "_") {
    slot.type_class = std::ranges::find(classes, word, &TypeClass::name) - classes.begin();
    slot.types = classes.at(*slot.type_class).types;
    slot.description = classes.at(*slot.type_class).description;
  }
  return slot;
}

Signature parse_signature(std::string_view text) {
  Signature signature;
  std::vector<Slot>* side = &signature.operands;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(' '));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
    if (word == "->") {
      side = &signature.results;
    } else {
      side->push_back(parse_slot(word));
    }
  }
  return signature;
}

const Signature& signature_of(Opcode opcode) {
  static const auto signatures = [] {
    std::array<Signature, index(Opcode::inline_ptx) + 1> parsed;
    for (std::size_t i = 0; i < parsed.size(); ++i) {
      parsed.at(i) = parse_signature(info(static_cast<Opcode>(i)).signature);
    }
    return parsed;
  }();
  return signatures.at(index(opcode));
}

class Matcher {
 public:
  Matcher(const Kernel& kernel, Opcode opcode) : kernel_(kernel), name_(info(opcode).name) {}

  /// `role` is "operand" or "result".
  Fault match(std::span<const Slot> slots, std::span<const ValueId> values, std::string_view role) {
    if (auto found = match_count(slots, values.size(), role)) {
      return found;
    }
    std::size_t at = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (index(values[i]) >= kernel_.values.size()) {
        return fault(role, ' ', i + 1, " of ", name_, " is no value of this kernel");
      }
      const DType type = kernel_[values[i]].type;
      while (slots[at].optional && !slots[at].takes(type) && at + 1 < slots.size()) {
        ++at;
      }
      if (auto found = match_type(slots[at], type, role, i)) {
        return found;
      }
      at += slots[at].repeats ? 0 : 1;
      if (at == slots.size() && i + 1 < values.size()) {
        return fault(role, ' ', i + 2, " of ", name_, " is one too many");
      }
    }
    if (at < slots.size() && !slots.back().optional) {
      return fault(name_, " lacks its last ", role, ", ", slots.back().description);
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] Fault match_count(std::span<const Slot> slots, std::size_t count,
                                  std::string_view role) const {
    const auto least = static_cast<std::size_t>(std::ranges::count(slots, false, &Slot::optional));
    const bool unbounded = std::ranges::any_of(slots, &Slot::repeats);
    if (count >= least && (unbounded || count <= slots.size())) {
      return std::nullopt;
    }
    std::string expected = concat(unbounded ? "at least " : "", least);
    if (!unbounded && slots.size() > least) {
      expected += concat(" or ", slots.size());
    }
    return fault(name_, " has ", expected, ' ', role, expected == "1" ? "" : "s", ", not ", count);
  }

  Fault match_type(const Slot& slot, DType type, std::string_view role, std::size_t position) {
    if (!slot.takes(type)) {
      return fault(role, ' ', position + 1, " of ", name_, " must be ", slot.description, ", not ",
                   name_of(type),
                   is_storage_only(type) ? ", which has no arithmetic; convert it first" : "");
    }
    if (slot.type_class) {
      std::optional<DType>& shared = bound_.at(*slot.type_class);
      if (shared && *shared != type) {
        return fault(name_, " needs values of one type, but has ", name_of(*shared), " and ",
                     name_of(type), "; convert one of them");
      }
      shared = type;
    }
    return std::nullopt;
  }

  const Kernel& kernel_;
  std::string_view name_;
  std::array<std::optional<DType>, classes.size()> bound_;
};

}  // namespace

Fault find_signature_fault(const Kernel& kernel, const Operation& operation) {
  const Signature& signature = signature_of(operation.opcode);
  Matcher matcher(kernel, operation.opcode);
  if (auto found = matcher.match(signature.operands, operation.operands, "operand")) {
    return found;
  }
  return matcher.match(signature.results, operation.results, "result");
}

}  // namespace cubist::ir
