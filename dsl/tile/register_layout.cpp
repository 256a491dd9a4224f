// The layouts that tiles are made in, and those that follow from them.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.tile;

import :digits;

namespace cubist {
namespace {

using detail::Digit;
using detail::Digits;

int pieces_of(int extent, int part) {
  return static_cast<int>(ceil_div(extent, part));
}

/// The threads along a row are some of a warp's lanes, or whole warps.
bool can_lie_across(int threads, int warps) {
  return threads >= 1 && (warp_size % threads == 0 ||
                          (threads % warp_size == 0 && warps % (threads / warp_size) == 0));
}

/// The fewest registers win. Fewer than 8 lanes to a row make short requests to memory, and more
/// than a warp make a row's reduction need a barrier.
int best_threads_across(int rows, int vectors, int warps) {
  const int threads = warps * warp_size;
  int best = 1;
  f64 lowest = std::numeric_limits<f64>::max();
  for (int across = 1; across <= threads; ++across) {
    if (!can_lie_across(across, warps)) {
      continue;
    }
    f64 cost = 1.0 * pieces_of(vectors, across) * pieces_of(rows, threads / across);
    for (int lanes = across; lanes < std::min(8, vectors); lanes *= 2) {
      cost *= lanes == 1 ? 2 : 1.15;
    }
    cost *= across > warp_size ? 1.05 : 1;
    // Among equals, 8 lanes cover a cache line and need the fewest shuffles.
    if (cost < lowest || (cost == lowest && across <= std::min(8, vectors))) {
      best = across;
      lowest = cost;
    }
  }
  return best;
}

/// Makes the registers along the columns just cover `columns`.
void resize_columns(const Digits& threads, Digits& registers, int columns) {
  int covered = 1;
  for (const Digits& digits : {threads, registers}) {
    for (const Digit& digit : digits) {
      covered = std::max(covered, digit.column * digit.extent);
    }
  }
  const auto is_outermost = [&](const Digit& digit) {
    return digit.column * digit.extent == covered;
  };
  if (covered < columns && std::ranges::none_of(registers, is_outermost)) {
    registers.push_back({.extent = pieces_of(columns, covered), .column = covered});
  }
  for (Digit& digit : registers) {
    if (digit.column != 0 && (is_outermost(digit) || digit.column * digit.extent > columns)) {
      digit.extent = pieces_of(columns, digit.column);
    }
  }
}

TileLayout with_columns(const TileLayout& layout, int columns) {
  if (columns == layout.columns) {
    return layout;
  }
  const Digits threads = detail::thread_digits(layout);
  Digits registers = detail::register_digits(layout);
  resize_columns(threads, registers, columns);
  return detail::make_layout(layout.rows, columns, threads, registers);
}

/// The same digits of a row-major position, in a tile of another width; the largest for one row.
std::optional<Digits> split_at(const Digits& digits, int old_columns, int columns) {
  Digits split;
  for (const Digit& digit : digits) {
    const int weight = digit.row * old_columns + digit.column;
    const int inner = weight == 0 ? 0 : std::min(digit.extent, std::max(columns / weight, 1));
    if (columns == std::numeric_limits<int>::max()) {
      split.push_back({.extent = digit.extent, .column = weight});
    } else if (weight % columns == 0) {
      split.push_back({.extent = digit.extent, .row = weight / columns});
    } else if (columns % (weight * inner) == 0 && digit.extent % inner == 0) {
      split.push_back({.extent = inner, .column = weight});
      split.push_back({.extent = digit.extent / inner, .row = 1});
    } else {
      return std::nullopt;
    }
  }
  return split;
}

int threads_along_rows(const TileLayout& layout) {
  int threads = 1;
  for (const Digit& digit : detail::thread_digits(layout)) {
    threads *= digit.column != 0 ? digit.extent : 1;
  }
  return threads;
}

}  // namespace

void detail::check_extents(int rows, int columns, int warps) {
  if (rows < 1 || columns < 1) {
    refuse("a register tile has at least one row and one column, not ", rows, " x ", columns);
  }
  if (warps < 1 || warps > Target::max_block_size / warp_size) {
    refuse("a team has 1 to 32 warps, not ", warps);
  }
  if (i64{rows} * columns > i64{detail::most_registers_of_a_tile} * warps * warp_size) {
    refuse("a register tile of ", rows, " x ", columns, " would give each thread more than ",
           detail::most_registers_of_a_tile, " elements; use a smaller tile or more warps");
  }
}

TileLayout TileLayout::fragment(int rows, int columns, int warps, int warps_across) {
  detail::check_extents(rows, columns, warps);
  if (warps_across < 1 || warps % warps_across != 0) {
    refuse("a team of ", warps, " warps cannot lie ", warps_across, " across; use a divisor");
  }
  const int down = warps / warps_across;
  const int blocks = pieces_of(columns, 8 * warps_across);
  return detail::make_layout(rows, columns,
                             {{.extent = 4, .column = 2},
                              {.extent = 8, .row = 1},
                              {.extent = down, .row = 16},
                              {.extent = warps_across, .column = 8 * blocks}},
                             {{.extent = 2, .column = 1},
                              {.extent = 2, .row = 8},
                              {.extent = blocks, .column = 8},
                              {.extent = pieces_of(rows, 16 * down), .row = 16 * down}});
}

TileLayout TileLayout::blocked(int rows, int columns, int warps, int vector, int threads_across) {
  detail::check_extents(rows, columns, warps);
  if (vector < 1 || (threads_across != 0 && !can_lie_across(threads_across, warps))) {
    refuse("a team of ", warps, " warps cannot hold vectors of ", vector, " with ", threads_across,
           " threads to a row; those are a power of two up to 32, or warps that divide the team");
  }
  const int length = std::min(vector, static_cast<int>(std::bit_ceil(static_cast<u32>(columns))));
  const int vectors = pieces_of(columns, length);
  const int across =
      threads_across != 0 ? threads_across : best_threads_across(rows, vectors, warps);
  const int down = warps * warp_size / across;
  return detail::make_layout(rows, columns,
                             {{.extent = across, .column = length}, {.extent = down, .row = 1}},
                             {{.extent = length, .column = 1},
                              {.extent = pieces_of(vectors, across), .column = length * across},
                              {.extent = pieces_of(rows, down), .row = down}});
}

std::string describe(const TileLayout& layout) {
  if (detail::is_fragment(layout)) {
    return "an MMA fragment";
  }
  if (detail::is_fragment(layout.transposed())) {
    return "a transposed MMA fragment";
  }
  const bool down = detail::warp_length(layout.transposed()) > detail::warp_length(layout);
  const TileLayout along = down ? layout.transposed() : layout;
  const char* line = down ? "column" : "row";
  return detail::concat("vectors of ", detail::vector_length(along), " along ", line, "s, ",
                        threads_along_rows(along), " threads to a ", line);
}

bool detail::is_fragment(const TileLayout& layout) {
  for (int across = 1; across <= layout.warps(); ++across) {
    if (layout.warps() % across == 0 &&
        layout == TileLayout::fragment(layout.rows, layout.columns, layout.warps(), across)) {
      return true;
    }
  }
  return false;
}

bool detail::fits_fragment(int rows, int columns, int warps) {
  return (rows == 1 || rows % (16 * warps) == 0) && (columns == 1 || columns % 8 == 0);
}

TileLayout detail::resized(const TileLayout& layout, int rows, int columns) {
  // A fragment keeps its registers in the MMA's order, which appending a digit would lose.
  if (layout.rows > 1 && layout.columns > 1 &&
      layout == TileLayout::fragment(layout.rows, layout.columns, layout.warps())) {
    return TileLayout::fragment(rows, columns, layout.warps());
  }
  return with_columns(with_columns(layout, columns).transposed(), rows).transposed();
}

TileLayout detail::widened(const TileLayout& layout, int columns, int vector) {
  if (layout == TileLayout::fragment(layout.rows, 1, layout.warps())) {
    return TileLayout::fragment(layout.rows, columns, layout.warps());
  }
  int covered = std::gcd(vector, columns);
  Digits registers = register_digits(layout);
  registers.insert(registers.begin(), {.extent = covered, .column = 1});
  Digits threads = thread_digits(layout);
  for (Digit& digit : threads) {
    if (digit.replicates()) {
      digit.column = covered;
      covered *= digit.extent;
    }
  }
  registers.push_back({.extent = pieces_of(columns, covered), .column = covered});
  return make_layout(layout.rows, columns, threads, registers);
}

std::optional<TileLayout> detail::reshaped(const TileLayout& layout, int rows, int columns) {
  // Padding stays at the end of the row-major order unless it lies between rows.
  if (layout.rows > 1 && layout.column_of.span() > layout.columns) {
    return std::nullopt;
  }
  const int width = rows == 1 ? std::numeric_limits<int>::max() : columns;
  const std::optional<Digits> threads = split_at(thread_digits(layout), layout.columns, width);
  const std::optional<Digits> places = split_at(register_digits(layout), layout.columns, width);
  return threads && places ? std::optional{make_layout(rows, columns, *threads, *places)}
                           : std::nullopt;
}

TileLayout detail::with_sorted_registers(const TileLayout& layout) {
  Digits registers = register_digits(layout);
  std::ranges::sort(registers, {},
                    [](const Digit& digit) { return std::pair{digit.row, digit.column}; });
  return make_layout(layout.rows, layout.columns, thread_digits(layout), registers);
}

TileLayout detail::stacked(const TileLayout& blocked) {
  const int threads = blocked.warps() * warp_size;
  const int length = vector_length(blocked);
  const int vectors = pieces_of(blocked.columns, length);
  for (int across = threads; across >= 1; --across) {
    const int height = pieces_of(blocked.rows, threads / across);
    if (can_lie_across(across, blocked.warps()) &&
        length * pieces_of(vectors, across) * height <= blocked.registers()) {
      return make_layout(
          blocked.rows, blocked.columns,
          {{.extent = across, .column = length}, {.extent = threads / across, .row = height}},
          {{.extent = length, .column = 1},
           {.extent = height, .row = 1},
           {.extent = pieces_of(vectors, across), .column = length * across}});
    }
  }
  return blocked;
}

}  // namespace cubist
