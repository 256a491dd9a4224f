// The steps of `simplify`, in the order in which they run.
module;
#include <cstddef>
#include <initializer_list>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

module cubist.ir:steps;

import cubist.base;
import :attributes;
import :facts;
import :kernel;
import :location;
import :opcode;
import :plan;

namespace cubist::ir {

/// Rebuilds the kernel from its simplest values, and settles the control flow that facts decide.
void fold(Kernel& kernel, Launch& launch, const PlanFacts& plan);

/// Copies of the movable operations that lead to the operands of promises, in their order.
Region sources_of_promises(const Kernel& kernel);

/// A promise keeps nothing alive, and is set aside with the next operation that has an effect.
void remove_dead_code(Kernel& kernel);

/// Puts each operation that can move just before its first use. The kernel has no dead code.
void schedule(Kernel& kernel);

/// Gives each promise its own copies of the `sources` that have died, or have moved past it. One
/// about a load, a variable or a parameter that nothing else reads is dropped.
void supply_promises(Kernel& kernel, const Region& sources);

/// Numbers values, parameters, variables, tables and tensor maps by first use, and drops the rest.
void compact(Kernel& kernel, Launch& launch);
void compact(Plan& plan);

/// Makes the values of a kernel that `fold` is rebuilding.
class Builder {
 public:
  struct Mark {
    std::size_t facts;
    std::size_t definitions;
  };

  explicit Builder(Kernel& kernel) : kernel_(kernel), facts_(kernel) {}

  Facts& facts() { return facts_; }
  const ValueInfo& operator[](ValueId id) const { return kernel_[id]; }

  /// Where new operations go.
  void insert_at(Region& region, LocationId location) {
    region_ = &region;
    location_ = location;
  }

  ValueId constant(DType type, u64 bits);
  ValueId integer(DType type, Wide number);

  /// A value of which nothing is known yet.
  ValueId opaque(DType type);

  /// A constant if only one number is possible here, else `id`.
  ValueId settled(ValueId id);

  /// The simplest value equal to the operation's result, recording operations only as needed.
  ValueId make(Definition definition, const Attributes& attributes = {});
  ValueId make(Opcode opcode, DType type, std::initializer_list<ValueId> operands);

  /// A rewind forgets the values and the facts since the mark, as the end of a region does.
  [[nodiscard]] Mark mark() const { return {.facts = facts_.mark(), .definitions = made_.size()}; }
  void rewind(Mark mark);

 private:
  struct Hash {
    std::size_t operator()(const Definition& definition) const;
  };

  std::optional<ValueId> fold_to_constant(const Definition& definition);
  ValueId record(const Definition& definition, const Attributes& attributes);

  Kernel& kernel_;
  Facts facts_;
  Region* region_ = nullptr;
  LocationId location_ = LocationId::unknown;
  std::map<std::pair<DType, u64>, ValueId> constants_;
  std::unordered_map<Definition, ValueId, Hash> visible_;
  std::vector<Definition> made_;
};

/// A simpler value that equals the operation's result on every input, if an identity gives one.
std::optional<ValueId> apply_identities(Builder& builder, const Definition& definition);

/// The same u64, as a sum that ends in its constant part.
ValueId with_outer_offset(Builder& builder, ValueId address);

}  // namespace cubist::ir
