// Vector clocks for the happens-before relation of PTX's memory model. A clock "knows" an epoch if
// that epoch is ordered before it. Each entry has a time for every strength of order (`Level`).
module;
#include <array>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

module cubist.sim:clock;

import cubist.ir;
import :lanes;

namespace cubist::sim {

/// A component of the vector clock. An asynchronous operation takes its agent and time from its
/// completion mechanism, so only a wait on that mechanism is ordered after it.
enum class AgentKind : u8 {
  warp,
  async_copies,  ///< a warp's cp.async, by order of issue
  bulk_reads,    ///< a warp's bulk stores, until they have read their sources
  bulk_writes,
  products,  ///< a warpgroup's wgmma
  barrier,   ///< by completed phases
  earlier_kernels,
};

enum class Agent : u32 {};

constexpr u32 agent_serial_bits = 29;

constexpr Agent make_agent(AgentKind kind, u32 serial) {
  return Agent{static_cast<u32>(kind) << agent_serial_bits | serial};
}

constexpr AgentKind kind_of(Agent agent) {
  return static_cast<AgentKind>(static_cast<u32>(agent) >> agent_serial_bits);
}

constexpr u32 serial_of(Agent agent) {
  return static_cast<u32>(agent) & low_bits(agent_serial_bits);
}

/// How strongly an agent's epoch is ordered before a clock.
enum class Level : u8 {
  /// It has been issued. Any barrier or convergence gives this order, which settles the phases of
  /// barriers but orders no access to memory.
  issued,
  ended,        ///< its copies, its wgmma and its reads of its block's shared memory are over
  initialised,  ///< its own init fence has followed its mbarrier initialisations
  // These need a release and an acquire of enough scope.
  visible,        ///< it happens before
  shared_fenced,  ///< and a proxy fence on shared memory has followed, in its own block
  peer_fenced,    ///< or in another block
  global_fenced,  ///< or one on global memory
  sc_ordered,     ///< it precedes in the order of sc fences, which only limits stale loads
  // An sc fence of this scope has followed.
  block_sc_fenced,
  cluster_sc_fenced,
  device_sc_fenced,
};

constexpr std::size_t level_count = 11;
constexpr std::size_t scope_count = 3;

/// With one device, the system's scope is the device's.
constexpr std::size_t scope_index(MemoryScope scope) {
  return scope == MemoryScope::system ? scope_count - 1 : ir::index(scope);
}

constexpr Level sc_fenced_level(std::size_t scope) {
  return static_cast<Level>(ir::index(Level::block_sc_fenced) + scope);
}

/// Some lanes of an agent, at one time. Times start at 1.
struct Epoch {
  Agent agent{};
  LaneMask lanes = 0;
  u32 time = 0;
};

/// A thread acquires it at griddepcontrol.wait (PDL).
constexpr Epoch earlier_kernels{make_agent(AgentKind::earlier_kernels, 0), all_lanes, 1};

/// A sparse vector clock. Copies share their storage.
class Clock {
 public:
  struct Entry {
    Agent agent{};
    LaneMask lanes = 0;
    std::array<u32, level_count> times{};

    friend bool operator==(const Entry&, const Entry&) = default;
  };

  Clock() = default;
  ~Clock() = default;

  // Out of line, or Clang 22 fails to emit those of shared_ptr.
  Clock(const Clock& other);
  Clock(Clock&& other) noexcept;
  Clock& operator=(const Clock& other);
  Clock& operator=(Clock&& other) noexcept;

  /// Knows the epoch as issued and visible.
  explicit Clock(Epoch epoch);
  explicit Clock(std::vector<Entry> entries);

  void join(const Clock& other);

  /// The lanes of `agent` that are known up to `time`.
  [[nodiscard]] LaneMask lanes_known(Agent agent, u32 time, Level level) const;
  [[nodiscard]] bool knows_any(Agent first, Agent last) const;

  /// What is known at these levels, and nothing else.
  [[nodiscard]] Clock only(std::initializer_list<Level> levels) const;

  /// What a block-scope arrival releases to a peer: the levels `issued` and `ended` alone.
  [[nodiscard]] Clock ended() const;

  /// What was known when an sc fence of `scope` or wider ran.
  [[nodiscard]] Clock sc_fenced(std::size_t scope) const;

  /// What a fence adds: all that is visible becomes known at `to`.
  [[nodiscard]] Clock promoted(Level to) const;

  /// What a proxy fence on shared memory adds, in the block of these warps.
  [[nodiscard]] Clock proxy_fenced(u32 first_warp, u32 warps) const;

  [[nodiscard]] bool empty() const { return entries_ == nullptr; }
  [[nodiscard]] std::span<const Entry> entries() const;
  [[nodiscard]] bool same_as(const Clock& other) const;

 private:
  std::shared_ptr<const std::vector<Entry>> entries_;  ///< sorted by agent, then lanes
};

/// The vector clock of the lanes that make an access, with their own warp's program order.
struct ClockView {
  const Clock* clock = nullptr;
  Agent own{};
  u32 converged_at = 0;  ///< every lane of `own` has issued up to this time
  u32 synced_at = 0;     ///< and visible up to this one
  std::span<const Epoch> own_copies;

  /// The lanes that have waited for their own part in the epoch's copies.
  [[nodiscard]] LaneMask lanes_that_awaited(Epoch epoch) const;

  [[nodiscard]] LaneMask lanes_known(Agent agent, u32 time, Level level) const {
    if (agent == own && ((level == Level::issued && time <= converged_at) ||
                         (level == Level::visible && time <= synced_at))) {
      return all_lanes;
    }
    return clock->lanes_known(agent, time, level);
  }
};

/// The vector clock of each lane of a warp. Lanes with equal clocks share a view.
class WarpClocks {
 public:
  struct View {
    LaneMask lanes = all_lanes;
    Clock clock;
  };

  WarpClocks() = default;
  explicit WarpClocks(Agent agent) : agent_(agent) {}

  [[nodiscard]] Epoch now(LaneMask lanes) const { return {agent_, lanes, now_}; }
  [[nodiscard]] std::span<const View> views() const { return views_; }
  [[nodiscard]] ClockView clock_view(const View& view) const {
    return {&view.clock, agent_, converged_at_, synced_at_, own_copies_};
  }

  /// Whether each of `lanes` knows all of the epoch.
  [[nodiscard]] bool knows(LaneMask lanes, Epoch epoch, Level level) const;

  /// The join of the lanes' clocks, with their current epoch. It then advances their time.
  Clock release(LaneMask lanes);
  void acquire(LaneMask lanes, const Clock& clock);

  /// Starts a new epoch for every lane.
  void tick() { ++now_; }

  /// Orders each lane of the epoch after its own copies, and not after other lanes'.
  void await_copies(Epoch epoch);

  /// What sc fences of `scope` had seen, among those that happen before `lanes`.
  [[nodiscard]] Clock sc_fenced(LaneMask lanes, std::size_t scope) const;

  /// Joins `promote(clock)` into the clock of each of `lanes`.
  template <class Promote>
  void fence(LaneMask lanes, const Promote& promote) {
    for (const View& view : std::vector(views_)) {
      if (const LaneMask fencing = view.lanes & lanes; fencing != 0) {
        acquire(fencing, promote(release(fencing)));
      }
    }
  }

  /// The lanes converge, which orders none of their accesses to memory.
  void converge();

  /// __syncwarp: the lanes converge, and see each other's writes.
  void synchronise();

 private:
  void merge_equal_views();

  Agent agent_{};
  u32 now_ = 1;
  u32 converged_at_ = 0;
  u32 synced_at_ = 0;
  bool agree_on_order_ = true;
  std::vector<View> views_ = std::vector<View>(1);
  std::vector<Epoch> own_copies_;
};

}  // namespace cubist::sim
