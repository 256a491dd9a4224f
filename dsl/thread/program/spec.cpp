module;
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.thread;

import cubist.runtime;

namespace cubist {

TensorSpec TensorSpec::named(std::string text) const {
  TensorSpec spec = *this;
  spec.name = std::move(text);
  return spec;
}

TensorSpec TensorSpec::strides(std::vector<Dimension> values) const {
  TensorSpec spec = *this;
  spec.given_strides = std::move(values);
  return spec;
}

TensorSpec TensorSpec::column_major() const {
  TensorSpec spec = *this;
  spec.order = Order::column_major;
  spec.given_strides.reset();
  return spec;
}

TensorSpec TensorSpec::aligned(int bytes) const {
  TensorSpec spec = *this;
  spec.alignment = bytes;
  return spec;
}

TensorSpec TensorSpec::in_place_with(std::string argument) const {
  TensorSpec spec = *this;
  spec.in_place_partner = std::move(argument);
  return spec;
}

TensorSpec like(const TensorView& view) {
  std::vector<Dimension> extents;
  std::vector<Dimension> strides;
  for (int axis = 0; axis < view.rank(); ++axis) {
    extents.emplace_back(view.extent(axis));
    strides.emplace_back(view.stride(axis));
  }
  const auto address = reinterpret_cast<std::uintptr_t>(view.data());
  return {.extents = extents,
          .given_strides = strides,
          .alignment = static_cast<int>(std::gcd(address, 16U))};
}

}  // namespace cubist
