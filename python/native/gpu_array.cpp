// The result of a call on a GPU, if Cubist knows nothing but DLPack of its arrays' library.
module;
#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <new>

module cubist.python;

import cubist.dlpack;
import cubist.runtime;

namespace cubist::python {
namespace {

struct GpuArray {
  TensorView view;
  int ordinal = 0;
};

constexpr const char* capsule_name = "dltensor_versioned";

/// A consumer that takes the tensor renames the capsule.
void free_unless_taken(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, capsule_name) != 0) {
    auto* const tensor =
        static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, capsule_name));
    tensor->deleter(tensor);
  }
}

/// The call that wrote it has waited for its kernels, so the consumer's stream does not matter.
nb::object exported(const GpuArray& array, const nb::kwargs& options) {
  const auto option = [&](const char* name) { return options.get(name, nb::none()); };
  const nb::object device = option("dl_device");
  if (option("max_version").is_none() || option("copy").is(Py_True) ||
      !(device.is_none() || device.equal(nb::make_tuple(int{kDLCUDA}, array.ordinal)))) {
    throw nb::buffer_error("a GpuArray is exported only as it is, by DLPack 1.0 or later");
  }
  return nb::steal(PyCapsule_New(to_managed_dlpack(array.view, {kDLCUDA, array.ordinal}),
                                 capsule_name, free_unless_taken));
}

void allocate(GpuArray* array, const nb::tuple& shape, nb::handle dtype, int ordinal) {
  new (array)
      GpuArray{gpu_at(ordinal).allocate(dtype_of_object(dtype), extents_of(shape)), ordinal};
}

}  // namespace

void bind_gpu_array(nb::module_& module) {
  nb::class_<GpuArray>(module, "GpuArray", "Memory on a GPU, for any library's from_dlpack.")
      .def("__init__", allocate)
      .def("__dlpack__", exported)
      .def("__dlpack_device__",
           [](const GpuArray& array) { return nb::make_tuple(int{kDLCUDA}, array.ordinal); })
      .def("__repr__", [](const GpuArray& array) {
        return nb::str("<{} on GPU {}>").format(array.view.describe().c_str(), array.ordinal);
      });
}

}  // namespace cubist::python
