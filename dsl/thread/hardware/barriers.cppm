module;
#include <span>
#include <utility>
#include <variant>
#include <vector>

export module cubist.thread:barriers;

import cubist.base;
import :call_site;
import :handle;
import :pointer;
import :tensor;
import :value;

export namespace cubist {

/// A hardware barrier for some of a block's warps.
class NamedBarrier : public detail::Handle<NamedBarrier> {
 public:
  NamedBarrier(const NamedBarrier&) = default;
  using detail::Handle<NamedBarrier>::operator=;

  NamedBarrier(const Value<i32>& id, int threads) : id_(id), threads_(threads) {}

  void sync(Here here = {}) const;

  /// Counts this warp without waiting.
  void arrive(Here here = {}) const;

 private:
  friend detail::Handle<NamedBarrier>;
  NamedBarrier& operator=(const NamedBarrier&) && = default;  // a temporary cannot be assigned to

  Value<i32> id_;
  int threads_;
};

class NamedBarriers : public detail::Handle<NamedBarriers> {
 public:
  NamedBarriers(const NamedBarriers&) = default;
  using detail::Handle<NamedBarriers>::operator=;

  NamedBarriers(int first, int count, int threads)
      : first_(first), count_(count), threads_(threads) {}

  NamedBarrier operator[](const Index& index) const;

 private:
  friend detail::Handle<NamedBarriers>;
  NamedBarriers& operator=(const NamedBarriers&) && = default;  // a temporary cannot be assigned to

  int first_;
  int count_;
  int threads_;
};

/// The phase in which a thread arrived.
struct ArrivalToken {
  Value<u64> state;
};

/// A barrier in shared memory. A phase ends when all its arrivals have come, and all the bytes that
/// they announced have landed.
class MBarrier : public detail::Handle<MBarrier> {
 public:
  MBarrier(const MBarrier&) = default;
  using detail::Handle<MBarrier>::operator=;

  /// Over eight bytes of your own, to be initialised by hand. `Scope::mbarriers` does all that.
  explicit MBarrier(const Address& address) : address_(address) {}

  void initialize(const Value<u32>& arrivals, Here here = {}) const;
  void invalidate(Here here = {}) const;

  /// The same barrier in the cluster's block `rank`. It takes arrivals, but no waits.
  [[nodiscard]] MBarrier on_peer(const Value<i32>& rank, Here here = {}) const {
    return MBarrier{address_.on_peer(rank, here)};
  }

  /// To publish ordinary stores to another block, arrive and wait with `MemoryScope::cluster`.
  void arrive(MemoryScope scope = MemoryScope::block, Here here = {}) const;
  [[nodiscard]] ArrivalToken arrive_with_token(Here here = {}) const;
  void arrive_and_wait(Here here = {}) const { wait(arrive_with_token(here), here); }

  /// Announces bytes that bulk or tensor copies will bring.
  void expect(const Value<u32>& bytes, Here here = {}) const;
  void arrive_and_expect(const Value<u32>& bytes, Here here = {}) const;

  /// Arrives once this thread's earlier `copy_async`s have landed.
  void arrive_after_copies(Here here = {}) const;

  /// Waits until the phase of this parity has ended. On a fresh barrier, parity 1 has.
  void wait(const Value<u32>& parity, MemoryScope scope = MemoryScope::block, Here here = {}) const;
  void wait(const ArrivalToken& token, Here here = {}) const;

  [[nodiscard]] const Address& address() const { return address_; }

 private:
  friend detail::Handle<MBarrier>;
  MBarrier& operator=(const MBarrier&) && = default;  // a temporary cannot be assigned to

  Address address_;
};

class MBarriers : public detail::Handle<MBarriers> {
 public:
  MBarriers(const MBarriers&) = default;
  MBarriers(MBarriers&&) noexcept = default;
  using detail::Handle<MBarriers>::operator=;

  MBarriers(InOut<u64> storage, int setup) : storage_(std::move(storage)), setup_(setup) {}

  MBarrier operator[](const Index& index) const { return MBarrier{storage_.pointer(index)}; }
  [[nodiscard]] MBarriers unchecked() const { return {storage_.unchecked(), setup_}; }

  /// Raises the count that they are initialised with, so that users can enrol as they expand.
  void add_arrivals(int count) const;

 private:
  friend detail::Handle<MBarriers>;
  MBarriers& operator=(const MBarriers&) && = default;  // a temporary cannot be assigned to

  InOut<u64> storage_;
  int setup_;
};

/// Makes barriers initialised by hand visible to the cluster, at its next barrier.
void mbarrier_init_fence(Here here = {});

}  // namespace cubist
