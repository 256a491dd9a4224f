// Pointer provenance: an access must stay in the array that its address was derived from.
module;
#include <array>
#include <vector>

module cubist.sim:arrays;

import cubist.ir;
import :memory;

namespace cubist::sim {

struct Extent;
struct Machine;
struct Step;

/// Of an instruction's shared addresses. The second is a copy's mbarrier, or a wgmma's B.
enum class Operand : u8 { first, second };

/// What one instruction may touch. Null where it is not known.
struct Arrays {
  const Buffer* global = nullptr;
  std::array<const ir::SharedBuffer*, 2> shared{};  ///< by `Operand`
};

/// Follows each address of the kernel back to an argument, a scratch part or a shared buffer.
std::vector<Arrays> trace_arrays(const Machine& machine);

[[noreturn]] void report_outside(const Step& step, int lane, const Element& element,
                                 const Extent& extent);

/// Reports an access that leaves the array from which its address was made.
void check_array(const Step& step, int lane, ir::Space space, u64 address, const Extent& extent);

}  // namespace cubist::sim
