// Device memory that outlasts a run, and what one run did to it.
module;
#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

export module cubist.sim:allocation;

import cubist.ir;

export namespace cubist::sim {

/// Memory that knows which of its bytes were written. Until then they hold a pattern that is NaN in
/// every float type of 16 bits or more, so a write by the host through a pointer shows as a change.
/// Only what is written takes room. Threads may use different bytes at once.
class Allocation {
 public:
  /// Throws `std::bad_alloc`.
  explicit Allocation(u64 bytes);

  [[nodiscard]] void* data() const { return data_.get(); }

  /// A bit for each of up to 16 bytes, set if nothing wrote it.
  [[nodiscard]] u32 unwritten(u64 address, u32 size) const;

  void mark_written(u64 address, u64 bytes);

  /// Makes the bytes as they were when fresh.
  void discard(u64 address, u64 bytes);

 private:
  /// These take the index of a granule.
  [[nodiscard]] u32 unmarked_in(u64 index) const;
  [[nodiscard]] u32 unwritten_in(u64 index) const;
  [[nodiscard]] bool host_wrote(u64 index) const;
  void set_marks(u64 first, u64 end, bool written);

  u64 bytes_;
  std::shared_ptr<void> data_;
  std::shared_ptr<void> records_;
  std::span<u16> marks_;  ///< a bit for each written byte
  std::span<u16> full_;   ///< nonzero for a chunk that is all written, whatever its marks say
  std::array<std::byte, 16> pattern_{};
};

struct ByteRange {
  u64 first = 0;
  u64 end = 0;
};

/// A set of addresses that is cheap to add to.
class ByteRanges {
 public:
  void add(ByteRange range);

  /// In rising order, and apart from each other.
  [[nodiscard]] std::span<const ByteRange> merged();

 private:
  std::vector<ByteRange> ranges_;
  std::size_t merged_count_ = 0;
};

enum class Usage : u8 { read, write, atomic_read, atomic_write };

/// The bytes that a run used, for each `Usage`.
using Footprint = std::array<ByteRanges, 4>;

/// What lies behind one argument. Either may be null.
struct ArgumentMemory {
  Allocation* allocation = nullptr;  ///< without one, every byte counts as written
  Footprint* footprint = nullptr;
};

}  // namespace cubist::sim
