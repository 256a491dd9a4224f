// TMA: copies of boxes between a tensor and shared memory, each issued by one thread. Axes go
// outermost first, as everywhere else, and the last must be contiguous.
module;
#include <optional>
#include <span>
#include <string>
#include <vector>

export module cubist.thread:tensor_map;

import cubist.ir;
import :any_tensor;
import :barriers;
import :bundle;
import :call_site;
import :handle;
import :pointer;
import :size;
import :tensor;
import :value;

export namespace cubist {

struct TensorMapOptions {
  SwizzleWidth swizzle = SwizzleWidth::none;
  std::vector<int> element_strides;  ///< take every nth index of each axis but the last
  bool fills_nan = false;            ///< out of range, instead of zero
  bool rounds_to_tf32 = false;       ///< loads of f32, to nearest with ties to even
  int l2_promotion_bytes = 128;
};

/// A convolution's window over the spatial axes of an [N, ..., C] tensor.
struct Im2colWindow {
  std::vector<int> lower_corner;  ///< minus the padding
  std::vector<int> upper_corner;  ///< the padding, less (filter - 1) * dilation
  std::vector<int> strides;
  int pixels = 0;  ///< rows of each copy
  int channels = 0;
};

namespace detail {

/// Why TMA cannot move this tensor, as far as expansion can tell; nothing if it can.
std::optional<std::string> tma_obstacle(const AnyTensor& tensor, bool for_store);

/// Adds launch checks for all that TMA needs, and what they prove to `tensor`.
void demand_tma(AnyTensor& tensor, const Condition& is_empty, bool for_store);

class AnyTensorMap {
 public:
  AnyTensorMap(const AnyTensor& tensor, const std::vector<int>& box,
               const TensorMapOptions& options);
  AnyTensorMap(const AnyTensor& tensor, const Im2colWindow& window, SwizzleWidth swizzle);

  [[nodiscard]] int box_bytes() const;

  void load(const Address& to, Indices corner, const MBarrier& barrier,
            const std::optional<Value<u16>>& multicast, std::span<const Value<i32>> offsets = {},
            const std::optional<ir::Share>& share = {}) const;
  void store(Indices corner, const Address& from, std::optional<AtomicOp> reduction) const;
  void prefetch(Indices corner) const;

 private:
  void describe_axes(const std::vector<int>& box, const std::vector<int>& element_strides);
  [[nodiscard]] Value<bool> misses_unseen_bounds(Indices corner) const;
  [[nodiscard]] AnyValue box_address(const Address& address, const char* role) const;
  void append_coordinates(Indices corner, std::vector<AnyValue>& operands) const;
  [[nodiscard]] ir::TensorCopy copy_attribute() const;

  AnyTensor tensor_;
  ir::TensorMapRecipe recipe_;
  std::vector<int> kept_axes_;  ///< innermost first; the fixed axes follow the view's
};

}  // namespace detail

/// A box that is moved to or from a `SharedTile` has that tile's swizzle, and is one slab wide.
class TensorMap : public detail::Handle<TensorMap> {
 public:
  TensorMap(const TensorMap&) = default;
  TensorMap(TensorMap&&) noexcept = default;
  using detail::Handle<TensorMap>::operator=;

  template <class T, int Rank, Access Rights>
  TensorMap(const TensorRef<T, Rank, Rights>& tensor, const std::vector<int>& box,
            const TensorMapOptions& options = {}, Here here = {})
      : map_((CallSite{here}, detail::AnyTensorMap{tensor.any(), box, options})) {}

  /// What one load adds to a barrier's count, whether or not the box overhangs.
  [[nodiscard]] int box_bytes() const { return map_.box_bytes(); }

  /// The corner's last index is a multiple of 16 bytes. Any index may be out of range.
  void load(const Address& to, const Coordinates<any_rank>& corner, const MBarrier& barrier) const;

  /// To the same place, and the same barrier, in each block of the cluster whose bit is set.
  void multicast(const Address& to, const Coordinates<any_rank>& corner, const MBarrier& barrier,
                 const Value<u16>& blocks) const;

  /// Joins this thread's open bulk group. No index is negative.
  void store(const Coordinates<any_rank>& corner, const Address& from) const;

  /// As `store`, but combines each element atomically with the one in the tensor.
  void reduce(AtomicOp op, const Coordinates<any_rank>& corner, const Address& from) const;

  /// Brings a box into L2.
  void prefetch(const Coordinates<any_rank>& corner) const;

 private:
  friend detail::Handle<TensorMap>;
  TensorMap& operator=(const TensorMap&) && = default;  // a temporary cannot be assigned to

  detail::AnyTensorMap map_;
};

/// Loads rows of a convolution's patch matrix straight from its input.
class Im2colMap : public detail::Handle<Im2colMap> {
 public:
  Im2colMap(const Im2colMap&) = default;
  Im2colMap(Im2colMap&&) noexcept = default;
  using detail::Handle<Im2colMap>::operator=;

  template <class T, int Rank, Access Rights>
  Im2colMap(const TensorRef<T, Rank, Rights>& tensor, const Im2colWindow& window,
            SwizzleWidth swizzle = SwizzleWidth::none, Here here = {})
      : map_((CallSite{here}, detail::AnyTensorMap{tensor.any(), window, swizzle})) {}

  [[nodiscard]] int box_bytes() const { return map_.box_bytes(); }

  /// `origin` is the first window's corner and first channel. `tap` is the offset into every window
  /// along each spatial axis.
  void load(const Address& to, const Coordinates<any_rank>& origin,
            const std::vector<Value<i32>>& tap, const MBarrier& barrier) const;

 private:
  friend detail::Handle<Im2colMap>;
  Im2colMap& operator=(const Im2colMap&) && = default;  // a temporary cannot be assigned to

  detail::AnyTensorMap map_;
};

}  // namespace cubist
