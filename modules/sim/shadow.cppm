// Shadow memory for race detection: the recent accesses to each 16-byte granule, and whether they
// happen before a new one.
module;
#include <array>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

module cubist.sim:shadow;

import cubist.ir;
import :clock;
import :code;
import :lanes;

namespace cubist::sim {

/// An event of the happens-before relation: one operation, run by some lanes of one warp.
struct OpEvent {
  Epoch epoch;  ///< a clock that covers this epoch is ordered after the operation's end
  Position position = 0;
  u32 warp = 0;  ///< the serial number of the warp that issued it
};

struct AccessKind {
  bool writes : 1 = false;
  bool strong : 1 = false;  ///< atomic within `scope`
  bool async : 1 = false;   ///< through the async proxy
  bool read_only : 1 = false;
  bool remote : 1 = false;    ///< to another block's shared memory
  bool updates : 1 = false;   ///< a read-modify-write
  bool observes : 1 = false;  ///< strong, and it read the latest value
  u8 size : 5 = 0;            ///< of a strong access, in bytes
  MemoryScope scope : 2;      ///< `block` if left out; GCC 15 cannot take that as an initialiser

  friend bool operator==(const AccessKind&, const AccessKind&) = default;
};

/// An access to one granule.
struct AccessRecord {
  OpEvent event;
  u16 bytes = 0;
  u8 first = 0;      ///< the lowest byte that it accessed
  u8 stride = 0;     ///< bytes for each lane in turn; 0 if every lane accessed all of them
  u8 lane_step = 1;  ///< from one such lane to the next
  AccessKind kind{};

  [[nodiscard]] LaneMask lanes_at(int byte) const {
    return stride == 0
               ? event.epoch.lanes
               : lane_bit(first_lane(event.epoch.lanes) + (byte - first) / stride * lane_step);
  }

  /// The part of the access that these lanes make.
  [[nodiscard]] AccessRecord by_lanes(LaneMask lanes) const;
};

struct Conflict {
  enum class Missing : u8 { order, release, proxy_fence, exclusiveness };

  AccessRecord earlier;
  Missing missing = Missing::order;
  int byte = 0;
  LaneMask earlier_lanes = 0;
};

/// How warps' serial numbers fall into scopes.
struct Scopes {
  u32 warps_per_block = 1;
  u32 warps_per_cluster = 1;

  /// The same for two warps only if the scope of one includes the other.
  [[nodiscard]] u32 domain(u32 warp, MemoryScope scope) const {
    if (scope == MemoryScope::block) {
      return warp / warps_per_block;
    }
    return scope == MemoryScope::cluster ? warp / warps_per_cluster : 0;
  }
};

/// Compares one operation's accesses with earlier ones. Those must happen before every view.
class RaceChecker {
 public:
  RaceChecker(std::span<const ClockView> clock_views, const Code& code, Scopes scopes,
              bool is_global)
      : clock_views_(clock_views), code_(&code), scopes_(scopes), is_global_(is_global) {}

  /// Whether the two are morally strong, in PTX's words.
  [[nodiscard]] bool are_atomic(const AccessRecord& a, const AccessRecord& b) const;

  [[nodiscard]] const Instruction& instruction_of(const AccessRecord& record) const {
    return code_->instructions[record.event.position];
  }

  /// The synchronisation that is missing between two accesses that share a byte, if any.
  std::optional<Conflict> compare(const AccessRecord& earlier, const AccessRecord& later);

 private:
  struct Answer {
    Agent agent{};
    u32 time = 0;
    Level level = Level::issued;
    LaneMask lanes = 0;
  };

  LaneMask lanes_known(Epoch epoch, Level level);
  std::optional<Conflict> require(const AccessRecord& earlier, const AccessRecord& later,
                                  Level level, Conflict::Missing missing);

  std::span<const ClockView> clock_views_;
  const Code* code_;
  Scopes scopes_;
  bool is_global_;
  std::array<Answer, 4> answers_{};  ///< a cache: neighbouring granules repeat the same queries
  u32 next_answer_ = 0;
};

class Shadow {
 public:
  /// Checks an access to the granule of this number, and remembers it.
  std::optional<Conflict> access(u64 granule_number, const AccessRecord& record,
                                 RaceChecker& checker);

  /// Whether an access met a granule with more earlier ones than could be remembered.
  [[nodiscard]] bool has_missed_accesses() const { return has_missed_accesses_; }

 private:
  using Link = u32;  ///< an index into `nodes_`; 0 ends a list

  struct Node {
    AccessRecord record;
    Link next = 0;
  };

  /// Accesses that need no order among themselves, newest first.
  struct Log {
    Link head = 0;
    u32 until_pruning : 30 = 0;  ///< how many may be added before the next pruning
    bool has_forgotten : 1 = false;
    bool is_mixed : 1 = false;  ///< its strong accesses differ in size, scope or proxy
  };

  struct Cell {
    Link writes = 0;  ///< weak ones
    Link spare = 0;  ///< a cell keeps its nodes, so that neighbours' stay near each other in memory
    Log reads;       ///< weak ones
    Log strong;
  };

  static constexpr u64 cells_per_page = 256;
  using Page = std::array<Cell, cells_per_page>;

  Cell& cell_at(u64 granule_number);

  /// Checks the access against a list of weak accesses. A weak write replaces them.
  std::optional<Conflict> check_weak(Cell& cell, Link& list, const AccessRecord& record,
                                     RaceChecker& checker);
  std::optional<Conflict> check_strong(Cell& cell, const AccessRecord& record,
                                       RaceChecker& checker);

  void add(Cell& cell, Log& log, const AccessRecord& record, const RaceChecker& checker);
  void prune(Cell& cell, Log& log);
  void push(Cell& cell, Link& list, const AccessRecord& record);
  void remove(Cell& cell, Link& link);

  std::unordered_map<u64, std::unique_ptr<Page>> pages_;
  u64 last_page_number_ = 0;
  Page* last_page_ = nullptr;
  std::vector<Node> nodes_;
  bool has_missed_accesses_ = false;
};

}  // namespace cubist::sim
