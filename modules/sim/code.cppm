// A kernel flattened to a list of instructions with jumps, so that a position is a program counter.
module;
#include <vector>

module cubist.sim:code;

import cubist.ir;
import :lanes;

namespace cubist::sim {

/// An index into `Code::instructions`.
using Position = u32;

/// A warp's register, or with `constant_slot` set, one of `Code::constants`.
using Slot = u32;
constexpr Slot constant_slot = 1U << 31U;

/// Unbounded loops nested deeper than this are watched only through those around them.
constexpr int watched_depth = 3;

struct Instruction {
  const ir::Operation* operation = nullptr;
  ir::Opcode opcode = ir::Opcode::exit;
  bool closes = false;  ///< it stands at the end of the operation's first region, or the kernel's
  bool collective = false;       ///< every lane of the warp must run it together
  bool has_side_effect = false;  ///< another thread may see a difference after it
  Position target = 0;           ///< where control flow may jump
  int loop_depth = 0;            ///< how many unbounded loops hold it
  bool is_used = false;          ///< some operation takes its result
  u8 loop_exits =
      0;  ///< a bit for each loop around it, by depth, whose exit may depend on what it reads
  u64 dependence_bit = 0;  ///< for a strong read, the bit that stands for it in `depends_on`
  u64 depends_on = 0;  ///< the strong reads that may decide whether, or where, it accesses memory
  std::vector<Slot> operands;
  std::vector<Slot> results;
  ir::Arithmetic arithmetic;
};

struct VariableLayout {
  u32 first = 0;       ///< among a warp's variable elements
  int loop_depth = 0;  ///< of its declaration
};

/// Diverged lanes reconverge if those with the lowest program counter always run first.
struct Code {
  std::vector<Instruction> instructions;
  std::vector<Register> constants;
  std::vector<VariableLayout> variables;
  u32 registers = 0;
  u32 variable_elements = 0;
  bool uses_wgmma = false;
  bool sets_registers = false;
  bool has_strong_loads = false;
  bool mixes_updates = false;  ///< it has atomics whose results are used, and others
  bool can_acquire = false;    ///< it has a fence, or an atomic access that acquires
};

/// Fills in each instruction's `loop_exits`, `dependence_bit` and `depends_on`.
void find_dependences(const ir::Kernel& kernel, Code& code);

/// `parameters` holds the bits of each kernel parameter.
Code lay_out(const ir::Kernel& kernel, const std::vector<u64>& parameters);

}  // namespace cubist::sim
