// Between registers and shared memory.
module;
#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.tile;

import :transfer;

namespace cubist::detail {
namespace {

/// The address that this lane gives to ldmatrix or stmatrix, for a fragment of `rows` x `width`
/// whose 8 x 8 matrices go down first, unless `across_first`.
Address matrix_row(const AnySharedTile& tile, const Value<i32>& staged_row, int row, int column,
                   int rows, int width, bool across_first = false) {
  const Value<i32> lane = Scope::current().lane();
  const int unit = 16 / tile.element_bytes();
  const int per_row = width / unit;
  const Value<i32> matrix = lane / 8;
  const Value<i32> down = staged_row + (across_first ? matrix / per_row : matrix) % (rows / 8) * 8;
  const Value<i32> across = (across_first ? matrix : matrix / (rows / 8)) % per_row * unit;
  const Value<i32> line = lane % 8;
  return tile.storage.column_major ? tile.element(down, across + line, row, column)
                                   : tile.element(down + line, across, row, column);
}

bool moves_as_matrices(const AnySharedTile& tile, const Bundle& shape) {
  return tile.element_bytes() == 2 && shape.rows > 1 && shape.columns > 1;
}

/// Visits each block of 16 rows and 16 columns (at the end, 8) that a warp holds, with the position
/// of its first element in the bundle's values.
void for_each_block(const Bundle& shape, FunctionRef<void(int, int, int, int)> visit) {
  const int columns = tile_columns(shape);
  for (int band = 0; band < shape.rows / 2; ++band) {
    for (int column = 0; column < columns; column += 16) {
      const int width = columns - column >= 16 ? 16 : 8;
      visit(row_distance(shape, 2 * band), column, width, (band * columns + column) / 2);
    }
  }
}

/// Neighbouring columns move together where they are neighbours in memory.
int run_length(const AnySharedTile& tile, const Bundle& shape) {
  return !tile.storage.column_major && shape.columns > 1 ? 2 : 1;
}

}  // namespace

Bundle load_fragment(const AnySharedTile& from, const Value<i32>& staged_row, int row, int column,
                     int rows) {
  const Address address =
      matrix_row(from, staged_row, row, column, rows, 32 / from.element_bytes());
  return Bundle::line(load_matrix(address, rows / 4, from.storage.column_major));
}

Bundle load_right_fragments(const AnySharedTile& from, int row, int column, int rows) {
  const Address address = matrix_row(from, 0, row, column, rows, 32 / from.element_bytes(), true);
  return Bundle::line(load_matrix(address, rows / 4, from.storage.column_major));
}

Bundle copy_to_registers(const AnySharedTile& from) {
  Bundle tile = tile_shape(from.rows(), from.columns());
  const DType type = from.storage.type;
  if (moves_as_matrices(from, tile)) {
    const Value<i32> warp_row = current_team().warp * 16;
    for_each_block(tile, [&](int row, int column, int width, int /*position*/) {
      const Address address = matrix_row(from, warp_row, row, column, 16, width);
      const auto elements =
          reinterpret(load_matrix(address, width / 4, from.storage.column_major), type);
      tile.values.insert(tile.values.end(), elements.begin(), elements.end());
    });
    return tile;
  }
  const Value<i32> top = first_row(tile);
  const Value<i32> left = first_column(tile);
  const int run = run_length(from, tile);
  Bundle line;
  return tile.generate([&](int row, int column) {
    if (column % run == 0) {
      line = from.element(top, left, row_distance(tile, row), column_distance(column))
                 .load_bundle(type, run, run * size_of(type));
    }
    return line.values[column % run];
  });
}

void write_fragments(const AnySharedTile& to, const Bundle& from, const Value<i32>& warp_row) {
  Scope& s = Scope::current();
  if (moves_as_matrices(to, from) && s.target().has(Feature::stmatrix)) {
    for_each_block(from, [&](int row, int column, int width, int position) {
      const auto words =
          reinterpret(std::span{from.values}.subspan(position, width / 2), DType::u32);
      store_matrix(matrix_row(to, warp_row, row, column, 16, width), words,
                   to.storage.column_major);
    });
    return;
  }
  const Value<i32> top = warp_row + s.lane() / 4;
  const Value<i32> left = first_column(from);
  const int run = run_length(to, from);
  for (int row = 0; row < from.rows; ++row) {
    for (int column = 0; column < from.columns; column += run) {
      const Bundle line =
          Bundle{.columns = run}.generate([&](int, int i) { return from.at(row, column + i); });
      to.element(top, left, row_distance(from, row), column_distance(column))
          .store_bundle(line, run * to.element_bytes());
    }
  }
}

void write_shared(const AnySharedTile& to, const Bundle& from) {
  check_team(from);
  const Bundle shape = tile_shape(to.rows(), to.columns());
  write_fragments(to, from.broadcast_like(shape), current_team().warp * 16);
}

}  // namespace cubist::detail
