module;
#include <cstddef>
#include <optional>
#include <string>
#include <variant>
#include <vector>

export module cubist.ir:kernel;

import cubist.base;
import :attributes;
import :location;
import :opcode;

export namespace cubist::ir {

/// The position that an id stands for.
template <class Id>
constexpr std::size_t index(Id id) {
  return static_cast<std::size_t>(id);
}

/// A value is a constant, a parameter, or the result of one operation. A result is visible to the
/// rest of its region; a loop's counter, only to the loop's own region.
struct ValueInfo {
  DType type = DType::i32;
  std::optional<u64> constant;  ///< zero-extended bits
  std::string name;             ///< a hint for readers: any text, or none
};

struct Variable {
  std::string name;
  DType type = DType::i32;
  int length = 1;

  // What reports say of a variable that its author did not name. Neither reaches the printed IR,
  // by which a dispatch table knows the code that it timed.
  std::string description;  ///< an identifier, such as "accumulator_64x128_f32"
  LocationId location = LocationId::unknown;
};

/// A group of warps that runs code of its own. It is for warnings, and not in the printed IR.
struct Role {
  std::string kind;
  int registers = 0;                          ///< the most that each of its threads can have
  LocationId location = LocationId::unknown;  ///< of its body's first statement
};

/// A constant array.
struct Table {
  std::string name;
  DType type = DType::i32;
  std::vector<u64> elements;
};

/// A part of the block's shared memory, which starts at a multiple of 1024 bytes.
struct SharedBuffer {
  std::string name;
  DType type = DType::u8;  ///< for reports; accesses may have any type
  int bytes = 0;
  int alignment = 16;
  int offset = 0;
  std::string advice;  ///< the remedy for a hazard here, if the language itself synchronises it
};

/// What the tile level chose at a line, and why, for `inspect`.
struct Remark {
  LocationId location = LocationId::unknown;
  std::string text;
};

struct Operation;
using Region = std::vector<Operation>;

struct Operation {
  Opcode opcode = Opcode::exit;
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
  Attributes attributes;
  std::vector<Region> regions;
  LocationId location = LocationId::unknown;

  /// If not 0, this operation and the rest of its region are the body of `Kernel::roles[role - 1]`.
  int role = 0;

  /// What the simulator alone runs before this operation: promises, and any values that only they
  /// need yet. `simplify` moves them here, where `walk` and so the emitter do not look.
  Region promises;

  template <class Attribute>
  [[nodiscard]] const Attribute& get() const {
    return std::get<Attribute>(attributes);
  }
};

/// The opcode's effect, but an ordered load syncs and inline PTX without effects is pure.
Effect effect_of(const Operation& operation);

struct Kernel {
  std::string name;
  int block_size = 0;
  int cluster_size = 1;
  int blocks_per_sm = 1;         ///< the least that must fit, which caps each thread's registers
  bool seeks_occupancy = false;  ///< ptxas may use fewer registers than that, so that more fit

  std::vector<ValueId> parameters;  ///< in the device function, they follow the tensor maps
  std::vector<ValueInfo> values;
  std::vector<Variable> variables;
  std::vector<Table> tables;
  std::vector<SharedBuffer> shared_buffers;
  std::vector<Remark> remarks;
  Region body;
  std::vector<Role> roles;

  const ValueInfo& operator[](ValueId id) const { return values[index(id)]; }
  const Variable& operator[](VariableId id) const { return variables[index(id)]; }
  const Table& operator[](TableId id) const { return tables[index(id)]; }
  const SharedBuffer& operator[](SharedBufferId id) const { return shared_buffers[index(id)]; }

  ValueId add_value(DType type);
  ValueId add_constant(DType type, u64 bits);

  [[nodiscard]] int shared_bytes() const;

  /// What each thread of a kernel that sets register budgets starts with.
  [[nodiscard]] int entry_registers() const;
};

/// Calls `visit` on each operation of a region, const or not, and then on those nested in it.
template <class AnyRegion, class Visit>
void walk(AnyRegion& region, const Visit& visit) {
  for (auto& operation : region) {
    visit(operation);
    for (auto& nested : operation.regions) {
      walk(nested, visit);
    }
  }
}

}  // namespace cubist::ir
