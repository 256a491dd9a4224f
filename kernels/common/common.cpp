module;
#include <algorithm>
#include <compare>
#include <cstdint>
#include <numeric>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

module cubist.kernels.common;

namespace cubist {
namespace {

std::strong_ordering compare(const Extents& a, const Extents& b) {
  return std::lexicographical_compare_three_way(a.begin(), a.end(), b.begin(), b.end());
}

}  // namespace

TensorForm TensorForm::of(const TensorView& view) {
  const auto address = reinterpret_cast<std::uintptr_t>(view.data());
  return {.dtype = view.dtype(),
          .extents = view.extents(),
          .strides = view.strides(),
          .alignment = static_cast<int>(std::gcd(address, std::uintptr_t{16}))};
}

TensorSpec TensorForm::spec(std::string name) const {
  return like(view()).aligned(alignment).named(std::move(name));
}

bool TensorForm::has_aligned_rows(int bytes) const {
  const int last = extents.size() - 1;
  bool aligned = alignment % bytes == 0 && (strides[last] == 1 || extents[last] == 1);
  for (int axis = 0; axis < last; ++axis) {
    aligned = aligned && (extents[axis] == 1 || strides[axis] * size_of(dtype) % bytes == 0);
  }
  return aligned;
}

TensorForm TensorForm::transposed() const {
  TensorForm swapped = of(view().transposed());
  swapped.alignment = alignment;
  return swapped;
}

std::strong_ordering TensorForm::operator<=>(const TensorForm& other) const {
  if (extents != other.extents) {
    return compare(extents, other.extents);
  }
  if (strides != other.strides) {
    return compare(strides, other.strides);
  }
  return std::tie(dtype, alignment) <=> std::tie(other.dtype, other.alignment);
}

}  // namespace cubist
