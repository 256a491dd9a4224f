// Whether a tile's columns are a tensor's, one after another. Those of a `RowWindow` are not, and
// their order depends on the tensor's alignment, so whatever counts on positions refuses them.
module;
#include <functional>
#include <span>

module cubist.tile:column_order;

import cubist.thread;

namespace cubist::detail {

struct ColumnOrder {
  enum class Kind : u8 {
    any,      ///< such as a constant, which suits every other
    plain,    ///< from a load or an index
    shifted,  ///< a window's, in order, with padding at both ends
    permuted,
  };

  Kind kind = Kind::any;
  std::function<Bundle()> numbers;  ///< of a window: each element's column, or -1 for padding

  [[nodiscard]] bool is_of_window() const { return kind >= Kind::shifted; }
};

/// `tile`, which has just been made, with that order.
Bundle with_order(Bundle tile, const ColumnOrder& order);

/// Refuses a window's tiles beside plain ones.
ColumnOrder common_order(std::span<const Bundle> tiles);

/// Refuses a window's tile. `operation` is what cannot take it.
void check_plain_columns(const Bundle& tile, const char* operation);

}  // namespace cubist::detail
