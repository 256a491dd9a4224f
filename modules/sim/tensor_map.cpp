// TMA tensor maps: the driver's checks, and the bytes of a box.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.sim;

import cubist.ir;
import :tensor_map;

namespace cubist::sim {
namespace {

using detail::concat;

constexpr i64 max_extent = i64{1} << 32U;
constexpr i64 stride_limit = i64{1} << 40U;
constexpr int max_box_extent = 256;
constexpr int max_element_stride = 8;
constexpr int max_pixels = 1024;

}  // namespace

TensorMap::TensorMap(const ir::TensorMapRecipe& recipe, const ir::Binding& binding)
    : recipe_(&recipe), address_(binding[recipe.address]), strides_{size_of(recipe.type)} {
  for (const ir::ExpressionId extent : recipe.extents) {
    extents_.push_back(binding[extent]);
  }
  for (const ir::ExpressionId stride : recipe.byte_strides) {
    strides_.push_back(binding[stride]);
  }
}

bool TensorMap::is_empty() const {
  return std::ranges::count(extents_, 0) > 0;
}

u32 TensorMap::row_bytes() const {
  const int elements = recipe_->im2col ? recipe_->im2col->channels : recipe_->box.front();
  return elements * size_of(recipe_->type);
}

std::optional<std::string> TensorMap::find_fault() const {
  if (is_empty()) {
    return std::nullopt;
  }
  if (auto fault = find_tensor_fault()) {
    return fault;
  }
  if (auto fault = find_box_fault()) {
    return fault;
  }
  return recipe_->im2col ? find_window_fault(*recipe_->im2col) : std::nullopt;
}

std::optional<std::string> TensorMap::find_tensor_fault() const {
  if (rank() < 1 || rank() > ir::max_tensor_map_rank) {
    return concat("its rank is ", rank(), ", not from 1 to ", ir::max_tensor_map_rank);
  }
  if (address_ % granule != 0) {
    return concat("its address lies ", address_ % granule, " bytes past a multiple of 16");
  }
  for (int axis = 0; axis < rank(); ++axis) {
    if (extents_[axis] < 1 || extents_[axis] > max_extent) {
      return concat("it has an extent of ", extents_[axis], ", not from 1 to 2^32");
    }
    const i64 stride = strides_[axis];
    if (axis > 0 && (stride < 0 || stride >= stride_limit || stride % granule != 0)) {
      return concat("it has a stride of ", stride, " bytes, not a multiple of 16 below 2^40");
    }
  }
  if (recipe_->fills_nan && (!is_float(recipe_->type) || size_of(recipe_->type) == 1)) {
    return concat("it fills with NaN, which TMA cannot do for ", name_of(recipe_->type));
  }
  return std::nullopt;
}

std::optional<std::string> TensorMap::find_box_fault() const {
  for (const int extent : recipe_->box) {
    if (extent < 1 || extent > max_box_extent) {
      return concat("its box has an extent of ", extent, ", not from 1 to ", max_box_extent);
    }
  }
  for (const int stride : recipe_->element_strides) {
    if (stride < 1 || stride > max_element_stride) {
      return concat("it has an element stride of ", stride, ", not from 1 to ", max_element_stride);
    }
  }
  if (row_bytes() % granule != 0) {
    return concat("a row of its box has ", row_bytes(), " bytes, not a multiple of 16");
  }
  const auto width = static_cast<u32>(recipe_->swizzle);
  if (recipe_->swizzle != SwizzleWidth::none && row_bytes() > width) {
    return concat("a row of its box has ", row_bytes(), " bytes, more than the swizzle's ", width);
  }
  return std::nullopt;
}

std::optional<std::string> TensorMap::find_window_fault(const ir::Im2col& window) const {
  if (rank() < 3) {
    return concat("its rank is ", rank(), ", but im2col needs at least 3");
  }
  if (window.channels < 1 || window.channels > max_box_extent || window.pixels < 1 ||
      window.pixels > max_pixels) {
    return concat("it loads ", window.channels, " channels of ", window.pixels,
                  " pixels, but the limits are ", max_box_extent, " and ", max_pixels);
  }
  constexpr std::array corner_limits{32768, 128, 16};
  const int limit = corner_limits.at(rank() - 3);
  for (int axis = 0; axis < rank() - 2; ++axis) {
    const int lower = window.lower_corner[axis];
    const int upper = window.upper_corner[axis];
    if (std::min(lower, upper) < -limit || std::max(lower, upper) >= limit) {
      return concat("its corners are ", lower, " and ", upper, ", not from ", -limit, " to ",
                    limit - 1);
    }
    if (extents_[axis + 1] + upper <= lower) {
      return concat("its corners ", lower, " and ", upper, " leave nothing of an extent of ",
                    extents_[axis + 1]);
    }
  }
  return std::nullopt;
}

bool TensorMap::starts_in_window(std::span<const i64> coordinates) const {
  if (!recipe_->im2col) {
    return true;
  }
  const ir::Im2col& window = *recipe_->im2col;
  for (int axis = 1; axis < rank() - 1; ++axis) {
    if (coordinates[axis] < window.lower_corner[axis - 1] ||
        coordinates[axis] >= extents_[axis] + window.upper_corner[axis - 1]) {
      return false;
    }
  }
  return true;
}

i64 TensorMap::rows() const {
  if (recipe_->im2col) {
    return recipe_->im2col->pixels;
  }
  i64 count = 1;
  for (int axis = 1; axis < rank(); ++axis) {
    count *= ceil_div(recipe_->box[axis], recipe_->element_strides[axis]);
  }
  return count;
}

void TensorMap::advance(std::span<i64> at, std::span<const i64> start) const {
  const std::optional<ir::Im2col>& window = recipe_->im2col;
  for (int axis = 1; axis < rank(); ++axis) {
    at[axis] += recipe_->element_strides[axis];
    if (axis == rank() - 1) {
      return;
    }
    const i64 end =
        window ? extents_[axis] + window->upper_corner[axis - 1] : start[axis] + recipe_->box[axis];
    if (at[axis] < end) {
      return;
    }
    at[axis] = window ? window->lower_corner[axis - 1] : start[axis];
  }
}

void TensorMap::add_row(std::vector<Piece>& pieces, u32 shared, std::span<const i64> at,
                        std::span<const i64> offsets) const {
  const i64 bytes = row_bytes();
  u64 row = address_;
  for (std::size_t axis = 1; axis < at.size(); ++axis) {
    const i64 index = at[axis] + (axis <= offsets.size() ? offsets[axis - 1] : 0);
    if (index < 0 || index >= extents_[axis]) {
      pieces.push_back({.shared = shared, .bytes = row_bytes()});
      return;
    }
    row += static_cast<u64>(index) * strides_[axis];
  }
  const i64 start = at[0] * strides_[0];
  const i64 before = std::clamp<i64>(-start, 0, bytes);
  const i64 end = std::clamp(extents_[0] * strides_[0] - start, before, bytes);
  if (before > 0) {
    pieces.push_back({.shared = shared, .bytes = static_cast<u32>(before)});
  }
  if (before < bytes) {
    pieces.push_back({.shared = static_cast<u32>(shared + before),
                      .bytes = static_cast<u32>(bytes - before),
                      .present = static_cast<u32>(end - before),
                      .global = row + start + before});
  }
}

std::vector<Piece> TensorMap::box(u32 shared, std::span<const i64> coordinates,
                                  std::span<const i64> offsets) const {
  // No shared memory holds more rows than this, so a larger box fails its bounds check anyway.
  const i64 count = std::min<i64>(rows(), i64{1} << 16U);
  const u32 pitch = std::max(row_bytes(), static_cast<u32>(recipe_->swizzle));
  std::vector<i64> at(coordinates.begin(), coordinates.end());
  std::vector<Piece> pieces;
  pieces.reserve(count);
  for (u32 row = 0; row < count; ++row) {
    add_row(pieces, shared + row * pitch, at, offsets);
    advance(at, coordinates);
  }
  return pieces;
}

}  // namespace cubist::sim
