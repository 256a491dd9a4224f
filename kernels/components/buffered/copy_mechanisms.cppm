// How copies into a stage's buffer start and end. Each buffer has a mechanism of its own.
module;
#include <concepts>
#include <vector>

export module cubist.kernels.components:copy_mechanisms;

import cubist;

export namespace cubist {

/// Every thread of the block calls, in this order: a strategy's copies, `commit` and `wait`. The
/// block's next barrier then lets all read the buffer. `release` goes between a thread's own
/// accesses to a buffer and the barrier after which copies may overwrite it.
template <class CM>
concept CopyMechanism = std::constructible_from<CM, Scope&> && requires(CM& mechanism) {
  mechanism.commit();
  mechanism.wait();
  mechanism.release();
};

/// For strategies that use ordinary loads and stores.
struct DirectStores {
  explicit DirectStores(Scope& /*s*/) {}

  void commit() {}
  void wait() {}
  void release() {}
};

/// cp.async, in groups.
struct AsyncCopyGroups {
  explicit AsyncCopyGroups(Scope& /*s*/) {}

  /// 16 bytes, of which those past `valid_bytes` become zero.
  void copy(const Address& to, const Address& from, const Value<u32>& valid_bytes, Here here = {});

  void commit(Here here = {}) { copy_async_commit(here); }
  void wait(Here here = {}) { copy_async_wait(0, here); }
  void release() {}
};

/// Copies whose bytes an mbarrier counts. Every thread arrives on it, so any may start some.
class CountedCopies {
 public:
  explicit CountedCopies(Scope& s);

  void commit(Here here = {});
  void wait(Here here = {});
  void release(Here here = {});

 protected:
  /// The barrier, told of `bytes` more.
  [[nodiscard]] const MBarrier& expecting(const Value<u32>& bytes) const;

 private:
  MBarrier landed_;
  Var<u32> parity_;
};

/// Bulk copies of flat ranges.
struct BulkCopies : CountedCopies {
  using CountedCopies::CountedCopies;

  void copy(const Address& to, const Address& from, const Value<u32>& bytes, Here here = {});
};

/// TMA boxes.
struct TensorCopies : CountedCopies {
  using CountedCopies::CountedCopies;

  void copy(const Address& to, const TensorMap& map, const Value<i32>& outer,
            const Value<i32>& inner, Here here = {});
};

}  // namespace cubist
