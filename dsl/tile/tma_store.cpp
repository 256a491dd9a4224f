// From registers to a tensor by TMA. The writers alternate between two staging buffers, and an
// executor sends each, so that the last stores overlap whatever comes next. The writers are a team
// for `StoreBuffers`. For `copy` they are one warp, so that no warp waits for another.
module;
#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :convert;
import :digits;
import :node;
import :state;
import :tma_sites;
import :transfer;

namespace cubist {
namespace detail {
namespace {

constexpr int warp_rows = 16;
constexpr int widest_row_bytes = 128;

/// What a warp's two buffers take, if their rows have so many bytes.
constexpr int warp_bytes(int row_bytes) {
  return 2 * warp_rows * row_bytes;
}

/// The steps around filling a buffer.
class Writers {
 public:
  explicit Writers(const TMAStoreExecutor& executor) : executor_(executor) {}

  /// The first turn may follow any other, and the second finds the other buffer free.
  void wait_for_buffer(int turn) const {
    if (turn != 1) {
      wait_for_reads(turn == 0 ? 0 : 1);
      meet();
    }
  }

  void wait_for_reads(int pending) const {
    if (are_one_warp()) {
      bulk_wait_for_reads(pending);
    } else {
      in_issuers([&] { bulk_wait_for_reads(pending); });
    }
  }

  void send(FunctionRef<void()> execute) const {
    proxy_fence();
    meet();
    in_issuers([&] {
      execute();
      bulk_commit();
    });
  }

 private:
  [[nodiscard]] bool are_one_warp() const { return executor_.config.bm() == warp_rows; }

  void meet() const { are_one_warp() ? Scope::current().sync_warp() : sync_team(); }

  void in_issuers(FunctionRef<void()> body) const {
    Scope& s = Scope::current();
    s.if_(are_one_warp() ? Value<bool>{true} : executor_.issues(current_team().warp),
          [&] { s.if_(elect(), body); });
  }

  TMAStoreExecutor executor_;
};

/// Each warp's buffers lie `warp_bytes(row_bytes)` after those of the warp before it.
struct WarpBuffers {
  Address start;
  Value<i32> first_warp;
  int row_bytes;
};

/// Gives the turn that comes next.
int store_by_warps(const AnyTensorTile& to, const Registers& tile, const WarpBuffers& buffers,
                   int turn, std::optional<AtomicOp> reduce) {
  const DType type = tile.values.type();
  const TileLayout& layout = tile.layout;
  const int width = std::gcd(layout.columns, buffers.row_bytes / size_of(type));
  const TMAStoreExecutor executor{
      .config = {.mma_m = warp_rows, .mma_n = layout.columns, .stage_n = width},
      .element_bytes = size_of(type),
      .swizzle = static_cast<SwizzleWidth>(width * size_of(type))};
  const Writers writers{executor};
  const Value<i32> warp = current_team().warp;
  const int bytes = warp_bytes(buffers.row_bytes);
  const Address own = buffers.start.plus_bytes((buffers.first_warp + warp) * bytes);

  const int first_turn = turn;
  auto next = tile.values.values.begin();
  for (int band = 0; band < layout.rows / warp_rows; band += layout.warps()) {
    for (int stage = 0; stage < executor.config.num_stages(); ++stage, ++turn, next += width / 2) {
      const AnySharedTile buffer{.start = own.plus_bytes(turn % 2 * bytes / 2),
                                 .storage = {.type = type, .rows = warp_rows, .columns = width},
                                 .outer = warp_rows,
                                 .inner = width};
      writers.wait_for_buffer(turn);
      write_shared(buffer, {TileLayout::fragment(warp_rows, width, 1),
                            Bundle::line({next, next + width / 2})});
      writers.send([&] {
        if (turn == first_turn) {
          fence_for_tma(to.tensor, true);
        }
        execute_stage(executor, to, buffer, {executor.config, warp + band, 0, 0, stage, 0}, reduce);
      });
    }
  }
  return turn;
}

RoleStaging& role_staging() {
  std::optional<RoleStaging>& staging = current_role().staging;
  if (!staging) {
    const Team team = current_team();
    const auto buffer = Scope::current().aligned_shared<u8>(
        "staging", 8 * widest_row_bytes, team.count * team.warps * warp_bytes(widest_row_bytes));
    staging.emplace(std::get<Address>(buffer.any().storage),
                    recording().kernel.shared_buffers.size() - 1);
  }
  return *staging;
}

/// The widest rows for which a lent tile has room and alignment.
int row_bytes_in(const AnySharedTile& lent) {
  if (!lent.is_whole_boxes()) {
    return 0;
  }
  const int slab = lent.outer * lent.storage.slab_width() * lent.element_bytes();
  const int room =
      slab == lent.slab_bytes() ? lent.outer * lent.inner * lent.element_bytes() : slab;
  int row_bytes = static_cast<int>(lent.storage.swizzle());
  while (current_team().warps * warp_bytes(row_bytes) > room) {
    row_bytes /= 2;
  }
  return row_bytes;
}

std::optional<std::string> obstacle_to(const AnyTensorTile& to, const Registers& tile,
                                       std::optional<AtomicOp> reduce,
                                       const StoreOptions& options) {
  const TileLayout& layout = tile.layout;
  const int bytes = size_of(tile.values.type());
  if (auto obstacle = Window{to, false}.obstacle_to_tma(true, reduce)) {
    return obstacle;
  }
  if (layout.rows == 1 || is_padded(layout) || layout.columns % 8 != 0 ||
      layout.columns * bytes % vector_bytes != 0 ||
      layout != TileLayout::fragment(layout.rows, layout.columns, layout.warps())) {
    return "a warp does not hold whole boxes of 16 rows and 16 bytes";
  }
  if (options.staging.is_declined()) {
    return "its staging is declined";
  }
  const int narrowest = std::max(8 * bytes, vector_bytes);
  if (options.staging.lent() && row_bytes_in(*options.staging.lent()) < narrowest) {
    return concat("the staging tile lacks ", warp_bytes(narrowest),
                  " contiguous bytes for each warp, with a swizzle of at least ", narrowest);
  }
  return std::nullopt;
}

}  // namespace

void execute_stage(const TMAStoreExecutor& executor, const AnyTensorTile& origin,
                   const AnySharedTile& staging, const TMAStoreCoords<Value<i32>>& at,
                   std::optional<AtomicOp> reduce) {
  if (!Window{origin, false}.is_plain_box() || staging.storage.swizzle() != executor.swizzle) {
    refuse("a store executor takes a staging tile of its staging_spec(), and a corner with no ",
           "limit, gather or window; use copy() for any other");
  }
  const std::size_t rank = origin.corner.size();
  std::vector<int> box(rank - 2, 1);
  box.insert(box.end(), {executor.box_outer(), executor.box_inner()});
  const AnyTensorMap map{origin.tensor, box, {.swizzle = executor.swizzle}};
  for (int number = 0; number < executor.box_count(); ++number) {
    const StoreBox<Value<i32>> each = executor.box(at, number);
    std::vector<Index> corner = origin.corner;
    corner[rank - 1] = add(corner[rank - 1], each.inner);
    corner[rank - 2] = add(corner[rank - 2], each.outer);
    if (rank > 2) {
      corner[rank - 3] = add(corner[rank - 3], at.coord_b);
    }
    map.store(corner, staging.start.plus_bytes(each.source_offset * executor.element_bytes),
              reduce);
  }
}

void store_fragments(const AnyTensorTile& to, const Registers& tile, std::optional<AtomicOp> reduce,
                     const StoreOptions& options,
                     FunctionRef<void(const std::string&)> by_threads) {
  if (const auto obstacle = obstacle_to(to, tile, reduce, options)) {
    by_threads(*obstacle);
    return;
  }
  const auto record = [&](std::optional<ir::SharedBufferId> staging, FunctionRef<void()> store) {
    const auto by_tma = [&] {
      store();
      remark(concat("copy from registers to ", to.tensor.name, ": TMA", reduce ? " reduce" : "",
                    ", through ",
                    staging ? "4 KB of staging for each warp" : "the tile that is lent"));
    };
    record_store({.is_final = options.is_final, .reduces = reduce.has_value(), .staging = staging},
                 to, tile.layout.rows, tile.layout.columns, by_tma, [&] { by_threads({}); });
  };
  if (const std::optional<AnySharedTile>& lent = options.staging.lent()) {
    record(std::nullopt, [&] {
      sync_team();
      store_by_warps(to, tile, {lent->start, 0, row_bytes_in(*lent)}, 0, reduce);
      bulk_wait_for_reads();
      sync_team();
    });
    return;
  }

  // Within one staged block it is known which buffer went last, so the turns carry on. They do not
  // past a store that reduces, which may yet be left to threads.
  RoleStaging& staging = role_staging();
  const bool carries_on = std::exchange(staging.block, current_block()) == current_block();
  record(static_cast<ir::SharedBufferId>(staging.buffer), [&] {
    const Team team = current_team();
    const int next =
        store_by_warps(to, tile, {staging.start, team.index * team.warps, widest_row_bytes},
                       carries_on ? staging.turn : 0, reduce);
    staging.turn = reduce ? 0 : next;
  });
}

}  // namespace detail

StoreBuffers::StoreBuffers(Scope& /*s*/, const TMAStoreExecutor& executor, DType type, Here here)
    : executor_(executor) {
  const CallSite site{here};
  if (const char* rule = executor.validate()) {
    refuse("this store executor breaks a rule: ", rule);
  }
  if (executor.element_bytes != size_of(type) || current_team().warps != 4) {
    refuse("a tile store needs a team of four warps, and an executor for elements of ",
           size_of(type), " bytes");
  }
  TileFormat format = executor.staging_spec<u8>().format;
  format.type = type;
  for (int i = 0; i < std::min(2 * stages_in_each(executor), executor.config.num_stages()); ++i) {
    stages_.push_back(detail::AnySharedTile::allocate_for_each_team("staging", format));
  }
}

void StoreBuffers::put_any(const detail::AnyTensorTile& corner, int chunk,
                           const detail::Bundle& values) const {
  const EpilogueConfig& config = executor_.config;
  const int turn = chunk / config.halves();
  const int half = chunk % config.halves();
  const int first = turn * stages_in_each(executor_);
  const int count = std::min(stages_in_each(executor_), config.num_stages() - first);
  const detail::Node tile = detail::node_of(values);
  if (chunk < 0 || tile->rows() != config.bm() || tile->columns() != count * config.stage_n ||
      values.type() != stages_.front().storage.type) {
    refuse("a tile of ", tile->rows(), " x ", tile->columns(), " of ", name_of(values.type()),
           " is not chunk ", chunk, " of this executor's; take TileStore::chunks_for() in order");
  }

  const detail::Writers writers{executor_};
  const auto staging = [&](int stage) { return stages_[stage % stages_.size()]; };
  if (half == 0) {
    writers.wait_for_buffer(turn);
  }
  for (int i = 0; i < count; ++i) {
    detail::write_shared(
        staging(first + i).part_of_rows(half * config.bm(), config.bm()),
        detail::part_of(values, 0, i * config.stage_n, config.bm(), config.stage_n));
  }
  if (half + 1 == config.halves()) {
    writers.send([&] {
      detail::fence_for_tma(corner.tensor, true);
      for (int stage = first; stage < first + count; ++stage) {
        detail::execute_stage(executor_, corner, staging(stage),
                              {config, 0, 0, 0, stage, current_team().warp}, std::nullopt);
      }
    });
    detail::remark(detail::concat("copy from shared memory to ", corner.tensor.name,
                                  ": TMA, by a store executor"));
  }
}

void StoreBuffers::drain(Here here) const {
  const CallSite site{here};
  detail::Writers{executor_}.wait_for_reads(0);
}

}  // namespace cubist
