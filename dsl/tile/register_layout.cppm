// Which thread of a team holds which element of a register tile, and in which register.
module;
#include <string>

export module cubist.tile:register_layout;

import cubist.thread;
import :layout;

export namespace cubist {

/// Two layouts take (thread, register) to a row and to a column. Threads that differ only in modes
/// of stride 0 hold the same elements. A position past the tile's extents is padding, which nothing
/// reads or writes.
struct TileLayout {
  int rows = 1;
  int columns = 1;
  Layout row_of;
  Layout column_of;

  /// An MMA's accumulator: each warp holds 16 rows at a time, of all the columns, or of its share
  /// of them if `warps_across` warps lie side by side.
  static TileLayout fragment(int rows, int columns, int warps, int warps_across = 1);

  /// Each thread holds `vector` neighbours in a row, and `threads_across` neighbouring threads lie
  /// along the row. 0 picks the number that leaves the least padding.
  static TileLayout blocked(int rows, int columns, int warps, int vector, int threads_across = 0);

  [[nodiscard]] TileLayout transposed() const { return {columns, rows, column_of, row_of}; }
  [[nodiscard]] int warps() const { return row_of.rows.extent() / warp_size; }
  [[nodiscard]] int registers() const { return row_of.columns.extent(); }

  friend bool operator==(const TileLayout&, const TileLayout&) = default;
};

/// Such as "an MMA fragment" or "vectors of 8 along rows, 16 threads to a row".
std::string describe(const TileLayout& layout);

}  // namespace cubist
