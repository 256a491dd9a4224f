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

  template <Scalar T>
  void copy(const SharedTile<T>& to, const TensorTile<T>& from, Here here = {}) {
    copy_async(to, from, here);
  }

  void commit(Here here = {}) { copy_async_commit(here); }
  void wait(Here here = {}) { copy_async_wait(0, here); }
  void release() {}
};

/// Copies whose bytes an mbarrier counts. Every thread arrives on it, so any may start some.
class CountedCopies {
 public:
  explicit CountedCopies(Scope& s)
      : landed_(s.mbarrier("buffer landed", s.block_size())), parity_(0U, "buffer_parity") {}

  void commit(Here here = {}) { landed_.arrive(MemoryScope::block, here); }
  void release(Here here = {}) { proxy_fence(here); }

  void wait(Here here = {}) {
    landed_.wait(parity_, MemoryScope::block, here);
    parity_ ^= 1;
  }

 protected:
  [[nodiscard]] const MBarrier& landed() const { return landed_; }

 private:
  MBarrier landed_;
  Var<u32> parity_;
};

/// Bulk copies of flat ranges.
struct BulkCopies : CountedCopies {
  using CountedCopies::CountedCopies;

  void copy(const Address& to, const Address& from, const Value<u32>& bytes, Here here = {}) {
    const CallSite site{here};
    landed().expect(bytes);
    bulk_load(to, from, bytes, landed());
  }
};

/// TMA boxes.
struct TensorCopies : CountedCopies {
  using CountedCopies::CountedCopies;

  template <Scalar T>
  void copy(const SharedTile<T>& to, const TensorTile<T>& from, Here here = {}) {
    copy_async(to, from, landed(), here);
  }
};

}  // namespace cubist
