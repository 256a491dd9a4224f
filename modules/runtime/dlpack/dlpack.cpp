module;
#include <dlpack/dlpack.h>

#include <cstddef>
#include <span>
#include <string>

module cubist.dlpack;

import cubist.runtime;

namespace cubist {
namespace {

using detail::concat;

DLDataTypeCode code_of(DType type) {
  switch (type) {
    case DType::boolean:
      return kDLBool;
    case DType::e4m3:
      return kDLFloat8_e4m3fn;
    case DType::e5m2:
      return kDLFloat8_e5m2;
    case DType::bf16:
    case DType::bf16x2:
      return kDLBfloat;
    default:
      break;
  }
  if (is_integer(type)) {
    return is_signed_integer(type) ? kDLInt : kDLUInt;
  }
  return kDLFloat;
}

DLDataType dlpack_type(DType type) {
  const int lanes = is_pair(type) ? 2 : 1;
  return {.code = static_cast<u8>(code_of(type)),
          .bits = static_cast<u8>(8 * size_of(type) / lanes),
          .lanes = static_cast<u16>(lanes)};
}

DType cubist_type(DLDataType given) {
  for (int index = 0; index <= static_cast<int>(DType::bf16x2); ++index) {
    const auto type = static_cast<DType>(index);
    const DLDataType known = dlpack_type(type);
    if (type != DType::tf32 && known.code == given.code && known.bits == given.bits &&
        known.lanes == given.lanes) {
      return type;
    }
  }
  throw InputError(concat("Cubist has no type for DLPack's code ", given.code, " with ", given.bits,
                          " bits and ", given.lanes, " lanes"));
}

}  // namespace

TensorView from_dlpack(const DLTensor& tensor) {
  const DLDeviceType place = tensor.device.device_type;
  if (place != kDLCPU && place != kDLCUDA && place != kDLCUDAHost && place != kDLCUDAManaged) {
    throw InputError(concat("DLPack device type ", static_cast<int>(place),
                            " is neither the host nor a CUDA device"));
  }
  if (tensor.ndim < 0 || tensor.ndim > Extents::capacity) {
    throw InputError(
        concat("a tensor has 0 to ", Extents::capacity, " axes, but this has ", tensor.ndim));
  }
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  void* const data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const DType type = cubist_type(tensor.dtype);
  const Extents extents = std::span(tensor.shape, rank);
  if (tensor.strides == nullptr) {
    return {data, type, extents};
  }
  return {data, type, extents, std::span(tensor.strides, rank)};
}

DLTensor to_dlpack(const TensorView& view, DLDevice device) {
  return {.data = view.data(),
          .device = device,
          .ndim = view.rank(),
          .dtype = dlpack_type(view.dtype()),
          .shape = const_cast<i64*>(view.extents().data()),
          .strides = const_cast<i64*>(view.strides().data()),
          .byte_offset = 0};
}

}  // namespace cubist
