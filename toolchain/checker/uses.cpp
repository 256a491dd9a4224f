// Follows extents, scalars and loaded elements through the kernels, to see what they are used for.
// The results only guide the choice of arguments, so they may be rough.
module;
#include <algorithm>
#include <bitset>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.checker;

namespace cubist::checker {
namespace {

using ir::index;
using ir::Opcode;
using ir::ValueId;
using Kind = ir::ExpressionKind;

/// Where a value comes from.
struct Origin {
  Set bounds;                 ///< the unknowns that its range depends on
  Set data;                   ///< the arguments whose elements it is made of
  Set tensors;                ///< the arguments whose addresses it is made of
  bool varies = false;        ///< between threads or in time
  bool is_unchecked = false;  ///< it varies, and no bounds check lies on the way

  Origin& operator|=(const Origin& other) {
    bounds |= other.bounds;
    data |= other.data;
    tensors |= other.tensors;
    varies |= other.varies;
    is_unchecked |= other.is_unchecked;
    return *this;
  }
};

Origin varying(const Set& bounds = {}, const Set& data = {}) {
  return {.bounds = bounds, .data = data, .varies = true, .is_unchecked = true};
}

std::optional<int> only_member(const Set& set) {
  return set.count() == 1 ? std::optional{members_of(set).front()} : std::nullopt;
}

/// For each of a plan's expressions, the union of `of_leaf` over its leaves.
std::vector<Set> gather(const ir::Plan& plan, const auto& of_leaf) {
  std::vector<Set> sets;
  sets.reserve(plan.expressions.size());
  for (const ir::Expression& node : plan.expressions) {
    Set set;
    if (node.is_binary()) {
      set = sets[index(node.operands[0])] | sets[index(node.operands[1])];
    } else if (const std::optional<int> member = of_leaf(node)) {
      set.set(*member);
    }
    sets.push_back(set);
  }
  return sets;
}

std::vector<Set> arguments_in(const ir::Plan& plan, Kind kind) {
  return gather(plan, [&](const ir::Expression& leaf) {
    return leaf.kind == kind ? std::optional{leaf.argument} : std::nullopt;
  });
}

class Tracer {
 public:
  Tracer(const Program& program, std::size_t number, Uses& uses, Set& stored)
      : plan_(program.plan),
        kernel_(program.kernels[number]),
        launch_(plan_.launches[number]),
        uses_(uses),
        stored_(stored),
        addresses_(arguments_in(plan_, Kind::address)),
        origins_(kernel_.values.size()),
        variables_(kernel_.variables.size()),
        definitions_(kernel_.values.size()) {}

  void trace() {
    const std::vector<Set> strides = arguments_in(plan_, Kind::stride);
    for (const ir::ExpressionId input : ir::inputs_of(launch_)) {
      for (const int argument : members_of(strides[index(input)])) {
        uses_.arguments[argument].has_strides_read = true;
      }
    }
    for (std::size_t i = 0; i < kernel_.parameters.size(); ++i) {
      const std::size_t expression = index(launch_.parameters[i]);
      origin(kernel_.parameters[i]) = {.bounds = uses_.leaves[expression],
                                       .tensors = addresses_[expression]};
    }
    size_work(grid());
    // The second pass sees what later writes put in variables and in shared memory.
    visit(kernel_.body, false);
    is_first_pass_ = false;
    visit(kernel_.body, false);
  }

 private:
  Origin& origin(ValueId value) { return origins_[index(value)]; }
  [[nodiscard]] const Set& grid() const { return uses_.leaves[index(launch_.blocks)]; }

  [[nodiscard]] bool is_defined_by(ValueId value, Opcode opcode) const {
    return definitions_[index(value)] != nullptr && definitions_[index(value)]->opcode == opcode;
  }

  /// The value before its conversions and checks.
  [[nodiscard]] ValueId source_of(ValueId value) const {
    while (is_defined_by(value, Opcode::convert) || is_defined_by(value, Opcode::checked_index)) {
      value = definitions_[index(value)]->operands[0];
    }
    return value;
  }

  void size_work(const Set& unknowns) {
    for (const int unknown : members_of(unknowns)) {
      uses_.unknowns[unknown].sizes_work = true;
    }
  }

  void mark(const Set& arguments, bool ElementUse::* property) {
    for (const int argument : members_of(arguments)) {
      uses_.arguments[argument].*property = true;
    }
  }

  /// `value` is meant to stay below the unknown.
  void hold(ValueId value, int unknown) {
    const Origin& from = origin(value);
    for (const int argument : members_of(from.data)) {
      uses_.arguments[argument].limits.set(unknown);
    }
    if (!from.varies && from.bounds.none()) {
      return;
    }
    uses_.same_index.emplace(held_to_.emplace(source_of(value), unknown).first->second, unknown);
    if (const std::optional<int> bound = only_member(from.bounds); bound && from.data.none()) {
      uses_.same_range.emplace(*bound, unknown);
    }
  }

  void use_as_index(ValueId value, int unknown) {
    hold(value, unknown);
    mark(origin(value).data, &ElementUse::steers);
    Unknown& axis = uses_.unknowns[unknown];
    (kernel_[value].constant == 0 ? axis.has_zero_index : axis.has_other_index) = true;
    axis.bounds |= origin(value).bounds;
    axis.has_index_from_data |= origin(value).data.any();
    if (const ValueId source = source_of(value); is_defined_by(source, Opcode::add)) {
      for (const ValueId term : definitions_[index(source)]->operands) {
        axis.has_next_index |= kernel_[term].constant == 1;
      }
    }
  }

  /// A check is named like "axis 1 of x".
  [[nodiscard]] std::optional<int> extent_named(const std::string& text) const {
    const auto found = std::ranges::find(uses_.unknowns, text, [&](const Unknown& each) {
      return concat("axis ", each.axis, " of ", plan_.arguments[each.argument].name);
    });
    return found != uses_.unknowns.end()
               ? std::optional{static_cast<int>(found - uses_.unknowns.begin())}
               : std::nullopt;
  }

  void check_index(const ir::Operation& check) {
    const ValueId value = check.operands[0];
    const std::optional<u64> fixed = kernel_[check.operands[1]].constant;
    if (const std::optional<int> unknown = fixed ? extent_named(check.get<ir::Text>().text)
                                                 : only_member(origin(check.operands[1]).bounds)) {
      return use_as_index(value, *unknown);
    }
    for (const int argument : members_of(origin(value).data)) {
      ElementUse& use = uses_.arguments[argument];
      use.steers = true;
      use.fixed_limit =
          fixed ? std::min(use.fixed_limit, static_cast<i64>(*fixed)) : use.fixed_limit;
    }
  }

  /// `i >= n` leads to an early return as a rule, but `i >= shift` guards `x(i - shift)`.
  [[nodiscard]] bool may_be_lower_bound(const Unknown& unknown) const {
    return !plan_.arguments[unknown.argument].is_tensor && !unknown.sizes_work &&
           (is_first_pass_ || unknown.is_subtracted);
  }

  /// A comparison with a size is taken for a guard.
  void compare(const ir::Operation& comparison, bool is_in_loop) {
    const bool is_reversed = !origin(comparison.operands[0]).varies;
    const ValueId value = comparison.operands[is_reversed ? 1 : 0];
    const Origin size = origin(comparison.operands[is_reversed ? 0 : 1]);
    if (size.varies || size.bounds.none() || !origin(value).varies) {
      return;
    }
    const std::optional<int> unknown = only_member(size.bounds);
    if (is_reversed && unknown && may_be_lower_bound(uses_.unknowns[*unknown])) {
      return;
    }
    if (unknown) {
      hold(value, *unknown);
      uses_.unknowns[*unknown].is_compared = true;
    }
    const ValueId source = source_of(value);
    origin(value).bounds = origin(source).bounds = size.bounds;
    if (is_in_loop && is_defined_by(source, Opcode::read_variable)) {
      size_work(size.bounds);
      variables_[index(definitions_[index(source)]->get<ir::VariableId>())].bounds |= size.bounds;
    }
  }

  /// Gives the arguments that the address may lie in.
  Set access(ValueId address) {
    const Origin& from = origin(address);
    for (const int argument : members_of(from.is_unchecked ? from.tensors : Set{})) {
      const int first = uses_.first_unknown[argument];
      const int rank = plan_.arguments[argument].rank;
      if (rank == 1) {
        use_as_index(address, first);
      }
      for (int axis = 0; axis < rank; ++axis) {
        uses_.unknowns[first + axis].has_unchecked_index = rank > 1;
      }
    }
    return from.tensors;
  }

  void store(const Origin& operands) {
    for (const int argument : members_of(operands.data)) {
      stored_[argument] = is_integer(plan_.arguments[argument].type);
    }
  }

  Origin arithmetic(const ir::Operation& operation, Origin all) {
    if (operation.operands.size() != 2 || !all.varies) {
      return all;
    }
    const Origin& left = origin(operation.operands[0]);
    const Origin& right = origin(operation.operands[1]);
    const Origin& size = left.varies ? right : left;
    const Opcode opcode = operation.opcode;
    if (opcode == Opcode::subtract) {
      mark(left.data & right.data, &ElementUse::starts_runs);
      for (const int unknown : members_of(right.varies ? Set{} : right.bounds)) {
        uses_.unknowns[unknown].is_subtracted = true;
      }
    } else if (opcode == Opcode::divide && !right.varies && (left.bounds & ~right.bounds).any()) {
      all.bounds = left.bounds & ~right.bounds;
    } else if (opcode == Opcode::remainder && !right.varies) {
      all = varying(right.bounds);
    } else if (opcode == Opcode::bit_and && !size.varies && all.tensors.none()) {
      all.bounds = size.bounds;
    } else if (opcode == Opcode::min && !size.varies && size.bounds.any()) {
      all.bounds = size.bounds;
    }
    return all;
  }

  Origin result_of(const ir::Operation& operation, bool is_in_loop) {
    const std::vector<ValueId>& operands = operation.operands;
    Origin all;
    for (const ValueId operand : operands) {
      all |= origin(operand);
    }
    switch (operation.opcode) {
      case Opcode::block_index:
        return varying(grid());
      case Opcode::block_count:
        return {.bounds = grid()};
      case Opcode::block_size:
      case Opcode::shared_address:
        return {};
      case Opcode::less:
      case Opcode::less_equal:
        compare(operation, is_in_loop);
        [[fallthrough]];
      case Opcode::equal:
      case Opcode::not_equal:
        return {.varies = all.varies};
      case Opcode::checked_index:
        check_index(operation);
        all = origin(operands[0]);
        all.is_unchecked = false;
        return all;
      case Opcode::for_loop:
        size_work(origin(operands[1]).bounds);
        mark(all.data, &ElementUse::steers);
        mark(origin(operands[0]).data, &ElementUse::starts_runs);
        mark(origin(operands[1]).data, &ElementUse::ends_loops);
        return varying(origin(operands[1]).bounds, all.data);
      case Opcode::read_variable:
        return variables_[index(operation.get<ir::VariableId>())] |= varying();
      case Opcode::write_variable:
        return variables_[index(operation.get<ir::VariableId>())] |= origin(operands[1]);
      case Opcode::load: {
        const Set tensors = access(operands[0]);
        if (operation.get<ir::MemoryAccess>().order != MemoryOrder::weak) {
          mark(tensors, &ElementUse::is_atomic);
        }
        return varying({}, tensors.any() ? tensors : stored_);
      }
      case Opcode::store:
        if (access(operands[0]).none()) {
          store(origin(operands[1]));
        }
        return {};
      case Opcode::atomic:
        mark(access(operands[0]), &ElementUse::is_atomic);
        return varying(grid());  // a ticket, as a rule
      case Opcode::copy_async:
      case Opcode::bulk_load:
        store({.data = access(operands[1])});
        return {};
      case Opcode::bulk_store:
        access(operands[0]);
        return {};
      case Opcode::tma_store:
        if (const auto& copy = operation.get<ir::TensorCopy>(); copy.reduction) {
          mark(addresses_[index(launch_.tensor_maps[copy.map].address)], &ElementUse::is_atomic);
        }
        return {};
      case Opcode::shuffle:
        return origin(operands[0]);
      default:
        return ir::is_arithmetic(operation.opcode) ? arithmetic(operation, all) : varying();
    }
  }

  void visit(const ir::Region& region, bool is_in_loop) {
    for (const ir::Operation& operation : region) {
      const Origin result = result_of(operation, is_in_loop);
      for (const ValueId value : operation.results) {
        origin(value) = result;
        definitions_[index(value)] = &operation;
      }
      for (const ir::Region& nested : operation.regions) {
        visit(nested, is_in_loop || operation.opcode == Opcode::loop);
      }
    }
  }

  const ir::Plan& plan_;
  const ir::Kernel& kernel_;
  const ir::Launch& launch_;
  Uses& uses_;
  Set& stored_;  ///< the integer tensors whose elements go to shared memory or the workspace
  std::vector<Set> addresses_;
  std::vector<Origin> origins_;
  std::vector<Origin> variables_;
  std::vector<const ir::Operation*> definitions_;
  std::map<ValueId, int> held_to_;
  bool is_first_pass_ = true;
};

}  // namespace

std::vector<int> members_of(const Set& set) {
  std::vector<int> members;
  for (std::size_t i = 0, count = set.count(); members.size() < count; ++i) {
    if (set[i]) {
      members.push_back(static_cast<int>(i));
    }
  }
  return members;
}

bool Uses::holds_offsets(int argument) const {
  return arguments[argument].steers && arguments[argument].starts_runs &&
         unknowns[first_unknown[argument]].has_next_index;
}

Uses find_uses(const Program& program) {
  const ir::Plan& plan = program.plan;
  Uses uses{.arguments = std::vector<ElementUse>(plan.arguments.size())};
  for (int argument = 0; argument < std::ssize(plan.arguments); ++argument) {
    uses.first_unknown.push_back(static_cast<int>(uses.unknowns.size()));
    for (int axis = 0; axis < std::max(plan.arguments[argument].rank, 1); ++axis) {
      uses.unknowns.push_back({.argument = argument, .axis = axis});
    }
  }
  if (uses.unknowns.size() > Set{}.size()) {
    throw InputError(concat("its arguments have over ", Set{}.size(), " extents and scalars"));
  }
  uses.leaves = gather(plan, [&](const ir::Expression& leaf) {
    const bool is_unknown =
        leaf.kind == Kind::extent ||
        (leaf.kind == Kind::scalar && is_integer(plan.arguments[leaf.argument].type));
    return is_unknown ? std::optional{uses.first_unknown[leaf.argument] + leaf.axis} : std::nullopt;
  });
  Set stored;
  for (std::size_t kernel = 0; kernel < program.kernels.size(); ++kernel) {
    Tracer(program, kernel, uses, stored).trace();
  }
  // A length or an offset can be as large as the extent that it indexes.
  for (const ElementUse& use : uses.arguments) {
    for (const int unknown : members_of(use.ends_loops ? use.limits : Set{})) {
      uses.unknowns[unknown].sizes_work = true;
    }
  }
  return uses;
}

}  // namespace cubist::checker
