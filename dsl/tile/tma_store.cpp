// From an MMA fragment to a tensor by TMA. Each warp sends its own rows through two small buffers
// in turn, so that no warp waits for another and the last stores overlap whatever comes next.
module;
#include <deque>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import :convert;
import :digits;
import :node;
import :state;
import :transfer;

namespace cubist::detail {
namespace {

constexpr int staging_row_bytes = 128;
constexpr int staging_buffers = 2;
constexpr int staging_buffer_bytes = 16 * staging_row_bytes;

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

void store_by_tma(const AnyTensorTile& to, const Registers& tile) {
  Scope& s = Scope::current();
  const DType type = tile.values.type();
  const int columns = tile.layout.columns;
  const int width = std::gcd(columns, staging_row_bytes / size_of(type));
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
  auto next = tile.values.values.begin();
  for (int row = 0; row < tile.layout.rows; row += 16 * tile.layout.warps()) {
    for (int column = 0; column < columns; column += width, ++piece, next += width / 2) {
      const AnySharedTile buffer{
          .start = staging.plus_bytes(piece % staging_buffers * staging_buffer_bytes),
          .storage = format,
          .outer = 16,
          .inner = width};
      if (piece == 0 || piece >= staging_buffers) {
        bulk_wait_for_reads(piece == 0 ? 0 : staging_buffers - 1);
        s.sync_warp();
      }
      write_shared(buffer,
                   {TileLayout::fragment(16, width, 1), Bundle::line({next, next + width / 2})});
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

std::optional<std::string> try_store_by_tma(const AnyTensorTile& to, const Bundle& tile,
                                            std::optional<AtomicOp> reduce) {
  const Registers own = registers_of(tile);
  const TileLayout& layout = own.layout;
  if (reduce) {
    return "the store reduces";
  }
  if (layout.rows == 1 || is_padded(layout) ||
      layout.columns * size_of(tile.type()) % vector_bytes != 0 ||
      layout != TileLayout::fragment(layout.rows, layout.columns, layout.warps())) {
    return "each warp does not hold whole boxes of 16 rows";
  }
  if (Window{to, false}.path(true) != Path::tma) {
    return "the target, the tensor's spec or the corner does not allow it";
  }
  store_by_tma(to, own);
  remark("store to " + to.tensor.name + " from registers: TMA");
  return std::nullopt;
}

}  // namespace cubist::detail
