// The checks on what moves more than 16 bytes through a pointer into a shared tile.
module;
#include <cstddef>
#include <optional>
#include <string>
#include <utility>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

constexpr int chunk_bytes = 16;
constexpr int pattern_rows = 8;

/// Refused if expansion can tell that the condition fails, and else left to the simulator.
void demand(const Value<bool>& condition, std::string breach, std::string remedy) {
  if (condition.known() == false) {
    refuse(breach, "; ", remedy);
  }
  if (!condition.known()) {
    promise(cast<i32>(condition).any(),
            {.lowest = 1, .highest = 1, .breach = std::move(breach), .remedy = std::move(remedy)});
  }
}

std::string spelling(SwizzleWidth swizzle) {
  return swizzle == SwizzleWidth::none ? "SwizzleWidth::none"
                                       : concat("SwizzleWidth::b", static_cast<int>(swizzle));
}

std::string describe(const TilePlace& place) {
  if (place.is_plain) {
    return "this shared tile is a plain array, with SwizzleWidth::none";
  }
  return concat("this shared tile lies in slabs of ", place.slab_rows, " rows of ", place.width,
                " bytes, with ", spelling(place.swizzle));
}

void check_starts_pattern(const TilePlace& place, const char* user) {
  demand(Value<i32>{place.row} % pattern_rows == 0,
         concat(user, " starts within a group of 8 rows of a shared tile"),
         "start it at a multiple of 8 rows (columns, if the tile is column-major)");
}

/// Whether the box's inner axes make up exactly `rows` rows, so that the others count slabs.
bool has_slabs_of(const ir::TensorMapRecipe& map, int rows) {
  i64 product = 1;
  for (std::size_t axis = 1; axis < map.box.size() && product < rows; ++axis) {
    product *= ceil_div(map.box[axis], map.element_strides[axis]);
  }
  return product == rows;
}

}  // namespace

void TilePlace::check_run(const Value<i32>& bytes, const char* user) const {
  constexpr int unswizzled_bytes = 128;  // at the start of each group of 8 rows
  if (bytes.known().value_or(chunk_bytes + 1) <= chunk_bytes || is_plain) {
    return;
  }
  const Value<bool> is_in_order =
      (Value<i32>{row} % pattern_rows * width < unswizzled_bytes) | (swizzle == SwizzleWidth::none);
  demand(
      (bytes <= chunk_bytes) | (is_in_order & (Value<i32>{byte} % width + bytes <= width)),
      concat(user, " moves consecutive bytes, but ", describe(*this),
             ", so only 16 bytes are in order"),
      "use copy(), or move 16 bytes at a time; for data that is in the tile's order already, pass "
      "the pointer's untiled()");
}

void TilePlace::check_box(const ir::TensorMapRecipe& map, int box_bytes) const {
  const int element_bytes = size_of(map.type);
  const int row_bytes = (map.im2col ? map.im2col->channels : map.box.front()) * element_bytes;
  const int box_rows = box_bytes / row_bytes;
  const bool is_swizzled = map.swizzle != SwizzleWidth::none;
  if (!is_swizzled && (box_rows == 1 || is_plain)) {
    return check_run(box_bytes, "this box");
  }
  // A swizzled box's rows lie as far apart as the swizzle is wide, even if they are shorter.
  if (map.swizzle != swizzle || (!is_swizzled && row_bytes != width)) {
    refuse(describe(*this), ", but a box of ", map.name, " has rows of ", row_bytes,
           " bytes, with ", spelling(map.swizzle),
           "; use copy(), or give the map that swizzle and ", "a box ", width / element_bytes,
           " elements wide, and move one slab at a time");
  }
  check_starts_pattern(*this, "a box");
  demand(Value<i32>{byte} % width == 0,
         concat("a box starts within a slab, where ", describe(*this)),
         concat("start it at a multiple of ", width / element_bytes, " elements along a row"));

  const int slabs = has_slabs_of(map, slab_rows) ? box_rows / slab_rows : 1;
  demand((Value<i32>{row} + box_rows / slabs <= Value<i32>{end_row}) &
             (Value<i32>{byte} + ((slabs - 1) * width + row_bytes) <= Value<i32>{end_byte}),
         concat("a box of ", box_rows, " rows of ", row_bytes, " bytes of ", map.name,
                " does not fit from its pointer on, where ", describe(*this)),
         "give the map a smaller box, or correct the pointer");
}

void TilePlace::check_descriptor(SwizzleWidth described) const {
  if (width != static_cast<int>(swizzle)) {
    refuse("wgmma cannot read a shared tile with padded rows; leave padded() out of its spec");
  }
  if (described != swizzle) {
    refuse(describe(*this), ", but its descriptor says ", spelling(described),
           "; give it the tile's swizzle, or use mma()");
  }
  check_starts_pattern(*this, "a descriptor");
}

}  // namespace cubist::detail
