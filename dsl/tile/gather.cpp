module;
#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.tile;

import :column_order;
import :convert;
import :digits;
import :node;

namespace cubist::detail {
namespace {

std::vector<Bundle> bundles_of(const AnyTensor& tensor, const std::vector<IndexTile>& at) {
  tensor.check_index_count(at.size());
  std::vector<Bundle> bundles;
  bundles.reserve(at.size());
  for (const IndexTile& axis : at) {
    bundles.push_back(axis.indices);
  }
  return bundles;
}

/// Calls `visit(place, indices, is_wanted)` for each register that can hold an element.
void for_each_access(const AnyTensor& tensor, std::span<const Bundle> axes,
                     const TileLayout& layout,
                     FunctionRef<void(int, Indices, const Value<bool>&)> visit) {
  std::vector<Bundle> values;
  for (const Bundle& axis : axes) {
    values.push_back(registers_in(axis, layout));
  }
  const Placement placement{layout};
  for (const Run& run : runs_of(layout, 1)) {
    const int place = run.registers.front();
    std::vector<Index> at;
    at.reserve(values.size());
    for (const Bundle& axis : values) {
      at.emplace_back(axis.at(place));
    }
    visit(place, at, both(placement.holds(place), tensor.contains(at)));
  }
}

/// Neighbouring lanes take neighbouring elements, which coalesces indices that count up.
Preference preference_of(std::span<const Bundle> tiles, const TileShape& shape) {
  return merged(common_preference(tiles, shape),
                {.strength = Preference::Strength::hint, .vector = 1});
}

}  // namespace

Bundle gather_elements(const AnyTensor& from, const std::vector<IndexTile>& at,
                       const AnyValue& other) {
  const std::vector<Bundle> axes = bundles_of(from, at);
  TileShape shape = common_shape(axes);
  shape.type = from.type;
  const auto load = [from, axes, other](const TileLayout& layout) {
    const Bundle fill = Bundle::of(other);
    Bundle values = fill.broadcast_to(layout.registers());
    for_each_access(from, axes, layout, [&](int place, Indices indices, const Value<bool>& wanted) {
      const AnyVariable element{fill, from.name};
      element.write(fill);
      Scope::current().if_(wanted, [&] { element.write(from.unchecked().load(indices, 1)); });
      values.values[place] = element.read().values.front();
    });
    remark("gather from " + from.name +
           ": single elements; for whole rows, gather_rows() moves vectors");
    return values;
  };
  if (from.written_as() || !from.is_global()) {
    const TileLayout layout = default_layout(shape, preference_of(axes, shape));
    return with_order(fixed_tile(layout, load(layout)), common_order(axes));
  }
  int depth = 0;
  for (const Bundle& axis : axes) {
    depth = std::max(depth, node_of(axis)->depth() + 1);
  }
  return with_order(
      lazy_tile(shape, {.make = load,
                        .prefer = [axes, shape] { return preference_of(axes, shape); },
                        .depth = depth}),
      common_order(axes));
}

void scatter_elements(const AnyTensor& to, const std::vector<IndexTile>& at, const Bundle& values,
                      std::optional<AtomicOp> reduce) {
  if (!to.writable) {
    refuse(to.name, " is read-only; declare it Out or InOut");
  }
  std::vector<Bundle> all = bundles_of(to, at);
  all.push_back(values);
  common_order(all);
  const TileShape shape = common_shape(all);
  const TileLayout layout = layout_for(shape, preference_of(all, shape));
  const Bundle elements = registers_in(values, layout);
  promise_whole_team();
  const Value<bool> owns = Placement{layout}.is_owner();
  const auto store = [&](int place, Indices indices, const Value<bool>& wanted) {
    const Bundle element = Bundle::of(elements.at(place));
    Scope::current().if_(both(owns, wanted), [&] {
      if (reduce) {
        atomic_reduce(*reduce, to.unchecked().address(indices), element, size_of(to.type));
      } else {
        to.unchecked().store(indices, element);
      }
    });
  };
  for_each_access(to, std::span{all}.first(at.size()), layout, store);
  remark("scatter to " + to.name +
         ": single elements; for whole rows, scatter_rows() moves vectors");
}

Bundle gather_in_rows(const Bundle& tile, const Bundle& columns) {
  check_plain_columns(tile, "row_gather()");
  const Registers from = registers_of(tile);
  const int rows = std::max(from.layout.rows, tile_rows(columns));
  if (from.layout.rows != 1 && tile_rows(columns) != 1) {
    check_same_extent("rows", from.layout.rows, tile_rows(columns));
  }
  const TileShape shape{rows, tile_columns(columns), tile.type()};
  const RegisterTile<i32> wanted{columns};
  const Bundle exists = ((wanted >= 0) & (wanted < from.layout.columns)).bundle();
  const Bundle safe = choose(exists, columns, Value<i32>{0}.bundle());
  const auto pick = [from, safe](const TileLayout& layout) {
    const Bundle numbers = registers_in(safe, layout);
    const auto source = [&](const StagedPosition& at, int place) {
      return StagedPosition{from.layout.rows == 1 ? Value<i32>{0} : at.row,
                            Value<i32>{numbers.at(place)}};
    };
    return permute_elements("gather", from, layout, {.staged = source});
  };
  const Bundle picked =
      lazy_tile(shape, {.make = pick,
                        .prefer = [safe, shape] { return common_preference({&safe, 1}, shape); },
                        .repeats = false,
                        .depth = node_of(safe)->depth() + 1});
  return choose(exists, picked, Bundle::of(AnyValue::constant(shape.type, 0)));
}

Bundle row_numbers(const IndexTile& indices, int rows) {
  const Bundle& numbers = indices.indices;
  if (tile_rows(numbers) != rows || tile_columns(numbers) != 1) {
    refuse("the numbers of rows are a column with one for each row, not a tile of ",
           tile_rows(numbers), " x ", tile_columns(numbers), "; a row of them needs transposed()");
  }
  return elementwise(std::array{&numbers}, DType::i32, [](Bundles lines) {
    return Bundle::generate(lines[0]->size(),
                            [&](int i) { return Index{lines[0]->at(i)}.saturated(); });
  });
}

}  // namespace cubist::detail
