// Parameters that a checkpoint holds as 8-bit codes beside their scales.
module;
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

module cubist.graph;

import cubist.safetensors.formats;

namespace cubist::graphs {
namespace {

using detail::concat;

/// How many of an axis's `extent` codes share each of its `count` scales, if the two tell. The last
/// block may be short, and the checkpoint does not give the size.
std::optional<i64> block_along(i64 extent, i64 count) {
  constexpr i64 usual = 128;
  constexpr i64 least_ragged = 16;
  if (count == extent) {
    return 1;
  }
  if (count == 1) {
    return std::max<i64>(extent, 1);
  }
  if (count == 0 || count > extent) {
    return std::nullopt;
  }
  const auto power = static_cast<i64>(std::bit_ceil(static_cast<u64>(ceil_div(extent, count))));
  const bool power_fits = power >= least_ragged && ceil_div(extent, power) == count;
  const bool divides = extent % count == 0;
  if (power_fits && (power == usual || !divides || power * count == extent)) {
    return power;
  }
  return divides && !power_fits ? std::optional{extent / count} : std::nullopt;
}

/// The extents of the block of codes that share a scale. A lone axis of scales is the first.
std::optional<Extents> block_of(const TensorView& codes, const TensorView& scales) {
  const bool is_by_channel = codes.rank() > 0 && scales.rank() > 0 &&
                             scales.extent(0) == codes.extent(0) &&
                             scales.size() == scales.extent(0);
  if (scales.rank() != codes.rank() && scales.size() != 1 && !is_by_channel) {
    return std::nullopt;
  }
  Extents block;
  for (int axis = 0; axis < codes.rank(); ++axis) {
    const std::optional<i64> length =
        block_along(codes.extent(axis), axis < scales.rank() ? scales.extent(axis) : 1);
    if (!length) {
      return std::nullopt;
    }
    block.push_back(*length);
  }
  return block;
}

/// Despite its name, `weight_scale_inv` multiplies too.
bool is_scale_of(const std::string& name, const std::string& other) {
  const std::string layer = name.substr(0, name.rfind("weight"));
  return other == name + "_scale" || other == name + "_scale_inv" ||
         other == layer + "scale_weight" || other == layer + "scale";
}

[[noreturn]] void refuse(const std::string& name, const auto&... reason) {
  reject("cannot load the quantised parameter '", name, "': ", reason...);
}

Quantisation quantisation_of(const ParameterType& parameter, const TensorView& codes,
                             const std::vector<std::string>& companions,
                             const ParameterSource& source) {
  constexpr const char* remedy = "; load a checkpoint that is not quantised";
  const std::string& name = parameter.name;
  if (!is_float(parameter.dtype) || size_of(parameter.dtype) == 1) {
    refuse(name, "the graph takes its codes as ", name_of(parameter.dtype), " and ignores '",
           companions.front(), "'; make that a parameter too, or give this one a wider float type");
  }
  Quantisation found;
  for (const std::string& other : companions) {
    if (other == name + "_zero_point") {
      found.zero_point = other;
    } else if (is_scale_of(name, other) && found.scale.empty()) {
      found.scale = other;
    } else {
      refuse(name, "Cubist cannot apply '", other, "'", remedy);
    }
  }
  if (found.scale.empty()) {
    refuse(name, "it has a zero point, and no '", name, "_scale'");
  }
  if (codes.dtype() == DType::u8 && !found.zero_point) {
    refuse(name, "its codes are u8, and there is no '", name, "_zero_point'", remedy);
  }
  for (const std::string& other : companions) {
    const TensorView layout = *source.layout(other);
    if (!block_of(codes, layout) || (other == found.scale && !is_float(layout.dtype()))) {
      refuse(name, "it is ", codes.describe(), ", and '", other, "' is ", layout.describe(),
             ", which is not one number for the tensor, for each row, or for each block of a size "
             "that these extents tell",
             remedy);
    }
  }
  return found;
}

/// Calls `update(value, factor)` on each of `values` and its block's element of `factors`. Both are
/// dense and of f64.
void for_blocks(const TensorView& values, const TensorView& factors, const auto& update) {
  const Extents block = *block_of(values, factors);
  const auto* const numbers = static_cast<const f64*>(factors.data());
  auto* value = static_cast<f64*>(values.data());
  const int last = values.rank() - 1;
  const i64 length = last < 0 ? 1 : values.extent(last);
  const i64 run = last < 0 ? 1 : block[last];
  for (i64 row = 0; row * length < values.size(); ++row) {
    i64 first = 0;
    i64 step = ceil_div(length, run);
    i64 rest = row;
    for (int axis = last - 1; axis >= 0; --axis) {
      first += rest % values.extent(axis) / block[axis] * step;
      step *= ceil_div(values.extent(axis), block[axis]);
      rest /= values.extent(axis);
    }
    for (i64 column = 0; column < length; ++column) {
      update(*value++, numbers[first + column / run]);
    }
  }
}

/// Codes that load as they are must not have a scale under a name that is not known here.
void check_unscaled(const std::vector<std::string>& unscaled, const std::vector<std::string>& names,
                    const std::set<std::string>& consumed) {
  const auto stray = std::ranges::find_if(names, [&](const std::string& name) {
    return !consumed.contains(name) && detail::safetensors::is_scale_like(name);
  });
  if (!unscaled.empty() && stray != names.end()) {
    const std::string& name = unscaled.front();
    refuse(name, "it has no scale, and nothing uses '", *stray,
           "'; if that is its scale, name it '", name,
           "_scale' or make it a parameter of the graph, and if not, leave it out");
  }
}

}  // namespace

Quantisations find_quantised(const std::vector<ParameterType>& wanted,
                             const ParameterSource& source) {
  const std::vector<std::string> names = source.names();
  std::set<std::string> in_graph;
  for (const ParameterType& parameter : wanted) {
    in_graph.insert(parameter.name);
  }
  const auto some_scale = std::ranges::find_if(names, [&](const std::string& name) {
    return (name.ends_with("weight_scale") || name.ends_with("weight_scale_inv")) &&
           !in_graph.contains(name);
  });

  Quantisations all;
  std::vector<std::string> unscaled;
  std::set<std::string> consumed;
  for (const ParameterType& parameter : wanted) {
    const std::optional<TensorView> codes = source.layout(parameter.name);
    if (!codes || size_of(codes->dtype()) != 1 || codes->dtype() == DType::boolean ||
        codes->extents() != parameter.extents) {
      continue;
    }
    const std::vector<std::string> companions =
        detail::safetensors::companions_of(parameter.name, names);
    if (companions.empty() && is_float(codes->dtype()) && some_scale != names.end() &&
        parameter.name.ends_with("weight")) {
      refuse(parameter.name, "it has no scale, though the checkpoint has others, such as '",
             *some_scale, "'; if it has several shards, open their index or their folder");
    }
    if (companions.empty()) {
      unscaled.push_back(parameter.name);
    }
    consumed.insert(companions.begin(), companions.end());
    const auto taken = std::ranges::count_if(
        companions, [&](const std::string& other) { return in_graph.contains(other); });
    if (taken == 0 && !companions.empty()) {
      all.emplace(parameter.name, quantisation_of(parameter, *codes, companions, source));
    } else if (taken < std::ssize(companions)) {
      refuse(parameter.name, "the graph takes only some of ", detail::join(companions),
             "; make all of them parameters, or none");
    }
  }
  // A zero point that the graph takes has 8 bits too, but is no weight.
  std::erase_if(unscaled, [&](const std::string& name) { return consumed.contains(name); });
  consumed.merge(in_graph);
  check_unscaled(unscaled, names, consumed);
  return all;
}

Tensor dequantised(const std::string& name, const Quantisation& quantisation,
                   const ParameterSource& source) {
  const auto wide = [&](const std::string& tensor) {
    return converted(source.read(tensor), DType::f64, tensor);
  };
  Tensor values = wide(name);
  if (quantisation.zero_point) {
    const Tensor zeros = wide(*quantisation.zero_point);
    for_blocks(values, zeros, [](f64& value, f64 zero) { value -= zero; });
  }
  const Tensor scales = wide(quantisation.scale);
  for_blocks(values, scales, [](f64& value, f64 scale) { value *= scale; });
  return values;
}

}  // namespace cubist::graphs
