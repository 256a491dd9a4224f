// Rows of a matrix product in f64, with how far f32 arithmetic may stray from them. Both
// `check_matmul` and the library's operations are checked by these.
module;
#include <mutex>
#include <optional>
#include <span>
#include <vector>

export module cubist.reference.product;

// Not `cubist.reference`: GCC 15 does not let a module's files import one that imports it.
export import cubist.runtime;

export namespace cubist::reference {

struct BoundedRow {
  std::vector<f64> exact;
  std::vector<f64> slack;
};

/// `a` [..., M, K] by `b` [..., K, N], in host memory. Batch axes broadcast.
class Product {
 public:
  Product(const TensorView& a, const TensorView& b);

  [[nodiscard]] const Extents& extents() const { return extents_; }

  /// Widens the slack by what tensor cores cut from fp8 sums or from tf32 operands.
  void allow_for_tensor_cores(DType multiplied_as) { multiplied_as_ = multiplied_as; }

  /// Rows of one batch, numbered through all batches. They share a pass over `b`.
  [[nodiscard]] std::vector<BoundedRow> rows(std::span<const i64> indices) const;

  /// The row at these indices of the other axes.
  [[nodiscard]] BoundedRow row(const Extents& at) const;

  /// What `row` costs for one element, in multiply-adds.
  [[nodiscard]] f64 terms() const;

 private:
  struct Column {
    std::vector<f64> values;
    f64 norm = 0;
  };

  [[nodiscard]] bool keeps_columns() const;
  [[nodiscard]] f64 slack(const Column& left, const Column& right, f64 sum) const;

  Extents extents_;
  TensorView a_;
  TensorView b_;
  DType multiplied_as_ = DType::f64;

  mutable std::mutex mutex_;
  mutable std::vector<Column> columns_;  ///< decoded, of the last matrix of `b` if that is small
  mutable const void* columns_of_ = nullptr;
};

/// Of the row at these indices of the other axes, counting through all batches.
i64 row_number(const Extents& extents, const Extents& at);

/// Row `index` of `tensor`, broadcast to `extents`.
std::vector<f64> broadcast_row(const TensorView& tensor, const Extents& extents, i64 index);

/// What a few f32 operations on terms of this size may lose.
f64 rounding_slack(f64 magnitude);

/// Takes row `index` of a product with these extents through the members of an `Epilogue`.
void apply_epilogue(BoundedRow& row, const Extents& extents, i64 index, f64 alpha, f64 beta,
                    const std::optional<TensorView>& c, const std::optional<TensorView>& bias,
                    f64 (*activation)(f64));

}  // namespace cubist::reference
