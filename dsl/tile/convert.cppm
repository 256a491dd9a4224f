// Moves a tile's elements between a team's threads by the cheapest way: within each thread's
// registers, by shuffles, or through swizzled shared memory.
module;
#include <functional>
#include <optional>
#include <string>

module cubist.tile:convert;

import cubist.thread;
import :digits;
import :node;
import :register_layout;
import :shared_tile;

namespace cubist::detail {

/// For each position of a new tile, the position of the old one that it comes from. One outside the
/// old tile gives any value.
struct PositionMap {
  std::function<Position(const Position&)> on_host;  ///< empty if only the device knows
  std::function<StagedPosition(const StagedPosition&, int place)> staged;

  /// From a function that takes host and staged positions alike.
  template <class Map>
  static PositionMap of(const Map& map) {
    const auto on_device = [map](const StagedPosition& at, int /*place*/) { return map(at); };
    return {.on_host = map, .staged = on_device};
  }
};

Bundle convert_layout(const Registers& from, const TileLayout& to);

/// Each position takes the one that lies `shift` further on. One tile lies inside the other.
Bundle shift_elements(const Registers& from, const TileLayout& to, const StagedPosition& shift);
bool shifts_within_warps(const TileLayout& from, const TileLayout& to, const StagedPosition& shift);

/// `what` names the operation for `inspect`. Aligned runs of `run` columns move as they are.
Bundle permute_elements(const char* what, const Registers& from, const TileLayout& to,
                        const PositionMap& map, int run = 1);

/// The team's own, aligned to 1,024 bytes. Every user calls `sync_team()` before it writes.
Address team_scratch(int bytes);

/// Writes the tile to the team's scratch memory, where all of the team can read it on return.
AnySharedTile share(const Registers& from);

/// `to`, or `from`, has its first element at `corner` of the register tile. Nothing outside it is
/// written, and what lies outside it reads as any value. Each gives its mechanism, in words.
std::string write_shared(const AnySharedTile& to, const Registers& from,
                         const StagedPosition& corner = {});
std::string read_shared(const AnySharedTile& from, Registers& to,
                        const StagedPosition& corner = {});

}  // namespace cubist::detail
