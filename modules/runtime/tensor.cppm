module;
#include <array>
#include <concepts>
#include <memory>
#include <span>
#include <string>
#include <utility>

export module cubist.runtime:tensor;

import cubist.base;

export namespace cubist {

/// One integer for each axis of a tensor: `{128, 64}`, or a span or vector of `i64`.
class Extents {
 public:
  static constexpr int capacity = 8;

  template <std::integral... Integers>
    requires(sizeof...(Integers) <= capacity)
  constexpr Extents(Integers... values)
      : values_{static_cast<i64>(values)...}, size_(sizeof...(values)) {}

  template <std::convertible_to<std::span<const i64>> Range>
    requires(!std::same_as<Range, Extents>)
  Extents(const Range& values) {
    for (const i64 value : values) {
      push_back(value);
    }
  }

  /// Throws an `InputError` past `capacity`.
  void push_back(i64 value);

  [[nodiscard]] constexpr int size() const { return size_; }
  [[nodiscard]] constexpr bool empty() const { return size_ == 0; }
  [[nodiscard]] constexpr const i64* data() const { return values_.data(); }
  [[nodiscard]] constexpr const i64* begin() const { return data(); }
  [[nodiscard]] constexpr const i64* end() const { return data() + size_; }
  constexpr i64 operator[](int axis) const { return values_[axis]; }
  constexpr i64& operator[](int axis) { return values_[axis]; }

  friend constexpr bool operator==(const Extents& a, const Extents& b) {
    return a.values_ == b.values_ && a.size_ == b.size_;
  }

 private:
  std::array<i64, capacity> values_{};
  int size_ = 0;
};

/// Elements on the host or on a device. A view of a `Tensor` keeps its memory alive, and so do
/// views of that view; one made from a bare address owns nothing. Negative axes count from the end.
/// Whatever does not fit the view throws an `InputError`.
class TensorView {
 public:
  /// No elements.
  TensorView() = default;

  /// Dense, with the last axis contiguous.
  TensorView(void* data, DType dtype, const Extents& extents);

  /// `strides` are in elements, and never negative.
  TensorView(void* data, DType dtype, const Extents& extents, const Extents& strides);

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] int rank() const { return extents_.size(); }
  [[nodiscard]] const Extents& extents() const { return extents_; }
  [[nodiscard]] const Extents& strides() const { return strides_; }
  [[nodiscard]] i64 extent(int axis) const;
  [[nodiscard]] i64 stride(int axis) const;

  /// The number of elements.
  [[nodiscard]] i64 size() const;

  /// What the elements would take if they were dense.
  [[nodiscard]] i64 size_bytes() const { return size() * size_of(dtype_); }

  /// From the first element's start to the last one's end.
  [[nodiscard]] i64 span_bytes() const;

  [[nodiscard]] bool is_dense() const;

  /// Whether writing through this view, or a view of it, is refused.
  [[nodiscard]] bool is_read_only() const { return is_read_only_; }
  [[nodiscard]] TensorView read_only() const;

  [[nodiscard]] TensorView slice(int axis, i64 first, i64 count) const;

  /// Fixes one index, and drops its axis.
  [[nodiscard]] TensorView select(int axis, i64 index) const;

  /// Swaps the last two axes.
  [[nodiscard]] TensorView transposed() const;

  /// Axis `i` of the result is axis `order[i]` of this view.
  [[nodiscard]] TensorView permuted(const Extents& order) const;

  /// Adds leading axes, and repeats axes of extent 1.
  [[nodiscard]] TensorView broadcast_to(const Extents& extents) const;

  /// The same elements in the same order. Refused where the strides would call for a copy.
  [[nodiscard]] TensorView reshaped(const Extents& extents) const;

  /// Any other layout from the same first element.
  [[nodiscard]] TensorView as_strided(const Extents& extents, const Extents& strides) const;

  /// The same layout at a bare address. It owns nothing.
  [[nodiscard]] TensorView at_address(void* data) const;

  /// "bf16[128, 64]".
  [[nodiscard]] std::string describe() const;

 private:
  friend class Tensor;

  [[nodiscard]] int axis_index(int axis) const;

  void* data_ = nullptr;
  DType dtype_ = DType::u8;
  bool is_read_only_ = false;
  Extents extents_{0};
  Extents strides_{1};
  std::shared_ptr<void> memory_;
};

/// A dense tensor that owns its memory, together with its views. Destroying the last of them on a
/// GPU waits for the work queued there, as `cudaFree` does.
class Tensor : public TensorView {
 public:
  Tensor() = default;

  /// `memory`, unless it is null, keeps the elements of `view` alive.
  Tensor(const TensorView& view, std::shared_ptr<void> memory) : TensorView(view) {
    if (memory != nullptr) {
      memory_ = std::move(memory);
    }
  }

  Tensor(Tensor&& other) noexcept { *this = std::move(other); }
  Tensor& operator=(Tensor&& other) noexcept {
    TensorView::operator=(std::exchange<TensorView>(other, {}));
    return *this;
  }
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;
  ~Tensor() = default;

  [[nodiscard]] const TensorView& view() const& { return *this; }
  [[nodiscard]] TensorView view() const&& { return *this; }
};

/// Dense and zeroed host memory, which no device's kernels reach. Throws `OutOfMemory`.
Tensor allocate_on_host(DType dtype, const Extents& extents);

/// Copies between host views of the same type and extents, which share no byte.
void copy_on_host(const TensorView& to, const TensorView& from);

}  // namespace cubist
