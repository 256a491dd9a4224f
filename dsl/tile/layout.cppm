// Maps from a matrix's coordinates to offsets, as constexpr values. They evaluate on host integers
// and on staged ones alike.
module;
#include <array>
#include <bit>
#include <initializer_list>
#include <string>
#include <vector>

export module cubist.tile:layout;

import cubist.thread;

export namespace cubist {

/// `extent` steps, each `stride` long.
struct Mode {
  int extent = 1;
  int stride = 0;

  friend constexpr bool operator==(const Mode&, const Mode&) = default;
};

/// One axis of a layout. An index is split into digits, one for each mode, the first fastest.
struct Modes {
  static constexpr int capacity = 8;
  std::array<Mode, capacity> modes{};
  int count = 0;

  constexpr Modes() = default;
  constexpr Modes(std::initializer_list<Mode> list) {
    for (const Mode& mode : list) {
      append(mode);
    }
  }

  /// Keeps the shortest form, so that equal maps compare equal.
  constexpr void append(const Mode& mode) {
    if (mode.extent == 1) {
      return;
    }
    if (count > 0 && modes[count - 1].extent * modes[count - 1].stride == mode.stride) {
      modes[count - 1].extent *= mode.extent;
      return;
    }
    if (count == capacity) {
      refuse("an axis of a layout has at most ", capacity, " modes");
    }
    modes[count++] = mode;
  }

  [[nodiscard]] constexpr const Mode* begin() const { return modes.data(); }
  [[nodiscard]] constexpr const Mode* end() const { return modes.data() + count; }

  [[nodiscard]] constexpr int extent() const {
    int product = 1;
    for (const Mode& mode : *this) {
      product *= mode.extent;
    }
    return product;
  }

  template <class I>
  constexpr I operator()(const I& index) const {
    I offset = 0;
    int faster = 1;
    for (const Mode& mode : *this) {
      const I rest = index / faster;
      offset = offset + (&mode + 1 == end() ? rest : rest % mode.extent) * mode.stride;
      faster *= mode.extent;
    }
    return offset;
  }

  friend constexpr bool operator==(const Modes&, const Modes&) = default;
};

struct Layout {
  Modes rows;
  Modes columns;

  static constexpr Layout row_major(int row_count, int column_count) {
    return {.rows = {Mode{row_count, column_count}}, .columns = {Mode{column_count, 1}}};
  }

  static constexpr Layout column_major(int row_count, int column_count) {
    return row_major(column_count, row_count).transposed();
  }

  template <class I>
  constexpr I operator()(const I& row, const I& column) const {
    const I start = rows(row);
    return start + columns(column);
  }

  [[nodiscard]] constexpr Layout transposed() const { return {.rows = columns, .columns = rows}; }
  [[nodiscard]] constexpr int size() const { return rows.extent() * columns.extent(); }

  /// One more than the largest offset.
  [[nodiscard]] constexpr int span() const {
    return (*this)(rows.extent() - 1, columns.extent() - 1) + 1;
  }

  /// Whether it gives each offset below `size()` exactly once.
  [[nodiscard]] constexpr bool is_compact() const {
    int covered = 1;
    for (int round = 0; round < rows.count + columns.count; ++round) {
      for (const Modes& axis : {rows, columns}) {
        for (const Mode& mode : axis) {
          covered *= mode.stride == covered ? mode.extent : 1;
        }
      }
    }
    return covered == size();
  }

  friend constexpr bool operator==(const Layout&, const Layout&) = default;
};

/// Copies of `tile`, arranged as `grid` arranges its elements.
constexpr Layout tiled(const Layout& tile, const Layout& grid) {
  Layout whole = tile;
  for (const Mode& mode : grid.rows) {
    whole.rows.append({.extent = mode.extent, .stride = mode.stride * tile.span()});
  }
  for (const Mode& mode : grid.columns) {
    whole.columns.append({.extent = mode.extent, .stride = mode.stride * tile.span()});
  }
  return whole;
}

namespace detail {

/// Appends the modes that `walk` makes of a walk through `digits`.
constexpr void compose_mode(const Modes& digits, Mode walk, Modes& result) {
  for (const Mode& digit : digits) {
    if (walk.extent == 1 || walk.stride == 0) {
      break;
    }
    if (walk.stride % digit.extent == 0) {
      walk.stride /= digit.extent;
      continue;
    }
    const bool fits = walk.extent * walk.stride <= digit.extent;
    const int steps = fits ? walk.extent : digit.extent / walk.stride;
    if (digit.extent % walk.stride != 0 || walk.extent % steps != 0) {
      refuse("these layouts do not compose: a mode of one straddles two modes of the other");
    }
    result.append({.extent = steps, .stride = walk.stride * digit.stride});
    walk = {.extent = walk.extent / steps, .stride = 1};
  }
  if (walk.extent > 1 && walk.stride != 0) {
    refuse("these layouts do not compose: the inner one reaches past the outer one's elements");
  }
  result.append(walk);
}

}  // namespace detail

/// `outer` after `inner`, whose offsets number the elements of `outer` in row-major order. The
/// modes of `inner` must not overlap.
constexpr Layout compose(const Layout& outer, const Layout& inner) {
  Modes digits = outer.columns;
  for (const Mode& mode : outer.rows) {
    digits.append(mode);
  }
  Layout result;
  for (const Mode& mode : inner.rows) {
    detail::compose_mode(digits, mode, result.rows);
  }
  for (const Mode& mode : inner.columns) {
    detail::compose_mode(digits, mode, result.columns);
  }
  return result;
}

/// XORs `bits` bits of an offset, from bit `base` up, with those `shift` places higher.
struct Swizzle {
  int bits = 0;
  int base = 0;
  int shift = 0;

  /// What TMA and wgmma do, on offsets in elements.
  static constexpr Swizzle of(SwizzleWidth width, int element_bytes = 1) {
    return {.bits = std::countr_zero(static_cast<u32>(width)) - 4,
            .base = 4 - std::countr_zero(static_cast<u32>(element_bytes)),
            .shift = 3};
  }

  template <class I>
  constexpr I operator()(const I& offset) const {
    return offset ^ ((offset >> shift) & (((1 << bits) - 1) << base));
  }

  friend constexpr bool operator==(const Swizzle&, const Swizzle&) = default;
};

struct SwizzledLayout {
  Swizzle swizzle;
  Layout layout;

  template <class I>
  constexpr I operator()(const I& row, const I& column) const {
    return swizzle(layout(row, column));
  }

  friend constexpr bool operator==(const SwizzledLayout&, const SwizzledLayout&) = default;
};

constexpr SwizzledLayout compose(const Swizzle& outer, const Layout& inner) {
  return {.swizzle = outer, .layout = inner};
}

constexpr SwizzledLayout compose(const SwizzledLayout& outer, const Layout& inner) {
  return {.swizzle = outer.swizzle, .layout = compose(outer.layout, inner)};
}

/// Who holds what of a register tile: (thread, element) to the row-major position in the tile.
constexpr Layout fragment_layout(int rows, int columns, int warps = 4) {
  return {
      .rows = {{4, 2}, {8, columns}, {warps, 16 * columns}},
      .columns = {
          {2, 1}, {2, 8 * columns}, {columns / 8, 8}, {rows / (16 * warps), 16 * warps * columns}}};
}

/// As extent:stride for each mode: "(8:64, 16:1024) x (64:1)".
std::string describe(const Layout& layout);
std::string describe(const Swizzle& swizzle);
std::string describe(const SwizzledLayout& layout);

}  // namespace cubist
