// What the tile level keeps for each role of the kernel being recorded.
module;
#include <deque>
#include <memory>
#include <optional>
#include <vector>

module cubist.tile:state;

import cubist.thread;
import :team;

namespace cubist::detail {

/// Where a role's blocking TMA loads complete.
struct CopyBarrier {
  MBarriers barriers;
  AnyVariable parity;
};

/// Buffers for tiles on their way from registers to TMA.
struct Staging {
  Address start;
  u32 block = 0;   ///< the staged block that used them last
  int pieces = 0;  ///< that it has sent
};

struct RoleState {
  std::optional<Team> team;  ///< absent for the whole block
  std::optional<NamedBarriers> barriers;
  std::optional<CopyBarrier> copy_barrier;
  std::optional<Staging> staging;
};

struct TileState {
  std::deque<RoleState> roles{1};
  RoleState* current = &roles.front();
};

TileState& kernel_tile_state();

inline RoleState& current_role() {
  return *kernel_tile_state().current;
}

/// A u32 that holds `initial` when the kernel starts.
AnyVariable kernel_counter(const char* name, u32 initial);

inline Value<u32> read(const AnyVariable& counter) {
  return Value<u32>{counter.read()};
}

}  // namespace cubist::detail
