module;
#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.tile;

import :activity;
import :column_order;
import :convert;
import :digits;
import :node;
import :state;

namespace cubist::detail {
namespace {

using Strength = Preference::Strength;

/// A longer chain of recipes is made at once, which bounds the recursion.
constexpr int deepest_recipe = 200;

/// The layout that a broadcast operand, of one row or one column, implies for the whole tile.
Preference hint_from(const TileNode& operand, const TileShape& shape) {
  const Preference own = operand.preference();
  if (own.strength == Strength::none || (operand.rows() == 1 && operand.columns() == 1)) {
    return {};
  }
  const Preference plain{.strength = Strength::hint,
                         .vector = operand.rows() == 1 ? own.vector : 0};
  if (!own.layout) {
    return plain;
  }
  const TileLayout& layout = *own.layout;
  const int vector = vector_bytes / size_of(shape.type);
  TileLayout whole = operand.columns() == 1
                         ? widened(layout, shape.columns, vector)
                         : widened(layout.transposed(), shape.rows, 1).transposed();
  if (layout == TileLayout::fragment(layout.rows, layout.columns, layout.warps())) {
    whole = TileLayout::fragment(shape.rows, shape.columns, layout.warps());
  }
  const bool is_wasteful = whole.registers() > 2 * layout_for(shape, plain).registers();
  return is_wasteful ? plain : Preference{.strength = Strength::hint, .layout = whole};
}

Bundle apply_in(const TileLayout& layout, std::span<const Bundle> operands,
                const LineFunction& function) {
  std::vector<Bundle> lines;
  std::vector<const Bundle*> pointers;
  lines.reserve(operands.size());
  for (const Bundle& operand : operands) {
    pointers.push_back(&lines.emplace_back(operand.tile ? registers_in(operand, layout) : operand));
  }
  return function(pointers).broadcast_to(layout.registers());
}

Bundle apply_over(const TileShape& shape, const std::vector<Bundle>& operands,
                  const LineFunction& function) {
  int depth = 0;
  for (const Bundle& operand : operands) {
    if (operand.tile) {
      node_of(operand)->check_use();
      depth = std::max(depth, node_of(operand)->depth() + 1);
    }
  }
  const ColumnOrder order = common_order(operands);
  const Preference wish = common_preference(operands, shape);
  if (wish.strength == Strength::fixed || depth > deepest_recipe) {
    const TileLayout layout = default_layout(shape, wish);
    return with_order(fixed_tile(layout, apply_in(layout, operands, function)), order);
  }
  Recipe recipe{
      .make = [operands,
               function](const TileLayout& layout) { return apply_in(layout, operands, function); },
      .depth = depth};
  if (std::ranges::any_of(operands, [](const Bundle& operand) {
        return operand.tile && !node_of(operand)->is_free();
      })) {
    recipe.prefer = [operands, shape] { return common_preference(operands, shape); };
  }
  return with_order(lazy_tile(shape, std::move(recipe)), order);
}

}  // namespace

Preference merged(const Preference& a, const Preference& b) {
  if (a.strength != b.strength) {
    return a.strength > b.strength ? a : b;
  }
  if (a.layout || b.layout) {
    // Products want the fragment again, so the other side is the one to convert.
    const bool takes_b =
        !a.layout || (b.layout && *a.layout != *b.layout && is_fragment(*b.layout));
    return takes_b ? b : a;
  }
  if (a.vector == 0 || b.vector == 0 || a.column_major != b.column_major) {
    return a.vector >= b.vector ? a : b;
  }
  // More than two accesses for each vector would leave gaps between a warp's addresses.
  const auto [shorter, longer] = std::minmax(a.vector, b.vector);
  return {.strength = a.strength,
          .vector = std::min(longer, 2 * shorter),
          .column_major = a.column_major};
}

TileNode::TileNode(const TileShape& shape, Recipe recipe)
    : shape_(shape),
      warps_(warps_for(shape.rows, shape.columns)),
      mark_(Mark::here()),
      role_(&current_role()),
      recipe_(std::move(recipe)) {
  check_extents(shape.rows, shape.columns, warps_);
}

TileNode::TileNode(Registers registers)
    : TileNode({registers.layout.rows, registers.layout.columns, registers.values.type()},
               {.repeats = false}) {
  check_layout(registers.layout);
  versions_.push_back(std::move(registers));
}

Preference TileNode::preference() const {
  if (is_free()) {
    return {};
  }
  if (!versions_.empty()) {
    return {.strength = recipe_.repeats ? Strength::settled : Strength::fixed,
            .layout = versions_.front().layout};
  }
  if (const int epoch = kernel_tile_state().layouts_chosen; preference_epoch_ != epoch) {
    preference_ = recipe_.prefer();
    preference_epoch_ = epoch;
  }
  return preference_;
}

Bundle TileNode::in(const TileLayout& layout) const {
  check_use();
  const auto found = std::ranges::find(versions_, layout, &Registers::layout);
  if (found != versions_.end()) {
    return found->values;
  }
  check_layout(layout);
  Bundle values;
  record_at(mark_, role_, [&] {
    values = versions_.empty() || recipe_.repeats ? recipe_.make(layout)
                                                  : convert_layout(versions_.front(), layout);
  });
  if (!name_.empty()) {
    detail::set_name(values, name_);
  }
  ++kernel_tile_state().layouts_chosen;
  versions_.push_back({.layout = layout, .values = values});
  return values;
}

void TileNode::check_layout(const TileLayout& layout) const {
  if (layout.warps() != warps_) {
    refuse("this layout is for ", layout.warps(), " warps, but the team here has ", warps_);
  }
  if (layout.registers() > most_registers_of_a_tile) {
    refuse("a register tile of ", rows(), " x ", columns(), " in ", describe(layout),
           " would give each thread more than ", most_registers_of_a_tile,
           " elements; use a smaller tile or more warps");
  }
}

TileLayout TileNode::choose_layout() const {
  check_use();
  return default_layout(shape_, preference());
}

void TileNode::check_use() const {
  mark_.check_is_open();
  if (const int warps = warps_for(1, 1); warps_ != warps) {
    refuse("this tile is spread over ", warps_, " warps, but the team here has ", warps,
           "; pass it through shared memory");
  }
}

Bundle TileNode::apply(Bundles operands, DType result, LineFunction function) const {
  std::vector<Bundle> kept;
  for (const Bundle* operand : operands) {
    kept.push_back(without_promotion(*operand));
  }
  TileShape shape = common_shape(kept);
  shape.type = result;
  return apply_over(shape, kept, function);
}

Bundle TileNode::fit(const Bundle& source) const {
  const TileShape from = common_shape({&source, 1});
  if (source.tile && from.rows == rows() && from.columns == columns()) {
    return without_promotion(source);
  }
  if ((from.rows != 1 && from.rows != rows()) || (from.columns != 1 && from.columns != columns())) {
    refuse("a tile of ", from.rows, " x ", from.columns, " does not fit one of ", rows(), " x ",
           columns());
  }
  return apply_over({rows(), columns(), from.type}, {without_promotion(source)},
                    [](Bundles lines) { return *lines[0]; });
}

std::shared_ptr<AnyTileVariable> TileNode::declare(std::string_view name, int levels_up) const {
  return std::make_shared<TileVariable>(shape_, name, levels_up);
}

void TileNode::set_name(std::string_view name) const {
  name_ = name;
  for (const Registers& version : versions_) {
    detail::set_name(version.values, name);
  }
}

Node node_of(const Bundle& tile) {
  return std::static_pointer_cast<const TileNode>(tile.tile ? tile.tile
                                                            : filled_tile(1, 1, tile).tile);
}

Bundle fixed_tile(const TileLayout& layout, Bundle values) {
  return {.tile = std::make_shared<TileNode>(Registers{layout, std::move(values)})};
}

Bundle lazy_tile(const TileShape& shape, Recipe recipe) {
  return {.tile = std::make_shared<TileNode>(shape, std::move(recipe))};
}

Bundle registers_in(const Bundle& tile, const TileLayout& layout) {
  if (!tile.tile) {
    return tile.broadcast_to(layout.registers());
  }
  const Node node = node_of(tile);
  const int rows = node->rows();
  const int columns = node->columns();
  if (rows == layout.rows && columns == layout.columns) {
    return node->in(layout);
  }
  if ((rows != 1 && rows != layout.rows) || (columns != 1 && columns != layout.columns)) {
    refuse("a tile of ", rows, " x ", columns, " does not fit one of ", layout.rows, " x ",
           layout.columns);
  }
  const Bundle values = node->in(resized(layout, rows, columns));
  const std::vector<int> sources = broadcast_registers(layout, rows, columns);
  return Bundle::generate(layout.registers(), [&](int place) { return values.at(sources[place]); });
}

Registers registers_of(const Bundle& tile) {
  const Node node = node_of(tile);
  const TileLayout layout = node->choose_layout();
  return {.layout = layout, .values = node->in(layout)};
}

TileShape common_shape(std::span<const Bundle> tiles) {
  const auto agree = [](int a, int b) { return a == b || a == 1 || b == 1; };
  TileShape shape{.type = tiles.front().type()};
  for (const Bundle& tile : tiles) {
    const int rows = tile_rows(tile);
    const int columns = tile_columns(tile);
    if (!agree(shape.rows, rows) || !agree(shape.columns, columns)) {
      refuse("tiles of ", shape.rows, " x ", shape.columns, " and ", rows, " x ", columns,
             " do not match; only an axis of length 1 is broadcast");
    }
    shape.rows = std::max(shape.rows, rows);
    shape.columns = std::max(shape.columns, columns);
  }
  return shape;
}

Preference common_preference(std::span<const Bundle> tiles, const TileShape& shape) {
  const auto is_whole = [&](const Bundle& tile) {
    return tile_rows(tile) == shape.rows && tile_columns(tile) == shape.columns;
  };
  Preference wish;
  for (const Bundle& tile : tiles) {
    if (tile.tile && is_whole(tile)) {
      wish = merged(wish, node_of(tile)->preference());
    }
  }
  for (const Bundle& tile : tiles) {
    if (tile.tile && !is_whole(tile) && wish.strength <= Strength::hint) {
      wish = merged(wish, hint_from(*node_of(tile), shape));
    }
  }
  return wish;
}

TileLayout common_layout(std::span<const Bundle> tiles) {
  const TileShape shape = common_shape(tiles);
  for (const Bundle& tile : tiles) {
    node_of(tile)->check_use();
  }
  return default_layout(shape, common_preference(tiles, shape));
}

TileLayout layout_for(const TileShape& shape, const Preference& wish) {
  if (wish.layout) {
    return *wish.layout;
  }
  const int warps = warps_for(shape.rows, shape.columns);
  const int vector =
      wish.vector != 0 ? wish.vector : vector_bytes / std::max(size_of(shape.type), 2);
  return wish.column_major
             ? TileLayout::blocked(shape.columns, shape.rows, warps, vector).transposed()
             : TileLayout::blocked(shape.rows, shape.columns, warps, vector);
}

TileLayout default_layout(const TileShape& shape, const Preference& wish) {
  constexpr int widest_product = 256;
  const int warps = warps_for(shape.rows, shape.columns);
  // A matrix for which no access prefers a layout, or that a role holds, is most likely an operand.
  const RoleState& role = current_role();
  const bool is_matrix = shape.rows > 1 && shape.columns > 1;
  const bool may_multiply =
      role.multiplies || (is_matrix && (wish.strength == Strength::none || role.team));
  if (!wish.layout && may_multiply && shape.columns <= widest_product &&
      fits_fragment(shape.rows, shape.columns, warps)) {
    return TileLayout::fragment(shape.rows, shape.columns, warps);
  }
  return layout_for(shape, wish);
}

int warps_for(int rows, int columns) {
  if (!block_size_is_set()) {
    // A product's rows, at 16 to a warp, fill a block only with more elements for each thread.
    const i64 elements_per_thread = rows >= 64 ? 64 : 32;
    const i64 threads = std::clamp<i64>(ceil_div(i64{rows} * columns, elements_per_thread),
                                        warpgroup_size, Target::max_block_size);
    Scope::current().set_block_size(static_cast<int>(std::bit_ceil(static_cast<u64>(threads))));
    // Few large blocks fit on an SM, so one more matters more than loads that start early.
    if (threads > warpgroup_size) {
      seek_occupancy();
    }
  }
  const std::optional<Team>& team = current_role().team;
  const int threads = team ? team->size() : Scope::current().block_size();
  if (threads % warp_size != 0) {
    refuse("tiles need whole warps, but the block has ", threads, " threads");
  }
  return threads / warp_size;
}

void record_at(const Mark& mark, RoleState* role, FunctionRef<void()> body) {
  const CallSite site{Here{}};
  TileState& state = kernel_tile_state();
  RoleState* const outer = std::exchange(state.current, role);
  // A load of shared memory was counted where it was written, not where it is first used.
  const int shared_reads = activity().shared_reads;
  mark.record(body);
  activity().shared_reads = shared_reads;
  state.current = outer;
}

}  // namespace cubist::detail
