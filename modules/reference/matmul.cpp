module;
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <numbers>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <vector>

module cubist.reference;

import cubist.reference.product;

namespace cubist::reference {
namespace {

/// `indices` ascend. Rows of one batch go in blocks that fit the cache and share a pass over b.
void compute(const Product& product, i64 k, const Epilogue& epilogue, std::span<const i64> indices,
             const std::function<void(i64, const BoundedRow&)>& visit) {
  if (epilogue.beta != 0 && !epilogue.c) {
    throw InputError("beta is not 0, and there is no c");
  }
  const i64 m = product.extents()[product.extents().size() - 2];
  const i64 most = std::clamp<i64>((1 << 18) / (k + 1), 1, 64);
  while (!indices.empty()) {
    const auto batch_end = std::ranges::lower_bound(indices, (indices.front() / m + 1) * m);
    const i64 count = std::min(most, batch_end - indices.begin());
    for (BoundedRow& row : product.rows(indices.first(count))) {
      apply_epilogue(row, product.extents(), indices.front(), epilogue.alpha, epilogue.beta,
                     epilogue.c, epilogue.bias, epilogue.activation);
      visit(indices.front(), row);
      indices = indices.subspan(1);
    }
  }
}

i64 row_count(const TensorView& result) {
  return result.size() == 0 ? 0 : result.size() / result.extent(-1);
}

/// One row from each of `count` equal stretches: a fixed step would always hit one place in a tile.
std::vector<i64> spread_rows(i64 rows, i64 count) {
  std::vector<i64> indices(count);
  std::minstd_rand engine(static_cast<u32>(rows));
  i64 start = 0;
  for (i64 i = 0; i < count; ++i) {
    const i64 length = (rows - start) / (count - i);
    indices[i] = start + static_cast<i64>(engine() % length);
    start += length;
  }
  if (count != 0) {
    indices.front() = 0;
    indices.back() = rows - 1;
  }
  return indices;
}

}  // namespace

f64 linear(f64 x) {
  return x;
}

f64 relu(f64 x) {
  return x < 0 ? 0 : x;
}

f64 gelu(f64 x) {
  return std::max(x, std::numeric_limits<f64>::lowest()) / 2 * std::erfc(-x / std::numbers::sqrt2);
}

f64 silu(f64 x) {
  return std::max(x, std::numeric_limits<f64>::lowest()) / (1 + std::exp(-x));
}

Tensor matmul(const TensorView& a, const TensorView& b, const Epilogue& epilogue) {
  const Product product(a, b);
  Tensor out = Device::simulator().allocate(DType::f64, product.extents());
  const auto store = [&](i64 index, const BoundedRow& row) {
    std::ranges::copy(row.exact, static_cast<f64*>(out.data()) + index * out.extent(-1));
  };
  compute(product, a.extent(-1), epilogue, spread_rows(row_count(out), row_count(out)), store);
  return out;
}

Comparison check_matmul(const TensorView& a, const TensorView& b, const TensorView& out,
                        const Epilogue& epilogue, i64 budget) {
  Product product(a, b);
  if (out.extents() != product.extents()) {
    throw InputError(detail::concat(out.describe(), " is not the product of ", a.describe(),
                                    " and ", b.describe()));
  }
  // Finishing and comparing an element costs about as much as this many multiply-adds.
  constexpr i64 least_terms = 64;
  const i64 row_cost = std::max<i64>(out.extent(-1), 1) * std::max(a.extent(-1), least_terms);
  const i64 count = std::min(row_count(out), std::max<i64>(budget / row_cost, 8));

  const auto compare = [&] {
    Comparison comparison(out.dtype(), out.size());
    std::vector<f64> found;
    const auto add = [&](i64 index, const BoundedRow& row) {
      decode_row(select_flat(out, 1, index), found);
      for (i64 column = 0; column < std::ssize(found); ++column) {
        comparison.add(index, column, found[column], row.exact[column], row.slack[column]);
      }
    };
    compute(product, a.extent(-1), epilogue, spread_rows(row_count(out), count), add);
    return comparison;
  };
  Comparison comparison = compare();
  const bool is_fp8 = a.dtype() == DType::e4m3 || a.dtype() == DType::e5m2;
  if (comparison.passed() || !is_fp8 || a.dtype() != b.dtype()) {
    return comparison;
  }
  // This takes many times as long as the product.
  product.allow_for_tensor_cores(a.dtype());
  return compare();
}

}  // namespace cubist::reference
