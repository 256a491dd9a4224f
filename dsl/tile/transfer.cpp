module;
#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :digits;
import :tma_sites;
import :transfer;

namespace cubist::detail {
namespace {

constexpr int tallest_box = 256;

/// A map whose box is one slab wide, and as many rows of the tile as one box may have.
std::pair<AnyTensorMap, int> map_for(const AnySharedTile& tile, const Window& window) {
  int box_rows = std::min(tile.outer, tallest_box);
  while (tile.outer % box_rows != 0) {
    box_rows -= 8;
  }
  std::vector<int> box(window.tensor().rank(), 1);
  box[box.size() - 2] = box_rows;
  box.back() = tile.storage.slab_width();
  const TensorMapOptions options{.swizzle = tile.storage.swizzle(),
                                 .rounds_to_tf32 = window.rounds_to_tf32()};
  return {AnyTensorMap{window.tensor(), box, options}, box_rows};
}

void for_each_box(const AnySharedTile& tile, int box_rows,
                  FunctionRef<void(const Address&, int, int)> visit) {
  for (int inner = 0; inner < tile.inner; inner += tile.storage.slab_width()) {
    for (int outer = 0; outer < tile.outer; outer += box_rows) {
      visit(tile.start.plus_bytes(tile.plain_offset(outer, inner)), outer, inner);
    }
  }
}

/// The tensor's row that stands in for `position`, or -1 for one past a limit.
Value<i32> tensor_row(const AnyTensorTile& tile, const Value<i32>& position) {
  Value<bool> wanted = true;
  for (const Index& limit : tile.row_limits) {
    wanted = wanted & (position < Value<i32>{limit.saturated()});
  }
  if (tile.row_maps.empty()) {
    return select(wanted, position, -1);
  }
  const auto mapped = [&] {
    Value<i32> row = position;
    std::for_each(tile.row_maps.rbegin(), tile.row_maps.rend(),
                  [&](const auto& map) { row = map(row); });
    return row;
  };
  return Scope::current().if_(wanted, mapped, [] { return -1; });
}

/// TMA's minimum and maximum of floats are left out: PTX does not say what they make of a NaN.
bool tma_reduces(AtomicOp op, DType type) {
  if (!is_integer(type)) {
    return op == AtomicOp::add && (type == DType::f32 || type == DType::f16 || type == DType::bf16);
  }
  return size_of(type) >= 4 && op < AtomicOp::exchange &&
         (op != AtomicOp::add || type != DType::i64);
}

std::optional<std::string> obstacle_to_tma(const AnySharedTile& tile, const Window& window,
                                           bool for_store, std::optional<AtomicOp> reduce) {
  auto obstacle = window.obstacle_to_tma(for_store, reduce);
  if (!obstacle && !tile.is_whole_boxes()) {
    return concat("the shared tile is not whole slabs of ", tile.storage.slab_width(),
                  " elements, unpadded and from a multiple of 8 rows");
  }
  return obstacle;
}

std::optional<std::string> obstacle_to_vectors(const AnySharedTile& tile, const Window& window,
                                               std::optional<AtomicOp> reduce = {}) {
  if (auto obstacle = window.obstacle_to_vectors()) {
    return obstacle;
  }
  if (tile.run_length() * tile.element_bytes() != vector_bytes) {
    return "the shared tile's contiguous axis does not start and end at multiples of 16 bytes";
  }
  if (reduce && !window.has_whole_runs(tile.run_length())) {
    return "the tensor's edge may cut a vector";
  }
  return std::nullopt;
}

std::string describe_threads(const AnySharedTile& tile, const Window& window, bool for_store,
                             std::optional<AtomicOp> reduce) {
  const char* stores = reduce ? "atomics" : "stores";
  if (const auto obstacle = obstacle_to_vectors(tile, window, reduce)) {
    return concat(tile.element_bytes(), "-byte ", for_store ? stores : "loads", "; not wider, as ",
                  *obstacle);
  }
  return concat("16-byte ", for_store ? stores : "cp.async");
}

}  // namespace

Window::Window(const AnyTensorTile& tile, bool column_major)
    : tile_(tile),
      tensor_(column_major ? tile.tensor.transposed() : tile.tensor),
      column_major_(column_major) {
  tensor_.check_index_count(tile.corner.size());
}

bool Window::has_aligned_runs(int count) const {
  const Index& inner_corner = tile_.corner[tile_.corner.size() - (column_major_ ? 2 : 1)];
  return tensor_.row_alignment() >= count * size_of(tensor_.type) &&
         inner_corner.is_multiple_of(count) && !(column_major_ && tile_.moves_rows());
}

bool Window::limits_keep_runs(int count) const {
  return column_major_ || std::ranges::all_of(tile_.column_limits, [&](const Index& limit) {
           return limit.is_multiple_of(count);
         });
}

bool Window::has_whole_runs(int count) const {
  const Axis& axis = tensor_.axis(-1);
  return count == 1 || (axis.extent.is_multiple_of(count) && limits_keep_runs(count) &&
                        (!axis.origin || axis.root_extent.is_multiple_of(count)));
}

bool Window::is_plain_box() const {
  return !tile_.moves_rows() && tile_.column_limits.empty() && !tensor_.axis(-1).origin &&
         !tensor_.axis(-2).origin;
}

std::optional<std::string> Window::obstacle_to_tma(bool for_store,
                                                   std::optional<AtomicOp> reduce) const {
  if (auto obstacle = tma_obstacle(tensor_, for_store)) {
    return obstacle;
  }
  if (!is_plain_box()) {
    return "TMA clips only at the tensor's edges, and this tile has a limit, a gather or a window";
  }
  if (reduce && !tma_reduces(*reduce, tensor_.type)) {
    return concat("TMA has no such reduction of ", name_of(tensor_.type));
  }
  const auto is_negative = [](const Index& index) {
    return Value<i32>{index.saturated()}.known().value_or(0) < 0;
  };
  if (for_store && std::ranges::any_of(tile_.corner, is_negative)) {
    return "the corner is negative";
  }
  return tensor_.demands_tma ? std::nullopt : obstacle_to_vectors();
}

std::optional<std::string> Window::obstacle_to_vectors() const {
  const int count = vector_bytes / size_of(tensor_.type);
  if (!tensor_.is_global()) {
    return concat(tensor_.name, " is not in global memory");
  }
  if (tensor_.row_alignment() == 0) {
    return concat(tensor_.name, " is not known to have a stride of 1 along the tile's contiguous ",
                  "axis; give its spec a shape(), and make the tile with tile_of()");
  }
  if (tensor_.row_alignment() < vector_bytes) {
    return concat("the rows of ", tensor_.name, " are known to start only at multiples of ",
                  tensor_.row_alignment(), " bytes");
  }
  if (column_major_ && tile_.moves_rows()) {
    return "a limit or a gather of rows cuts the contiguous axis";
  }
  if (!has_aligned_runs(count) || !limits_keep_runs(count)) {
    return concat(has_aligned_runs(count) ? "the limit on the columns" : "the corner",
                  " is not known to be a multiple of ", count,
                  " elements; if it is, say assume_multiple_of(", count, ")");
  }
  return std::nullopt;
}

Value<bool> Window::is_below_limits(const std::vector<Index>& at) const {
  Value<bool> below = true;
  for (const Index& limit : tile_.column_limits) {
    const Index& column = at[at.size() - (column_major_ ? 2 : 1)];
    below = both(below, Value<i32>{column.saturated()} < Value<i32>{limit.saturated()});
  }
  return below;
}

std::vector<Index> Window::indices(const Index& outer, const Index& inner) const {
  std::vector<Index> at = unlimited_indices(outer, inner);
  if (!tile_.column_limits.empty()) {
    const Value<bool> below = is_below_limits(at);
    Index& column = at[at.size() - (column_major_ ? 2 : 1)];
    column = select(below, Value<i32>{column.saturated()}, -vector_bytes);
  }
  return at;
}

std::vector<Index> Window::unlimited_indices(const Index& outer, const Index& inner) const {
  std::vector<Index> at = tile_.corner;
  Index& row = at[at.size() - 2];
  row = add(row, column_major_ ? inner : outer);
  at.back() = add(at.back(), column_major_ ? outer : inner);
  if (tile_.moves_rows()) {
    row = tensor_row(tile_, Value<i32>{row.saturated()});
  }
  if (column_major_) {
    std::swap(row, at.back());
  }
  return at;
}

void Window::check_does_not_round() const {
  if (tile_.rounds_to_tf32) {
    refuse("only a load by TMA rounds to tf32, and this copy of ", tensor_.name,
           " is not one; load f32 and cast<tf32>() it");
  }
}

Value<i32> Window::remaining(const std::vector<Index>& at, int most) const {
  const Axis& axis = tensor_.axis(-1);
  if (!axis.origin && axis.extent.is_multiple_of(most)) {
    return most;
  }
  const Value<i64> position{at.back().as(DType::i64)};
  Value<i64> count = min(axis.extent - position, most);
  if (axis.origin) {
    count = min(count, axis.root_extent - position - Value<i64>{axis.origin->as(DType::i64)});
  }
  return cast<i32>(count);
}

Path path_between(const AnySharedTile& tile, const Window& window, bool for_store,
                  std::optional<AtomicOp> reduce) {
  if (!obstacle_to_tma(tile, window, for_store, reduce)) {
    return Path::tma;
  }
  return obstacle_to_vectors(tile, window) ? Path::elements : Path::vectors;
}

std::string describe_path(const AnySharedTile& tile, const Window& window, bool for_store,
                          std::optional<AtomicOp> reduce) {
  const auto obstacle = obstacle_to_tma(tile, window, for_store, reduce);
  if (!obstacle) {
    return reduce ? "TMA reduce" : "TMA";
  }
  return concat(describe_threads(tile, window, for_store, reduce), "; not by TMA, as ", *obstacle);
}

void start_tma_load(const AnySharedTile& to, const Window& from, const MBarrier& barrier) {
  Scope& s = Scope::current();
  fence_for_tma(from.tensor(), false);
  const Multicast& sharers = to.sharers;
  const int blocks = sharers.blocks;
  const Value<i32> member =
      blocks == 1 ? Value<i32>{0} : s.cluster_rank() / sharers.rank_step % blocks;
  std::optional<Value<u16>> mask;
  if (blocks > 1) {
    int ranks = 0;
    for (int i = 0; i < blocks; ++i) {
      ranks |= 1 << (i * sharers.rank_step);
    }
    mask.emplace(cast<u16>(ranks << (s.cluster_rank() - member * sharers.rank_step)));
  }

  // Each block fetches a share of the slabs if they divide evenly, and else of the rows.
  const bool by_slabs = to.inner / to.storage.slab_width() % blocks == 0;
  if (!by_slabs && to.outer % (8 * blocks) != 0) {
    refuse("a tile of ", to.rows(), " x ", to.columns(), " cannot be shared out among ", blocks,
           " blocks in groups of 8 rows; change its size or drop multicast()");
  }
  const int share = (by_slabs ? to.inner : to.outer) / blocks;
  const Value<i32> first = member * share;
  const AnySharedTile part = by_slabs == to.storage.column_major ? to.part_of_rows(first, share)
                                                                 : to.part_of_columns(first, share);
  const int share_bytes = by_slabs ? share / to.storage.slab_width() * to.slab_bytes()
                                   : share * static_cast<int>(to.storage.swizzle());
  const ir::Share promised{
      .axis = by_slabs ? 0 : 1, .elements = share, .shared_bytes = share_bytes};
  const auto [map, box_rows] = map_for(part, from);
  for_each_box(part, box_rows, [&](const Address& place, int outer, int inner) {
    map.load(place,
             by_slabs ? from.indices(outer, first + inner) : from.indices(first + outer, inner),
             barrier, mask, {}, promised);
  });
}

void start_tma_prefetch(const AnySharedTile& like, const Window& from) {
  const auto [map, box_rows] = map_for(like, from);
  for_each_box(like, box_rows, [&](const Address& /*place*/, int outer, int inner) {
    map.prefetch(from.indices(outer, inner));
  });
}

void start_tma_store(const Window& to, const AnySharedTile& from, std::optional<AtomicOp> reduce) {
  const auto [map, box_rows] = map_for(from, to);
  fence_for_tma(to.tensor(), true);
  for_each_box(from, box_rows, [&](const Address& place, int outer, int inner) {
    map.store(to.indices(outer, inner), place, reduce);
  });
}

void for_each_run(const AnySharedTile& tile, int run, bool unrolls,
                  FunctionRef<void(const Address&, const Value<i32>&, const Value<i32>&)> visit) {
  Scope& s = Scope::current();
  const Team team = current_team();
  const int runs_per_row = tile.inner / run;
  const int runs = tile.outer * runs_per_row;
  const auto trips = static_cast<int>(ceil_div(runs, team.size()));

  // Eight neighbours' vectors cover all banks: in a narrow slab, they take several rows.
  const bool in_slabs = run * tile.element_bytes() == vector_bytes && !tile.storage.padded &&
                        tile.outer % 8 == 0 && tile.inner % tile.storage.slab_width() == 0;
  const int down = in_slabs ? 128 / tile.storage.row_bytes() : 1;
  const int across = down > 1 ? 8 / down : 1;
  const int band = down * runs_per_row;

  // A few iterations at a time are unrolled, so that their loads overlap; more would hold too many
  // registers.
  for (const auto trip : s.range(trips).unroll(4).unrolled(unrolls || trips <= 4)) {
    s.if_(trip * team.size() + team.thread < runs, [&] {
      // Iterations over whole bands differ by a constant, which folds into the instruction.
      const int folded = unrolls && team.size() % band == 0 ? *trip.known() : 0;
      const int further = folded * team.size() / runs_per_row;
      const Value<i32> number = (trip - folded) * team.size() + team.thread;
      const Value<i32> outer = number / band * down + number / across % down;
      const Value<i32> inner = (number % band / (across * down) * across + number % across) * run;
      visit(tile.address(outer, inner, further), outer + further, inner);
    });
  }
}

void load_by_threads(const AnySharedTile& to, const Window& from, Path path, bool unrolls) {
  from.check_does_not_round();
  const AnyTensor& tensor = from.tensor();
  const int run = path == Path::elements ? 1 : vector_bytes / to.element_bytes();
  const auto load = [&](const Address& place, const Value<i32>& outer, const Value<i32>& inner) {
    const std::vector<Index> at = from.indices(outer, inner);
    if (path == Path::elements) {
      const Bundle element = tensor.load_or(at, Bundle::of(AnyValue::constant(tensor.type, 0)));
      place.store_bundle(element, 1);
      return;
    }
    const Value<i32> bytes = from.remaining(at, run) * to.element_bytes();
    const Value<u32> valid = cast<u32>(select(tensor.contains(at), bytes, 0));
    const Address source = tensor.unchecked().address(at);
    copy_async(place, source, vector_bytes, valid);
  };
  for_each_run(to, run, unrolls, load);
}

std::string store_by_threads(const Window& to, const AnySharedTile& from,
                             std::optional<AtomicOp> reduce) {
  const int run = obstacle_to_vectors(from, to, reduce) ? 1 : vector_bytes / from.element_bytes();
  const int bytes = run * from.element_bytes();
  const AnyTensor& tensor = to.tensor();
  const auto store = [&](const Address& place, const Value<i32>& outer, const Value<i32>& inner) {
    const Bundle line = place.load_bundle(from.storage.type, run, bytes);
    const std::vector<Index> at = to.indices(outer, inner);
    if (!reduce) {
      tensor.store_if(at, line);
      return;
    }
    Scope::current().if_(tensor.contains(at), [&] {
      atomic_reduce(*reduce, tensor.unchecked().address(at), line, bytes);
    });
  };
  for_each_run(from, run, false, store);
  return describe_threads(from, to, true, reduce);
}

}  // namespace cubist::detail
