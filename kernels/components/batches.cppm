// Tensors as batches of matrices.
module;
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <vector>

export module cubist.kernels.components:batches;

import cubist;

export namespace cubist {

namespace detail {

inline Size product_of(const std::vector<Size>& extents) {
  return std::accumulate(extents.begin(), extents.end(), Size{1}, std::multiplies{});
}

template <Scalar T, int Rank, Access Rights>
TensorRef<T, Rank, Rights> transposed_if(bool swap, const TensorRef<T, Rank, Rights>& tensor) {
  return swap ? tensor.transposed() : tensor;
}

/// `corner`, moved within its matrix.
inline TilePosition moved(const TilePosition& corner, const Value<i32>& down,
                          const Value<i32>& across) {
  return {.batch = corner.batch, .row = corner.row + down, .column = corner.column + across};
}

}  // namespace detail

template <Scalar T>
using InMatrices = In<T, any_rank>;

template <Scalar T>
using OutMatrices = Out<T, any_rank>;

template <Scalar T, Access Rights>
std::vector<Size> batch_extents(const TensorRef<T, any_rank, Rights>& tensor) {
  std::vector<Size> extents;
  extents.reserve(tensor.rank());
  for (int axis = 0; axis < tensor.rank() - 2; ++axis) {
    extents.push_back(tensor.extent(axis));
  }
  return extents;
}

template <Scalar T, Access Rights>
Size batch_count(const TensorRef<T, any_rank, Rights>& tensor) {
  return detail::product_of(batch_extents(tensor));
}

/// Checks that an input has one matrix, or one for each of the output's: along the same axes, or
/// along a single one.
inline void require_batches(Scope& s, const std::vector<Size>& input,
                            const std::vector<Size>& output) {
  Condition same = detail::product_of(input) == detail::product_of(output);
  for (std::size_t axis = 0; input.size() == output.size() && axis < input.size(); ++axis) {
    same = same & (input[axis] == output[axis]);
  }
  s.require(
      same | (detail::product_of(input) == 1),
      "an input's {} matrices do not match the output's {}; broadcast it to the same batch axes",
      detail::product_of(input), detail::product_of(output));
}

/// Matrix number `batch`, counting through the batch axes in row-major order. The count wraps, so a
/// tensor with one matrix serves every batch.
template <Scalar T, Access Rights>
TensorRef<T, 2, Rights> matrix_of(TensorRef<T, any_rank, Rights> tensor, Value<i32> batch) {
  while (tensor.rank() > 2) {
    const Size extent = max(tensor.extent(-3), 1);
    const auto [rest, index] = extent.known() ? FastDivisor::Result{batch / extent, batch % extent}
                                              : FastDivisor{extent}.divide(batch);
    tensor = tensor.select(-3, index);
    batch = rest;
  }
  return tensor.template with_rank<2>();
}

template <Scalar T, int Rank, Access Rights>
bool is_column_major(const TensorRef<T, Rank, Rights>& tensor) {
  return tile_of(tensor, 8, 8).format.column_major;
}

/// Whether it is known to be memory with contiguous rows that start at multiples of 16 bytes.
template <Scalar T, int Rank, Access Rights>
bool has_aligned_rows(const TensorRef<T, Rank, Rights>& tensor) {
  return tensor.any().row_alignment() >= 16;
}

/// Checks that `out` can hold `a * b`, with `halves` columns of the product for each of its own.
template <Scalar T, Scalar U>
void require_product(Scope& s, const InMatrices<T>& a, const InMatrices<T>& b,
                     const OutMatrices<U>& out, int halves) {
  s.require((a.extent(-2) == out.extent(-2)) & (a.extent(-1) == b.extent(-2)) &
                (b.extent(-1) == out.extent(-1) * halves),
            "a product of {} x {} by {} x {} does not fit an output of {} x {}", a.extent(-2),
            a.extent(-1), b.extent(-2), b.extent(-1), out.extent(-2), out.extent(-1));
  require_batches(s, batch_extents(a), batch_extents(out));
  require_batches(s, batch_extents(b), batch_extents(out));
}

}  // namespace cubist
