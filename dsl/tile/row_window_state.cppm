// Which elements of a `RowWindow` this thread holds.
module;
#include <memory>
#include <vector>

module cubist.tile:row_window_state;

import cubist.thread;
import :register_layout;
import :row_window;

namespace cubist::detail {

/// A vector, or a single element. Columns count from the window's first.
struct Segment {
  int row;  ///< among the thread's
  Value<i32> origin;
  int further;  ///< a constant distance from `origin`, which the address then has too
  int count;

  [[nodiscard]] Value<i32> column(int element = 0) const { return origin + (further + element); }
};

struct WindowRow {
  std::vector<Index> indices;  ///< on all axes but the last
  Value<bool> held;            ///< false for the layout's padding
};

struct WindowState {
  AnyTensor lead;
  Index column;
  int vector;
  bool column_major;
  bool is_aligned;       ///< whether vectors start at columns that are multiples of their length
  bool may_cut_vectors;  ///< whether one can lie partly outside
  bool is_in_order = false;
  bool moves_rows = false;

  /// The tensor's columns, as far as they are near the window; and those that the window holds.
  Value<i32> row_begin;
  Value<i32> row_end;
  Value<i32> begin;
  Value<i32> end;

  TileLayout layout;
  TileLayout slice_layout;
  std::vector<WindowRow> rows;
  std::vector<Segment> segments;  ///< in the order of the registers

  /// Whether it holds `count` of a segment's elements, from that one.
  [[nodiscard]] Value<bool> has(const Segment& segment, int element, int count = 1) const;
};

/// A tile of the window, from this thread's registers.
Bundle window_tile(const std::shared_ptr<const WindowState>& window, Bundle values);

/// Column 0, in 64 bits if `column` has them: a dynamic length may then pass 2^31.
Index zero_like(const Index& column);

}  // namespace cubist::detail
