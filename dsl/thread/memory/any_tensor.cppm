// The untyped core under every tensor, array and view.
module;
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

export module cubist.thread:any_tensor;

import cubist.ir;
import :bundle;
import :call_site;
import :pointer;
import :size;
import :value;

export namespace cubist::detail {

using Indices = std::span<const Index>;

/// An axis of a view, and the axis of the underlying tensor that it moves along.
struct Axis {
  Size extent = 1;
  Size stride = 0;
  int root = -1;  ///< -1 for an axis that is broadcast
  Size root_extent = 1;
  std::optional<Index> origin;  ///< where on the root axis a window starts
};

/// An axis that `select` took away.
struct FixedAxis {
  Axis axis;
  Index index;
};

struct GlobalStorage {
  Size address = 0;
  int argument = -1;  ///< -1 for the workspace
};

struct ComputedStorage {
  std::function<AnyValue(std::span<const Value<i32>>)> read;
  std::function<void(std::span<const Value<i32>>, const AnyValue&)> write;
};

/// An `Address` is the start of an array in shared memory.
using TensorStorage =
    std::variant<GlobalStorage, Address, AnyVariable, ir::TableId, ComputedStorage>;

struct AnyTensor {
  std::string name;
  DType type = DType::f32;
  TensorStorage storage;
  int alignment = 1;  ///< of the first element, in bytes
  std::vector<Axis> axes;
  std::vector<FixedAxis> fixed;
  bool writable = false;
  bool checked = true;
  bool demands_tma = false;
  CacheHint cache = CacheHint::normal;
  u32 kernel = 0;  ///< the serial number of the kernel that owns a constant array

  /// Row-major and contiguous.
  static AnyTensor dense(std::string name, DType type, TensorStorage storage,
                         std::span<const Size> extents);

  [[nodiscard]] int rank() const { return static_cast<int>(axes.size()); }

  /// A negative number counts from the end.
  [[nodiscard]] int axis_number(int axis) const;
  [[nodiscard]] const Axis& axis(int number) const { return axes[axis_number(number)]; }
  [[nodiscard]] bool is_global() const { return std::holds_alternative<GlobalStorage>(storage); }

  [[nodiscard]] AnyTensor permuted(std::span<const int> order) const;
  [[nodiscard]] AnyTensor transposed() const;
  [[nodiscard]] AnyTensor sliced(int axis, const Index& first, const Size& count) const;
  [[nodiscard]] AnyTensor tiled(int axis, const Index& position, const Size& count) const;
  [[nodiscard]] AnyTensor selected(int axis, const Index& index) const;
  [[nodiscard]] AnyTensor broadcast(int axis, const Size& extent) const;

  /// The alignment in bytes, at most 16, of the start of every run along the last axis; 0 if that
  /// axis is not contiguous memory.
  [[nodiscard]] int row_alignment() const;

  /// False only for an output that is neither `InOut` nor in place.
  [[nodiscard]] bool may_be_read() const;

  /// The name under which the program can write this memory: its own, or an in-place output's.
  [[nodiscard]] std::optional<std::string> written_as() const;

  void check_index_count(std::size_t count) const;
  [[nodiscard]] Value<bool> contains(Indices indices) const;
  [[nodiscard]] Address address(Indices indices) const;

  /// `count` elements along the last axis, whose index is a multiple of `count`.
  [[nodiscard]] Bundle load(Indices indices, int count) const;
  void store(Indices indices, const Bundle& line) const;

  /// As above, but elements out of range read as `fallback`, and are not written.
  [[nodiscard]] Bundle load_or(Indices indices, const Bundle& fallback) const;
  void store_if(Indices indices, const Bundle& line) const;

  [[nodiscard]] AnyTensor unchecked() const;
};

Index add(const Index& a, const Index& b);

}  // namespace cubist::detail
