// A row that starts off a multiple of the vector is peeled: aligned vectors hold its middle, and
// each thread has single elements of its two ends. To keep the order, the vectors instead start
// before the row, and the first and the last are masked.
module;
#include <algorithm>
#include <bit>
#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import :column_order;
import :digits;
import :node;
import :row_window_state;

namespace cubist {
namespace {

using detail::AnyTensor;
using detail::Bundle;
using detail::Digits;
using detail::Segment;
using detail::WindowState;

int parts_of(int extent, int part) {
  return static_cast<int>(ceil_div(extent, part));
}

bool is_wide(const Size& extent) {
  return extent.known() >= i64{1} << 30;
}

bool is_wide(const Index& index) {
  return index.staged ? size_of(index.staged->type) == 8 : is_wide(index.host);
}

template <class T>
std::vector<Index> unravel_as(const AnyTensor& x, const Index& row) {
  Value<T> rest{row.as(dtype_of<T>)};
  std::vector<Index> indices;
  for (int axis = x.rank() - 2; axis > 0; --axis) {
    const Size extent = max(x.axis(axis).extent, 1);
    if constexpr (std::same_as<T, i32>) {
      if (!extent.known()) {
        // A negative row stays negative, and so out of range.
        const auto [quotient, remainder] = FastDivisor{extent}.divide(max(rest, 0));
        indices.emplace_back(remainder);
        rest = min(rest, quotient);
        continue;
      }
    }
    indices.emplace_back(rest % extent);
    rest = rest / extent;
  }
  indices.emplace_back(rest);
  std::ranges::reverse(indices);
  return indices;
}

std::vector<Index> unravel(const AnyTensor& x, const Index& row) {
  const auto is_long = [](const detail::Axis& axis) { return is_wide(axis.extent); };
  return is_wide(row) || std::any_of(x.axes.begin(), x.axes.end() - 1, is_long)
             ? unravel_as<i64>(x, row)
             : unravel_as<i32>(x, row);
}

/// How far `position` lies past `column`, kept between two bounds.
Value<i32> distance(const Index& column, const Size& position, int least, int most) {
  if (is_wide(column) || is_wide(position)) {
    return cast<i32>(clamp(position - Value<i64>{column.as(DType::i64)}, least, most));
  }
  return clamp(position - Value<i32>{column.as(DType::i32)}, least, most);
}

int vector_for(const AnyTensor& x, const Index& row, int rows, const WindowOptions& options) {
  if (options.vector < 0 || std::popcount(static_cast<u32>(options.vector)) > 1) {
    refuse("a window's vector is a power of two, not ", options.vector);
  }
  const int most = detail::vector_bytes / size_of(x.type);
  int vector = options.vector == 0 ? most : std::min(options.vector, most);
  if (!options.column_major) {
    return x.row_alignment() > 0 && x.type != DType::boolean ? vector : 1;
  }
  while (rows % vector != 0 || !row.is_multiple_of(vector) ||
         !x.axis(-2).extent.is_multiple_of(vector)) {
    vector /= 2;
  }
  return vector;
}

/// The threads that share a row, of a team that has them in a blocked layout.
int threads_across(int rows, int columns, int vector, const WindowOptions& options) {
  const int warps = detail::warps_for(rows, columns);
  const int threads = warps * warp_size;
  if (rows == 1) {
    return threads;
  }
  const int given = options.threads_across;
  if (given < 0 || (given != 0 && threads % given != 0)) {
    refuse("a window's threads_across divides the team's ", threads, ", which ", given,
           " does not");
  }
  const TileLayout layout =
      options.column_major ? TileLayout::blocked(std::max(columns, 2), rows, warps, vector,
                                                 given == 0 ? 0 : threads / given)
                                 .transposed()
                           : TileLayout::blocked(rows, std::max(columns, 2), warps, vector, given);
  int down = 1;
  for (const detail::Digit& digit : detail::thread_digits(layout)) {
    down *= digit.row != 0 ? digit.extent : 1;
  }
  return threads / down;
}

/// The elements by which a row of the window starts past a multiple of the vector.
Value<i32> misalignment(const WindowState& window, std::vector<Index> at) {
  at.push_back(window.column);
  const Value<u64> address = window.lead.unchecked().address(at).bits();
  return cast<i32>(cast<u32>(address) / size_of(window.lead.type)) & (window.vector - 1);
}

/// `function(segment, element)` for each register.
template <class Function>
Bundle tile_of_elements(const std::shared_ptr<const WindowState>& window,
                        const Function& function) {
  std::vector<detail::AnyValue> values;
  for (const Segment& segment : window->segments) {
    for (int element = 0; element < segment.count; ++element) {
      values.push_back(function(segment, element).any());
    }
  }
  return detail::window_tile(window, Bundle::line(std::move(values)));
}

}  // namespace

Index detail::zero_like(const Index& column) {
  return is_wide(column) ? Index{Value<i64>{0}} : Index{0};
}

Bundle detail::window_tile(const std::shared_ptr<const WindowState>& window, Bundle values) {
  const auto numbers = [window] {
    return tile_of_elements(window, [&](const Segment& segment, int element) {
      const Value<i32> column = Value<i32>{window->column.as(DType::i32)} +
                                segment.column(window->column_major ? 0 : element);
      return select(window->has(segment, element), column, -1);
    });
  };
  const auto kind = window->is_in_order ? ColumnOrder::Kind::shifted : ColumnOrder::Kind::permuted;
  return with_order(fixed_tile(window->layout, std::move(values)), {kind, numbers});
}

Value<bool> WindowState::has(const Segment& segment, int element, int count) const {
  const bool is_uniform = column_major || !may_cut_vectors;
  const Value<i32> first = segment.column(is_uniform ? 0 : element);
  const int length = column_major ? 1 : (is_uniform ? segment.count : count);
  return (first >= begin) & (first + length <= end);
}

RowWindow::State RowWindow::place(const AnyTensor& x, const Index& row, const Index& column,
                                  int rows, int columns, const WindowOptions& options, Here here) {
  const CallSite site{here};
  if (x.rank() == 1 || (options.column_major && rows == 1)) {
    WindowOptions along = options;
    along.column_major = false;
    return place(x.rank() == 1 ? x.broadcast(0, 1) : x, row, column, rows, columns, along, here);
  }
  const Size length = x.axis(-1).extent;
  const int vector = vector_for(x, row, rows, options);
  const int across = threads_across(rows, columns, vector, options);
  const int down = current_team().size() / across;

  const bool is_aligned =
      options.column_major || vector == 1 ||
      (x.row_alignment() >= vector * size_of(x.type) && column.is_multiple_of(vector));
  const bool peels = !is_aligned && !options.in_order;
  const bool ends_on_vector = length.is_multiple_of(vector) && columns % vector == 0;
  const Value<i32> row_begin = distance(column, 0, -vector, columns);
  const Value<i32> row_end = distance(column, length, 0, columns + 2 * vector);
  WindowState window{
      .lead = x,
      .column = column,
      .vector = vector,
      .column_major = options.column_major,
      .is_aligned = is_aligned,
      .may_cut_vectors = is_aligned ? !options.column_major && !ends_on_vector : !peels,
      .is_in_order = options.in_order || options.column_major,
      .row_begin = row_begin,
      .row_end = row_end,
      .begin = max(row_begin, 0),
      .end = min(row_end, columns)};

  // A thread has `depth` vectors and `singles` elements of each of its `repeats` rows.
  const int height = options.column_major ? vector : 1;
  const int width = vector / height;
  const int vectors =
      peels ? columns / width : parts_of(columns + (is_aligned ? 0 : width - 1), width);
  const int depth = parts_of(vectors, across);
  const int singles = peels ? parts_of(std::min(2 * vector - 2, columns), across) : 0;
  const int repeats = parts_of(rows, down * height);
  const int slots = depth * width + singles;
  const auto layout_of = [&](int run, int runs) {
    const detail::Digit along{.extent = across, .column = run};
    const detail::Digit apart{.extent = down, .row = height};
    return detail::make_layout(rows, run * runs * across,
                               options.column_major ? Digits{apart, along} : Digits{along, apart},
                               {{.extent = height, .row = 1},
                                {.extent = run, .column = 1},
                                {.extent = runs, .column = run * across},
                                {.extent = repeats, .row = down * height}});
  };
  const int run = options.column_major ? depth : (peels ? 1 : width);
  window.layout = layout_of(run, slots / run);
  window.slice_layout = layout_of(1, 1);

  const detail::Placement placement{window.layout};
  const Value<i32> start = placement.origin().column;
  for (int own = 0; own < repeats; ++own) {
    const int first = own * slots * height;
    window.rows.push_back({.indices = unravel(x, detail::add(row, placement.position(first).row)),
                           .held = placement.lies_in(first, {}, rows, window.layout.columns)});
    const Value<i32> early = is_aligned ? 0 : misalignment(window, window.rows.back().indices);
    const Value<i32> head = (-early - window.begin) & (vector - 1);
    const Value<i32> origin = peels ? window.begin + head + start * vector : start - early;
    for (int step = 0; step < depth; ++step) {
      const int further = options.column_major ? step : step * across * vector;
      window.segments.push_back({own, origin, further, vector});
    }
    for (int step = 0; step < singles; ++step) {
      const Value<i32> middle = max(window.end - window.begin - head, 0) & -vector;
      const Value<i32> single = start + step * across;
      window.segments.push_back(
          {own, window.begin + single + select(single < head, 0, middle), 0, 1});
    }
  }
  return std::make_shared<WindowState>(std::move(window));
}

Bundle RowWindow::column_bundle(DType type) const {
  const auto numbers = [&]<class T>(const Value<T>& first) {
    return tile_of_elements(state_, [&](const Segment& segment, int element) {
      return first + cast<T>(segment.column(state_->column_major ? 0 : element));
    });
  };
  return type == DType::i64 ? numbers(Value<i64>{state_->column.as(type)})
                            : numbers(Value<i32>{state_->column.as(type)});
}

RegisterTile<bool> RowWindow::has_column(Here here) const {
  const CallSite site{here};
  return RegisterTile<bool>{tile_of_elements(
      state_, [&](const Segment& segment, int element) { return state_->has(segment, element); })};
}

RegisterTile<bool> RowWindow::contains(Here here) const {
  const CallSite site{here};
  return RegisterTile<bool>{tile_of_elements(state_, [&](const Segment& segment, int element) {
    std::vector<Index> at = state_->rows[segment.row].indices;
    at.push_back(detail::zero_like(state_->column));
    return state_->lead.contains(at) & state_->has(segment, element);
  })};
}

RowWindow RowWindow::rows_through(FunctionRef<Row(const Row&)> map, Here here) const {
  const CallSite site{here};
  if (state_->column_major) {
    refuse("the rows of a column-major window share vectors, so they cannot move");
  }
  WindowState moved = *state_;
  moved.moves_rows = true;
  for (detail::WindowRow& row : moved.rows) {
    Row given;
    for (const Index& index : row.indices) {
      given.emplace_back(index.as(DType::i64));
    }
    const Row mapped = map(given);
    moved.lead.check_index_count(mapped.size() + 1);
    row.indices.assign(mapped.begin(), mapped.end());
  }
  RowWindow window = *this;
  window.state_ = std::make_shared<WindowState>(std::move(moved));
  return window;
}

int RowWindow::slice_count() const {
  return state_->layout.columns / state_->slice_layout.columns;
}

Bundle RowWindow::slice_bundle(const Bundle& tile, int number) const {
  const Bundle values = detail::registers_in(tile, state_->layout);
  const int height = state_->column_major ? state_->vector : 1;
  const TileLayout& layout = state_->slice_layout;
  return detail::fixed_tile(
      layout, Bundle::generate(layout.registers(), [&](int place) {
        return values.at((place / height * slice_count() + number) * height + place % height);
      }));
}

}  // namespace cubist
