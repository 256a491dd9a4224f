// Every exact arithmetic operation on every type, and the values most likely to break one.
module;
#include <array>
#include <cstddef>
#include <string>
#include <vector>

export module cubist.fuzz:forms;

import cubist.ir;

export namespace cubist::fuzz {

constexpr int type_count = static_cast<int>(DType::bf16x2) + 1;

/// Each type has this many samples, and its edge values are among the first `edge_count`.
constexpr int sample_count = 4096;
constexpr int edge_count = 64;

struct Form {
  ir::Opcode opcode = ir::Opcode::add;
  std::vector<DType> operands;
  DType result = DType::i32;
  ir::Attributes attributes;

  [[nodiscard]] ir::Arithmetic arithmetic() const;

  /// "add(f16 0x3c00, f16 0x1) -> f16"
  [[nodiscard]] std::string describe(const std::array<u64, 3>& bits) const;
};

/// All that the verifier accepts and `is_exact` holds for, indexed by opcode.
const std::vector<std::vector<Form>>& exact_forms();

/// `sample_count` values for each type in turn, as zero-extended bits.
const std::vector<u64>& samples();

u64 sample(DType type, std::size_t position);

/// Whether the bits are equal, or differ only in a NaN's sign and payload.
bool same_number(DType type, u64 a, u64 b);

std::string hex(u64 bits);

}  // namespace cubist::fuzz
