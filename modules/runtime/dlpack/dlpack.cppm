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

/// The same for a tensor that a framework hands over. Its deleter runs when the last view of it
/// goes, or at once if it is refused. Its read-only flag makes the view read-only.
TensorView from_dlpack(DLManagedTensorVersioned* tensor);

/// A tensor to hand to a framework, which must call its deleter. Until then it keeps alive what
/// `view` does. `device` says where the memory is.
DLManagedTensorVersioned* to_managed_dlpack(const TensorView& view, DLDevice device);

/// The result points at `view`'s own extents and strides, so `view` must outlive it. It has no
/// flags, so a read-only view throws an `InputError`.
DLTensor to_dlpack(const TensorView& view, DLDevice device);
DLTensor to_dlpack(const TensorView&& view, DLDevice device) = delete;

}  // namespace cubist
