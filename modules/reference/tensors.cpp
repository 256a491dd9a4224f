module;
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <numbers>
#include <random>
#include <vector>

module cubist.reference;

import cubist.runtime;

namespace cubist::reference {
namespace {

/// Calls `action` with an unsigned integer as wide as `dtype`.
void with_bits(DType dtype, auto action) {
  switch (size_of(dtype)) {
    case 1:
      return action(u8{});
    case 2:
      return action(u16{});
    case 4:
      return action(u32{});
    default:
      return action(u64{});
  }
}

/// Elements are picked from a pool of encoded samples, since drawing and rounding each one would
/// take seconds for a large matrix.
Tensor random_tensor(DType dtype, const Extents& extents, u64 seed, auto distribution) {
  Tensor tensor = Device::simulator().allocate(dtype, extents);
  const i64 size = tensor.size();
  std::mt19937_64 engine(seed);
  std::vector<u64> pool(std::min<i64>(size, 1 << 16));
  for (u64& bits : pool) {
    bits = encode(dtype, distribution(engine));
  }
  with_bits(dtype, [&]<class Bits>(Bits) {
    auto* elements = static_cast<Bits*>(tensor.data());
    for (i64 i = 0; i < size; ++i) {
      elements[i] = static_cast<Bits>(pool[i < std::ssize(pool) ? i : engine() >> 48]);
    }
  });
  return tensor;
}

}  // namespace

Tensor random_normal(DType dtype, const Extents& extents, u64 seed) {
  // Box and Muller's transform: the standard distributions differ between C++ libraries.
  return random_tensor(dtype, extents, seed, [](std::mt19937_64& engine) {
    const auto uniform = [&] { return static_cast<f64>((engine() >> 11) + 1) * 0x1p-53; };
    const f64 radius = std::sqrt(-2 * std::log(uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  });
}

Tensor random_integers(DType dtype, const Extents& extents, u64 seed, int limit) {
  return random_tensor(dtype, extents, seed, [limit](std::mt19937_64& engine) {
    return static_cast<f64>(engine() % (u64{2} * limit + 1)) - limit;
  });
}

void decode_row(const TensorView& row, std::vector<f64>& values) {
  values.resize(row.extent(0));
  const i64 step = row.stride(0) * size_of(row.dtype());
  with_bits(row.dtype(), [&](auto bits) {
    for (i64 i = 0; i < std::ssize(values); ++i) {
      std::memcpy(&bits, static_cast<const std::byte*>(row.data()) + i * step, sizeof(bits));
      values[i] = decode(row.dtype(), bits);
    }
  });
}

TensorView select_flat(TensorView view, int rank, i64 index) {
  for (int axis = view.rank() - rank - 1; axis >= 0; --axis) {
    const i64 extent = view.extent(axis);
    view = view.select(axis, index % extent);
    index /= extent;
  }
  return view;
}

std::vector<f64> values_of(const TensorView& view) {
  const Tensor dense = Device::simulator().upload(view);
  std::vector<f64> values;
  decode_row(dense.reshaped({dense.size()}), values);
  return values;
}

}  // namespace cubist::reference
