module;
#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

module cubist.untyped;

namespace cubist {
namespace {

using detail::AnyValue;
using detail::Bundle;

AnyValue fill_for(const detail::AnyTensor& from, f64 other) {
  return AnyValue::constant(from.type, encode(from.type, other));
}

}  // namespace

UntypedTile UntypedTile::filled(TileExtent rows, TileExtent columns, const UntypedLine& element,
                                Here here) {
  const CallSite site{here};
  if (element.size() != 1) {
    refuse("a tile is filled with one element, not with a line of ", element.size());
  }
  return UntypedTile{detail::filled_tile(rows, columns, element.bundle())};
}

UntypedTile UntypedTile::zip(std::span<const UntypedTile> tiles,
                             FunctionRef<UntypedLine(std::span<const UntypedLine>)> function,
                             Here here) {
  const CallSite site{here};
  std::vector<const Bundle*> operands;
  for (const UntypedTile& tile : tiles) {
    operands.push_back(&tile.bundle());
  }
  // Within a reduction, each tile is one element.
  std::optional<TileLayout> layout;
  if (std::ranges::any_of(operands, [](const Bundle* tile) { return tile->tile != nullptr; })) {
    layout = detail::layout_of(detail::elementwise(
        operands, tiles.front().dtype(), [](detail::Bundles lines) { return *lines.front(); }));
  }
  std::vector<Bundle> registers;
  registers.reserve(operands.size());
  for (const Bundle* tile : operands) {
    registers.push_back(layout ? detail::elements_of(*tile, *layout) : *tile);
  }
  std::vector<UntypedLine> results;
  for (int place = 0; place < (layout ? layout->registers() : 1); ++place) {
    std::vector<UntypedLine> elements;
    elements.reserve(registers.size());
    for (const Bundle& own : registers) {
      elements.emplace_back(Bundle::of(own.at(place)));
    }
    results.push_back(function(elements));
    if (results.back().size() != 1) {
      refuse("the function gives one element, not a line of ", results.back().size());
    }
  }
  const Bundle line = UntypedLine::joined(results).bundle();
  return UntypedTile{layout ? detail::tile_from_elements(*layout, line.values) : line};
}

UntypedTile UntypedTile::converted(DType dtype, Here here) const {
  const CallSite site{here};
  return UntypedTile{detail::convert(bundle(), dtype)};
}

UntypedTile UntypedTile::reinterpreted(DType dtype, Here here) const {
  const CallSite site{here};
  const DType own = this->dtype();
  if (size_of(own) != size_of(dtype) || (own == DType::boolean) != (dtype == DType::boolean)) {
    refuse("a tile of ", name_of(own), " cannot be read as ", name_of(dtype));
  }
  return UntypedTile{detail::reinterpret(bundle(), dtype)};
}

UntypedTile to_registers(const UntypedTensorTile& from, TileExtent rows, TileExtent columns,
                         f64 other, Here here) {
  const CallSite site{here};
  return UntypedTile{
      detail::copy_to_registers(from.tile, rows, columns, fill_for(from.tile.tensor, other))};
}

void copy(const UntypedTensorTile& to, const UntypedTile& from, Here here) {
  const CallSite site{here};
  detail::copy_to_tensor(to.tile, from.converted(to.tile.tensor.type).bundle());
}

UntypedTile gather(const UntypedTensor& from, const std::vector<IndexTile>& at, f64 other,
                   Here here) {
  const CallSite site{here};
  return UntypedTile{detail::gather_elements(from.any(), at, fill_for(from.any(), other))};
}

void scatter(const UntypedTensor& to, const UntypedTile& values, const std::vector<IndexTile>& at,
             Here here) {
  const CallSite site{here};
  detail::scatter_elements(to.any(), at, values.converted(to.dtype()).bundle(), {});
}

}  // namespace cubist
