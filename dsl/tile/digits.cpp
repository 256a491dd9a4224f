module;
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

module cubist.tile;

import :digits;

namespace cubist::detail {
namespace {

/// The digits that two maps of one number have in common, with a cut at `boundary`.
Digits common_digits(const Modes& rows, const Modes& columns, int boundary) {
  std::vector<int> ends;
  for (const Modes* axis : {&rows, &columns}) {
    int end = 1;
    for (const Mode& mode : *axis) {
      ends.push_back(end *= mode.extent);
    }
  }
  ends.push_back(boundary);
  std::ranges::sort(ends);
  Digits digits;
  int step = 1;
  for (const int end : ends) {
    if (end > step) {
      digits.push_back(
          {.extent = end / step, .row = rows(step), .column = columns(step), .step = step});
      step = end;
    }
  }
  return digits;
}

std::vector<Position> positions(const Modes& rows, const Modes& columns) {
  std::vector<Position> all(rows.extent());
  for (int number = 0; Position& position : all) {
    position = {.row = rows(number), .column = columns(number)};
    ++number;
  }
  return all;
}

/// `modes` at this thread's number. Lanes and warps count apart where they can, since the device
/// compiler knows the warp's part to be uniform.
Value<i32> own_origin(const Modes& modes) {
  Value<i32> origin = 0;
  int step = 1;
  for (const Mode& mode : modes) {
    if (mode.stride != 0) {
      const Value<i32> term = own_digit({.extent = mode.extent, .step = step}) * mode.stride;
      origin = origin.known() ? term : term + origin;
    }
    step *= mode.extent;
  }
  return origin;
}

/// Whether `origin + offset` is one of the `count` indices from `first`.
Value<bool> lies_between(const Value<i32>& origin, int last_origin, int offset,
                         const Value<i32>& first, int count) {
  const std::optional<i32> known = first.known();
  if (!known) {
    const Value<i32> index = origin + offset - first;
    return (index >= 0) & (index < count);
  }
  const int low = *known - offset;
  const int high = low + count;
  if (high <= 0 || low > last_origin) {
    return false;
  }
  return both(low <= 0 ? Value<bool>{true} : origin >= low,
              high > last_origin ? Value<bool>{true} : origin < high);
}

}  // namespace

Digits thread_digits(const TileLayout& layout) {
  return common_digits(layout.row_of.rows, layout.column_of.rows, warp_size);
}

Digits register_digits(const TileLayout& layout) {
  return common_digits(layout.row_of.columns, layout.column_of.columns, 1);
}

TileLayout make_layout(int rows, int columns, const Digits& threads, const Digits& registers) {
  TileLayout layout{.rows = rows, .columns = columns};
  const auto append = [&](const Digit& digit, Modes Layout::* side) {
    (layout.row_of.*side).append({.extent = digit.extent, .stride = rows > 1 ? digit.row : 0});
    (layout.column_of.*side)
        .append({.extent = digit.extent, .stride = columns > 1 ? digit.column : 0});
  };
  for (const Digit& digit : threads) {
    append(digit, &Layout::rows);
  }
  for (const Digit& digit : registers) {
    if ((digit.row != 0 && rows > 1) || (digit.column != 0 && columns > 1)) {
      append(digit, &Layout::columns);
    }
  }
  return layout;
}

std::vector<Position> thread_origins(const TileLayout& layout) {
  return positions(layout.row_of.rows, layout.column_of.rows);
}

std::vector<Position> register_offsets(const TileLayout& layout) {
  return positions(layout.row_of.columns, layout.column_of.columns);
}

bool is_replicated(const TileLayout& layout) {
  return std::ranges::any_of(thread_digits(layout), &Digit::replicates);
}

bool is_padded(const TileLayout& layout) {
  return layout.row_of.span() > layout.rows || layout.column_of.span() > layout.columns;
}

std::vector<int> broadcast_registers(const TileLayout& layout, int rows, int columns) {
  const Digits kept = register_digits(resized(layout, rows, columns));
  std::vector<int> sources;
  for (const Position& offset : register_offsets(layout)) {
    int source = 0;
    for (const Digit& digit : kept) {
      source += digit.at(offset) * digit.step;
    }
    sources.push_back(source);
  }
  return sources;
}

int vector_length(const TileLayout& layout) {
  const Digits digits = register_digits(layout);
  const auto first = std::ranges::find(digits, 1, &Digit::column);
  return first == digits.end() ? 1 : first->extent;
}

int warp_length(const TileLayout& layout) {
  int length = vector_length(layout);
  for (const Digit& digit : thread_digits(layout)) {
    length *= digit.is_of_lanes() && digit.column == length ? digit.extent : 1;
  }
  return length;
}

std::vector<Run> runs_of(const TileLayout& layout, int length) {
  const Digits digits = register_digits(layout);
  const int step = length == 1 ? 0 : std::ranges::find(digits, 1, &Digit::column)->step;
  std::vector<Run> runs;
  for (int place = 0; const Position& offset : register_offsets(layout)) {
    if (offset.column % length == 0 && offset.row < layout.rows && offset.column < layout.columns) {
      Run& run = runs.emplace_back(Run{.offset = offset});
      for (int i = 0; i < length; ++i) {
        run.registers.push_back(place + i * step);
      }
    }
    ++place;
  }
  std::ranges::sort(runs, {},
                    [](const Run& run) { return std::pair{run.offset.row, run.offset.column}; });
  return runs;
}

Value<i32> own_digit(const Digit& digit) {
  const Team team = current_team();
  const int end = digit.step * digit.extent;
  const auto digit_of = [&](const Value<i32>& number, int step, bool is_last) {
    const Value<i32> rest = step == 1 ? number : number / step;
    return is_last ? rest : rest % digit.extent;
  };
  if (end <= warp_size) {
    return digit_of(Scope::current().lane(), digit.step, end == warp_size);
  }
  return digit.step >= warp_size ? digit_of(team.warp, digit.step / warp_size, end == team.size())
                                 : digit_of(team.thread, digit.step, end == team.size());
}

Placement::Placement(const TileLayout& layout)
    : layout_(layout),
      origin_{.row = own_origin(layout.row_of.rows), .column = own_origin(layout.column_of.rows)},
      last_origin_{.row = layout.row_of.rows(layout.warps() * warp_size - 1),
                   .column = layout.column_of.rows(layout.warps() * warp_size - 1)},
      offsets_(register_offsets(layout)) {}

StagedPosition Placement::position(int place) const {
  return {.row = origin_.row + offset(place).row, .column = origin_.column + offset(place).column};
}

Value<bool> Placement::holds(int place) const {
  return lies_in(place, {}, layout_.rows, layout_.columns);
}

Value<bool> Placement::holds_column(int place) const {
  return lies_between(origin_.column, last_origin_.column, offset(place).column, 0,
                      layout_.columns);
}

Value<bool> Placement::lies_in(int place, const StagedPosition& corner, int rows,
                               int columns) const {
  const Position& at = offset(place);
  const Value<bool> in_rows = lies_between(origin_.row, last_origin_.row, at.row, corner.row, rows);
  return both(in_rows,
              lies_between(origin_.column, last_origin_.column, at.column, corner.column, columns));
}

Value<bool> Placement::is_owner() const {
  Value<bool> owns = true;
  for (const Digit& digit : thread_digits(layout_)) {
    if (digit.replicates()) {
      owns = both(owns, own_digit(digit) == 0);
    }
  }
  return owns;
}

Value<bool> both(const Value<bool>& a, const Value<bool>& b) {
  if (a.known()) {
    return *a.known() ? b : a;
  }
  if (b.known()) {
    return *b.known() ? a : b;
  }
  return a & b;
}

}  // namespace cubist::detail
