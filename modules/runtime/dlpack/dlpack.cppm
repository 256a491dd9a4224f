// Tensor exchange with PyTorch, NumPy, JAX and others, without copying. It is a module of its own
// because `DLTensor` has no tag to declare it by, so importers need DLPack's header.
module;
#include <dlpack/dlpack.h>

export module cubist.dlpack;

import cubist.runtime;

export namespace cubist {

/// A view of the same memory, which must be the host's or a CUDA device's. A type that Cubist
/// lacks, or a negative stride, throws an `InputError`.
TensorView from_dlpack(const DLTensor& tensor);

/// `device` says where the memory is. The result points at `view`'s own extents and strides, so
/// `view` must outlive it.
DLTensor to_dlpack(const TensorView& view, DLDevice device);
DLTensor to_dlpack(const TensorView&& view, DLDevice device) = delete;

}  // namespace cubist
