module;
#include <bit>
#include <deque>
#include <numeric>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :state;

namespace cubist::detail {
namespace {

/// From (outer, inner) to the offset in elements.
SwizzledLayout outer_first(const TileFormat& format) {
  const SwizzledLayout layout = format.layout();
  return format.column_major ? compose(layout.swizzle, layout.layout.transposed()) : layout;
}

void check_format(const std::string& name, const TileFormat& format) {
  if (const char* rule = format.fault()) {
    refuse(name, " is ", format.rows, " x ", format.columns, " of ", name_of(format.type), ", but ",
           rule);
  }
}

void check_part(const Value<i32>& first, int count, int extent) {
  const std::optional<i32> known = first.known();
  if (count < 1 || count > extent || (known && (*known < 0 || *known + count > extent))) {
    refuse("a part of ", count, " from ", known ? std::to_string(*known) : "a staged position",
           " does not fit a shared tile's axis of ", extent);
  }
  if (!known) {
    promise(first.any(),
            {.lowest = 0,
             .highest = extent - count,
             .breach = concat("a part of ", count, " from {} does not fit a shared tile's axis of ",
                              extent),
             .remedy = "correct the part's position, or take the part inside an s.if_()"});
  }
}

AnySharedTile part_of_outer(AnySharedTile tile, const Value<i32>& first, int count) {
  check_part(first, count, tile.outer);
  const Value<i32> position = tile.outer_shift.known() == 0 ? first : tile.outer_shift + first;
  if (position.any().is_multiple_of(8)) {
    tile.start = tile.start.plus_bytes(position * tile.storage.row_bytes());
    tile.outer_shift = 0;
  } else {
    tile.outer_shift = position;
  }
  tile.outer = count;
  return tile;
}

AnySharedTile part_of_inner(AnySharedTile tile, const Value<i32>& first, int count) {
  check_part(first, count, tile.inner);
  const int width = tile.storage.slab_width();
  if (const std::optional<i32> known = first.known()) {
    tile.start = tile.start.plus_bytes((tile.inner_offset + *known) / width * tile.slab_bytes());
    tile.inner_offset = (tile.inner_offset + *known) % width;
  } else if (std::has_single_bit(static_cast<u32>(width)) && first.any().is_multiple_of(width)) {
    tile.start = tile.start.plus_bytes(first / width * tile.slab_bytes());
  } else {
    tile.inner_shift = tile.inner_shift.known() == 0 ? first : tile.inner_shift + first;
  }
  tile.inner = count;
  return tile;
}

}  // namespace

bool is_column_major(const AnyTensor& tensor) {
  // An axis of length 1 is contiguous whatever its stride, but a longer one makes better rows.
  const auto merit = [](const Axis& axis) {
    if (axis.extent.is(1)) {
      return 1;
    }
    return axis.stride.is(1) ? 2 : 0;
  };
  return merit(tensor.axis(-2)) > merit(tensor.axis(-1));
}

AnySharedTile AnySharedTile::allocate(const LocatedText& name, const TileFormat& format,
                                      int copies) {
  const CallSite site{name.here};
  check_format(name.text, format);
  const int pattern_bytes = 8 * static_cast<int>(format.swizzle());
  const AnyTensor buffer = Scope::allocate_shared(
      name, format.type, {copies, format.bytes() / size_of(format.type)}, pattern_bytes);
  return {.start = std::get<Address>(buffer.storage),
          .storage = format,
          .outer = format.outer(),
          .inner = format.inner()};
}

AnySharedTile AnySharedTile::allocate_for_each_team(const LocatedText& name,
                                                    const TileFormat& format) {
  const CallSite site{name.here};
  const std::optional<Team>& team = current_role().team;
  return team ? allocate(name, format, team->count).copy_number(team->index)
              : allocate(name, format);
}

AnySharedTile AnySharedTile::reused_as(const TileFormat& format) const {
  check_format("the new tile", format);
  if (!is_whole()) {
    refuse("only a whole shared tile can be reused, and this is a part of one");
  }
  if (format.bytes() > storage.bytes() || format.swizzle() > storage.swizzle()) {
    refuse("a tile of ", storage.bytes(), " bytes with a swizzle of ",
           static_cast<int>(storage.swizzle()), " cannot hold one of ", format.bytes(),
           " bytes with a swizzle of ", static_cast<int>(format.swizzle()));
  }
  return {.start = start, .storage = format, .outer = format.outer(), .inner = format.inner()};
}

AnySharedTile AnySharedTile::copy_number(const Value<i32>& copy) const {
  AnySharedTile tile = *this;
  tile.start = start.plus_bytes(copy * storage.bytes());
  return tile;
}

AnySharedTile AnySharedTile::transposed() const {
  AnySharedTile view = *this;
  view.storage.rows = storage.columns;
  view.storage.columns = storage.rows;
  view.storage.column_major = !storage.column_major;
  return view;
}

AnySharedTile AnySharedTile::part_of_rows(const Value<i32>& first, int count) const {
  return storage.column_major ? part_of_inner(*this, first, count)
                              : part_of_outer(*this, first, count);
}

AnySharedTile AnySharedTile::part_of_columns(const Value<i32>& first, int count) const {
  return transposed().part_of_rows(first, count).transposed();
}

int AnySharedTile::run_length() const {
  int run = std::gcd(std::gcd(inner, inner_offset), 16 / element_bytes());
  while (!inner_shift.any().is_multiple_of(run)) {
    run /= 2;
  }
  return run;
}

bool AnySharedTile::is_whole_boxes() const {
  const bool slabs_are_aligned = slab_bytes() % 128 == 0 || storage.inner() == storage.slab_width();
  return !storage.padded && !is_shifted() && inner_offset == 0 &&
         inner % storage.slab_width() == 0 && slabs_are_aligned && (outer % 8 == 0 || outer <= 256);
}

int AnySharedTile::plain_offset(int outer_index, int inner_index) const {
  return outer_first(storage).layout(outer_index, inner_offset + inner_index) * element_bytes();
}

Address AnySharedTile::address(const Value<i32>& outer_index, const Value<i32>& inner_index,
                               int more_outer, int more_inner) const {
  // Whole slabs and whole groups of 8 rows leave the swizzle's pattern as it is.
  const int near_outer = more_outer % 8;
  const int near_inner = (inner_offset + more_inner) % storage.slab_width();
  const Value<u32> outer_position = cast<u32>(outer_index + (outer_shift + near_outer));
  const Value<u32> inner_position = cast<u32>(inner_index + (inner_shift + near_inner));
  const Value<u32> near = outer_first(storage)(outer_position, inner_position) * element_bytes();
  return start.plus_bytes(near).plus_bytes(
      plain_offset(more_outer - near_outer, more_inner - near_inner));
}

Address AnySharedTile::element(const Value<i32>& row, const Value<i32>& column, int more_rows,
                               int more_columns) const {
  return storage.column_major ? address(column, row, more_columns, more_rows)
                              : address(row, column, more_rows, more_columns);
}

Address AnySharedTile::pointer(const Value<i32>& row, const Value<i32>& column) const {
  const int size = element_bytes();
  const int width = storage.is_vector() ? 16 : storage.row_bytes();
  const int stored_bytes = storage.padded ? width : storage.stored_inner() * size;
  const Value<i32> first_byte = (inner_shift + inner_offset) * size;
  // A whole axis includes the padding with which it is stored.
  const int row_count = outer == storage.outer() ? storage.stored_outer() : outer;
  const int byte_count = inner == storage.inner() ? stored_bytes : inner * size;
  return element(row, column)
      .in_tile({.swizzle = storage.swizzle(),
                .width = width,
                .slab_rows = storage.stored_outer(),
                .is_plain = storage.is_vector() || stored_bytes == 16,
                .row = (outer_shift + (storage.column_major ? column : row)).any(),
                .byte = (first_byte + (storage.column_major ? row : column) * size).any(),
                .end_row = (outer_shift + row_count).any(),
                .end_byte = (first_byte + byte_count).any()});
}

}  // namespace cubist::detail
