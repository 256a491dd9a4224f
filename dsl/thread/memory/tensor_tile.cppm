module;
#include <concepts>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

export module cubist.thread:tensor_tile;

import cubist.base;
import :any_tensor;
import :call_site;
import :handle;
import :value;

export namespace cubist {

namespace detail {

struct AnyTensorTile {
  AnyTensor tensor;
  std::vector<Index> corner;
  std::vector<Index> row_limits;
  std::vector<Index> column_limits;
  std::vector<std::function<Value<i32>(const Value<i32>&)>> row_maps;  ///< the last applies first
  bool rounds_to_tf32 = false;
  bool has_one_axis = false;  ///< `tensor` has been given a second, of length 1

  [[nodiscard]] bool moves_rows() const { return !row_limits.empty() || !row_maps.empty(); }

  /// Itself; but a tensor of one axis is a column, for a copy whose other side is one.
  [[nodiscard]] AnyTensorTile facing(int rows, int columns) const {
    if (!has_one_axis || rows == 1) {
      return *this;
    }
    if (columns != 1 || moves_rows()) {
      refuse(tensor.name, " has one axis, so its tile is a plain row or column, not ", rows, " x ",
             columns, "; copy one row or one column, which arithmetic broadcasts");
    }
    return {.tensor = tensor.transposed(),
            .corner = {corner[1], corner[0]},
            .row_limits = column_limits,
            .rounds_to_tf32 = rounds_to_tf32};
  }
};

}  // namespace detail

/// Where a tile lies in a tensor; the other side of a copy gives its size. Whatever overhangs the
/// tensor reads as zero and is not written.
template <Scalar T>
class TensorTile : public detail::Handle<TensorTile<T>> {
 public:
  TensorTile(const TensorTile&) = default;
  TensorTile(TensorTile&&) noexcept = default;
  using detail::Handle<TensorTile>::operator=;

  explicit TensorTile(detail::AnyTensorTile tile) : tile_(std::move(tile)) {}

  /// The same tile, treating rows from `limit` on as overhang.
  [[nodiscard]] TensorTile rows_below(const Index& limit) const {
    TensorTile limited = *this;
    limited.tile_.row_limits.push_back(limit);
    return limited;
  }

  [[nodiscard]] TensorTile columns_below(const Index& limit) const {
    TensorTile limited = *this;
    limited.tile_.column_limits.push_back(limit);
    return limited;
  }

  /// A gather or scatter: in place of each row `r` that the tile covers, row `row_map(r)` of the
  /// tensor. The map is not called for rows past the limit.
  template <class RowMap>
  [[nodiscard]] TensorTile rows_through(RowMap row_map) const {
    TensorTile mapped = *this;
    mapped.tile_.row_maps.emplace_back(std::move(row_map));
    return mapped;
  }

  /// For loads by TMA alone, which rounds on the way: to nearest, with ties to even.
  [[nodiscard]] TensorTile<tf32> rounded_to_tf32() const
    requires std::same_as<T, f32>
  {
    detail::AnyTensorTile rounded = tile_;
    rounded.rounds_to_tf32 = true;
    return TensorTile<tf32>{std::move(rounded)};
  }

  [[nodiscard]] const detail::AnyTensorTile& any() const { return tile_; }

 private:
  friend detail::Handle<TensorTile>;
  TensorTile& operator=(const TensorTile&) && = default;  // to store, use copy()

  detail::AnyTensorTile tile_;
};

}  // namespace cubist
