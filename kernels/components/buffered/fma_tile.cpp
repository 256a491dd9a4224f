module;
#include <cstddef>
#include <optional>
#include <vector>

module cubist.kernels.components;

namespace cubist {
namespace {

constexpr int quad = 4;
using Quad = Line<f32, quad>;

/// Four neighbours along K.
Quad along_k(const BufferReader<f32>& reader, const Value<i32>& mn, int further,
             const Value<i32>& k) {
  if (reader.major == Major::k) {
    return reader.at(mn, k, further, 0).load<quad>();
  }
  return Quad::generate([&](int i) { return reader.at(mn, k, further, i).load(); });
}

}  // namespace

void FmaTile::multiply(Accumulator<f32>& sum, const BufferReader<f32>& lhs,
                       const BufferReader<f32>& rhs) {
  Scope& s = Scope::current();
  for (const auto k : s.range(0, lhs.depth, quad)) {
    // A thread's sums are those of `fragment_layout`: every eighth row, and two of every 8 columns.
    const RegisterTile<f32> before = sum.read();
    std::vector<Quad> rows;
    for (int row = 0; row < before.rows(); row += 8) {
      rows.push_back(along_k(lhs, s.lane() / 4, row, k));
    }
    std::vector<Quad> columns;
    columns.reserve(before.columns() / 4);
    for (int column = 0; column < before.columns() / 4; ++column) {
      columns.push_back(along_k(rhs, s.lane() % 4 * 2, column / 2 * 8 + column % 2, k));
    }
    std::vector<Value<f32>> sums = before.elements();
    for (int i = 0; i < quad; ++i) {
      for (std::size_t element = 0; element < sums.size(); ++element) {
        const std::size_t band = element / (2 * columns.size());
        const std::size_t pair = element % (2 * columns.size()) / 4;
        sums[element] = fma(rows[2 * band + element / 2 % 2][i], columns[2 * pair + element % 2][i],
                            sums[element]);
      }
    }
    sum = RegisterTile<f32>::from_elements(before.rows(), before.columns(), sums);
  }
}

}  // namespace cubist
