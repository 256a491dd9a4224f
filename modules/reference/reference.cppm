// Seeded inputs, plain f64 results, and the measure that kernels are held to. Every view here is
// of host memory, and may have any strides.
module;
#include <optional>
#include <string>
#include <vector>

export module cubist.reference;

export import cubist.runtime;

export namespace cubist::reference {

/// Standard normal values, rounded to `dtype`.
Tensor random_normal(DType dtype, const Extents& extents, u64 seed);

/// Whole numbers from `-limit` to `limit`, on which a matmul is exact.
Tensor random_integers(DType dtype, const Extents& extents, u64 seed, int limit = 3);

/// The elements, with the last index running fastest.
std::vector<f64> values_of(const TensorView& view);

/// Activations. Each keeps a NaN.
f64 linear(f64 x);
f64 relu(f64 x);
f64 gelu(f64 x);  ///< with erf, as PyTorch's default
f64 silu(f64 x);

/// `activation(alpha * a @ b + beta * c + bias)`. `c` and `bias` broadcast to the result, and `c`
/// is not read if `beta` is 0.
struct Epilogue {
  f64 alpha = 1;
  f64 beta = 0;
  std::optional<TensorView> c;
  std::optional<TensorView> bias;
  f64 (*activation)(f64) = linear;
};

/// How a result differs from the exact one.
class Comparison {
 public:
  /// `size` is the number of elements in the whole result.
  Comparison(DType dtype, i64 size) : dtype_(dtype), size_(size) {}

  /// `found` is right if something within `slack` of `exact` rounds to it, or if both are NaN.
  void add(i64 row, i64 column, f64 found, f64 exact, f64 slack);

  [[nodiscard]] bool passed() const { return wrong_ == 0; }
  [[nodiscard]] i64 checked() const { return checked_; }
  [[nodiscard]] i64 wrong() const { return wrong_; }

  /// The Frobenius norm of the error over that of the exact result. Right elements that are not
  /// finite are left out.
  [[nodiscard]] f64 relative_error() const;

  /// One line: what was checked, the error, and the first wrong element.
  [[nodiscard]] std::string describe() const;

 private:
  DType dtype_;
  i64 size_;
  i64 checked_ = 0;
  i64 wrong_ = 0;
  f64 error_squares_ = 0;
  f64 exact_squares_ = 0;
  std::string first_wrong_;
};

/// A dense f64 tensor [..., M, N], from `a` [..., M, K] and `b` [..., K, N]. Batch axes broadcast.
Tensor matmul(const TensorView& a, const TensorView& b, const Epilogue& epilogue = {});

/// Holds each element of `out` to what f32 accumulation and one final rounding can give. If all of
/// it would take over `budget` multiply-adds, it checks an even spread of whole rows: at least 8,
/// with the first and the last.
Comparison check_matmul(const TensorView& a, const TensorView& b, const TensorView& out,
                        const Epilogue& epilogue = {}, i64 budget = i64{1} << 31);

/// Decodes a view with one axis.
void decode_row(const TensorView& row, std::vector<f64>& values);

/// Fixes the leading axes of `view` until `rank` are left, at the `index`th of their combinations.
TensorView select_flat(TensorView view, int rank, i64 index);

}  // namespace cubist::reference
