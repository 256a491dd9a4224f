// What the Python extension's parts share: a call's arrays, and the interpreter's lock.
module;
#include <nanobind/nanobind.h>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

export module cubist.python;

import cubist.runtime;

namespace cubist::python {

namespace nb = nanobind;

struct Library;

/// Lets other Python threads run while it lives. Nothing may touch a Python object meanwhile.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

/// Python ends a daemon thread at exit by unwinding it, which C++ frames do not survive. So the
/// exit waits for every call that holds one of these, and a later call ends its thread cleanly.
class RunningCall {
 public:
  RunningCall();
  RunningCall(const RunningCall&) = delete;
  RunningCall& operator=(const RunningCall&) = delete;
  ~RunningCall();
};

/// The arrays of one call. The first decides the device, the stream, and the kind of its results.
class Arrays {
 public:
  /// `function` names the call in messages. `is_dispatched` says that PyTorch's dispatcher made it.
  Arrays(const char* function, bool is_dispatched);

  /// The array's own memory, for as long as this lives. Raises a `TypeError` for any other object,
  /// and throws an `InputError` for an array that cannot be used, or lies on another device.
  TensorView view(nb::handle array, std::string_view name, Access access);

  /// Whether PyTorch must see the call, since it records a gradient or traces a tensor. The views
  /// are then empty, and the caller returns `NotImplemented`.
  [[nodiscard]] bool is_intercepted() const { return is_intercepted_; }

  /// The arrays' GPU; for host arrays, the simulator that `cubist.simulator` chose.
  const Device& device();
  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] bool is_on_host() const { return ordinal_ == host; }

  /// Stands for the first array's library and device.
  [[nodiscard]] i64 origin() const;

  /// A function that gives a new array like the first, with this dense layout.
  [[nodiscard]] nb::object allocator(const TensorView& layout) const;

  /// A view of what such a function gave for that layout.
  TensorView view_of_new(nb::handle array, const TensorView& layout);

  /// From the arrays' own allocator. It is empty if they have none that follows streams.
  TensorView workspace(i64 bytes);

  /// Queues the kernels on the arrays' GPU, or simulates them.
  void launch(const Executable& executable, std::span<const KernelArgument> arguments);

  /// Throws a `HazardError` at a hazard.
  void simulate(const Program& program, std::span<const KernelArgument> arguments);

  /// Tells the arrays' library that the work is queued. `launch` and `simulate` do that themselves.
  void finish();

 private:
  static constexpr int host = -1;

  TensorView read(const Library& library, nb::handle array, std::string_view name);
  TensorView read_in_place(const Library& library, nb::handle array);
  TensorView read_exported(const Library& library, nb::handle array);
  void place(const Library& library, int device_type, int ordinal);

  RunningCall running_;
  const char* function_;
  bool is_dispatched_;
  bool is_intercepted_ = false;

  const Library* library_ = nullptr;
  nb::handle first_;
  std::string_view first_name_;
  int ordinal_ = host;
  Stream stream_ = nullptr;
  const Device* device_ = nullptr;
  u64 seed_ = 0;
  bool must_wait_ = false;  ///< since an array's library does not know the call's stream

  std::vector<nb::object> held_;
  std::vector<nb::handle> written_;
};

const Device& gpu_at(int ordinal);

Extents extents_of(nb::handle shape);

/// Of "f32", "float32", or a type of NumPy, PyTorch or JAX. Raises a `TypeError` for anything else.
DType dtype_of_object(nb::handle object);

/// The Python function `cubist.<module>.<name>`.
nb::object python_function(const char* module, const char* name);

void bind_gpu_array(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_loaded(nb::module_& module);

}  // namespace cubist::python
