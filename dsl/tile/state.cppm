// What the tile level keeps for each role of the kernel being recorded.
module;
#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

module cubist.tile:state;

import cubist.thread;
import :activity;
import :register_layout;
import :team;

namespace cubist::detail {

/// Where a role's blocking TMA loads complete.
struct CopyBarrier {
  MBarriers barriers;
  AnyVariable parity;
};

/// Buffers for tiles on their way from registers to TMA.
struct RoleStaging {
  Address start;
  std::size_t buffer = 0;  ///< among the kernel's
  u32 block = 0;           ///< the staged block that used them last
  int turn = 0;            ///< that comes next there
};

/// Shared memory for tiles on their way between threads. It grows to the largest that is asked for.
struct Scratch {
  std::string name;
  Address start;
  int bytes = 0;                     ///< for each team
  std::optional<AnyVariable> pitch;  ///< those bytes, if the role has several teams
};

/// A load to registers from memory that the kernel can also write.
struct WritableLoad {
  std::string tensor;
  std::optional<TileLayout> layout;  ///< absent until its first use
};

struct RoleState {
  std::optional<Team> team;  ///< absent for the whole block
  int first_warp = 0;
  Mark start;
  std::optional<NamedBarriers> role_barrier;
  std::optional<NamedBarriers> turn_barriers;
  std::optional<NamedBarriers> barriers;
  std::optional<CopyBarrier> copy_barrier;
  std::optional<RoleStaging> staging;
  std::optional<Scratch> scratch;
  std::vector<WritableLoad> writable_loads;
  bool multiplies = false;  ///< it has made an accumulator
};

struct TmaSites;

struct TileState {
  std::shared_ptr<TmaSites> tma_sites;
  std::deque<RoleState> roles{1};
  RoleState* current = &roles.front();
  int layouts_chosen = 0;  ///< each may change what other tiles prefer
  Activity activity;
};

TileState& kernel_tile_state();

inline RoleState& current_role() {
  return *kernel_tile_state().current;
}

/// Has the simulator report a position, or a corner, that differs among the team's threads.
void promise_same_in_team(const AnyValue& position);
void promise_same_in_team(const AnyTensorTile& tile);

/// A u32 that holds `initial` when the kernel starts.
AnyVariable kernel_counter(const char* name, u32 initial);

inline Value<u32> read(const AnyVariable& counter) {
  return Value<u32>{counter.read()};
}

}  // namespace cubist::detail
