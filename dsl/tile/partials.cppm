// What reductions and scans have in common: partial results, and their exchange among a team.
module;
#include <functional>
#include <optional>
#include <span>
#include <vector>

module cubist.tile:partials;

import cubist.ir;
import cubist.thread;
import :column_order;
import :digits;
import :node;
import :reduce;
import :register_layout;

namespace cubist::detail {

/// The combination of some elements, or of none, where a thread holds only padding.
struct Partial {
  Parts parts;
  Value<bool> is_present = true;
};

Parts choose_parts(const Bundle& condition, const Parts& if_true, Parts if_false);
Partial merge(const Partial& earlier, const Partial& later, Combine combine);
Partial only_if(const Value<bool>& condition, const Partial& partial);
Partial shuffled(ir::ShuffleMode mode, const Partial& partial, const Value<i32>& lane);

/// What is to be reduced or scanned, turned so that this happens along the rows.
struct Items {
  TileLayout layout;
  std::vector<Partial> registers;
  Over over;
  ColumnOrder order;
  bool are_tiles;  ///< or else one item from each thread

  /// With an `identity`, that stands in for padding, and so every register is present.
  static Items of(const Parts& parts, Over over, const std::optional<AnyValue>& identity);

  /// Whether a digit moves among the elements that are combined.
  [[nodiscard]] bool combines(const Digit& digit) const {
    return digit.column != 0 || (over == Over::team && digit.row != 0);
  }

  /// Objects like the items, from the registers of `result`, which is turned as `layout` is.
  [[nodiscard]] Parts results(const TileLayout& result, std::span<const Partial> values) const;
};

/// Partials on their way between the warps that differ in `members`, through shared memory. The
/// threads that differ only in `agreeing` have the same ones.
class WarpExchange {
 public:
  WarpExchange(const TileLayout& layout, const Digits& members, const Digits& agreeing,
               std::span<const Partial> own);

  [[nodiscard]] int members() const { return members_; }
  [[nodiscard]] const Value<i32>& own_member() const { return own_member_; }

  /// Whether a warp had better read one member in each lane, than all in every lane.
  [[nodiscard]] bool suits_lanes() const { return suits_lanes_; }

  [[nodiscard]] std::vector<Partial> read_all(int item) const;

  /// Lane `i` gets member `i`'s, and those past the last member get none.
  [[nodiscard]] Partial read_by_lanes(int item) const;

 private:
  [[nodiscard]] Address address(int item, int word) const;
  [[nodiscard]] Partial unpack(std::span<const AnyValue> words) const;

  Parts model_;
  bool has_flags_;
  int words_ = 0;
  int members_ = 1;
  int groups_ = 1;
  bool suits_lanes_ = false;
  Value<i32> own_member_ = 0;
  std::optional<Address> start_;  ///< of this thread's group
};

Parts apply_built_in(BuiltIn operation, const Parts& a, const Parts& b);
AnyValue identity_of(BuiltIn operation, DType type);

}  // namespace cubist::detail
