// Coherence: the modification order of each atomically written address, and its release sequences.
module;
#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <vector>

module cubist.sim:coherence;

import cubist.ir;
import :clock;
import :lanes;

namespace cubist::sim {

/// The clocks that a strong write passes to a read that observes it, within one scope.
struct ReleaseClocks {
  Clock released;   ///< by a release pattern, for an acquire pattern
  Clock sc_fenced;  ///< by sc fences that happen before the write, for one after the read

  void join(const ReleaseClocks& other);
  [[nodiscard]] bool empty() const { return released.empty() && sc_fenced.empty(); }
};

/// What the release sequence that ends in a write has released, for each scope.
struct ReleaseSequence {
  std::array<u32, scope_count> domains{};
  std::array<ReleaseClocks, scope_count> by_scope;

  /// Adds to one scope. What another block or cluster left there is lost.
  void add(std::size_t scope, u32 domain, const ReleaseClocks& clocks);
};

/// The writing half of a read-modify-write.
struct Update {
  AtomicOp op = AtomicOp::add;
  DType type = DType::u32;
  u64 operand = 0;
  bool flushes = false;  ///< as an atomic in global memory does, and a TMA reduction does not

  [[nodiscard]] u64 apply(u64 old) const;
};

/// One value in an address's modification order.
struct Version {
  u64 bits = 0;
  Taint taint;
  ReleaseSequence sequence;
  std::vector<Epoch> accesses;  ///< its write and reads: no later load returns an older value

  /// The update that made it, while nothing has observed it or its predecessor. Until then another
  /// update may still be ordered first.
  std::optional<Update> unobserved_update;
};

/// The values that a load of one address may still return, oldest first.
class History {
 public:
  History(u32 size, Version first);

  [[nodiscard]] u32 size() const { return size_; }
  [[nodiscard]] const std::vector<Version>& versions() const { return versions_; }

  /// Puts a version after the given one. Those that followed, all unobserved updates, are redone.
  void add(std::size_t after, Version version);
  void add_access(std::size_t version, Epoch reader);

 private:
  u32 size_;
  std::vector<Version> versions_;
};

/// The histories of one memory.
class Histories {
 public:
  /// Null unless strong writes of this size were the last to write there.
  History* find(u64 address, u32 size);
  History& start(u64 address, u32 size, Version first);

  /// Other writes are ordered before every later read, and so end a history. `bytes` has a bit for
  /// each byte from `start` on.
  void forget(u64 start, u32 bytes) {
    if (!by_address_.empty()) {
      erase(start, bytes);
    }
  }

 private:
  void erase(u64 start, u32 bytes);

  std::map<u64, History> by_address_;
};

/// A release fence, which the same lanes' later strong writes complete.
struct ReleaseFence {
  LaneMask lanes = 0;
  std::size_t scope = 0;
  WarpClocks clocks;  ///< as it was then
};

/// The clocks that a relaxed read has observed, which a later fence acquires.
struct PendingAcquire {
  Epoch epoch;
  std::size_t scope = 0;
  ReleaseClocks seen;
};

/// A clock for some lanes of a warp, in one scope.
struct LaneClock {
  LaneMask lanes = 0;
  std::size_t scope = 0;
  Clock clock;
};

/// What a warp's earlier accesses to one address leave for its later ones there.
struct OwnAccesses {
  std::vector<LaneClock> released;  ///< a strong write completes these release patterns
  std::vector<LaneClock> seen;      ///< an acquire completes these acquire patterns
};

}  // namespace cubist::sim
