// Where a kernel's copies use TMA, and what is settled for them once the whole kernel is known:
// whether a store can use it after all, and which fences and waits make it behave as threads would.
module;
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

module cubist.tile:tma_sites;

import cubist.ir;
import cubist.thread;

namespace cubist::detail {

/// What one access can share with another: an argument with its partner in place, or a workspace.
enum class Memory : int { unknown = -1 };

/// Of a tensor's address. Nothing for an argument that the kernel cannot write.
std::optional<Memory> memory_at(const ir::Plan& plan, ir::ExpressionId address);

/// A store's extent along an axis of its tensor.
struct Span {
  AnyValue first;
  int count = 1;
};

struct StoreSite {
  Memory memory = Memory::unknown;
  std::map<std::pair<int, ir::ExpressionId>, Span> spans;  ///< by the axis and its stride
  int team_size = 0;
  bool is_final = false;
  bool reduces = false;
  std::optional<ir::SharedBufferId> staging;  ///< if it is the language's to give up

  /// TMA's remarks run from the first to the second, and the threads' from there to the third.
  std::size_t first_remark = 0;
  std::size_t middle_remark = 0;
  std::size_t end_remark = 0;
};

struct FenceSite {
  Memory memory = Memory::unknown;
  bool before_store = false;
};

/// Each site is a branch on a condition of its own, which one of its two regions will replace.
struct TmaSites {
  std::map<ir::ValueId, StoreSite> stores;
  std::map<ir::ValueId, FenceSite> fences;

  [[nodiscard]] const StoreSite* store_at(const ir::Operation& operation) const;
};

/// Records a store of `rows` x `columns` both ways. `by_tma` commits its stores, each warp from its
/// elected lane. `by_threads` is called only if `site` has staging or reduces, and ends with a
/// remark.
void record_store(StoreSite site, const AnyTensorTile& to, int rows, int columns,
                  FunctionRef<void()> by_tma, FunctionRef<void()> by_threads);

/// In the thread that is about to issue TMA: a proxy fence, if the kernel turns out to need one.
void fence_for_tma(const AnyTensor& tensor, bool before_store);

/// How an operation touches global memory that the kernel can write.
struct GlobalAccess {
  Memory memory = Memory::unknown;
  bool reads = false;
  bool writes = false;
  bool by_thread = true;  ///< and not through the async proxy
  bool is_atomic = false;
};

/// Traces a kernel's addresses to what they point into.
class Origins {
 public:
  explicit Origins(const Recording& recording);

  [[nodiscard]] std::optional<GlobalAccess> access_of(const ir::Operation& operation) const;

  /// Whether a shared address is of a buffer that the language itself synchronises, as a ring's.
  [[nodiscard]] bool is_ring(ir::ValueId address) const { return rings_.contains(address); }

 private:
  void trace(const ir::Operation& operation);
  [[nodiscard]] std::optional<GlobalAccess> at(ir::ValueId address, GlobalAccess access) const;

  Recording recording_;
  std::map<ir::ValueId, std::optional<Memory>> memories_;
  std::set<ir::ValueId> rings_;
};

/// Makes each store complete before anything that could tell that it has not.
void insert_waits(const Recording& recording, const TmaSites& sites, const Origins& origins);

}  // namespace cubist::detail
