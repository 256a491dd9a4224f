// Global memory: the elements of a call's arguments and of its scratch parts, and nothing else.
module;
#include <bit>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <vector>

module cubist.sim:memory;

import cubist.ir;
import cubist.sim.verdict;
import :allocation;
import :lanes;

namespace cubist::sim {

/// Taints and access histories are kept for each aligned 16 bytes.
constexpr u32 granule = 16;

/// An element of a named buffer, for reports.
struct Element {
  std::string buffer;
  std::vector<i64> coordinates;
};

/// "x[3, 4]"
std::string describe(const Element& element);

/// The taints of a range of memory. No access crosses a granule.
class TaintMap {
 public:
  TaintMap() = default;
  TaintMap(u64 bytes, Origin origin)
      : granules_((bytes + granule - 1) / granule, Entry::of(Taint::whole(granule, origin))) {}

  [[nodiscard]] Taint read(u64 offset, u32 size) const {
    const Entry& entry = granules_[offset / granule];
    if ((entry.unwritten.bytes | entry.skipped) == 0) {
      return {};
    }
    const u32 shift = offset % granule;
    return entry.unwritten.part(shift, size) |
           Taint::of(entry.skipped, Origin::skipped).part(shift, size);
  }

  void write(u64 offset, u32 size, Taint taint) {
    Entry& entry = granules_[offset / granule];
    const u32 shift = offset % granule;
    const u32 kept = ~(low_bits(size) << shift);
    const Entry added = Entry::of(taint.moved_up(shift));
    entry.unwritten =
        Taint::of(entry.unwritten.bytes & kept, entry.unwritten.origin) | added.unwritten;
    entry.skipped = static_cast<u16>((entry.skipped & kept) | added.skipped);
  }

 private:
  /// The two are kept apart, since only one of them is a hazard.
  struct Entry {
    Taint unwritten;
    u16 skipped = 0;

    static Entry of(Taint taint) {
      return taint.origin == Origin::skipped ? Entry{.skipped = taint.bytes}
                                             : Entry{.unwritten = taint};
    }
  };

  std::vector<Entry> granules_;
};

/// A tensor argument or a scratch part.
class Buffer {
 public:
  Buffer(std::string buffer_name, const ir::ArgumentValue& view);

  [[nodiscard]] u64 base() const { return view_.bits; }
  [[nodiscard]] u64 span() const { return span_; }
  [[nodiscard]] DType type() const { return view_.type; }

  /// Whether every byte of the range belongs to an element.
  [[nodiscard]] bool holds(u64 address, u64 bytes) const {
    const u64 offset = address - base();
    return offset < span_ && bytes <= span_ - offset &&
           (outer_.empty() || holds_strided(offset, bytes));
  }

  [[nodiscard]] Element element_at(u64 address) const;
  [[nodiscard]] u64 taint_offset(u64 address) const { return address - base() / granule * granule; }

  std::string name;
  bool writable = false;
  bool is_scratch = false;
  bool is_checked = false;       ///< reads of its allocation's unwritten bytes are tainted
  bool skipped = false;          ///< its bytes are left alone, and stand for no real data
  bool written = false;          ///< by the current kernel
  bool may_be_in_flight = true;  ///< a kernel that may still be running writes it
  TaintMap taints;               ///< scratch only
  ArgumentMemory memory;         ///< arguments only

 private:
  struct Axis {
    u64 extent = 0;
    u64 stride = 0;  ///< in bytes
    u64 reach = 0;   ///< the span of the axes after it
  };

  [[nodiscard]] bool holds_strided(u64 offset, u64 bytes) const;

  /// How many bytes of elements follow on from `offset` without a gap.
  [[nodiscard]] u64 run_at(u64 offset, std::size_t axis) const;

  ir::ArgumentValue view_;
  u64 span_ = 0;
  u64 run_ = 0;              ///< the bytes of the innermost axes that are dense
  std::vector<Axis> outer_;  ///< the other axes, largest stride first
};

class GlobalMemory {
 public:
  /// Allocates the workspace, and binds the plan to it.
  GlobalMemory(const ir::Program& program, std::span<const ir::ArgumentValue> arguments,
               std::span<const ArgumentMemory> memories, const SimulatorOptions& options,
               ir::Binding& binding);

  /// The buffer that holds the whole range, a writable one if there is a choice.
  Buffer* find(u64 address, u64 bytes) {
    for (Buffer& buffer : buffers_) {
      if (buffer.holds(address, bytes)) {
        return &buffer;
      }
    }
    return nullptr;
  }

  [[nodiscard]] const Buffer* nearest(u64 address) const;
  std::span<Buffer> buffers() { return buffers_; }

  /// Counts an output as written if a GPU may have written what this run did not: one that was
  /// skipped, or every one if the run left work out.
  void mark_unsimulated_writes(bool left_work_out);

 private:
  struct Free {
    void operator()(void* memory) const;
  };

  u64 allocate_workspace(i64 bytes);
  void add_scratch(const ir::Scratch& part, u64 address, i64 bytes,
                   const SimulatorOptions& options);

  std::unique_ptr<void, Free> workspace_;
  std::vector<Buffer> buffers_;  ///< the writable ones first
};

inline std::byte* host_pointer(u64 address) {
  return std::bit_cast<std::byte*>(address);
}

}  // namespace cubist::sim
