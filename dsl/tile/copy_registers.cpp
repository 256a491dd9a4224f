// Between registers and a tensor.
module;
#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import :state;
import :transfer;

namespace cubist::detail {
namespace {

constexpr int staging_row_bytes = 128;
constexpr int staging_buffers = 2;
constexpr int staging_buffer_bytes = 16 * staging_row_bytes;

/// Whether a pair of neighbouring columns is one aligned access, and never half out of range.
bool moves_in_pairs(const Window& window, const Bundle& shape) {
  const Axis& columns = window.tensor().axis(-1);
  return shape.columns > 1 && window.tensor().type != DType::boolean &&
         window.has_aligned_runs(2) && columns.extent.is_multiple_of(2) && !columns.origin;
}

/// Visits a thread's pairs with their addresses, which are constant distances from one for each
/// row, and with whether they are in range.
void for_each_pair(const Window& window, const Bundle& shape,
                   FunctionRef<void(int, int, const Address&, const Value<bool>&)> visit) {
  const AnyTensor& tensor = window.tensor();
  const Value<i32> top = first_row(shape);
  const Value<i32> left = first_column(shape);
  for (int row = 0; row < shape.rows; ++row) {
    const std::vector<Index> start = window.indices(top + row_distance(shape, row), left);
    const Address address = tensor.unchecked().address(start);
    for (int column = 0; column < shape.columns; column += 2) {
      std::vector<Index> at = start;
      at.back() = add(at.back(), column_distance(column));
      visit(row, column, address.plus_bytes(column_distance(column) * size_of(tensor.type)),
            tensor.contains(at));
    }
  }
}

Bundle load_pairs(const Window& from, const Bundle& shape) {
  const DType type = from.tensor().type;
  // Narrow pairs wait as one word, so that no load has to be unpacked before the next one starts.
  const DType word = size_of(type) > 2 ? type : (size_of(type) == 2 ? DType::u32 : DType::u16);
  const Bundle zeros =
      Bundle::line(std::vector(2 * size_of(type) / size_of(word), AnyValue::constant(word, 0)));
  std::vector<AnyVariable> pairs;
  for_each_pair(
      from, shape,
      [&](int /*row*/, int /*column*/, const Address& address, const Value<bool>& inside) {
        const AnyVariable& pair = pairs.emplace_back(zeros, from.tensor().name);
        pair.write(zeros);
        Scope::current().if_(inside, [&] {
          pair.write(address.load_bundle(word, zeros.columns, 2 * size_of(type)));
        });
      });
  std::vector<AnyValue> pair;
  return shape.generate([&](int row, int column) {
    if (column % 2 == 0) {
      pair = reinterpret(pairs[(row * shape.columns + column) / 2].read().values, type);
    }
    return pair[column % 2];
  });
}

void store_directly(const Window& to, const Bundle& tile) {
  Scope& s = Scope::current();
  if (moves_in_pairs(to, tile)) {
    for_each_pair(
        to, tile, [&](int row, int column, const Address& address, const Value<bool>& inside) {
          const Bundle pair = Bundle::line({tile.at(row, column), tile.at(row, column + 1)});
          s.if_(inside, [&] { address.store_bundle(pair, 2 * size_of(tile.type())); });
        });
    return;
  }
  const Bundle rows = row_indices(tile);
  const Bundle columns = column_indices(tile);
  for (int row = 0; row < tile.rows; ++row) {
    for (int column = 0; column < tile.columns; ++column) {
      to.tensor().store_if(to.indices(Index{rows.at(row, column)}, Index{columns.at(row, column)}),
                           Bundle::of(tile.at(row, column)));
    }
  }
}

/// Several threads hold each element of a single row or column, and one of them stores it.
Value<bool> owns_elements(const Bundle& tile) {
  const Value<i32> thread = current_team().thread;
  const Value<bool> owns_rows = tile.rows == 1 ? thread < 4 : Value<bool>{true};
  return tile.columns == 1 ? owns_rows & (thread % 4 == 0) : owns_rows;
}

/// This warp's first staging buffer.
Address staging_of_warp() {
  RoleState& role = current_role();
  const Team team = current_team();
  constexpr int warp_bytes = staging_buffers * staging_buffer_bytes;
  if (!role.staging) {
    const auto buffer =
        Scope::current().aligned_shared<u8>("staging", 1024, team.count * team.warps * warp_bytes);
    role.staging = Staging{.start = std::get<Address>(buffer.any().storage)};
    at_exit([] { bulk_wait_for_reads(); });
  }
  const Value<i32> first_warp = team.index * team.warps;
  return role.staging->start.plus_bytes((first_warp + team.warp) * warp_bytes);
}

/// Each warp sends its own rows through two small buffers in turn, so that no warp waits for
/// another and the last stores overlap whatever comes next.
void store_by_tma(AnyTensorTile to, const Bundle& tile) {
  Scope& s = Scope::current();
  const DType type = tile.type();
  const int width = std::gcd(tile_columns(tile), staging_row_bytes / size_of(type));
  const TileFormat format{.type = type, .rows = 16, .columns = width};
  const Address staging = staging_of_warp();
  const Value<i32> warp_row = current_team().warp * 16;
  const std::vector<Index> corner = to.corner;

  // Within one staged block it is known which buffer went last, so the turns carry on.
  Staging& turns = *current_role().staging;
  if (std::exchange(turns.block, current_block()) != current_block()) {
    turns.pieces = 0;
  }
  int& piece = turns.pieces;
  for (int row = 0; row < tile_rows(tile); row += 16 * tile.warps) {
    for (int column = 0; column < tile_columns(tile); column += width, ++piece) {
      const AnySharedTile buffer{
          .start = staging.plus_bytes(piece % staging_buffers * staging_buffer_bytes),
          .storage = format,
          .outer = 16,
          .inner = width};
      const Bundle part = slice_columns(slice_rows(tile, row, 16 * tile.warps), column, width);
      if (piece == 0 || piece >= staging_buffers) {
        bulk_wait_for_reads(piece == 0 ? 0 : staging_buffers - 1);
        s.sync_warp();
      }
      write_fragments(buffer, part, 0);
      proxy_fence();
      s.sync_warp();
      s.if_(elect(), [&] {
        AnyTensorTile box = to;
        box.corner[corner.size() - 2] = add(corner[corner.size() - 2], warp_row + row);
        box.corner.back() = add(corner.back(), column);
        start_tma_store({box, false}, buffer);
        bulk_commit();
      });
    }
  }
}

}  // namespace

Bundle copy_to_registers(const AnyTensorTile& from, int rows, int columns) {
  const Bundle shape = tile_shape(rows, columns);
  const Window window{from, false};
  window.check_does_not_round();
  if (moves_in_pairs(window, shape)) {
    return load_pairs(window, shape);
  }
  const Bundle row_index = row_indices(shape);
  const Bundle column_index = column_indices(shape);
  const Bundle zero = Bundle::of(AnyValue::constant(from.tensor.type, 0));
  return shape.generate([&](int row, int column) {
    const auto at =
        window.indices(Index{row_index.at(row, column)}, Index{column_index.at(row, column)});
    return from.tensor.load_or(at, zero).values.front();
  });
}

void copy_to_tensor(const AnyTensorTile& to, const Bundle& from) {
  if (!to.tensor.writable) {
    refuse(to.tensor.name, " is read-only; declare it Out or InOut");
  }
  const Window window{to, false};
  window.check_does_not_round();
  check_team(from);
  const bool is_matrix = from.rows > 1 && tile_columns(from) * size_of(from.type()) % 16 == 0;
  if (is_matrix && window.path(true) == Path::tma) {
    store_by_tma(to, from);
  } else {
    Scope::current().if_(owns_elements(from), [&] { store_directly(window, from); });
  }
}

}  // namespace cubist::detail
