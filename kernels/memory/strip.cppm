// How threads find their elements, and move them in the widest vectors that a layout allows.
module;
#include <optional>
#include <vector>

module cubist.kernels.memory:strip;

import cubist.untyped;
import :crew;
import :job;
import :views;

namespace cubist::memory {

/// Sets the launch, which may overlap the end of the stream's previous kernel.
void begin_kernel(Scope& s, i64 blocks, int threads, int cluster = 1);

std::vector<i64> extents_of(const UntypedTensor& tensor);

/// Item `flat` of a tensor in row-major order, where an item takes `steps` elements of the last
/// axes. Past the end, by less than 2^30 elements, the first index is out of range.
Indices unravel(const Value<i64>& flat, std::vector<i64> extents, const std::vector<int>& steps);

/// How vectors lie in tensors [..., rows, length] that are worked on along their last axis.
struct Vectors {
  enum class Lie : u8 {
    along,    ///< from the start of a row
    shifted,  ///< along a row, from the aligned address at or before its start
    trimmed,  ///< along a row, from the aligned address at or after it; `Strip::ends` has the rest
    across,   ///< at one position of neighbouring rows
  };

  Lie lie = Lie::along;
  int width = 1;

  /// For views that are accessed alike. The first one's layout counts most. Rows that start
  /// anywhere are `trimmed`, or `shifted` if their elements must come in order.
  static Vectors along(const Views& views, Lie unaligned);
  static Vectors along_or_across(const Views& views, Lie unaligned);

  /// The positions, and the rows, that one vector covers.
  [[nodiscard]] int positions() const { return lie == Lie::across ? 1 : width; }
  [[nodiscard]] int rows() const { return lie == Lie::across ? width : 1; }

  [[nodiscard]] i64 strips(const TensorView& view) const;
  [[nodiscard]] i64 per_strip(i64 length) const;

  /// Crews that give each thread about `depth` vectors, or as few as `threads` allow.
  [[nodiscard]] CrewShape crews(const TensorView& view, const MemoryTiling& tiling, int depth,
                                int threads) const;
};

/// One row, or the neighbouring rows that vectors lie across. Accesses out of range are masked.
class Strip {
 public:
  Strip(const UntypedTensor& x, const Vectors& vectors, const Value<i64>& number);

  /// Of a trimmed row, the elements before and after its vectors, as a strip of single elements.
  [[nodiscard]] std::optional<Strip> ends() const;

  [[nodiscard]] int width() const { return vectors_.width; }

  /// The most vectors that it may hold.
  [[nodiscard]] i64 count() const { return count_; }

  /// The position of an element of a vector, which may lie before the row or after it.
  [[nodiscard]] Value<i64> position(const Value<i64>& vector, int element = 0) const;
  [[nodiscard]] Value<bool> holds(const Value<i64>& vector, int element) const;

  [[nodiscard]] UntypedLine load(const UntypedTensor& x, const Value<i64>& vector,
                                 f64 fallback) const;
  void store(const UntypedTensor& out, const Value<i64>& vector, const UntypedLine& line) const;

  /// Starts copying what `load` would give to shared memory. A vector has at least 4 bytes.
  void stash(const UntypedTensor& shared, const Indices& slot, const UntypedTensor& x,
             const Value<i64>& vector, f64 fallback) const;

  /// From a tensor of one axis that every row shares, for vectors that are `along` or `trimmed`.
  [[nodiscard]] UntypedLine load_common(const UntypedTensor& common,
                                        const Value<i64>& vector) const;

 private:
  [[nodiscard]] Index column(const Value<i64>& vector, int element) const;
  [[nodiscard]] Indices indices(const Value<i64>& vector, int element = 0) const;
  [[nodiscard]] UntypedLine load_elements(const UntypedTensor& x, const Value<i64>& vector,
                                          f64 fallback) const;
  [[nodiscard]] Value<bool> is_whole(const UntypedTensor& x, const Value<i64>& vector) const;

  Vectors vectors_;
  i64 length_;
  i64 count_;
  Indices row_;
  Value<i32> start_ = 0;  ///< the position of the first vector

  /// Positions that the ends of a row leave out.
  struct Gap {
    Value<i32> start;
    Value<i64> length;
  };
  std::optional<Gap> gap_;
};

}  // namespace cubist::memory
