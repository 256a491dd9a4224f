// What a kernel has done so far to shared memory and on the tensor cores, at the tile level or the
// thread level. A ring learns from it what its caller did to a slot.
module;
#include <vector>

module cubist.tile:activity;

import cubist.ir;

namespace cubist::detail {

/// Running counts of recorded operations.
struct Counts {
  int shared_reads = 0;
  int shared_writes = 0;
  int mma_groups = 0;
  int finished_mma_groups = 0;
  int mmas_from_registers = 0;
};

struct Activity : Counts {
  std::vector<u32> group_blocks;  ///< the staged block that committed each group of MMAs

  void note(const ir::Operation& operation);

  /// The groups after the first `count` that every thread which gets here has committed.
  [[nodiscard]] int certain_groups_after(int count) const;
};

Activity& activity();

}  // namespace cubist::detail
