// How much of a grid a device runs at once.
module;
#include <cstddef>
#include <vector>

export module cubist.ir:residency;

import cubist.base;
import :kernel;
import :plan;
import :program;

export namespace cubist::ir {

/// What a plan may ask about the device.
struct Capacity {
  int sm_count = 0;
  std::vector<int> resident_clusters;  ///< for each kernel; read only if the plan asks for it
};

/// The most blocks that an SM holds, however small they are.
int block_slots(const Target& target);

bool asks_residency(const Plan& plan, std::size_t kernel);

/// A kernel's entry in `Capacity`, on a device that has room for `fitting` of its clusters. It
/// counts no more blocks to an SM than the kernel's `blocks_per_sm`, and at least one cluster.
int resident_clusters(const Kernel& kernel, int sm_count, i64 fitting);

/// The clusters that fit at once on a card with this many SMs, however its GPCs are laid out, if
/// the compiler uses few enough registers. One cluster always fits.
i64 modelled_clusters(const Target& target, const Kernel& kernel, int sm_count);

/// For the simulator, and wherever else there is no driver to ask.
Capacity modelled_capacity(const Program& program, int sm_count);

}  // namespace cubist::ir
