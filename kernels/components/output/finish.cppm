// Runs an epilogue over a team's sums.
module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

export module cubist.kernels.components:finish;

import cubist;
import :batches;
import :epilogue;

export namespace cubist {

/// Some neighbouring columns of a tile.
struct Chunk {
  int first = 0;
  int count = 0;
};

namespace detail {

/// `width` columns, at most `most` at a time.
inline std::vector<Chunk> chunks_of(int width, int most) {
  std::vector<Chunk> chunks;
  for (int first = 0; first < width; first += most) {
    chunks.push_back({.first = first, .count = std::min(width - first, most)});
  }
  return chunks;
}

/// A team's sums, and where they belong in the output.
template <Scalar C>
struct ProductTile {
  TilePosition corner;
  std::vector<RegisterTile<C>> halves;  ///< two for an epilogue with a gate
  Size output_columns = 0;              ///< how far the second half is from the first
  bool transposed = false;              ///< the corner and the sums are of the output's transpose

  /// With `output_columns`, the output's extents as the sums lie; 0 if they are not given.
  Size output_rows = 0;
};

/// An epilogue's input that the kernel brings by a way of its own.
template <Scalar C>
struct RoutedInput {
  std::size_t index;
  std::function<RegisterTile<C>(const Chunk&)> read;
};

/// Calls `put(i, result)` for each of `chunks` in turn. So few registers hold the epilogue's
/// inputs, which are requested one chunk ahead.
template <Scalar C>
void finish_tile(const ProductTile<C>& product, const Epilogue<C>& epilogue,
                 std::span<const Chunk> chunks, FunctionRef<void(int, const RegisterTile<C>&)> put,
                 const std::optional<RoutedInput<C>>& routed = {}) {
  using Tile = RegisterTile<C>;
  using Requests = std::vector<typename EpilogueInput<C>::Request>;
  const int rows = product.halves.front().rows();
  const ThinAxes thin{.rows = product.output_rows.is(1),
                      .columns = product.output_columns.is(1) && !epilogue.gate()};

  const auto request = [&](const Chunk& chunk, int half) {
    const TilePosition corner =
        moved(product.corner, 0, half * product.output_columns + chunk.first);
    Requests requests;
    for (const EpilogueInput<C>& input : epilogue.inputs()) {
      if (routed && routed->index == requests.size()) {
        const auto read_routed = [&routed, chunk] { return routed->read(chunk); };
        requests.emplace_back(read_routed);
      } else {
        requests.push_back(input.request(corner, rows, chunk.count, product.transposed, thin));
      }
    }
    return requests;
  };
  std::vector<Requests> requested;
  const auto request_chunk = [&](std::size_t i) {
    for (int half = 0; i < chunks.size() && half < epilogue.halves(); ++half) {
      requested.push_back(request(chunks[i], half));
    }
  };
  const auto result = [&](std::size_t i, int half) {
    std::vector<Tile> inputs;
    for (const auto& arrived : requested[i * epilogue.halves() + half]) {
      inputs.push_back(arrived());
    }
    Tile sums = product.halves[half].columns(chunks[i].first, chunks[i].count);
    if constexpr (Integer<C>) {
      // Sums that overhang the output may be anything, and must not fail a check for overflow.
      if (!product.output_rows.is(0)) {
        const auto is_inside = sums.row_index() < product.output_rows - product.corner.row;
        const Value<i32> columns = product.output_columns - product.corner.column - chunks[i].first;
        sums = mask_columns(sums, select(is_inside, columns, 0), 0);
      }
    }
    return epilogue.apply(sums, inputs);
  };

  const bool looks_ahead = std::ranges::none_of(epilogue.inputs(), &EpilogueInput<C>::is_scattered);
  if (looks_ahead) {
    request_chunk(0);
  }
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    request_chunk(looks_ahead ? i + 1 : i);
    const Tile first = result(i, 0);
    put(static_cast<int>(i), epilogue.gate() ? epilogue.gate()(first, result(i, 1)) : first);
  }
}

/// Finishes a tile and stores it straight from registers.
template <Scalar C, Scalar T>
void finish_and_store(const ProductTile<C>& sums, const Epilogue<C>& epilogue,
                      const OutMatrices<T>& out) {
  const ProductTile<C> product{.corner = sums.corner,
                               .halves = sums.halves,
                               .output_columns = out.extent(-1),
                               .transposed = sums.transposed,
                               .output_rows = out.extent(-2)};
  const std::vector<Chunk> chunks = chunks_of(product.halves.front().columns(), 16);
  const Out<T, 2> matrix = matrix_of(out, product.corner.batch);
  const auto store_chunk = [&](int i, const RegisterTile<C>& result) {
    // The limit keeps TMA, and its buffers, out of so small a copy.
    const auto place = matrix.at(product.corner.row, product.corner.column + chunks[i].first);
    copy(place.rows_below(matrix.extent(0)), cast<T>(result));
  };
  finish_tile<C>(product, epilogue, chunks, store_chunk);
}

}  // namespace detail

}  // namespace cubist
