// A register layout as the digits of a thread's number and of a register's, from which every tile
// operation derives its indices.
module;
#include <optional>
#include <vector>

module cubist.tile:digits;

import cubist.thread;
import :register_layout;

namespace cubist::detail {

constexpr int vector_bytes = 16;
constexpr int most_registers_of_a_tile = 1024;

template <class I>
struct PositionOf {
  I row = 0;
  I column = 0;
};

using Position = PositionOf<int>;
using StagedPosition = PositionOf<Value<i32>>;

/// `number / step % extent`. Each unit of it moves by `row` rows or by `column` columns.
struct Digit {
  int extent = 1;
  int row = 0;
  int column = 0;
  int step = 1;

  [[nodiscard]] bool replicates() const { return row == 0 && column == 0; }
  [[nodiscard]] bool is_of_lanes() const { return step < warp_size; }
  [[nodiscard]] int of(int number) const { return number / step % extent; }

  /// Its value in whoever holds this position.
  template <class I>
  [[nodiscard]] I at(const PositionOf<I>& position) const {
    return (row != 0 ? position.row / row : position.column / column) % extent;
  }
};

using Digits = std::vector<Digit>;

/// Fastest first. A thread's digit belongs to its lane or to its warp, never to both.
Digits thread_digits(const TileLayout& layout);
Digits register_digits(const TileLayout& layout);

void check_extents(int rows, int columns, int warps);

/// From digits, whose steps follow from their order. An axis of length 1 gets none.
TileLayout make_layout(int rows, int columns, const Digits& threads, const Digits& registers);

/// A register's element lies at its thread's origin plus its own offset.
std::vector<Position> thread_origins(const TileLayout& layout);
std::vector<Position> register_offsets(const TileLayout& layout);

bool is_replicated(const TileLayout& layout);
bool is_padded(const TileLayout& layout);
bool is_fragment(const TileLayout& layout);

/// Whether the fragment of these extents has no padding.
bool fits_fragment(int rows, int columns, int warps);

/// The same threads over other extents. With 1 for an axis, it is the layout of a reduction.
TileLayout resized(const TileLayout& layout, int rows, int columns);

/// For each register of `layout`, the one of `resized(layout, rows, columns)` that is broadcast to
/// it. Each extent is the layout's own, or 1.
std::vector<int> broadcast_registers(const TileLayout& layout, int rows, int columns);

/// A layout of one column, with the threads that held the same rows spread over `columns`.
TileLayout widened(const TileLayout& layout, int columns, int vector);

/// A blocked layout's vectors, with as many threads along the rows as fit and neighbouring rows in
/// each. Work down the columns then stays mostly within a thread.
TileLayout stacked(const TileLayout& blocked);

/// The same elements in each thread, in row-major order, which joins neighbours into vectors.
TileLayout with_sorted_registers(const TileLayout& layout);

/// The layout in which a reshaped tile's elements stay where they are, if there is one.
std::optional<TileLayout> reshaped(const TileLayout& layout, int rows, int columns);

/// How many neighbours in a row one thread holds, and how many its warp does.
int vector_length(const TileLayout& layout);
int warp_length(const TileLayout& layout);

/// Registers that hold neighbours in a row.
struct Run {
  Position offset;
  std::vector<int> registers;
};

/// In row-major order, without those that are padding in every thread. `length` divides
/// `vector_length` and the tile's columns.
std::vector<Run> runs_of(const TileLayout& layout, int length);

/// A digit of this thread's number in its team.
Value<i32> own_digit(const Digit& digit);

/// Where this thread's registers lie in a tile.
class Placement {
 public:
  explicit Placement(const TileLayout& layout);

  [[nodiscard]] const StagedPosition& origin() const { return origin_; }
  [[nodiscard]] const Position& offset(int place) const { return offsets_[place]; }
  [[nodiscard]] StagedPosition position(int place) const;

  /// False for padding. These give constants where all threads agree.
  [[nodiscard]] Value<bool> holds(int place) const;
  [[nodiscard]] Value<bool> holds_column(int place) const;
  [[nodiscard]] Value<bool> lies_in(int place, const StagedPosition& corner, int rows,
                                    int columns) const;

  /// True in one of the threads that hold the same elements.
  [[nodiscard]] Value<bool> is_owner() const;

 private:
  TileLayout layout_;
  StagedPosition origin_;
  Position last_origin_;
  std::vector<Position> offsets_;
};

/// `a & b`, which is a constant wherever one of them settles it.
Value<bool> both(const Value<bool>& a, const Value<bool>& b);

}  // namespace cubist::detail
