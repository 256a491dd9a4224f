// Checks a kernel's promises: the assumptions that a GPU does not check.
module;
#include <map>
#include <tuple>
#include <vector>

module cubist.sim:promises;

import cubist.ir;
import :code;
import :shadow;
import :state;

namespace cubist::sim {

struct Machine;
struct Step;

/// A box of a multicast tile, of which some blocks have yet to load their shares.
struct SharedLoad {
  OpEvent event;  ///< of the first block to load one
  int map = 0;
  std::vector<i64> corner;  ///< of the first share, innermost first
  i64 outermost = 0;        ///< that block's own last coordinate
  u32 ranks = 0;            ///< that have loaded theirs
};

/// Oldest first, for each cluster, mask of ranks and destination.
using SharedLoads = std::map<std::tuple<int, u32, u64>, std::vector<SharedLoad>>;

/// A team's arrivals at a promise that its threads must make uniformly.
struct TeamArrivals {
  OpEvent first;
  std::vector<u64> sums;  ///< for each thread, the sum of the hashes of its values
};

/// For each block; then for each promise and team.
using PromiseArrivals = std::map<int, std::map<std::tuple<Position, int>, TeamArrivals>>;

void check_promise(const Step& step);

/// At a block's end, reports a promise that only some threads of a team have reached.
void check_teams(Machine& machine, const Block& block);

/// Reports a TMA load that is meant as a share of the same tile as its peers', and is not.
void check_share(const Step& step, int lane, u32 ranks);

}  // namespace cubist::sim
