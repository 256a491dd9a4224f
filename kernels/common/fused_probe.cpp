// A user's epilogue on its own: its code, and its values by the simulator.
module;
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.fused;

import cubist.reference;

namespace cubist::fused {
namespace {

using Tile = RegisterTile<f32>;

int part_count(const Epilogue<>& epilogue) {
  return epilogue.halves() * (static_cast<int>(epilogue.inputs().size()) + 1);
}

/// `part(i)` gives the sums of the first half, then its inputs, then the same of the second.
Tile applied(const Epilogue<>& epilogue, FunctionRef<Tile(int)> part) {
  std::vector<Tile> parts;
  parts.reserve(part_count(epilogue));
  for (int i = 0; i < part_count(epilogue); ++i) {
    parts.push_back(part(i));
  }
  const auto half = [&](std::size_t which) {
    const std::size_t first = which * (epilogue.inputs().size() + 1);
    return epilogue.apply(parts[first], std::span{parts}.subspan(first + 1));
  };
  const Tile first = half(0);
  return epilogue.gate() ? epilogue.gate()(first, half(1)) : first;
}

}  // namespace

std::string code_of(const Epilogue<>& epilogue) {
  // A shared array, since it costs less to expand than an argument.
  const auto use_once = [&](Scope& s) {
    s.grid(1, warp_size);
    const auto values = UntypedTensor::shared(s, "values", DType::f32, {part_count(epilogue)});
    const Tile result = applied(epilogue, [&](int i) {
      return Tile::filled(1, 1, values.load_vector({i}, 1).value<f32>());
    });
    values.store_vector({0}, result.elements(result.layout()).front());
  };
  return describe(expand(ExpandOptions{.name = "epilogue"}, use_once));
}

std::vector<f32> evaluate(const Epilogue<>& epilogue, const TensorView& parts) {
  const auto rows = static_cast<int>(parts.extent(1));
  const int columns = static_cast<int>(std::min<i64>(parts.extent(2), 256));
  const auto kernel = [&](Scope& s, In<f32, 3> from, Out<f32, 2> to) {
    s.grid(ceil_div(to.extent(1), columns), warp_size);
    const Value<i32> first = s.block_index() * columns;
    const Tile result = applied(epilogue, [&](int i) {
      return to_registers(from.select(0, i).at(0, first), rows, columns);
    });
    copy(to.at(0, first).rows_below(rows), result);
  };
  const Device simulator = Device::simulator();
  const Tensor given = simulator.upload(parts);
  const Tensor out = simulator.allocate(DType::f32, {rows, parts.extent(2)});
  simulator.load(expand(ExpandOptions{.name = "epilogue"}, kernel, given, out))(given, out);
  return simulator.download<f32>(out);
}

void check_before_use(const UserEpilogue& epilogue) {
  if (code_of(*epilogue.function) != epilogue.code) {
    throw InputError(
        "a value that the epilogue refers to has changed between the call's check and its "
        "compilation; capture it by value");
  }
  constexpr int rows = 4;
  constexpr int columns = 8;
  const Tensor parts =
      reference::random_normal(DType::f32, {part_count(*epilogue.function), rows, columns}, 1);
  std::vector<f32> straight;
  std::vector<f32> turned;
  try {
    straight = evaluate(*epilogue.function, parts);
    turned = evaluate(*epilogue.function, parts.transposed());
  } catch (const HazardError&) {
    return;  // it asserts something of its inputs that random values break
  }
  for (int i = 0; i < rows * columns; ++i) {
    const f32 other = turned[i % columns * rows + i / columns];
    if (straight[i] != other && !(std::isnan(straight[i]) && std::isnan(other))) {
      throw InputError(
          "an epilogue works element by element, on pieces of the product, but this one's result "
          "depends on an element's place or neighbours; pass indices as tensors, and reduce in a "
          "kernel of its own");
    }
  }
}

}  // namespace cubist::fused
