// The state of resident warps, blocks and clusters.
module;
#include <array>
#include <cstddef>
#include <limits>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

module cubist.sim:state;

import cubist.ir;
import :clock;
import :code;
import :coherence;
import :lanes;
import :memory;
import :shadow;
import :tensor_map;

namespace cubist::sim {

struct Block;
struct Cluster;
struct NamedBarrier;

/// A strong read.
struct Poll {
  Position position = 0;
  u64 address = 0;
};

/// Detects a spin loop: an iteration that changed nothing, and so waits for another thread.
struct SpinWatch {
  Position latch = 0;  ///< where the last iteration ended
  u64 side_effects = 0;
  int changed_depth = std::numeric_limits<int>::max();  ///< of the outermost variable changed since
  std::optional<Poll> poll;                             ///< made since
};

/// Livelock detection: hashes the values of one iteration that decide an unbounded loop's exit.
struct Iteration {
  u64 hash = 0;
  u64 entry = 0;          ///< tells this run of the loop from others
  u64 began = 0;          ///< in this round of the scheduler
  u64 repeated_from = 0;  ///< the round of the latest iteration with the same hash, or 0
};

/// Converged lanes of a warp: those with the same program counter.
struct LaneGroup {
  Position position = 0;
  LaneMask lanes = 0;
  SpinWatch spin;
  std::array<Iteration, watched_depth> iterations;  ///< by the loop's depth
  std::optional<Poll> exit_poll;                    ///< the latest that may decide a loop's exit
};

/// The bytes of an asynchronous copy that have yet to move.
struct Transfer {
  OpEvent event;  ///< its lanes are those whose pieces are still to move
  Block* block = nullptr;
  bool stores = false;
  std::vector<Piece> pieces;
  const ir::TensorMapRecipe* map = nullptr;
  std::optional<AtomicOp> reduction;
};

/// Commit groups, which each lane counts for itself.
class CopyGroups {
 public:
  struct Group {
    LaneMask lanes = 0;
    u32 through = 0;  ///< the time of its last copy
  };

  void commit(Group group);

  /// Takes out all but each lane's `pending` newest groups, and gives the newest of those taken.
  std::vector<Group> retire(LaneMask lanes, int pending);

 private:
  std::vector<Group> groups_;
};

struct CopyQueue {
  u32 issued = 0;
  CopyGroups groups;
  std::vector<Transfer> pending;
};

/// How wgmma and other code have used one element of a variable.
struct RegisterUse {
  u32 busy_until = 0;  ///< the last wgmma to use it
  Position user = 0;
  int n = 0;  ///< of that wgmma
  u32 fences_at_use = 0;
  bool accumulates = false;
  u32 fences_at_access = 0;  ///< when other code last used it
  std::optional<Position> last_access;
};

/// A warp's part in its warpgroup's wgmma.
struct WgmmaQueue {
  u32 issued = 0;
  u32 awaited = 0;
  u32 fences = 0;
  std::vector<u32> groups;  ///< the last wgmma of each
  std::vector<RegisterUse> uses;
};

struct Warp {
  Block* block = nullptr;
  int index = 0;   ///< in its block
  u32 serial = 0;  ///< counts the warps that the kernel has started
  LaneMask lanes = 0;
  LaneMask returned = 0;               ///< lanes that left by an early exit
  std::vector<LaneGroup> lane_groups;  ///< by position; empty once every lane has ended
  u32 skip_rate = 0;                   ///< the scheduler skips it in this many rounds of 16
  u32 held_turns = 0;                  ///< for how long some lanes have waited to reconverge

  u64 steps = 0;
  /// For each depth of loops: when each recent iteration began, by its hash.
  std::array<std::unordered_map<u64, u64>, watched_depth> recent_iterations;
  u64 last_round = 0;  ///< in which it took a step

  std::vector<Register> registers;
  std::vector<Register> variables;
  WarpClocks clocks;
  std::vector<ReleaseFence> release_fences;
  std::unordered_map<u64, OwnAccesses> own_accesses;  ///< by `Place::key()`

  bool is_in_barrier = false;
  const NamedBarrier* awaited_barrier = nullptr;  ///< until that barrier completes
  u32 cluster_arrivals = 0;
  u32 cluster_waits = 0;
  int register_budget = 0;
  u32 budget_changes = 0;

  CopyQueue async_copies;
  CopyQueue bulk_stores;
  CopyGroups bulk_writes;  ///< the same groups, until they are waited for in full
  WgmmaQueue products;
};

constexpr int warps_per_warpgroup = warpgroup_size / warp_size;

/// One wgmma, which starts once all four warps have issued it.
struct PendingWgmma {
  OpEvent event;
  u64 a = 0;
  u64 b = 0;
  bool accumulates = false;
  int issuers = 0;
  bool done = false;
  std::array<Clock, warps_per_warpgroup> clocks;  ///< each warp's at its issue
};

/// One setmaxnreg, which all four warps must run.
struct BudgetChange {
  std::vector<OpEvent> events;  ///< of the warps that have
};

struct Warpgroup {
  std::vector<BudgetChange> budget_changes;
  u32 retired = 0;  ///< how many wgmma came before `products`
  std::vector<PendingWgmma> products;
};

struct NamedBarrier {
  Agent agent{};
  u32 generation = 0;
  u32 arrived_warps = 0;  ///< a mask
  int expected = 0;       ///< threads
  bool takes_whole_block = false;
  OpEvent last_arrival;
  Clock gathered;
};

struct MBarrier {
  Agent agent{};
  OpEvent initialisation;
  u32 phase = 0;
  i64 expected = 0;  ///< arrivals in each phase
  i64 arrivals = 0;
  i64 expected_bytes = 0;
  i64 bytes = 0;

  int in_flight = 0;  ///< copies and deferred arrivals that belong to this phase
  OpEvent last_in_flight;
  OpEvent last_arrival;
  OpEvent completer;             ///< of the previous phase
  std::vector<OpEvent> waiters;  ///< that passed during this phase

  /// The clock that any waiter acquires, and what one of cluster scope acquires besides.
  std::array<Clock, 2> gathered;
  std::array<Clock, 2> completed;
};

/// A remote or asynchronous access to a block's shared memory, which may outlast its threads.
struct OutstandingAccess {
  OpEvent event;
  u32 address = 0;
  std::optional<Epoch> phase;  ///< for an arrival, the end of the phase that it counts toward
};

struct Block {
  Cluster* cluster = nullptr;
  int index = 0;
  int rank = 0;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  int live_warps = 0;
  int returned_warps = 0;  ///< that left by an early exit, and so hold up no barrier
  int free_registers = 0;

  std::vector<std::byte> shared;  ///< by address
  TaintMap taints;
  Shadow shadow;
  std::array<NamedBarrier, Target::named_barriers> barriers;
  std::map<u32, MBarrier> mbarriers;
  Histories histories;
  std::vector<PendingAcquire> pending_acquires;
  Clock sc_order;  ///< the join of the clocks of its sc fences

  std::vector<OutstandingAccess> outstanding_accesses;
  Clock exit_clock;  ///< the join of its exited threads' clocks
  OpEvent last_exit;
};

struct Cluster {
  std::vector<Block> blocks;
  int live_blocks = 0;

  u32 generation = 0;  ///< of the cluster barrier
  int arrived_warps = 0;
  int expected_warps = 0;
  Clock gathered;
  Clock completed;
  Clock sc_order;
};

/// A copy that will complete on an mbarrier, or an arrival that waits for a warp's copies.
struct Completion {
  u64 due = 0;
  Transfer transfer;
  u32 barrier = 0;
  i64 bytes = 0;
  Warp* arriver = nullptr;
  std::optional<std::size_t> trace_index;
};

/// Shared addresses start here, as on the hardware, so that 0 is not one.
constexpr u32 shared_base = 1024;

/// A peer's address has its rank plus one above this many bits.
constexpr u32 rank_shift = 24;

/// Where an address leads: to a buffer, or to a block's shared memory.
struct Place {
  Buffer* buffer = nullptr;
  Block* block = nullptr;
  u64 address = 0;

  [[nodiscard]] std::byte* data() const {
    return block != nullptr ? block->shared.data() + address : host_pointer(address);
  }

  /// Differs between any two bytes that one cluster can reach.
  [[nodiscard]] u64 key() const {
    return block != nullptr ? ~(address | static_cast<u64>(block->rank) << rank_shift) : address;
  }

  [[nodiscard]] Place operator+(u64 bytes) const { return {buffer, block, address + bytes}; }
  friend bool operator==(const Place&, const Place&) = default;
};

}  // namespace cubist::sim
