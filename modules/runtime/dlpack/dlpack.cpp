module;
#include <dlpack/dlpack.h>

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>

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
  // Worked out once, since each tensor of each call from Python comes here.
  static const auto all = [] {
    std::array<DLDataType, static_cast<std::size_t>(DType::bf16x2) + 1> types{};
    for (std::size_t index = 0; index < types.size(); ++index) {
      types[index] = dlpack_type(static_cast<DType>(index));
    }
    return types;
  }();
  for (std::size_t index = 0; index < all.size(); ++index) {
    const auto type = static_cast<DType>(index);
    const DLDataType known = all[index];
    if (type != DType::tf32 && known.code == given.code && known.bits == given.bits &&
        known.lanes == given.lanes) {
      return type;
    }
  }
  throw InputError(concat("Cubist has no type for DLPack's code ", given.code, " with ", given.bits,
                          " bits and ", given.lanes, " lanes"));
}

DLTensor describe(const TensorView& view, DLDevice device) {
  return {.data = view.data(),
          .device = device,
          .ndim = view.rank(),
          .dtype = dlpack_type(view.dtype()),
          .shape = const_cast<i64*>(view.extents().data()),
          .strides = const_cast<i64*>(view.strides().data()),
          .byte_offset = 0};
}

/// A managed tensor, and the view whose extents, strides and memory it refers to.
struct Exported {
  Exported(TensorView exported, DLDevice device)
      : view(std::move(exported)),
        managed{.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                .manager_ctx = this,
                .deleter = destroy,
                .flags = view.is_read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
                .dl_tensor = describe(view, device)} {}

  static void destroy(DLManagedTensorVersioned* self) {
    delete static_cast<Exported*>(self->manager_ctx);
  }

  TensorView view;
  DLManagedTensorVersioned managed;
};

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
  TensorView dense(data, type, extents);
  if (tensor.strides == nullptr || dense.size() == 0) {
    return dense;
  }
  // No step is taken along an axis of extent 1, and libraries give it any stride.
  Extents strides = dense.strides();
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (extents[axis] != 1) {
      strides[axis] = tensor.strides[axis];
    }
  }
  return strides == dense.strides() ? dense : dense.as_strided(extents, strides);
}

TensorView from_dlpack(DLManagedTensorVersioned* tensor) {
  if (tensor == nullptr) {
    throw InputError("the DLPack tensor is null");
  }
  const std::shared_ptr<DLManagedTensorVersioned> owner(tensor, [](DLManagedTensorVersioned* held) {
    if (held->deleter != nullptr) {
      held->deleter(held);
    }
  });
  if (tensor->version.major != DLPACK_MAJOR_VERSION) {
    throw InputError(concat("the tensor is of DLPack ", tensor->version.major, ".",
                            tensor->version.minor, ", but Cubist reads DLPack ",
                            DLPACK_MAJOR_VERSION));
  }
  const Tensor owning(from_dlpack(tensor->dl_tensor), owner);
  return (tensor->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0 ? owning.read_only() : owning.view();
}

DLManagedTensorVersioned* to_managed_dlpack(const TensorView& view, DLDevice device) {
  return &(new Exported(view, device))->managed;
}

DLTensor to_dlpack(const TensorView& view, DLDevice device) {
  if (view.is_read_only()) {
    throw InputError(concat(view.describe(),
                            " is read-only, which a bare DLTensor cannot say; use "
                            "to_managed_dlpack"));
  }
  return describe(view, device);
}

}  // namespace cubist
