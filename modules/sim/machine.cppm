// One kernel's run, and the view of it that each operation gets.
module;
#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

module cubist.sim:machine;

import cubist.ir;
import cubist.sim.verdict;
import :arrays;
import :clock;
import :code;
import :coherence;
import :lanes;
import :memory;
import :promises;
import :shadow;
import :state;
import :tensor_core;
import :tensor_map;

namespace cubist::sim {

/// Thrown to end a run, once the verdict says why.
struct Stop {};

/// SplitMix64: unlike the standard distributions, it gives a seed one meaning everywhere.
class Random {
 public:
  explicit Random(u64 seed) : state_(seed) {}

  u64 below(u64 limit) {
    u64 bits = state_ += 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
    return (bits ^ (bits >> 31U)) % limit;
  }

 private:
  u64 state_;
};

/// The first read of bytes that nothing wrote.
struct UnwrittenRead {
  Element element;
  Site site;
};

/// What lasts from a program's first kernel to its last.
struct Simulation {
  const ir::Program& program;
  const SimulatorOptions& options;
  const ir::Binding& binding;
  GlobalMemory& memory;
  Random random;
  Verdict verdict;
  std::vector<UnwrittenRead> unwritten_reads;  ///< by origin, from the one after `never_written`
  std::map<ir::LocationId, LineCounts> counts;

  /// Makes the verdict incomplete, unless a hazard is found.
  void note_gap(std::string gap);
};

struct Machine {
  Simulation& simulation;
  const SimulatorOptions& options;
  const ir::Kernel& kernel;
  const ir::Launch& launch;
  Code code;
  std::vector<TensorMap> tensor_maps;
  std::vector<std::pair<u32, u32>> shared_ranges;  ///< the addresses that buffers cover
  Scopes scopes;

  i64 block_count = 0;
  std::vector<int> chosen_clusters;  ///< empty if all run
  i64 clusters_to_run = 0;
  i64 clusters_started = 0;
  std::vector<std::unique_ptr<Cluster>> resident;
  std::vector<Completion> completions;
  u64 round = 0;
  u64 steps = 0;         ///< since a cluster last finished
  u64 side_effects = 0;  ///< counts the steps whose effect a spinning thread might see
  u32 barrier_serials = 0;

  // What has happened since the scheduler last looked.
  bool has_new_state = false;              ///< a step outside the loops that only repeat themselves
  bool has_advanced = false;               ///< something that can happen only so many times
  std::unordered_set<u64> accessed_lines;  ///< of global memory, by unbounded loops

  Shadow shadow;  ///< of global memory
  Histories histories;
  Clock sc_order;             ///< the join of the clocks of the sc fences of device scope
  bool loads_latest = false;  ///< the order of sc fences has grown too large to follow
  std::map<std::pair<Position, u64>, Origin> origins;
  std::vector<LineCounts> counts;  ///< by position
  bool has_awaited_dependency = false;
  bool has_triggered_early = false;  ///< let the next kernel start before the previous one ended
  std::vector<MmaOperand> mma_operands;
  std::vector<Arrays> arrays;  ///< by position
  SharedLoads shared_loads;
  PromiseArrivals promise_arrivals;

  [[nodiscard]] int block_index(u32 warp_serial) const;
  [[nodiscard]] const ir::Operation& operation_at(Position position) const {
    return *code.instructions[position].operation;
  }
  Agent new_barrier_agent();
};

/// One instruction, run by one lane group.
struct Step {
  Machine& machine;
  Warp& warp;
  Block& block;
  LaneGroup& lane_group;
  const Instruction& instruction;
  Position position;
  LaneMask lanes;

  [[nodiscard]] bool checks() const { return machine.options.checks; }
  [[nodiscard]] int operand_count() const { return static_cast<int>(instruction.operands.size()); }
  [[nodiscard]] int result_count() const { return static_cast<int>(instruction.results.size()); }

  [[nodiscard]] const Register& operand(int i) const {
    const Slot slot = instruction.operands[i];
    return (slot & constant_slot) != 0 ? machine.code.constants[slot & ~constant_slot]
                                       : warp.registers[slot];
  }
  [[nodiscard]] Register& result(int i = 0) const { return warp.registers[instruction.results[i]]; }

  [[nodiscard]] DType operand_type(int i) const {
    return machine.kernel[instruction.operation->operands[i]].type;
  }
  [[nodiscard]] DType result_type(int i = 0) const {
    return machine.kernel[instruction.operation->results[i]].type;
  }

  /// A control operand: an address, a condition, a count. It must hold real data.
  [[nodiscard]] const Register& control(int i) const {
    const Register& value = operand(i);
    if ((value.tainted & lanes) != 0) {
      refuse_control(value);
    }
    return value;
  }

  /// A control operand that all lanes must agree on.
  [[nodiscard]] u64 uniform(int i) const;

  template <class Attribute>
  [[nodiscard]] const Attribute& get() const {
    return instruction.operation->get<Attribute>();
  }

  [[nodiscard]] OpEvent event(LaneMask active_lanes) const {
    return {warp.clocks.now(active_lanes), position, warp.serial};
  }
  [[nodiscard]] OpEvent event() const { return event(lanes); }

  /// Sends some of the lanes to another position. The rest stay where they are.
  void send(LaneMask leaving, Position target) const;

 private:
  [[noreturn]] void refuse_control(const Register& value) const;
};

/// What became of a step.
enum class Status : u8 {
  next,     ///< the lane group goes on to the next instruction
  yielded,  ///< as `next`, but another warp should have a turn
  moved,    ///< the instruction has placed the lanes itself
  stayed,   ///< it has begun to wait, and must be tried again
  blocked,  ///< nothing changed, and it must be tried again
};

/// Starts the kernel's clusters, and runs them until all have finished.
void run_kernel(Simulation& simulation, std::size_t index);

/// Runs clusters until all have finished.
void schedule(Machine& machine);

std::unique_ptr<Cluster> start_cluster(Machine& machine);

/// How many clusters fit on the device at once.
i64 resident_limit(const Machine& machine);

}  // namespace cubist::sim
