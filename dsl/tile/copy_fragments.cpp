// Between registers and shared memory.
module;
#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.tile;

import :activity;
import :column_order;
import :convert;
import :digits;
import :node;
import :product;
import :transfer;

namespace cubist::detail {
namespace {

bool moves_as_matrices(const AnySharedTile& tile, const TileLayout& layout,
                       const StagedPosition& corner) {
  return tile.element_bytes() == 2 && tile.is_whole_matrices() && corner.row.known() == 0 &&
         corner.column.known() == 0 && layout.rows == tile.rows() &&
         layout.columns == tile.columns() && layout.rows > 1 && layout.columns > 1 &&
         !is_padded(layout) && is_fragment(layout);
}

/// Visits each block of 16 rows and 16 columns (at the end, 8) that a warp holds of a fragment,
/// with its lane's address and its first register.
void for_each_block(const AnySharedTile& tile, const TileLayout& layout,
                    FunctionRef<void(const Address&, int, int)> visit) {
  const WarpGrid grid = grid_of(layout).value();
  const Value<i32> warp_row = grid.down == 1 ? Value<i32>{0} : grid.warp_down() * 16;
  const AnySharedTile own = tile.part_of_columns(grid.first_column(), grid.columns);
  int place = 0;
  for (int band = 0; band < grid.bands; ++band) {
    for (int column = 0; column < grid.columns; column += 16) {
      const int width = grid.columns - column >= 16 ? 16 : 8;
      visit(matrix_row(own, warp_row, grid.row_of(band), column, 16, width), width, place);
      place += width / 2;
    }
  }
}

/// A register tile's runs that lie in a shared tile, seen so that the contiguous axis comes last.
class SharedRuns {
 public:
  SharedRuns(const AnySharedTile& tile, const TileLayout& layout, const StagedPosition& corner)
      : tile_(tile.storage.column_major ? tile.transposed() : tile),
        layout_(tile.storage.column_major ? layout.transposed() : layout),
        corner_(tile.storage.column_major ? StagedPosition{corner.column, corner.row} : corner),
        placement_(layout_),
        length_(std::gcd(std::gcd(vector_length(layout_), layout_.columns), tile.run_length())) {
    while (!corner_.column.any().is_multiple_of(length_) ||
           (length_ > 1 && tile.storage.type == DType::boolean)) {
      length_ /= 2;
    }
  }

  [[nodiscard]] int length() const { return length_; }
  [[nodiscard]] int bytes() const { return length_ * tile_.element_bytes(); }
  [[nodiscard]] Value<bool> is_owner() const { return placement_.is_owner(); }

  /// A thread whose run lies outside the shared tile is given the tile's first.
  void for_each(FunctionRef<void(const Run&, const Address&, const Value<bool>&)> visit) const {
    const StagedPosition& origin = placement_.origin();
    for (const Run& run : runs_of(layout_, length_)) {
      const int first = run.registers.front();
      const Value<bool> inside =
          both(placement_.holds(first),
               placement_.lies_in(first, corner_, tile_.rows(), tile_.columns()));
      if (inside.known() == false) {
        continue;
      }
      if (inside.known() && corner_.row.known() == 0 && corner_.column.known() == 0) {
        visit(run, tile_.element(origin.row, origin.column, run.offset.row, run.offset.column),
              true);
      } else {
        const StagedPosition at = placement_.position(first);
        visit(run,
              tile_.element(select(inside, at.row - corner_.row, 0),
                            select(inside, at.column - corner_.column, 0)),
              inside);
      }
    }
  }

  [[nodiscard]] std::string describe(const char* accesses) const {
    if (bytes() == vector_bytes) {
      return concat("16-byte ", accesses);
    }
    return concat(bytes(), "-byte ", accesses, "; not wider, as ",
                  length_ == vector_length(layout_)
                      ? "that is what a thread holds along the shared tile's contiguous axis"
                      : "the tile's edges would cut a longer run");
  }

 private:
  AnySharedTile tile_;
  TileLayout layout_;
  StagedPosition corner_;
  Placement placement_;
  int length_;
};

Preference preference_of(const AnySharedTile& tile) {
  return {.strength = Preference::Strength::access,
          .vector = tile.run_length(),
          .column_major = tile.storage.column_major};
}

}  // namespace

Address matrix_row(const AnySharedTile& tile, const Value<i32>& staged_row, int row, int column,
                   int rows, int width, bool across_first) {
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

std::string read_shared(const AnySharedTile& from, Registers& to, const StagedPosition& corner) {
  if (Registers turned{to.layout.transposed()};
      moves_as_matrices(from.transposed(), turned.layout, corner)) {
    const std::string mechanism = read_shared(from.transposed(), turned);
    to.values = turned.values;
    return mechanism;
  }
  const DType type = from.storage.type;
  to.values = Bundle::of(AnyValue::constant(type, 0)).broadcast_to(to.layout.registers());
  std::vector<AnyValue>& values = to.values.values;
  if (moves_as_matrices(from, to.layout, corner)) {
    for_each_block(from, to.layout, [&](const Address& address, int width, int place) {
      std::ranges::copy(
          reinterpret(load_matrix(address, width / 4, from.storage.column_major), type),
          values.begin() + place);
    });
    return "ldmatrix";
  }
  const SharedRuns runs{from, to.layout, corner};
  runs.for_each([&](const Run& run, const Address& address, const Value<bool>& /*inside*/) {
    const Bundle line = address.load_bundle(type, runs.length(), runs.bytes());
    for (int i = 0; i < runs.length(); ++i) {
      values[run.registers[i]] = line.values[i];
    }
  });
  return runs.describe("loads");
}

std::string write_shared(const AnySharedTile& to, const Registers& from,
                         const StagedPosition& corner) {
  Scope& s = Scope::current();
  if (moves_as_matrices(to.transposed(), from.layout.transposed(), corner)) {
    return write_shared(to.transposed(), Registers{from.layout.transposed(), from.values});
  }
  if (moves_as_matrices(to, from.layout, corner) && s.target().has(Feature::stmatrix)) {
    for_each_block(to, from.layout, [&](const Address& address, int width, int place) {
      const auto words =
          reinterpret(std::span{from.values.values}.subspan(place, width / 2), DType::u32);
      store_matrix(address, words, to.storage.column_major);
    });
    return "stmatrix";
  }
  const SharedRuns runs{to, from.layout, corner};
  s.if_(runs.is_owner(), [&] {
    runs.for_each([&](const Run& run, const Address& address, const Value<bool>& inside) {
      const Bundle line =
          Bundle::generate(runs.length(), [&](int i) { return from.values.at(run.registers[i]); });
      s.if_(inside, [&] { address.store_bundle(line, runs.bytes()); });
    });
  });
  return runs.describe("stores");
}

Bundle copy_to_registers(const AnySharedTile& from) {
  promise_whole_team();
  ++activity().shared_reads;  // its instructions may be recorded after a slot's release
  const auto load = [from](const TileLayout& layout) {
    Registers tile{.layout = layout};
    remark("copy from shared memory to registers: " + read_shared(from, tile));
    return tile.values;
  };
  Preference wish = preference_of(from);
  if (const TileLayout fragment = fragment_in_team(from.rows(), from.columns());
      moves_as_matrices(from, fragment, {})) {
    wish.layout = fragment;
  }
  return lazy_tile({from.rows(), from.columns(), from.storage.type},
                   {.make = load, .prefer = [wish] { return wish; }});
}

void write_shared(const AnySharedTile& to, const Bundle& from) {
  promise_whole_team();
  check_plain_columns(from, "copy()");
  const TileShape shape{to.rows(), to.columns(), to.storage.type};
  const TileLayout layout =
      layout_for(shape, merged(common_preference({&from, 1}, shape), preference_of(to)));
  remark("copy from registers to shared memory: " +
         write_shared(to, Registers{layout, registers_in(from, layout)}));
}

}  // namespace cubist::detail
