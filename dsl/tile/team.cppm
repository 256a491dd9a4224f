// Who works together on a tile: the whole block, or the warps of a role.
module;
#include <array>
#include <concepts>
#include <optional>
#include <span>
#include <utility>
#include <vector>

export module cubist.tile:team;

import cubist.thread;

export namespace cubist {

/// The threads that run each tile operation together.
struct Team {
  int warps;
  int count;          ///< of teams that run this same code
  Value<i32> index;   ///< of this one among them
  Value<i32> warp;    ///< within the team
  Value<i32> thread;  ///< within the team

  [[nodiscard]] int size() const { return warps * warp_size; }
};

Team current_team(Here here = {});
void sync_team(Here here = {});

/// A barrier for all the teams of this role.
void sync_role(Here here = {});

/// A role's teams run what lies between these two calls one after another, in the order of their
/// indices, and each takes as many turns. Start products there, and each team's other work runs
/// under the next team's products.
void take_turn(Here here = {});
void pass_turn(Here here = {});

/// Runs `body` in one thread of the team, always the same one.
void in_leader(FunctionRef<void()> body, Here here = {});

/// Runs `body` with the whole block as its team, from a role that has all of the block's threads.
/// So the role's teams can share a tile that is made there, and the work of filling it.
void as_block(FunctionRef<void()> body, Here here = {});

struct RoleShape {
  int teams = 1;
  int warps = 4;      ///< of each team; the role is padded to whole warpgroups
  int registers = 0;  ///< for each thread; 0 takes an equal share of what the others leave
  const char* kind = "custom";  ///< what a warning calls it
};

template <class Body>
struct Role {
  RoleShape shape;
  Body body;

  [[nodiscard]] Role with_warps(int count) const {
    Role role = *this;
    role.shape.warps = count;
    return role;
  }

  [[nodiscard]] Role with_registers(int count) const {
    Role role = *this;
    role.shape.registers = count;
    return role;
  }

  /// The body may take its team's index.
  void operator()(const Value<i32>& team) const {
    if constexpr (std::invocable<Body>) {
      body();
    } else {
      body(team);
    }
  }
};

/// One warpgroup, with few registers.
template <class Body>
Role<Body> producer(Body body) {
  return {{.registers = 40, .kind = "producer"}, std::move(body)};
}

/// `count` warpgroups, each a team of its own.
template <class Body>
Role<Body> consumers(int count, Body body) {
  return {{.teams = count, .kind = "consumers"}, std::move(body)};
}

namespace detail {

struct AnyRole {
  RoleShape shape;
  FunctionRef<void(const Value<i32>&)> body;
};

void run_roles(std::span<const AnyRole> roles);

/// Has the simulator report a tile operation that only some of the team's threads get to.
void promise_whole_team();

struct ScopeAt {
  Here here;

  ScopeAt(Scope& /*scope*/, Here caller = {}) : here(caller) {}
};

}  // namespace detail

/// Splits the block's warps among roles, in order. It sets the block's size, and moves registers
/// between the roles where the target can.
template <class... Bodies>
void roles(detail::ScopeAt s, const Role<Bodies>&... all) {
  const CallSite site{s.here};
  const auto called_back = [&](const auto& role) {
    auto for_team = [&](const Value<i32>& team) {
      detail::let_handles_out();
      const auto run_role = [&] { role(team); };
      site.call_back(run_role);
    };
    return for_team;
  };
  const auto run_all = [&](const auto&... bodies) {
    detail::run_roles(std::array{detail::AnyRole{all.shape, bodies}...});
  };
  run_all(called_back(all)...);
}

}  // namespace cubist
