// Checks a product, and picks a fragment layout for its accumulator.
module;
#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :column_order;
import :convert;
import :digits;
import :node;
import :product;
import :state;

namespace cubist::detail {
namespace {

bool can_multiply(DType a, DType b) {
  const auto both_among = [&](DType first, DType second) {
    return (a == first || a == second) && (b == first || b == second);
  };
  return both_among(DType::e4m3, DType::e5m2) || both_among(DType::i8, DType::u8) ||
         (a == b && (both_among(DType::f16, DType::bf16) || both_among(DType::f32, DType::tf32)));
}

void check_factors(const Factor& a, const Factor& b) {
  for (const Factor* factor : {&a, &b}) {
    if (const auto* tile = std::get_if<Bundle>(factor)) {
      check_plain_columns(*tile, "a product");
    }
  }
  if (columns_of(a) != rows_of(b)) {
    refuse("a tile of ", rows_of(a), " x ", columns_of(a), " cannot be multiplied by one of ",
           rows_of(b), " x ", columns_of(b),
           "; B is K x N, so one that is stored N x K needs transposed()");
  }
  if (!can_multiply(type_of(a), type_of(b))) {
    refuse("a product does not take ", name_of(type_of(a)), " by ", name_of(type_of(b)),
           "; cast<T>() both to one of f16, bf16, tf32, f32, e4m3, e5m2, i8 and u8");
  }
}

void multiply(const AnyVariable& sum, const WarpGrid& grid, const Factor& a, const Factor& b,
              const MmaOptions& options, bool waits) {
  const Product product = prepare_product(grid, a, b, options.tf32);
  const std::string split =
      grid.across > 1 ? concat(", with ", grid.across, " warps side by side") : std::string{};
  remark(concat("product of ", rows_of(a), " x ", columns_of(a), " by ", rows_of(b), " x ",
                columns_of(b), " ", name_of(product.types.b), split, ": ", product.description));
  if (product.instruction == Instruction::wgmma) {
    multiply_by_wgmma(product, sum, options.accumulate);
    if (waits || product.uses_scratch) {
      wgmma_wait();
    }
    return;
  }
  // It commits no group, so a later mma_wait(n) would count one too few.
  if (team_has_wgmma()) {
    wgmma_wait();
  }
  const auto by = product.instruction == Instruction::fma ? multiply_by_fma : multiply_by_mma_sync;
  by(product, sum, options.accumulate);
}

/// `c + a * b` in registers of its own, where a null `c` is zero.
Bundle multiply_apart(const Factor& a, const Factor& b, const Bundle* c, MmaOptions options) {
  const int rows = rows_of(a);
  const int columns = columns_of(b);
  const int warps = warps_for(rows, columns);
  current_role().multiplies = true;

  // A fragment of one row or column is that of a reduction, so such a product gets a second one.
  TileLayout layout = product_layout(std::max(rows, 2), std::max(columns, 2), warps);
  const Preference own = c != nullptr ? common_preference({c, 1}, {rows, columns}) : Preference{};
  if (own.strength == Preference::Strength::fixed && own.layout && grid_of(*own.layout)) {
    layout = *own.layout;
  }
  const DType type = is_float(type_of(a)) ? DType::f32 : DType::i32;
  const Bundle initial =
      registers_in(c != nullptr ? *c : Bundle::of(AnyValue::constant(type, 0)), layout);
  const AnyVariable sum{initial, "product"};
  sum.write(initial);
  multiply(sum, grid_of(layout).value(), a, b, options, true);
  if (rows > 1 && columns > 1) {
    return fixed_tile(layout, sum.read());
  }
  const TileLayout line = resized(layout, rows, columns);
  return fixed_tile(line, shift_elements({layout, sum.read()}, line, {}));
}

}  // namespace

WarpGrid::WarpGrid(int rows, int all_columns, int warps, int warps_across)
    : down(warps / warps_across),
      across(warps_across),
      bands(static_cast<int>(ceil_div(rows, 16 * down))),
      columns(static_cast<int>(ceil_div(all_columns, 8 * across)) * 8) {}

Value<i32> WarpGrid::warp_down() const {
  return across == 1 ? current_team().warp : current_team().warp % down;
}

Value<i32> WarpGrid::first_column() const {
  return across == 1 ? Value<i32>{0} : current_team().warp / down * columns;
}

std::optional<WarpGrid> grid_of(const TileLayout& layout) {
  const int warps = layout.warps();
  for (int across = 1; across <= warps && layout.rows > 1 && layout.columns > 1; ++across) {
    if (warps % across == 0 &&
        layout == TileLayout::fragment(layout.rows, layout.columns, warps, across)) {
      return WarpGrid{layout.rows, layout.columns, warps, across};
    }
  }
  return std::nullopt;
}

TileLayout product_layout(int rows, int columns, int warps) {
  // wgmma is worth some padding. Among equals, whole rows in a warp make the next product's A.
  const bool has_wgmma = Scope::current().target().has(Feature::wgmma);
  const auto cost = [&](int across) {
    const WarpGrid grid{rows, columns, warps, across};
    return grid.bands * grid.columns * (has_wgmma && grid.down % 4 == 0 ? 2 : 3);
  };
  int best = 1;
  for (int across = 2; across <= warps; ++across) {
    best = warps % across == 0 && cost(across) < cost(best) ? across : best;
  }
  return TileLayout::fragment(rows, columns, warps, best);
}

int rows_of(const Factor& factor) {
  const auto* shared = std::get_if<AnySharedTile>(&factor);
  return shared != nullptr ? shared->rows() : tile_rows(std::get<Bundle>(factor));
}

int columns_of(const Factor& factor) {
  const auto* shared = std::get_if<AnySharedTile>(&factor);
  return shared != nullptr ? shared->columns() : tile_columns(std::get<Bundle>(factor));
}

DType type_of(const Factor& factor) {
  const auto* shared = std::get_if<AnySharedTile>(&factor);
  return shared != nullptr ? shared->storage.type : std::get<Bundle>(factor).type();
}

bool team_has_wgmma() {
  return Scope::current().target().has(Feature::wgmma) && current_team().warps % 4 == 0;
}

void mma(const AnyVariable& accumulator, const Factor& a, const Factor& b,
         const MmaOptions& options, bool waits) {
  check_factors(a, b);
  const Node shape = node_of(accumulator.shape());
  if (rows_of(a) != shape->rows() || columns_of(b) != shape->columns()) {
    refuse("a product of ", rows_of(a), " x ", columns_of(a), " by ", rows_of(b), " x ",
           columns_of(b), " does not fit an accumulator of ", shape->rows(), " x ",
           shape->columns());
  }
  if (shape->warps() != current_team().warps) {
    refuse("the accumulator is spread over ", shape->warps(), " warps, but the team here has ",
           current_team().warps);
  }
  current_role().multiplies = true;
  TileVariable& variable = tile_variable(accumulator);
  const TileLayout& layout =
      variable.fix_layout(product_layout(shape->rows(), shape->columns(), shape->warps()));
  if (const std::optional<WarpGrid> grid = grid_of(layout)) {
    multiply(variable.registers(), *grid, a, b, options, waits);
  } else {
    const Bundle before = variable.read();
    variable.write(multiply_apart(a, b, &before, options));
  }
}

Bundle dot(const Factor& a, const Factor& b, const Bundle* c) {
  check_factors(a, b);
  const auto fits = [](int extent, int whole) { return extent == 1 || extent == whole; };
  if (c != nullptr &&
      (!fits(tile_rows(*c), rows_of(a)) || !fits(tile_columns(*c), columns_of(b)))) {
    refuse("a tile of ", tile_rows(*c), " x ", tile_columns(*c),
           " cannot be added to a product of ", rows_of(a), " x ", columns_of(b));
  }
  return multiply_apart(a, b, c, {.accumulate = c != nullptr});
}

}  // namespace cubist::detail

namespace cubist {

void mma_wait(int pending, Here here) {
  const CallSite site{here};
  if (detail::team_has_wgmma()) {
    wgmma_wait(pending);
  }
}

}  // namespace cubist
