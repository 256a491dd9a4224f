module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

module cubist.runtime;

import cubist.ir;
import :driver;

namespace cubist::detail {
namespace {

template <class T>
using PerAxis = std::array<T, ir::max_tensor_map_rank>;

/// All that a map depends on.
struct MapKey {
  u64 recipe_id = 0;
  u64 address = 0;
  PerAxis<cuuint64_t> extents{};
  PerAxis<cuuint64_t> byte_strides{};

  friend bool operator==(const MapKey&, const MapKey&) = default;
};

struct RememberedMap {
  CUtensorMap map{};
  MapKey key;
};

constexpr int remembered_bits = 8;

CUtensorMapDataType data_type(DType type) {
  switch (type) {
    case DType::i32:
      return CU_TENSOR_MAP_DATA_TYPE_INT32;
    case DType::i64:
      return CU_TENSOR_MAP_DATA_TYPE_INT64;
    case DType::u64:
      return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    case DType::f16:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DType::bf16:
      return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case DType::tf32:
      return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    case DType::f32:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case DType::f64:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
    case DType::boolean:
    case DType::i8:
    case DType::u8:
    case DType::e4m3:
    case DType::e5m2:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case DType::i16:
    case DType::u16:
      return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case DType::u32:
    case DType::f16x2:
    case DType::bf16x2:
      return CU_TENSOR_MAP_DATA_TYPE_UINT32;
  }
  throw InternalError("a tensor map of an unknown type");
}

/// The driver counts none, 32, 64 and 128 bytes from 0.
CUtensorMapSwizzle swizzle_mode(SwizzleWidth width) {
  return static_cast<CUtensorMapSwizzle>(std::countr_zero(static_cast<u32>(width) / 16));
}

/// The driver counts none, 64, 128 and 256 bytes from 0.
CUtensorMapL2promotion promotion_mode(int bytes) {
  return static_cast<CUtensorMapL2promotion>(std::bit_width(static_cast<u32>(bytes) / 64));
}

PerAxis<cuuint32_t> as_unsigned(const std::vector<int>& values) {
  PerAxis<cuuint32_t> result{};
  std::ranges::copy(values, result.begin());
  return result;
}

CUresult call_encoder(const Driver& driver, const ir::TensorMapRecipe& recipe, const MapKey& key,
                      CUtensorMap& map) {
  const CUtensorMapDataType type = data_type(recipe.type);
  const auto rank = static_cast<cuuint32_t>(recipe.extents.size());
  void* const address = reinterpret_cast<void*>(key.address);
  const PerAxis<cuuint32_t> steps = as_unsigned(recipe.element_strides);
  const CUtensorMapSwizzle swizzle = swizzle_mode(recipe.swizzle);
  const CUtensorMapL2promotion promotion = promotion_mode(recipe.l2_promotion_bytes);
  const CUtensorMapFloatOOBfill fill = recipe.fills_nan
                                           ? CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
                                           : CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  if (const auto& window = recipe.im2col) {
    return driver.encode_im2col.function(
        &map, type, rank, address, key.extents.data(), key.byte_strides.data(),
        window->lower_corner.data(), window->upper_corner.data(), window->channels, window->pixels,
        steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, fill);
  }
  return driver.encode_tiled.function(&map, type, rank, address, key.extents.data(),
                                      key.byte_strides.data(), as_unsigned(recipe.box).data(),
                                      steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                      promotion, fill);
}

/// Drivers up to CUDA 13.1 set a bit that must be clear for tensors under 128 KiB; CUTLASS clears
/// it too.
void mend_small_map(const Driver& driver, const ir::TensorMapRecipe& recipe, const MapKey& key,
                    CUtensorMap& map) {
  f64 span = static_cast<f64>(key.extents[0]) * size_of(recipe.type);
  for (std::size_t axis = 1; axis < recipe.extents.size(); ++axis) {
    span += static_cast<f64>(key.extents[axis] - 1) * static_cast<f64>(key.byte_strides[axis - 1]);
  }
  if (driver.version <= 13010 && span < 128 * 1024) {
    map.opaque[1] &= ~(u64{1} << 21);
  }
}

CUtensorMap encode_anew(const Driver& driver, const ir::TensorMapRecipe& recipe,
                        const MapKey& key) {
  const auto extents = std::span(key.extents).first(recipe.extents.size());
  CUtensorMap map{};
  if (std::ranges::count(extents, 0U) != 0) {
    return map;
  }
  const CUresult result = call_encoder(driver, recipe, key, map);
  if (result == CUDA_ERROR_INVALID_VALUE) {
    throw InputError(concat(
        "the driver refused the tensor map '", recipe.name, "' with extents [", join(extents),
        "] and byte strides [", join(std::span(key.byte_strides).first(extents.size() - 1)),
        "], innermost first; its address (", key.address % 16,
        " past a multiple of 16) and strides must be multiples of 16 bytes, its extents at most "
        "2^32 and its strides below 2^40"));
  }
  if (result != CUDA_SUCCESS) {
    driver.fail(result, concat("encoding the tensor map '", recipe.name, "'"));
  }
  mend_small_map(driver, recipe, key, map);
  return map;
}

}  // namespace

void encode_tensor_map(const Driver& driver, const ir::TensorMapRecipe& recipe, u64 recipe_id,
                       const ir::Binding& binding, CUtensorMap& map) {
  MapKey key{.recipe_id = recipe_id, .address = static_cast<u64>(binding[recipe.address])};
  for (std::size_t axis = 0; axis < recipe.extents.size(); ++axis) {
    key.extents.at(axis) = binding[recipe.extents[axis]];
  }
  for (std::size_t axis = 0; axis < recipe.byte_strides.size(); ++axis) {
    key.byte_strides.at(axis) = binding[recipe.byte_strides[axis]];
  }

  // Programs mostly relaunch on the same tensors. Each thread remembers its own, without a lock.
  thread_local std::vector<RememberedMap> remembered(1 << remembered_bits);
  constexpr u64 golden_ratio = 0x9e3779b97f4a7c15;
  const u64 hash = (key.address + recipe_id) * golden_ratio;
  RememberedMap& slot = remembered[hash >> (64 - remembered_bits)];
  if (slot.key != key) {
    slot = {encode_anew(driver, recipe, key), key};
  }
  map = slot.map;
}

}  // namespace cubist::detail
