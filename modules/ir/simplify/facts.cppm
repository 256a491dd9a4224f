// What the simplifier knows about values.
module;
#include <array>
#include <cstddef>
#include <optional>
#include <vector>

module cubist.ir:facts;

import cubist.base;
import :attributes;
import :kernel;
import :opcode;
import :plan;

namespace cubist::ir {

/// Holds any integer of the IR, signed or not, and any sum of two.
__extension__ using Wide = __int128;

constexpr bool is_integral(DType type) {
  return is_integer(type) || type == DType::boolean;
}

Wide to_wide(DType type, u64 bits);

/// The numbers from `low` to `high`, both included. It is never empty.
struct Interval {
  Wide low = 0;
  Wide high = 0;

  static Interval of(DType type);

  [[nodiscard]] bool is_point() const { return low == high; }
  [[nodiscard]] bool contains(Interval other) const {
    return low <= other.low && other.high <= high;
  }

  /// The intersection. An empty one means code that never runs, where any interval will do.
  [[nodiscard]] Interval meet(Interval other) const;
};

/// Holds every result of an operation on integers or booleans.
Interval interval_of(Opcode opcode, DType result, const std::array<Interval, 3>& operands);

/// What a plan's checks say about its expressions, for every launch that they let through.
class PlanFacts {
 public:
  explicit PlanFacts(const Plan& plan);

  [[nodiscard]] Interval range(ExpressionId id) const { return ranges_[index(id)]; }

  /// Expressions that are checked to be equal share one of these.
  [[nodiscard]] ExpressionId representative(ExpressionId id) const;

 private:
  void propagate(const Plan& plan);
  void assume(const Expression& condition);

  std::vector<Interval> ranges_;
  std::vector<ExpressionId> equals_;
};

/// An operation with one result and no effect, apart from its place.
struct Definition {
  Opcode opcode = Opcode::add;
  DType type = DType::i32;
  u32 attribute = 0;  ///< a MathFunction or a SharedBufferId
  std::size_t arity = 0;
  std::array<ValueId, 3> operands{};

  friend bool operator==(const Definition&, const Definition&) = default;
};

enum class Order : u8 { less_equal, less };

/// Ranges of values and orderings between them, at one point of a kernel. Every query takes bounded
/// time.
class Facts {
 public:
  explicit Facts(const Kernel& kernel) : kernel_(kernel) {}

  /// Tells of the kernel's newest value.
  void add(const std::optional<Definition>& definition = std::nullopt);

  /// How `id` was made, if it was by `opcode`.
  [[nodiscard]] std::optional<Definition> made_by(Opcode opcode, ValueId id) const;

  [[nodiscard]] Interval range(ValueId id, int depth = 0) const;
  [[nodiscard]] Interval range(const Definition& definition, int depth = 0) const;

  /// Also looks through the operations that made `id`, whose operands may have narrowed since.
  [[nodiscard]] Interval sharp_range(ValueId id) const { return range(id, 4); }

  [[nodiscard]] bool proves(ValueId a, Order order, ValueId b) const;

  // Each assumption lasts until a rewind to an earlier mark.
  void assume_within(ValueId id, Interval interval);
  void assume(ValueId a, Order order, ValueId b);
  void assume(ValueId condition, bool truth, int depth = 8);

  [[nodiscard]] std::size_t mark() const { return history_.size(); }
  void rewind(std::size_t mark);

 private:
  /// A link of the list of values that one value is at most.
  struct Bound {
    ValueId upper;
    Order order;
    std::optional<std::size_t> next;
  };

  struct State {
    Interval range;
    std::optional<std::size_t> first_bound;
  };

  struct Entry {
    State state;
    ValueId origin;  ///< the same number before any conversions that kept it
    std::optional<Definition> definition;
  };

  struct Change {
    ValueId id;
    State before;
  };

  [[nodiscard]] ValueId origin(ValueId id) const { return entries_[index(id)].origin; }
  [[nodiscard]] bool reaches(ValueId a, Order order, ValueId b, int& budget) const;
  State& change(ValueId id);
  void narrow(ValueId id, Interval interval);
  void add_bound(ValueId a, Order order, ValueId b);
  void add_bounds(ValueId id, const Definition& definition);
  void assume_unequal(ValueId a, ValueId b);

  const Kernel& kernel_;
  std::vector<Entry> entries_;
  std::vector<Bound> bounds_;
  std::vector<Change> history_;
};

}  // namespace cubist::ir
