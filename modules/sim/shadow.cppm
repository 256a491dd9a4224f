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
  MemoryScope scope : 2;  ///< `block` if left out; GCC 15 cannot take that as an initialiser

  friend bool operator==(const AccessKind&, const AccessKind&) = default;
};

/// An access to one granule.
struct Touch {
  Deed deed;
  u16 bytes = 0;
  u8 first = 0;  ///< the lowest byte that it touched
  u8 stride =
      0;  ///< if not 0, consecutive lanes touched this many bytes each, else all touched all
  AccessKind kind{};

  [[nodiscard]] LaneMask lanes_at(int byte) const {
    return stride == 0 ? deed.epoch.lanes
                       : lane_bit(first_lane(deed.epoch.lanes) + (byte - first) / stride);
  }
};

struct Conflict {
  enum class Lack : u8 { order, visibility, proxy_fence, exclusiveness };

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
  Judge(std::span<const Observer> observers, Scopes scopes, bool is_global)
      : observers_(observers), scopes_(scopes), is_global_(is_global) {}

  [[nodiscard]] bool are_atomic(const Touch& a, const Touch& b) const;

  /// What `later` lacks to follow `earlier`, with which it shares a byte.
  std::optional<Conflict> compare(const Touch& earlier, const Touch& later);

 private:
  struct Answer {
    Agent agent{};
    u32 time = 0;
    Level level = Level::ordered;
    LaneMask lanes = 0;
  };

  LaneMask lanes_known(Epoch epoch, Level level);
  std::optional<Conflict> require(const Touch& earlier, const Touch& later, Level level,
                                  Conflict::Lack lack);

  std::span<const Observer> observers_;
  Scopes scopes_;
  bool is_global_;
  std::array<Answer, 4> answers_{};  ///< neighbouring granules ask the same few questions
  u32 next_answer_ = 0;
};

class Shadow {
 public:
  /// Checks an access to the granule of this number, and remembers it.
  std::optional<Conflict> access(u64 granule_number, const Touch& touch, Judge& judge);

  /// Whether a write met a granule with more readers than could be remembered.
  [[nodiscard]] bool has_missed_readers() const { return has_missed_readers_; }

 private:
  using Link = u32;  ///< an index into `nodes_`; 0 ends a list

  struct Node {
    Touch touch;
    bool is_fresh = true;  ///< a strong read that has seen the latest strong write
    Link next = 0;
  };

  struct Cell {
    Link writes = 0;
    Link reads = 0;  ///< newest first
    Link spare = 0;  ///< a cell keeps its nodes, so that neighbours' stay near each other in memory
    u32 new_reads = 0;
    u32 kept_reads : 31 = 0;  ///< how many the last pruning left
    bool has_forgotten : 1 = false;
  };

  static constexpr u64 cells_per_page = 256;
  using Page = std::array<Cell, cells_per_page>;

  Cell& cell_at(u64 granule_number);
  std::optional<Conflict> check_writes(Cell& cell, const Touch& touch, Judge& judge);
  std::optional<Conflict> check_reads(Cell& cell, const Touch& touch, Judge& judge);

  /// Whether `later` follows a strong read that saw the strong `write`.
  bool was_observed(const Cell& cell, const Touch& write, const Touch& later, Judge& judge) const;

  void add_read(Cell& cell, const Touch& touch);
  void prune_reads(Cell& cell);
  void push(Cell& cell, Link& list, const Touch& touch);
  void remove(Cell& cell, Link& link);

  std::unordered_map<u64, std::unique_ptr<Page>> pages_;
  u64 last_page_number_ = 0;
  Page* last_page_ = nullptr;
  std::vector<Node> nodes_;
  bool has_missed_readers_ = false;
};

}  // namespace cubist::sim
