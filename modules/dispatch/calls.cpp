module;
#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <span>

module cubist.dispatch.calls;

namespace cubist::detail {

bool SameWords::operator()(Words a, Words b) const noexcept {
  return std::ranges::equal(a, b);
}

std::size_t HashOfWords::operator()(Words words) const noexcept {
  u64 hash = 0;
  for (const i64 word : words) {
    hash = std::rotl(hash, 7) + static_cast<u64>(word) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

u64 new_call_owner() {
  static std::atomic<u64> count = 0;
  return ++count;
}

CallForm::CallForm(u64 owner, const Device& device, u64 generation) {
  for (const u64 word : {owner, device.id(), generation}) {
    note(static_cast<i64>(word));
  }
}

void CallForm::note(const TensorView& view) {
  const int alignment = std::countr_zero(reinterpret_cast<u64>(view.data()) | 16);
  const int rank = view.rank();
  note(static_cast<int>(view.is_read_only()) << 24 | rank << 16 |
       static_cast<int>(view.dtype()) << 8 | alignment);
  const i64* const extents = view.extents().data();
  const i64* const strides = view.strides().data();
  for (int axis = 0; axis < rank; ++axis) {
    note(extents[axis]);
    note(strides[axis]);
  }
}

}  // namespace cubist::detail
