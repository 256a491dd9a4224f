module;
#include <algorithm>
#include <array>
#include <bit>
#include <compare>
#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

module cubist.operation;

import cubist.dispatch;

namespace cubist {
namespace {

using detail::concat;

std::strong_ordering compare(const Extents& a, const Extents& b) {
  return std::lexicographical_compare_three_way(a.begin(), a.end(), b.begin(), b.end());
}

int axis_in(const TensorForm& form, int axis) {
  const int rank = form.extents.size();
  if (axis < -rank || axis >= rank) {
    throw InputError(concat(form.view().describe(), " has no axis ", axis));
  }
  return axis < 0 ? axis + rank : axis;
}

/// The least stride from `reach` on that is aligned to `multiple`, and no better up to `vector`.
i64 typical_stride(i64 reach, i64 multiple, i64 vector) {
  const i64 stride = ceil_div(reach, multiple) * multiple;
  return std::gcd(stride, vector) == multiple ? stride : stride + multiple;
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
  TensorSpec spec = like(view()).aligned(alignment).named(std::move(name));
  for (int axis = 0; axis < extents.size(); ++axis) {
    if (dynamic_extents[axis] != 0) {
      spec.extents->at(axis) = dynamic.multiple_of(dynamic_extents[axis]);
    }
    if (dynamic_strides[axis] != 0) {
      spec.given_strides->at(axis) = dynamic.multiple_of(dynamic_strides[axis]);
    }
  }
  spec.in_place_partner = in_place_with;
  return spec;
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
  TensorForm swapped = *this;
  const int rows = axis_in(*this, -2);
  std::swap(swapped.extents[rows], swapped.extents[rows + 1]);
  std::swap(swapped.strides[rows], swapped.strides[rows + 1]);
  std::swap(swapped.dynamic_extents[rows], swapped.dynamic_extents[rows + 1]);
  std::swap(swapped.dynamic_strides[rows], swapped.dynamic_strides[rows + 1]);
  std::swap(swapped.axis_names[rows], swapped.axis_names[rows + 1]);
  return swapped;
}

TensorForm TensorForm::with_dynamic(int axis, i64 typical, int multiple) const {
  axis = axis_in(*this, axis);
  if (extents[axis] == 1) {
    return *this;
  }
  if (typical < 2 || multiple < 1) {
    throw InputError(concat("a dynamic extent needs a typical value of at least 2, not ", typical,
                            ", to tell it from one that is broadcast"));
  }
  TensorForm form = *this;
  form.extents[axis] = typical;
  form.dynamic_extents[axis] = multiple;
  const i64 step = strides[axis];
  if (step == 0) {
    return form;
  }

  // The kernel's way to load is chosen for the strides' alignment, so a launch must keep that.
  const i64 vector = std::max(16 / size_of(dtype), 1);
  const i64 kept = step == 1 ? vector : std::gcd(step, vector);
  std::array<int, Extents::capacity> order{};
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order.begin(), order.begin() + extents.size(), {},
                    [&](int other) { return std::pair{strides[other], -other}; });
  i64 reach = step * typical;
  for (int place = 0; place < extents.size(); ++place) {
    if (const int outer = order[place]; strides[outer] > step && extents[outer] != 1) {
      form.dynamic_strides[outer] = static_cast<int>(std::gcd(strides[outer], kept));
      form.strides[outer] = typical_stride(reach, form.dynamic_strides[outer], vector);
      reach = form.strides[outer] * std::max<i64>(extents[outer], 1);
    }
  }
  // No launch looks at the stride of an axis of one element.
  for (int outer = 0; outer < extents.size(); ++outer) {
    if (strides[outer] > step && extents[outer] == 1) {
      form.strides[outer] = typical_stride(reach, vector, vector);
    }
  }
  return form;
}

bool TensorForm::is_dynamic(int axis) const {
  return dynamic_extents[axis_in(*this, axis)] != 0;
}

bool TensorForm::is_exact() const {
  constexpr std::array<int, Extents::capacity> none{};
  return dynamic_extents == none && dynamic_strides == none;
}

std::strong_ordering TensorForm::operator<=>(const TensorForm& other) const {
  if (extents != other.extents) {
    return compare(extents, other.extents);
  }
  if (strides != other.strides) {
    return compare(strides, other.strides);
  }
  return std::tie(dtype, alignment, dynamic_extents, dynamic_strides, in_place_with) <=>
         std::tie(other.dtype, other.alignment, other.dynamic_extents, other.dynamic_strides,
                  other.in_place_with);
}

i64 op::class_top(i64 extent, int classes_per_doubling) {
  if (classes_per_doubling < 1) {
    throw InputError(concat("a doubling has at least one size class, not ", classes_per_doubling));
  }
  if (extent <= 2) {
    return std::max<i64>(extent, 1);
  }
  const auto below = static_cast<i64>(std::bit_floor(static_cast<u64>(extent - 1)));
  const i64 step = ceil_div(below, classes_per_doubling);
  return below + std::min(ceil_div(extent - below, step) * step, below);
}

void op::detail::make_dynamic(const char* name, Range range, int axis,
                              std::span<TensorForm> forms) {
  for (TensorForm& form : forms) {
    const int own = axis_in(form, axis);
    const i64 extent = form.extents[own];
    form = form.with_dynamic(own, range == Range::any ? extent : class_top(extent));
    form.axis_names[own] = form.is_dynamic(own) ? name : nullptr;
  }
}

std::string op::layout_of(std::initializer_list<std::optional<TensorForm>> forms) {
  std::vector<std::string> layouts;
  for (const std::optional<TensorForm>& form : forms) {
    if (form) {
      layouts.push_back(cubist::detail::layout_of(form->extents, form->strides, form->alignment));
    }
  }
  return detail::join(layouts, " ");
}

}  // namespace cubist
