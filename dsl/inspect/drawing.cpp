// Layouts, banks and fragments as grids of coloured cells.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.inspect;

import cubist.ir;

namespace cubist {
namespace {

using detail::concat;

constexpr int margin = 16;
constexpr int line_height = 18;
constexpr int letter_width = 8;  // at least that of the font, to size the page
constexpr int most_shown = 32;
constexpr int bank_bytes = 4;
constexpr int pass_bytes = 128;

/// Eight hues, each in a strong and a pale shade, on which black text reads.
std::string_view colour(int hue, bool pale = false) {
  constexpr std::array strong{"#8ec1ec", "#ffc078", "#96d89a", "#f7a3a3",
                              "#c6aef2", "#f1e06e", "#7fd8d3", "#cdc3b8"};
  constexpr std::array light{"#d6e9f9", "#ffe8cc", "#d9f2da", "#fcdede",
                             "#ebe2fb", "#faf4c6", "#d2f2f0", "#ece8e3"};
  return (pale ? light : strong).at(hue % strong.size());
}

std::string label(int x, int y, std::string_view text, std::string_view style = "") {
  return concat(R"(<text x=")", x, R"(" y=")", y, '"', style, '>', xml_text(text), "</text>");
}

std::string box(int x, int y, int width, int height, std::string_view fill) {
  return concat(R"(<rect x=")", x, R"(" y=")", y, R"(" width=")", width, R"(" height=")", height,
                R"(" fill=")", fill, R"("/>)");
}

struct Cell {
  std::string text;
  std::string_view fill;
};

struct Grid {
  int rows = 0;
  int columns = 0;
  int shown_rows = std::min(rows, most_shown);
  int shown_columns = std::min(columns, most_shown);
  int columns_in_cell = 1;
  std::function<Cell(int row, int column)> cell;

  [[nodiscard]] std::string size() const {
    const std::string whole = concat(rows, " x ", columns * columns_in_cell);
    return shown_rows == rows && shown_columns == columns
               ? whole
               : concat("The first ", shown_rows, " x ", shown_columns * columns_in_cell, " of ",
                        whole);
  }

  /// With the numbers of its columns above, and of its rows to the left.
  [[nodiscard]] Picture draw() const {
    std::vector<Cell> cells;
    std::size_t longest = 2;
    for (int i = 0; i < shown_rows * shown_columns; ++i) {
      cells.push_back(cell(i / shown_columns, i % shown_columns));
      longest = std::max(longest, cells.back().text.size());
    }
    const int width = (static_cast<int>(longest) + 1) * letter_width;
    constexpr int height = 22;
    constexpr int left = 3 * letter_width;
    constexpr int baseline = 15;
    constexpr std::string_view grey = R"( fill="#666")";
    std::string shapes = R"(<g text-anchor="middle">)";
    for (int column = 0; column < shown_columns; ++column) {
      shapes += label(left + column * width + width / 2, baseline, concat(column * columns_in_cell),
                      grey);
    }
    for (int row = 0; row < shown_rows; ++row) {
      const int y = (row + 1) * height;
      shapes += '\n' + label(letter_width, y + baseline, concat(row), grey);
      for (int column = 0; column < shown_columns; ++column) {
        const Cell& each = cells[row * shown_columns + column];
        const int x = left + column * width;
        shapes += box(x, y, width - 1, height - 1, each.fill);
        shapes += label(x + width / 2, y + baseline, each.text);
      }
    }
    return {left + shown_columns * width, (shown_rows + 1) * height, shapes + "</g>"};
  }
};

void check_layout(const Layout& layout) {
  for (const Modes& axis : {layout.rows, layout.columns}) {
    for (const Mode& mode : axis) {
      if (mode.extent < 1 || mode.stride < 0) {
        throw InputError(concat("cannot draw the layout ", describe(layout),
                                ": it needs positive extents and no negative stride"));
      }
    }
  }
}

std::string formula(const SwizzledLayout& layout) {
  return layout.swizzle.bits == 0 ? describe(layout.layout) : describe(layout);
}

/// A bank conflict: lanes of one request that access different addresses in one bank serialise.
int passes(const std::set<int>& addresses) {
  std::map<int, int> queues;
  int longest = 0;
  for (const int address : addresses) {
    longest = std::max(longest, ++queues[address % pass_bytes]);
  }
  return longest;
}

/// The accumulators of a kernel's MMAs: columns, and the warps that hold them.
std::set<std::pair<int, int>> accumulators_of(const ir::Kernel& kernel) {
  std::set<std::pair<int, int>> shapes;
  ir::walk(kernel.body, [&](const ir::Operation& operation) {
    if (operation.opcode == ir::Opcode::wgmma) {
      shapes.emplace(operation.get<ir::Wgmma>().n, 4);
    } else if (operation.opcode == ir::Opcode::mma_sync) {
      shapes.emplace(8, 1);
    }
  });
  return shapes;
}

/// A box lies in shared memory as dense rows of its innermost axis.
Layout rows_of_box(const ir::TensorMapRecipe& map) {
  if (map.im2col) {
    return Layout::row_major(map.im2col->pixels, map.im2col->channels);
  }
  i64 rows = 1;
  for (std::size_t axis = 1; axis < map.box.size(); ++axis) {
    rows *= ceil_div(map.box[axis], map.element_strides[axis]);
  }
  return Layout::row_major(static_cast<int>(rows), map.box.front());
}

Picture draw_buffers(const std::vector<SharedBufferUse>& buffers, int capacity) {
  constexpr int bar_width = 480;
  const auto scaled = [&](int bytes) {
    return static_cast<int>(i64{bytes} * bar_width / capacity);
  };
  Picture picture{.width = bar_width, .height = 4};
  int hue = 0;
  for (const SharedBufferUse& buffer : buffers) {
    const std::string text = concat(buffer.name, ": ", buffer.bytes, " bytes");
    const int y = picture.height;
    picture.shapes += concat(box(0, y, bar_width, line_height - 2, "#f1f1f1"),
                             box(scaled(buffer.offset), y, std::max(scaled(buffer.bytes), 2),
                                 line_height - 2, colour(hue++)),
                             label(bar_width + letter_width, y + 12, text), '\n');
    const auto letters = static_cast<int>(text.size()) + 1;
    picture.width = std::max(picture.width, bar_width + letters * letter_width);
    picture.height += line_height;
  }
  return picture;
}

}  // namespace

void Drawing::add_layout(std::string_view title, const Layout& layout) {
  add_layout(title, SwizzledLayout{.layout = layout});
}

void Drawing::add_layout(std::string_view title, const SwizzledLayout& layout) {
  check_layout(layout.layout);
  constexpr int run = 8;
  const Grid grid{.rows = layout.layout.rows.extent(),
                  .columns = layout.layout.columns.extent(),
                  .cell = [&](int row, int column) {
                    const int offset = layout(row, column);
                    return Cell{concat(offset), colour(offset / run, offset / (8 * run) % 2 == 1)};
                  }};
  add(title,
      {concat(grid.size(), " elements: ", formula(layout)),
       concat("Each cell holds its offset. The colour changes every ", run, " offsets.")},
      grid.draw());
}

void Drawing::add_banks(std::string_view title, const SwizzledLayout& layout, int element_bytes,
                        int access_bytes) {
  check_layout(layout.layout);
  if ((access_bytes != 4 && access_bytes != 8 && access_bytes != 16) || element_bytes < 1 ||
      access_bytes % element_bytes != 0) {
    throw InputError(concat("an access takes 4, 8 or 16 bytes in whole elements, but has ",
                            access_bytes, " in elements of ", element_bytes));
  }
  const int run = access_bytes / element_bytes;
  const int lanes = pass_bytes / access_bytes;
  const int columns = layout.layout.columns.extent();
  const auto address = [&](int row, int access) {
    const int first = layout(row, access * run);
    for (int i = 0; i < run; ++i) {
      if (columns % run != 0 || first % run != 0 || layout(row, access * run + i) != first + i) {
        throw InputError(concat("the rows of ", formula(layout),
                                " are not made of aligned runs of ", access_bytes,
                                " bytes: take smaller accesses, or the transpose"));
      }
    }
    return first * element_bytes;
  };
  const int rows = layout.layout.rows.extent();
  const Grid grid{.rows = rows,
                  .columns = static_cast<int>(ceil_div(columns, run)),
                  .shown_rows = std::min({rows, 2 * lanes, most_shown}),
                  .columns_in_cell = run,
                  .cell = [&](int row, int access) {
                    const int bank = address(row, access) % pass_bytes / bank_bytes;
                    const int last = bank + access_bytes / bank_bytes - 1;
                    return Cell{bank == last ? concat(bank) : concat(bank, '-', last),
                                colour(bank / 4, bank % 4 >= 2)};
                  }};
  int worst = 0;
  for (int access = 0; access < grid.shown_columns; ++access) {
    std::set<int> together;
    for (int row = 0; row < std::min(rows, lanes); ++row) {
      together.insert(address(row, access));
    }
    worst = std::max(worst, passes(together));
  }
  add(title,
      {concat(grid.size(), " elements: ", formula(layout)),
       concat("Each cell is ", access_bytes, " bytes, and holds the banks that they lie in."),
       concat(std::min(rows, lanes), " lanes that go down a column ",
              worst == 1 ? "have no bank conflict."
                         : concat("conflict, and take ", worst, " passes."))},
      grid.draw());
}

void Drawing::add_banks(std::string_view title, const TileFormat& tile) {
  if (const char* rule = tile.fault()) {
    throw InputError(concat("cannot draw this tile: ", rule));
  }
  SwizzledLayout layout = tile.layout();
  if (tile.column_major) {
    layout.layout = layout.layout.transposed();
  }
  add_banks(concat(title, tile.column_major ? " (transposed)" : ""), layout, size_of(tile.type));
}

void Drawing::add_fragment(std::string_view title, int rows, int columns, int warps) {
  constexpr int largest = 1024;
  if (warps < 1 || warps > warp_size || rows < 1 || rows > largest || rows % (16 * warps) != 0 ||
      columns < 1 || columns > largest || columns % 8 != 0) {
    throw InputError(concat("cannot draw a register tile of ", rows, " x ", columns, " for ", warps,
                            " warps: it takes 1 to 32 warps, 16 rows at a time for each, and 8 "
                            "columns at a time, up to ",
                            largest));
  }
  const Layout owners = fragment_layout(rows, columns, warps);
  std::vector<std::pair<int, int>> owner_of(owners.size());
  for (int thread = 0; thread < owners.rows.extent(); ++thread) {
    for (int element = 0; element < owners.columns.extent(); ++element) {
      owner_of[owners(thread, element)] = {thread, element};
    }
  }
  const Grid grid{.rows = rows,
                  .columns = columns,
                  .shown_columns = std::min(columns, 16),
                  .cell = [&](int row, int column) {
                    const auto [thread, element] = owner_of[row * columns + column];
                    const int hue = thread % 4 + thread / warp_size % 2 * 4;
                    return Cell{concat(thread, ':', element), colour(hue, thread / 4 % 2 == 1)};
                  }};
  add(title,
      {concat(grid.size(), " elements, in the registers of ", warps * warp_size, " threads."),
       "Each cell holds its thread, and its number among that thread's elements."},
      grid.draw());
}

void Drawing::add_program(const Program& program) {
  for (int i = 0; i < std::ssize(program.kernels); ++i) {
    const ir::Kernel& kernel = program.kernels[i];
    const int capacity = program.target.shared_bytes;
    add(concat(kernel.name, ": shared memory"),
        {concat(kernel.shared_bytes(), " of the ", capacity, " bytes that a block may have.")},
        draw_buffers(shared_buffers_of(program, i), capacity));
    std::set<std::pair<std::string, std::string>> drawn;
    for (const ir::TensorMapRecipe& map : program.plan.launches[i].tensor_maps) {
      const SwizzledLayout layout =
          compose(Swizzle::of(map.swizzle, size_of(map.type)), rows_of_box(map));
      if (drawn.emplace(map.name, describe(layout)).second) {
        add_banks(concat(kernel.name, ": a TMA box of ", map.name, ", in ", name_of(map.type)),
                  layout, size_of(map.type));
      }
    }
    for (const auto& [columns, warps] : accumulators_of(kernel)) {
      add_fragment(concat(kernel.name, ": the accumulator of ", warps == 1 ? "mma.sync" : "wgmma"),
                   16 * warps, columns, warps);
    }
  }
}

void Drawing::add(std::string_view title, const std::vector<std::string>& captions,
                  const Picture& picture) {
  int y = line_height;
  std::size_t longest = title.size();
  std::string heading = label(0, y - 4, title, R"( font-weight="bold")");
  for (const std::string& caption : captions) {
    heading += label(0, y + line_height - 4, caption);
    y += line_height;
    longest = std::max(longest, caption.size());
  }
  pictures_.push_back(
      {std::max(picture.width, static_cast<int>(longest) * letter_width), y + picture.height,
       concat(heading, "\n<g transform=\"translate(0 ", y, ")\">", picture.shapes, "</g>")});
}

std::string Drawing::svg() const {
  std::string body;
  int width = 0;
  int height = margin;
  for (const Picture& picture : pictures_) {
    body += concat(R"(<g transform="translate()", margin, ' ', height, ")\">", picture.shapes,
                   "</g>\n");
    width = std::max(width, picture.width);
    height += picture.height + margin;
  }
  width += 2 * margin;
  return concat(R"(<svg xmlns="http://www.w3.org/2000/svg" width=")", width, R"(" height=")",
                height, R"(" viewBox="0 0 )", width, ' ', height,
                R"(" font-family="monospace" font-size="12">)", '\n',
                box(0, 0, width, height, "white"), '\n', body, "</svg>\n");
}

}  // namespace cubist
