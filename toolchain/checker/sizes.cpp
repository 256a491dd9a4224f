// A plain kernel assumes agreements that it does not state, such as that y is as long as x. These
// are guessed from its indices. No guess makes an extent fit a whole block or tile, since that
// would hide a missing guard.
module;
#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

module cubist.checker;

namespace cubist::checker {

Sizer::Sizer(const Program& program, const Uses& uses, const Given& given,
             const SimulatorOptions& options)
    : constraints(program, uses, options.sm_count, options.seed % 2 == 1),
      plan_(program.plan),
      uses_(uses),
      least_(uses.unknowns.size()),
      own_(uses.unknowns.size()) {
  Random random(options.seed);
  fix_given(given, random);

  Groups groups(uses.unknowns.size());
  std::iota(groups.begin(), groups.end(), 0);
  groupings_ = {groups};
  for (const auto& [a, b] : constraints.equalities) {
    const auto [low, high] = std::minmax({groups[a], groups[b]});
    std::ranges::replace(groups, high, low);
  }
  groupings_.insert(groupings_.begin(), groups);
  for (const auto* guesses : {&uses.same_index, &uses.same_range}) {
    for (const auto& [a, b] : *guesses) {
      tie(groups, a, b);
    }
    groupings_.insert(groupings_.begin(), groups);
  }
  tie_by_position();

  for (const int group : groupings_.front()) {
    roles_[group] = role_of(group);
  }
  const bool has_free =
      std::ranges::any_of(roles_, [](auto each) { return each.second == Role::free; });
  for (auto& [group, role] : roles_) {
    role = role == Role::follower && !has_free ? Role::free : role;
    if (role == Role::free) {
      free_.push_back(group);
    }
    // Booleans take the number's parity, and so alternate from seed to seed.
    own_[group] = role == Role::constant
                      ? 1
                      : static_cast<i64>(2 + (random() % 3 * 2) + ((options.seed + group) % 2));
  }
}

void Sizer::fix_given(const Given& given, Random& random) {
  for (int number = 0; number < std::ssize(plan_.arguments); ++number) {
    const ir::Argument& argument = plan_.arguments[number];
    const int first = uses_.first_unknown[number];
    const auto extents = given.extents.find(argument.name);
    const auto values = given.values.find(argument.name);
    if (const std::optional<i64> highest = highest_given(argument, given)) {
      const i64 index = std::min<i64>(*highest, std::numeric_limits<i32>::max());
      for (const int unknown : members_of(uses_.arguments[number].limits)) {
        least_[unknown] = std::max(least_[unknown], index + (uses_.holds_offsets(number) ? 0 : 1));
      }
    }
    if (extents != given.extents.end()) {
      if (!argument.is_tensor) {
        throw InputError(
            concat(argument.name, " is a scalar: give --values ", argument.name, "=N"));
      }
      if (std::ssize(extents->second) != argument.rank) {
        throw InputError(concat(argument.name, " has rank ", argument.rank,
                                ", but is given the shape [", join(extents->second), "]"));
      }
      for (int axis = 0; axis < argument.rank; ++axis) {
        constraints.fixed[first + axis] = extents->second[axis];
      }
    } else if (values != given.values.end() && !argument.is_tensor &&
               (is_integer(argument.type) || argument.type == DType::boolean)) {
      constraints.fixed[first] =
          ir::to_integer(argument.type, draw_given(argument, values->second, random));
    }
  }
}

/// It makes no guess where the program states an equation, and never makes two axes of one tensor
/// equal, which would hide a mix-up of rows and columns.
bool Sizer::tie(Groups& groups, int a, int b) const {
  const auto [low, high] = std::minmax({groups[a], groups[b]});
  for (int i = 0; i < std::ssize(groups); ++i) {
    for (int j = 0; groups[i] == low && j < std::ssize(groups); ++j) {
      const auto has_both = [&](const Set& equation) { return equation[i] && equation[j]; };
      if (groups[j] == high && (uses_.unknowns[i].argument == uses_.unknowns[j].argument ||
                                std::ranges::any_of(constraints.equations, has_both))) {
        return false;
      }
    }
  }
  std::ranges::replace(groups, high, low);
  return true;
}

/// An axis about which the indices say nothing is like that of another tensor of its rank.
void Sizer::tie_by_position() {
  Groups& groups = groupings_.front();
  const auto place_of = [&](int unknown) {
    const Unknown& each = uses_.unknowns[unknown];
    return std::pair{plan_.arguments[each.argument].rank, each.axis};
  };
  for (int unknown = 0; unknown < std::ssize(groups); ++unknown) {
    if (role_of(groups[unknown]) != Role::follower || uses_.unknowns[unknown].has_index_from_data) {
      continue;
    }
    for (int model = 0; model < std::ssize(groups); ++model) {
      const Role role = role_of(groups[model]);
      if (place_of(model) == place_of(unknown) && (role == Role::free || role == Role::fixed) &&
          tie(groups, unknown, model)) {
        break;
      }
    }
  }
}

Sizer::Role Sizer::role_of(int group) const {
  const Groups& groups = groupings_.front();
  bool is_given = false;
  bool sizes_work = false;
  bool has_extent = false;
  bool is_compared = false;
  bool is_indexed = false;
  bool has_data = false;
  Set bounds;
  for (int unknown = 0; unknown < std::ssize(groups); ++unknown) {
    if (const Unknown& each = uses_.unknowns[unknown]; groups[unknown] == group) {
      is_given |= is_fixed(unknown);
      sizes_work |= each.sizes_work;
      has_extent |= plan_.arguments[each.argument].rank > 0;
      is_compared |= each.is_compared;
      is_indexed |= each.has_other_index || (each.has_zero_index && !each.has_unchecked_index);
      has_data |= each.has_index_from_data;
      bounds |= each.bounds;
    }
  }
  if (is_given || sizes_work) {
    return is_given ? Role::fixed : Role::free;
  }
  if (!has_extent) {
    return Role::number;
  }
  if (is_compared || !is_indexed || has_data) {
    return Role::follower;
  }
  if (bounds.none()) {
    return Role::constant;
  }
  return bounds.count() > 1 ? Role::product : Role::free;
}

std::optional<i64> Sizer::fixed_near(int unknown) const {
  for (const Groups& groups : std::views::reverse(groupings_)) {
    for (const auto& [other, size] : constraints.fixed) {
      if (groups[other] == groups[unknown]) {
        return other == unknown ? size : size - surplus(other) + surplus(unknown);
      }
    }
  }
  return std::nullopt;
}

/// How much longer than its group an extent is.
i64 Sizer::surplus(int unknown) const {
  const Unknown& each = uses_.unknowns[unknown];
  return each.axis == 0 && uses_.holds_offsets(each.argument) ? 1 : 0;
}

std::vector<int> Sizer::open_groups() const {
  std::vector<int> open;
  for (const auto& [group, role] : roles_) {
    if (role != Role::fixed && role != Role::number) {
      open.push_back(group);
    }
  }
  return open;
}

Sizes Sizer::sizes(const std::vector<i64>& lengths, const std::map<int, i64>& chosen) const {
  const Groups& groups = groupings_.front();
  const int count = static_cast<int>(groups.size());
  Sizes sizes(count);
  const auto assign = [&](int group, i64 size) {
    size = chosen.contains(group) ? chosen.at(group) : size;
    i64 multiple = 1;
    for (int unknown = 0; unknown < count; ++unknown) {
      if (groups[unknown] == group) {
        const ir::Argument& argument = plan_.arguments[uses_.unknowns[unknown].argument];
        multiple = std::lcm(multiple, constraints.multiples[unknown]);
        size = std::max(size, least_[unknown]);
        if (!argument.is_tensor && is_integer(argument.type)) {
          size = std::min(size, range_of(argument.type).second);
        }
      }
    }
    for (int unknown = 0; unknown < count; ++unknown) {
      if (groups[unknown] == group) {
        sizes[unknown] =
            fixed_near(unknown).value_or((ceil_div(size, multiple) * multiple) + surplus(unknown));
      }
    }
  };

  for (const auto& [group, role] : roles_) {
    const auto place = std::ranges::find(free_, group);
    assign(group, place == free_.end() ? own_[group] : lengths[place - free_.begin()]);
  }
  // Products and followers need the others' final sizes.
  constraints.satisfy(sizes, groupings_);
  i64 longest = 1;
  for (int unknown = 0; unknown < count; ++unknown) {
    longest = std::max(longest, uses_.unknowns[unknown].sizes_work ? sizes[unknown] : 1);
  }
  for (const auto& [group, role] : roles_) {
    constexpr f64 most = std::numeric_limits<i32>::max();
    if (role == Role::follower) {
      assign(group, std::max(static_cast<i64>(std::min(2 * static_cast<f64>(longest), most)),
                             own_[group]));
    } else if (role == Role::product) {
      f64 product = 1;
      for (const int factor : members_of(uses_.unknowns[group].bounds)) {
        product *= groups[factor] == group ? 1 : static_cast<f64>(std::max<i64>(sizes[factor], 1));
      }
      assign(group, static_cast<i64>(std::min(product, most)));
    }
  }
  constraints.satisfy(sizes, groupings_);
  return sizes;
}

std::optional<int> Sizer::guess_behind(const Report& report) const {
  if (report.hazard != Hazard::out_of_bounds || report.element.size() != 1 ||
      report.element.front() < 0) {
    return std::nullopt;
  }
  for (int unknown = 0; unknown < std::ssize(uses_.unknowns); ++unknown) {
    const Unknown& each = uses_.unknowns[unknown];
    const ir::Argument& argument = plan_.arguments[each.argument];
    const std::string axis = concat("axis ", each.axis, " of ", argument.name);
    if (argument.name == report.buffer && !each.sizes_work && !is_fixed(unknown) &&
        (argument.rank == 1 || report.message.find(axis) != std::string::npos)) {
      return unknown;
    }
  }
  return std::nullopt;
}

bool Sizer::grow_for(const Report& report) {
  constexpr i64 most = 1 << 22;
  const std::optional<int> unknown = guess_behind(report);
  if (!unknown || report.element.front() >= most) {
    return false;
  }
  const int group = groupings_.front()[*unknown];
  const i64 enough = static_cast<i64>(std::bit_ceil(static_cast<u64>(report.element.front()) + 1));
  if (roles_.at(group) != Role::constant || enough <= own_[group]) {
    return false;
  }
  own_[group] = enough;
  return true;
}

}  // namespace cubist::checker
