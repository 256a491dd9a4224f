module;
#include <algorithm>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

constexpr int tma_unit = 16;

/// The view's axes, then the fixed ones.
const Axis& axis_at(const AnyTensor& tensor, int number) {
  return number < tensor.rank() ? tensor.axes[number] : tensor.fixed[number - tensor.rank()].axis;
}

int axis_count(const AnyTensor& tensor) {
  return tensor.rank() + static_cast<int>(tensor.fixed.size());
}

/// Whether moving along the axis can change the address.
bool moves(const Axis& axis) {
  return !axis.root_extent.is(1) && !axis.stride.is(0);
}

std::string pitch_rule(const AnyTensor& tensor, const Axis& axis, const std::string& bytes) {
  return concat("TMA needs pitches that are multiples of 16 bytes, but axis ", axis.root, " of ",
                tensor.name, " has a pitch of ", bytes, " bytes");
}

std::string ragged_edge_rule(const AnyTensor& tensor, const std::string& bytes) {
  return concat("TMA stores 16 bytes at a time, so it would write past the rows of ", tensor.name,
                ", which have ", bytes, " bytes");
}

std::string contiguity_rule(const AnyTensor& tensor) {
  return concat("TMA needs the last axis of ", tensor.name, " to have a stride of 1");
}

bool is_contiguous(const Axis& axis) {
  return axis.stride.is(1) || axis.root_extent.is(1);
}

/// A map of tf32 rounds what it loads, so one that only copies calls its elements f32.
DType map_type(const AnyTensor& tensor, bool rounds_to_tf32) {
  if (rounds_to_tf32 && tensor.type != DType::f32) {
    refuse("only f32 rounds to tf32, but ", tensor.name, " holds ", name_of(tensor.type));
  }
  if (rounds_to_tf32) {
    return DType::tf32;
  }
  return tensor.type == DType::tf32 ? DType::f32 : tensor.type;
}

const Index& index_at(const AnyTensor& tensor, Indices corner, int number) {
  return number < tensor.rank() ? corner[number] : tensor.fixed[number - tensor.rank()].index;
}

void check_box_rows(const AnyTensor& tensor, int elements, SwizzleWidth swizzle) {
  const i64 bytes = i64{elements} * size_of(tensor.type);
  if (bytes % tma_unit != 0) {
    refuse("a row of a box of ", tensor.name, " has ", bytes,
           " bytes, but TMA needs a multiple of 16");
  }
  if (swizzle != SwizzleWidth::none && bytes > static_cast<int>(swizzle)) {
    refuse("a row of a box of ", tensor.name, " has ", bytes, " bytes, more than its swizzle's ",
           static_cast<int>(swizzle), "; copy narrower boxes");
  }
}

}  // namespace

std::optional<std::string> tma_obstacle(const AnyTensor& tensor, bool for_store) {
  const Target& target = Expansion::current().program.target;
  if (!target.has(Feature::tma)) {
    return concat(name_of(target), " has no TMA");
  }
  if (!tensor.is_global() || tensor.rank() == 0) {
    return concat("TMA needs ", tensor.name, " to be a tensor in global memory");
  }
  if (!is_contiguous(tensor.axes.back())) {
    return contiguity_rule(tensor);
  }
  if (tensor.alignment % tma_unit != 0) {
    return concat("TMA needs ", tensor.name, " to start at a multiple of 16 bytes");
  }
  int moving_axes = 0;
  for (int number = 0; number < axis_count(tensor); ++number) {
    const Axis& axis = axis_at(tensor, number);
    const Size pitch = axis.stride * size_of(tensor.type);
    if (number != tensor.rank() - 1 && moves(axis) && !pitch.is_multiple_of(tma_unit)) {
      return pitch_rule(tensor, axis, pitch.describe());
    }
    moving_axes += moves(axis) || (number < tensor.rank() && number >= tensor.rank() - 2) ? 1 : 0;
  }
  if (moving_axes > ir::max_tensor_map_rank) {
    return concat("TMA takes ", ir::max_tensor_map_rank, " axes, but ", tensor.name, " has ",
                  moving_axes);
  }
  const Size row_bytes = tensor.axes.back().root_extent * size_of(tensor.type);
  if (for_store && !row_bytes.is_multiple_of(tma_unit)) {
    return ragged_edge_rule(tensor, row_bytes.describe());
  }
  return std::nullopt;
}

void demand_tma(AnyTensor& tensor, const Condition& is_empty, bool for_store) {
  const int unit = tma_unit / size_of(tensor.type);
  tensor.demands_tma = true;
  auto contiguous = std::ranges::find_if(
      tensor.axes, [](const Axis& axis) { return axis.stride.is(1) && !axis.extent.is(1); });
  if (contiguous == tensor.axes.end()) {
    contiguous = std::ranges::find_if(tensor.axes, is_contiguous);
  }
  if (contiguous == tensor.axes.end()) {
    require(is_empty, contiguity_rule(tensor));
    return;
  }
  for (Axis& axis : tensor.axes) {
    if (&axis != &*contiguous) {
      require((axis.stride % unit == 0) | (axis.extent <= 1) | is_empty,
              pitch_rule(tensor, axis, "{}"), {axis.stride * size_of(tensor.type)});
      axis.stride = axis.stride.assuming_multiple_of(unit);
    } else if (for_store) {
      require((axis.extent % unit == 0) | is_empty, ragged_edge_rule(tensor, "{}"),
              {axis.extent * size_of(tensor.type)});
      axis.extent = axis.extent.assuming_multiple_of(unit);
      axis.root_extent = axis.extent;
    }
  }
}

AnyTensorMap::AnyTensorMap(const AnyTensor& tensor, const std::vector<int>& box,
                           const TensorMapOptions& options)
    : tensor_(tensor),
      recipe_{.name = tensor.name,
              .type = map_type(tensor, options.rounds_to_tf32),
              .swizzle = options.swizzle,
              .l2_promotion_bytes = options.l2_promotion_bytes,
              .fills_nan = options.fills_nan} {
  const std::vector<int> strides =
      options.element_strides.empty() ? std::vector(box.size(), 1) : options.element_strides;
  if (box.size() != tensor.axes.size() || strides.size() != box.size()) {
    refuse(tensor.name, " has rank ", tensor.rank(), ", but its box has ", box.size(),
           " extents and ", strides.size(), " element strides");
  }
  if (!std::ranges::all_of(box, [](int side) { return side >= 1 && side <= 256; })) {
    refuse("each side of a TMA box is 1 to 256, but this one is ", join(box, " x "),
           "; copy several smaller boxes");
  }
  if (!std::ranges::all_of(strides, [](int stride) { return stride >= 1 && stride <= 8; })) {
    refuse("TMA's element strides are 1 to 8, not (", join(strides), ")");
  }
  if (!strides.empty() && strides.back() != 1) {
    refuse("TMA cannot skip elements along the last axis, so its element stride is 1, not ",
           strides.back(), "; copy whole rows, and take every nth element from shared memory");
  }
  describe_axes(box, strides);
  check_box_rows(tensor, box.back(), options.swizzle);
}

AnyTensorMap::AnyTensorMap(const AnyTensor& tensor, const Im2colWindow& window,
                           SwizzleWidth swizzle)
    : tensor_(tensor),
      recipe_{.name = tensor.name, .type = map_type(tensor, false), .swizzle = swizzle} {
  const std::size_t spatial = window.strides.size();
  if (spatial + 2 != tensor.axes.size() || window.lower_corner.size() != spatial ||
      window.upper_corner.size() != spatial) {
    refuse(tensor.name, " has ", tensor.rank() - 2,
           " spatial axes, so the window needs that many strides, and corners of that length");
  }
  recipe_.im2col = {.lower_corner = {window.lower_corner.rbegin(), window.lower_corner.rend()},
                    .upper_corner = {window.upper_corner.rbegin(), window.upper_corner.rend()},
                    .channels = window.channels,
                    .pixels = window.pixels};
  std::vector<int> strides{1};
  strides.insert(strides.end(), window.strides.begin(), window.strides.end());
  strides.push_back(1);
  describe_axes(std::vector(strides.size(), 0), strides);
  recipe_.box.clear();
  check_box_rows(tensor, window.channels, swizzle);
}

void AnyTensorMap::describe_axes(const std::vector<int>& box,
                                 const std::vector<int>& element_strides) {
  if (const auto obstacle = tma_obstacle(tensor_, false)) {
    refuse(*obstacle,
           "; pad the tensor, or, where the layout is known only at launch, declare it TmaIn or "
           "TmaOut");
  }
  recipe_.address = std::get<GlobalStorage>(tensor_.storage).address.expression();
  const auto keep = [&](int number, int extent, int element_stride) {
    const Axis& axis = axis_at(tensor_, number);
    require(axis.root_extent <= std::numeric_limits<i32>::max(),
            concat("TMA's coordinates are i32, but axis ", axis.root, " of ", tensor_.name,
                   " has {} elements"),
            {axis.root_extent});
    if (!kept_axes_.empty()) {
      // The stride of an axis of length 1 may be anything, but the driver wants a valid one.
      const Size pitch =
          select(axis.root_extent <= 1, Size{tma_unit}, axis.stride * size_of(tensor_.type));
      recipe_.byte_strides.push_back(pitch.expression());
    }
    kept_axes_.push_back(number);
    recipe_.extents.push_back(axis.root_extent.expression());
    recipe_.box.push_back(extent);
    recipe_.element_strides.push_back(element_stride);
  };
  for (int number = tensor_.rank() - 1; number >= 0; --number) {
    if (box[number] != 1 || number >= tensor_.rank() - 2 || moves(tensor_.axes[number])) {
      keep(number, box[number], element_strides[number]);
    }
  }
  for (int number = axis_count(tensor_) - 1; number >= tensor_.rank(); --number) {
    if (moves(axis_at(tensor_, number))) {
      keep(number, 1, 1);
    }
  }
}

int AnyTensorMap::box_bytes() const {
  i64 elements = recipe_.im2col ? recipe_.im2col->pixels * recipe_.im2col->channels : 1;
  for (std::size_t axis = 0; axis < recipe_.box.size(); ++axis) {
    elements *=
        axis == 0 ? recipe_.box[0] : ceil_div(recipe_.box[axis], recipe_.element_strides[axis]);
  }
  return static_cast<int>(elements * size_of(recipe_.type));
}

/// The hardware checks neither an axis that the map leaves out nor the window of a single index.
Value<bool> AnyTensorMap::misses_unseen_bounds(Indices corner) const {
  Value<bool> misses = false;
  for (int number = 0; number < axis_count(tensor_); ++number) {
    const Axis& axis = axis_at(tensor_, number);
    const auto place = std::ranges::find(kept_axes_, number) - kept_axes_.begin();
    const bool is_single = place < std::ssize(recipe_.box) && recipe_.box[place] == 1;
    if (place == std::ssize(kept_axes_) || (axis.origin && is_single)) {
      const Value<i32> index{index_at(tensor_, corner, number).saturated()};
      misses = misses | (index < 0);
      misses = misses | (index >= min(axis.extent, std::numeric_limits<i32>::max()));
    }
  }
  return misses;
}

AnyValue AnyTensorMap::box_address(const Address& address, const char* role) const {
  if (const std::optional<TilePlace>& place = address.tile_place()) {
    place->check_box(recipe_, box_bytes());
  }
  return address.in(ir::Space::shared, role);
}

void AnyTensorMap::append_coordinates(Indices corner, std::vector<AnyValue>& operands) const {
  tensor_.check_index_count(corner.size());
  for (const int number : kept_axes_) {
    const Index& index = index_at(tensor_, corner, number);
    const std::optional<Index>& origin = axis_at(tensor_, number).origin;
    operands.push_back((origin ? add(*origin, index) : index).saturated());
  }
  const Size outermost = axis_at(tensor_, kept_axes_.back()).root_extent;
  const Size beyond =
      min(ceil_div(outermost, tma_unit) * tma_unit, std::numeric_limits<i32>::max());
  operands.back() = select(misses_unseen_bounds(corner), beyond, Value<i32>{operands.back()}).any();
}

ir::TensorCopy AnyTensorMap::copy_attribute() const {
  return {.map = recorder().tensor_map_index(recipe_), .cache = tensor_.cache};
}

void AnyTensorMap::load(const Address& to, Indices corner, const MBarrier& barrier,
                        const std::optional<Value<u16>>& multicast,
                        std::span<const Value<i32>> offsets,
                        const std::optional<ir::Share>& share) const {
  std::vector<AnyValue> operands{
      box_address(to, "the destination of a TMA load"),
      barrier.address().in(ir::Space::shared, "the barrier of a TMA load")};
  append_coordinates(corner, operands);
  std::for_each(offsets.rbegin(), offsets.rend(),
                [&](const Value<i32>& offset) { operands.push_back(cast<u16>(offset).any()); });
  ir::TensorCopy attribute = copy_attribute();
  if (multicast) {
    operands.push_back(multicast->any());
    attribute.multicast = true;
    attribute.share = share;
  }
  recorder().record(ir::Opcode::tma_load, operands, {}, attribute);
}

void AnyTensorMap::store(Indices corner, const Address& from,
                         std::optional<AtomicOp> reduction) const {
  if (!tensor_.writable) {
    refuse(tensor_.name, " is read-only; declare it Out or InOut");
  }
  if (const auto obstacle = tma_obstacle(tensor_, true)) {
    refuse(*obstacle, "; copy() of a tile takes another path for such a tensor");
  }
  std::vector<AnyValue> operands{box_address(from, "the source of a TMA store")};
  append_coordinates(corner, operands);
  ir::TensorCopy attribute = copy_attribute();
  attribute.reduction = reduction;
  recorder().record(ir::Opcode::tma_store, operands, {}, attribute);
}

void AnyTensorMap::prefetch(Indices corner) const {
  std::vector<AnyValue> operands;
  append_coordinates(corner, operands);
  recorder().record(ir::Opcode::tma_prefetch, operands, {}, copy_attribute());
}

}  // namespace cubist::detail

namespace cubist {

void TensorMap::load(const Address& to, const Coordinates<any_rank>& corner,
                     const MBarrier& barrier) const {
  const CallSite site{corner.here};
  map_.load(to, corner.indices, barrier, std::nullopt);
}

void TensorMap::multicast(const Address& to, const Coordinates<any_rank>& corner,
                          const MBarrier& barrier, const Value<u16>& blocks) const {
  const CallSite site{corner.here};
  map_.load(to, corner.indices, barrier, blocks);
}

void TensorMap::store(const Coordinates<any_rank>& corner, const Address& from) const {
  const CallSite site{corner.here};
  map_.store(corner.indices, from, std::nullopt);
}

void TensorMap::reduce(AtomicOp op, const Coordinates<any_rank>& corner,
                       const Address& from) const {
  const CallSite site{corner.here};
  map_.store(corner.indices, from, op);
}

void TensorMap::prefetch(const Coordinates<any_rank>& corner) const {
  const CallSite site{corner.here};
  map_.prefetch(corner.indices);
}

void Im2colMap::load(const Address& to, const Coordinates<any_rank>& origin,
                     const std::vector<Value<i32>>& tap, const MBarrier& barrier) const {
  const CallSite site{origin.here};
  map_.load(to, origin.indices, barrier, std::nullopt, tap);
}

}  // namespace cubist
