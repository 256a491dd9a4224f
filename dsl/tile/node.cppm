// What stands behind a register tile. One that could be made in any layout, such as a load, a
// constant or arithmetic on those, waits for its first use to name one. Its instructions are then
// recorded back at the place where it was written.
module;
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module cubist.tile:node;

import cubist.thread;
import :column_order;
import :digits;
import :register_layout;

namespace cubist::detail {

struct RoleState;

/// What one thread holds of a tile.
struct Registers {
  TileLayout layout;
  Bundle values;
};

/// The layout that a tile would take if its use left the choice open.
struct Preference {
  enum class Strength : u8 {
    none,
    hint,     ///< from an operand that is broadcast
    access,   ///< from the tensor that it is loaded from or stored to
    settled,  ///< it has been made in this layout, but can be made again in another
    fixed,
  };

  Strength strength = Strength::none;
  std::optional<TileLayout> layout;

  // For a blocked layout, where none is named.
  int vector = 0;
  bool column_major = false;
};

/// The stronger, or what suits both.
Preference merged(const Preference& a, const Preference& b);

struct TileShape {
  int rows = 1;
  int columns = 1;
  DType type = DType::f32;
};

struct Recipe {
  /// Gives this thread's registers. It makes no tiles, and calls none of the user's code.
  std::function<Bundle(const TileLayout&)> make;
  std::function<Preference()> prefer;  ///< empty for a tile that is cheap in any layout
  bool repeats = true;                 ///< false: a second layout is converted from the first
  int depth = 0;                       ///< of the recipes that it calls
};

class TileNode final : public AnyTile {
 public:
  TileNode(const TileShape& shape, Recipe recipe);
  explicit TileNode(Registers registers);

  [[nodiscard]] int rows() const { return shape_.rows; }
  [[nodiscard]] int columns() const { return shape_.columns; }
  [[nodiscard]] int warps() const { return warps_; }
  [[nodiscard]] int depth() const { return recipe_.depth; }
  [[nodiscard]] const TileShape& shape() const { return shape_; }
  [[nodiscard]] DType element_type() const override { return shape_.type; }

  [[nodiscard]] const ColumnOrder& order() const { return order_; }
  void set_order(const ColumnOrder& order) const { order_ = order; }

  [[nodiscard]] bool is_free() const { return recipe_.repeats && !recipe_.prefer; }
  [[nodiscard]] Preference preference() const;

  /// Makes the tile in `layout`, or converts it.
  [[nodiscard]] Bundle in(const TileLayout& layout) const;

  /// The layout for a use that has no wish of its own.
  [[nodiscard]] TileLayout choose_layout() const;

  /// Refuses a tile of a closed block, or of a team of another size.
  void check_use() const;

  [[nodiscard]] Bundle apply(Bundles operands, DType result, LineFunction function) const override;
  [[nodiscard]] Bundle fit(const Bundle& source) const override;
  [[nodiscard]] std::shared_ptr<AnyTileVariable> declare(std::string_view name,
                                                         int levels_up) const override;
  void set_name(std::string_view name) const override;

 private:
  void check_layout(const TileLayout& layout) const;

  TileShape shape_;
  int warps_;
  Mark mark_;
  RoleState* role_;
  Recipe recipe_;

  mutable std::vector<Registers> versions_;
  mutable std::string name_;
  mutable ColumnOrder order_;
  mutable Preference preference_;
  mutable int preference_epoch_ = -1;
};

using Node = std::shared_ptr<const TileNode>;

/// A single value counts as a tile of 1 x 1.
Node node_of(const Bundle& tile);

Bundle fixed_tile(const TileLayout& layout, Bundle values);
Bundle lazy_tile(const TileShape& shape, Recipe recipe);

/// This thread's registers of `tile`, which is broadcast to the layout's extents.
Bundle registers_in(const Bundle& tile, const TileLayout& layout);

/// In the layout that the tile chooses.
Registers registers_of(const Bundle& tile);

/// The extents that `tiles` broadcast to, with the first one's type.
TileShape common_shape(std::span<const Bundle> tiles);
Preference common_preference(std::span<const Bundle> tiles, const TileShape& shape);
TileLayout common_layout(std::span<const Bundle> tiles);

/// Coalesced, unless `wish` names a layout.
TileLayout layout_for(const TileShape& shape, const Preference& wish);

/// As `layout_for`, but a team that multiplies keeps to the fragment where that fits.
TileLayout default_layout(const TileShape& shape, const Preference& wish);

/// The warps of the current team. A block whose size is still open gets one that suits the tile.
int warps_for(int rows, int columns);

/// Records `body` at `mark`, as the team of `role`.
void record_at(const Mark& mark, RoleState* role, FunctionRef<void()> body);

/// The variable behind a `Var` of a tile. Its layout is that of its first use.
class TileVariable final : public AnyTileVariable,
                           public std::enable_shared_from_this<TileVariable> {
 public:
  TileVariable(const TileShape& shape, std::string_view name, int levels_up);

  Bundle read() override;
  void write(const Bundle& source) override;
  const AnyVariable& registers() override;

  /// Takes `wish`, unless it has a layout already. Gives the one that it has.
  const TileLayout& fix_layout(const TileLayout& wish);

 private:
  [[nodiscard]] Preference preference() const;

  TileShape shape_;
  std::string name_;
  int levels_up_;
  int warps_;
  Mark mark_;
  RoleState* role_;
  ColumnOrder order_;  ///< of the last tile written that has one
  std::optional<Bundle> initial_;
  std::optional<TileLayout> layout_;
  std::optional<AnyVariable> registers_;
};

inline TileVariable& tile_variable(const AnyVariable& variable) {
  return static_cast<TileVariable&>(*variable.tile());
}

}  // namespace cubist::detail
