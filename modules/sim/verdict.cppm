// What a simulation is asked to do, and what it found. `import cubist;` exports it.
module;
#include <optional>
#include <string>
#include <string_view>
#include <vector>

export module cubist.sim.verdict;

import cubist.base;

export namespace cubist {

/// What `Device::simulator` takes.
struct SimulatorOptions {
  int sm_count = 4;
  u64 seed = 0;        ///< picks the schedule; the same seed replays it
  bool checks = true;  ///< without them, only faults and deadlocks are reported
  bool counts = true;  ///< fills `Verdict::lines`
  bool trace = false;  ///< fills `Verdict::events`

  /// Round tensor-core sums as Hopper does, bit for bit. Slower.
  bool exact_mma = false;

  /// Skip tensor-core arithmetic, and leave payloads unread and unwritten. A payload is any tensor
  /// argument but one of booleans or of 32- or 64-bit integers, which may steer the kernel.
  bool synchronisation_only = false;

  /// The clusters of each kernel to run; all if empty. Without clusters, these are blocks.
  std::vector<int> clusters;

  /// The most steps that may pass without a cluster finishing. A step is one operation of one
  /// warp; copies and tensor-core operations count by their size. With 0, a kernel may be as long
  /// as it likes, and only a `loop` or `while_` that seems endless is reported.
  u64 step_limit = 0;
};

/// The kinds of mistake that the simulator reports.
enum class Hazard : u8 {
  deadlock,
  step_limit,
  out_of_bounds,
  misaligned,
  failed_assertion,
  invalid_launch,           ///< the driver would refuse the launch or one of its tensor maps
  invalid_operand,          ///< a count, rank or descriptor that the instruction does not allow
  divergence,               ///< some threads miss an operation that all must run together
  data_race,                ///< two accesses, one a write, that nothing orders
  unfinished_copy,          ///< a copy's destination is touched before the wait for it
  source_in_use,            ///< bytes are overwritten while a wgmma or a copy may still read them
  register_in_use,          ///< a wgmma's registers are touched before the wait for it
  missing_wgmma_fence,      ///< between other uses of a wgmma's registers and the wgmma
  missing_proxy_fence,      ///< between an ordinary access and a bulk copy or wgmma
  missing_dependency_wait,  ///< a dependent kernel touches memory that an earlier one may be using
  uninitialised_barrier,    ///< or one whose initialisation is not yet visible
  miscounted_barrier,       ///< arrivals or bytes may fall into a phase that they are not meant for
  lapped_waiter,            ///< a wait may miss its phase, or take an older one for it
  absent_block,             ///< shared memory is used before its block starts or after it exits
  unwritten_data,           ///< it reached an output, an address or a branch
};

std::string_view name_of(Hazard hazard);

struct SourceLine {
  std::string file;
  int line = 0;

  friend bool operator==(const SourceLine&, const SourceLine&) = default;
};

/// One thread at one operation. An asynchronous operation goes by the thread that issued it.
struct Site {
  int block = 0;
  int thread = 0;
  std::string operation;          ///< as the IR spells it: "store", "tma_load"
  std::vector<SourceLine> lines;  ///< the operation's line, then those that called it
};

/// Threads that cannot go on.
struct Wait {
  Site site;           ///< the first of them
  int threads = 0;     ///< how many of its block wait there for the same thing
  std::string object;  ///< "mbarrier full[2]", "barrier 0", "the register pool"
  i64 expected = 0;    ///< arrivals, threads or registers
  i64 actual = 0;
  i64 expected_bytes = 0;  ///< of an mbarrier's current phase
  i64 actual_bytes = 0;
};

/// One hazard, with the lines and threads that caused it.
struct Report {
  Hazard hazard = Hazard::deadlock;
  std::string message;  ///< the whole report, as a person reads it
  std::string kernel;
  std::string buffer;         ///< the tensor, shared buffer or variable concerned, if any
  std::vector<i64> element;   ///< its coordinates there, if known
  std::optional<Site> site;   ///< where the hazard showed
  std::optional<Site> other;  ///< the earlier operation that it conflicts with or stems from
  std::vector<Wait> waits;    ///< of a deadlock
  std::string remedy;
  u64 seed = 0;
};

/// What the operations of one source line did, over all its warps.
struct LineCounts {
  std::vector<SourceLine> lines;  ///< the line, then those that called it
  i64 operations = 0;             ///< one for each warp that ran one
  i64 bank_conflicts = 0;         ///< passes over shared memory that conflicts added
  i64 sectors_requested = 0;      ///< 32-byte sectors of global memory
  i64 sectors_used = 0;           ///< the fewest that could have held the bytes asked for
  i64 global_bytes = 0;
  i64 shared_bytes = 0;
  i64 multiply_adds = 0;  ///< on tensor cores
};

/// A wait, an arrival, a copy or a tensor-core operation, and when it happened. Steps order the
/// events of one run, and are not times.
struct Event {
  std::string kernel;
  Site site;
  std::string object;         ///< the barrier or buffer concerned, if any
  bool asynchronous = false;  ///< it went on beside the warp that issued it
  u64 first_step = 0;
  u64 last_step = 0;
};

/// What a verdict speaks for.
struct Coverage {
  i64 clusters = 0;  ///< in all kernels that started
  i64 clusters_run = 0;
  u64 steps = 0;
  bool checks = true;
  bool payloads = true;
  std::vector<std::string> gaps;  ///< why the run is incomplete
};

/// `incomplete` means that no hazard was found, but something that mattered was not simulated.
enum class Outcome : u8 { clean, incomplete, hazard };

/// What the simulator found in one launch.
struct Verdict {
  Outcome outcome = Outcome::clean;
  std::optional<Report> report;  ///< the first hazard, at which the run stopped
  std::string printed;           ///< what the kernels printed
  Coverage coverage;
  std::vector<LineCounts> lines;  ///< lines that moved bytes or used tensor cores
  std::vector<Event> events;      ///< if a trace was asked for
};

/// The verdict as a person reads it.
std::string describe(const Verdict& verdict);

/// "block 1, thread 32: store at helper.cpp:8, called from kernel.cpp:21"
std::string describe(const Site& site);

/// A table with a row for each line.
std::string describe(const std::vector<LineCounts>& lines);

}  // namespace cubist
