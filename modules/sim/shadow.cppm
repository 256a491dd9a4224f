// The recent accesses to each 16 bytes of memory, and whether a new one is ordered after them.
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

/// An operation of some lanes of one warp.
struct Deed {
  Epoch epoch;  ///< to know it is to know that the operation is over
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
struct Touch {
  Deed deed;
  u16 bytes = 0;
  u8 first = 0;      ///< the lowest byte that it touched
  u8 stride = 0;     ///< if not 0, each lane in turn touched this many bytes, else all touched all
  u8 lane_step = 1;  ///< from one such lane to the next
  AccessKind kind{};

  [[nodiscard]] LaneMask lanes_at(int byte) const {
    return stride == 0
               ? deed.epoch.lanes
               : lane_bit(first_lane(deed.epoch.lanes) + (byte - first) / stride * lane_step);
  }

  /// The part of it that some of its lanes do.
  [[nodiscard]] Touch by_lanes(LaneMask lanes) const;
};

struct Conflict {
  enum class Lack : u8 { order, release, proxy_fence, exclusiveness };

  Touch earlier;
  Lack lack = Lack::order;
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

/// Compares one operation's accesses with earlier ones. Every observer must know of those.
class Judge {
 public:
  Judge(std::span<const Observer> observers, const Code& code, Scopes scopes, bool is_global)
      : observers_(observers), code_(&code), scopes_(scopes), is_global_(is_global) {}

  /// Whether the two are morally strong, in PTX's words.
  [[nodiscard]] bool are_atomic(const Touch& a, const Touch& b) const;

  [[nodiscard]] const Instruction& instruction_of(const Touch& touch) const {
    return code_->instructions[touch.deed.position];
  }

  /// What `later` lacks to follow `earlier`, with which it shares a byte.
  std::optional<Conflict> compare(const Touch& earlier, const Touch& later);

 private:
  struct Answer {
    Agent agent{};
    u32 time = 0;
    Level level = Level::issued;
    LaneMask lanes = 0;
  };

  LaneMask lanes_known(Epoch epoch, Level level);
  std::optional<Conflict> require(const Touch& earlier, const Touch& later, Level level,
                                  Conflict::Lack lack);

  std::span<const Observer> observers_;
  const Code* code_;
  Scopes scopes_;
  bool is_global_;
  std::array<Answer, 4> answers_{};  ///< neighbouring granules ask the same few questions
  u32 next_answer_ = 0;
};

class Shadow {
 public:
  /// Checks an access to the granule of this number, and remembers it.
  std::optional<Conflict> access(u64 granule_number, const Touch& touch, Judge& judge);

  /// Whether an access met a granule with more earlier ones than could be remembered.
  [[nodiscard]] bool has_missed_accesses() const { return has_missed_accesses_; }

 private:
  using Link = u32;  ///< an index into `nodes_`; 0 ends a list

  struct Node {
    Touch touch;
    Link next = 0;
  };

  /// Accesses that need no order among themselves, newest first.
  struct Log {
    Link head = 0;
    u32 room : 30 = 0;  ///< how many may be added before the next pruning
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

  /// Checks the touch against a list of weak accesses. A weak write takes their place.
  std::optional<Conflict> check_weak(Cell& cell, Link& list, const Touch& touch, Judge& judge);
  std::optional<Conflict> check_strong(Cell& cell, const Touch& touch, Judge& judge);

  void add(Cell& cell, Log& log, const Touch& touch, const Judge& judge);
  void prune(Cell& cell, Log& log);
  void push(Cell& cell, Link& list, const Touch& touch);
  void remove(Cell& cell, Link& link);

  std::unordered_map<u64, std::unique_ptr<Page>> pages_;
  u64 last_page_number_ = 0;
  Page* last_page_ = nullptr;
  std::vector<Node> nodes_;
  bool has_missed_accesses_ = false;
};

}  // namespace cubist::sim
