module;
#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.tile;

import cubist.ir;
import :activity;
import cubist.ir;
import :node;
import :state;

namespace cubist {
namespace {

constexpr int most_registers = 256;

int warpgroups_of(const RoleShape& shape) {
  return static_cast<int>(ceil_div(shape.teams * shape.warps, 4));
}

/// Registers for each role's threads; none if they can all keep what they start with.
std::vector<int> share_registers(std::span<const detail::AnyRole> roles, int warpgroups,
                                 int at_entry) {
  int spare = at_entry * warpgroups;
  int sharing = 0;
  for (const detail::AnyRole& role : roles) {
    spare -= role.shape.registers * warpgroups_of(role.shape);
    sharing += role.shape.registers == 0 ? warpgroups_of(role.shape) : 0;
  }
  if (spare < 24 * sharing) {
    refuse("the roles ask for ", (at_entry * warpgroups - spare + 24 * sharing) * warpgroup_size,
           " registers in all, but the block has ", at_entry * warpgroups * warpgroup_size,
           "; give one of them fewer with with_registers()");
  }
  std::vector<int> budgets;
  for (const detail::AnyRole& role : roles) {
    const int share = std::min(spare / std::max(sharing, 1) / 8 * 8, most_registers);
    budgets.push_back(role.shape.registers != 0 ? role.shape.registers : share);
  }
  return budgets;
}

/// Each team waits at its own barrier, at which the team before it arrives.
const NamedBarriers& turn_barriers() {
  Scope& s = Scope::current();
  detail::RoleState& role = detail::current_role();
  if (!role.turn_barriers) {
    const Team& team = *role.team;
    role.turn_barriers = s.named_barriers(team.count, 2 * team.size());
    role.start.record([&] { s.if_(team.index == team.count - 1, [] { pass_turn(); }); });
  }
  return *role.turn_barriers;
}

void run_role(const detail::AnyRole& role, int first_warp) {
  Scope& s = Scope::current();
  const RoleShape& shape = role.shape;
  const Value<i32> position = s.warp() - first_warp;
  const bool is_padded = shape.teams * shape.warps % 4 != 0;
  s.if_(is_padded ? position < shape.teams * shape.warps : Value<bool>{true}, [&] {
    const Value<i32> index =
        shape.teams == 1 ? Value<i32>{0} : (position / shape.warps).named("team");
    const Value<i32> warp =
        shape.warps == 1 ? Value<i32>{0} : (position % shape.warps).named("team_warp");
    const Value<i32> first_thread = warp * warp_size;
    detail::TileState& state = detail::kernel_tile_state();
    state.current = &state.roles.emplace_back();
    state.current->team.emplace(
        Team{shape.warps, shape.teams, index, warp, first_thread + s.lane()});
    state.current->first_warp = first_warp;
    state.current->start = detail::Mark::here();
    role.body(index);
    if (state.current->turn_barriers) {
      // One last wait, so that no named barrier is left with pending arrivals.
      s.if_(index == 0, [] { take_turn(); });
    }
    state.current = &state.roles.front();
  });
}

/// One chain of if and else, which is the form in which ptxas follows register budgets.
void dispatch(std::span<const detail::AnyRole> roles, std::span<const int> budgets, int at_entry,
              int first_warp) {
  Scope& s = Scope::current();
  const auto first_role = [&] {
    if (!budgets.empty() && budgets.front() < at_entry) {
      s.shrink_registers(budgets.front());
    } else if (!budgets.empty() && budgets.front() > at_entry) {
      s.grow_registers(budgets.front());
    }
    run_role(roles.front(), first_warp);
    if (roles.size() > 1 || first_warp > 0) {
      detail::mark_role(roles.front().shape.kind, budgets.empty() ? at_entry : budgets.front());
    }
  };
  if (roles.size() == 1) {
    first_role();
    return;
  }
  const int next_warp = first_warp + 4 * warpgroups_of(roles.front().shape);
  s.if_(s.warp() < next_warp, first_role, [&] {
    dispatch(roles.subspan(1), budgets.empty() ? budgets : budgets.subspan(1), at_entry, next_warp);
  });
}

}  // namespace

detail::TileState& detail::kernel_tile_state() {
  std::shared_ptr<void>& state = tile_state();
  if (!state) {
    const auto made = std::make_shared<TileState>();
    observe([&activity = made->activity](const ir::Operation& next) { activity.note(next); });
    state = made;
  }
  return *static_cast<TileState*>(state.get());
}

detail::AnyVariable detail::kernel_counter(const char* name, u32 initial) {
  const Bundle value = Value<u32>{initial}.bundle();
  std::optional<AnyVariable> counter;
  at_entry([&] { counter.emplace(value, name).write(value); });
  return *counter;
}

void detail::run_roles(std::span<const AnyRole> roles) {
  Scope& s = Scope::current();
  if (current_role().team) {
    refuse("roles cannot be nested; list them all in one call");
  }
  int warpgroups = 0;
  for (const AnyRole& role : roles) {
    if (role.shape.teams < 1 || role.shape.warps < 1) {
      refuse("a role needs a team and a warp, but has ", role.shape.teams, " of ",
             role.shape.warps);
    }
    warpgroups += warpgroups_of(role.shape);
  }
  s.set_block_size(warpgroups * warpgroup_size);

  const int at_entry = Target::registers_per_sm / (s.block_size() * s.blocks_per_sm()) / 8 * 8;
  const bool moves_registers =
      s.target().has(Feature::register_budgets) && at_entry < most_registers;
  const std::vector<int> budgets =
      moves_registers ? share_registers(roles, warpgroups, at_entry) : std::vector<int>{};
  dispatch(roles, budgets, at_entry, 0);
}

Team current_team(Here here) {
  const CallSite site{here};
  if (const std::optional<Team>& team = detail::current_role().team) {
    return *team;
  }
  const Scope& s = Scope::current();
  const int warps = detail::warps_for(1, 1);
  return {warps, 1, 0, warps == 1 ? Value<i32>{0} : s.warp(), s.thread_index()};
}

void sync_team(Here here) {
  const CallSite site{here};
  Scope& s = Scope::current();
  detail::RoleState& role = detail::current_role();
  if (!role.team) {
    s.sync_block();
  } else if (role.team->warps == 1) {
    s.sync_warp();
  } else {
    if (!role.barriers) {
      role.barriers = s.named_barriers(role.team->count, role.team->size());
    }
    (*role.barriers)[role.team->index].sync();
  }
}

void as_block(FunctionRef<void()> body, Here here) {
  const CallSite site{here};
  const Team team = current_team();
  const int threads = Scope::current().block_size();
  if (team.count * team.size() != threads) {
    refuse("as_block() needs all of the block's ", threads, " threads, but this role has ",
           team.count * team.size(), "; do this outside roles(), or make it the only role");
  }
  detail::TileState& state = detail::kernel_tile_state();
  detail::RoleState* const role = std::exchange(state.current, &state.roles.front());
  site.call_back(body);
  state.current = role;
}

void detail::promise_whole_team() {
  promise_together(current_role().first_warp, current_team().warps);
}

void detail::promise_same_in_team(const AnyValue& position) {
  if (position.kind == AnyValue::Kind::result) {
    promise(position, {.breach = "this tile's position differs among the threads of its team",
                       .remedy = "compute it from the block's index, not a thread's or a warp's. "
                                 "A tile of several rows gives each warp its own; or make each "
                                 "warp a team, with roles() and with_warps(1)",
                       .first_warp = current_role().first_warp,
                       .team_warps = current_team().warps});
  }
}

void detail::promise_same_in_team(const AnyTensorTile& tile) {
  const auto check = [](const Index& index) {
    if (index.staged) {
      promise_same_in_team(*index.staged);
    }
  };
  std::ranges::for_each(tile.corner, check);
  for (const FixedAxis& fixed : tile.tensor.fixed) {
    check(fixed.index);
  }
  for (const Axis& axis : tile.tensor.axes) {
    check(axis.origin.value_or(0));
  }
}

void sync_role(Here here) {
  const CallSite site{here};
  const Team team = current_team();
  if (team.count == 1) {
    sync_team();
    return;
  }
  std::optional<NamedBarriers>& barrier = detail::current_role().role_barrier;
  if (!barrier) {
    barrier = Scope::current().named_barriers(1, team.count * team.size());
  }
  (*barrier)[0].sync();
}

void take_turn(Here here) {
  const CallSite site{here};
  if (const Team team = current_team(); team.count > 1) {
    turn_barriers()[team.index].sync();
  }
}

void pass_turn(Here here) {
  const CallSite site{here};
  if (const Team team = current_team(); team.count > 1) {
    turn_barriers()[(team.index + 1) % team.count].arrive();
  }
}

void in_leader(FunctionRef<void()> body, Here here) {
  Scope& s = Scope::current();
  const CallSite site{here};
  s.if_(current_team().warp == 0, [&] { s.if_(elect(), [&] { site.call_back(body); }); });
}

}  // namespace cubist
