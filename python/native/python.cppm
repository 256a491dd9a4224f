// What the Python extension's parts share: a call's arrays, and the interpreter's lock.
module;
#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <functional>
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

using Objects = std::span<PyObject* const>;

/// Makes a call as Python's vectorcall protocol gives it, or declines it by giving a null object.
struct Shortcut {
  std::function<nb::object(Objects positional, PyObject* names, Objects named)> call;
};

/// All about a call but its addresses.
class Key {
 public:
  // NOLINTNEXTLINE(readability-redundant-inline-specifier): a module's members are not inline.
  inline void note(i64 word) {
    if (count_ < words_.size()) {
      words_[count_] = word;
    }
    ++count_;
  }

  /// Empty if they did not all fit.
  [[nodiscard]] std::span<const i64> words() const {
    return std::span{words_}.first(count_ <= words_.size() ? count_ : 0);
  }

 private:
  std::array<i64, 192> words_;
  std::size_t count_ = 0;
};

/// The arrays of one call. The first decides the device, the stream, and the kind of its results.
class Arrays {
 public:
  /// `function` names the call in messages. `is_dispatched` says that PyTorch's dispatcher made it.
  Arrays(const char* function, bool is_dispatched);

  /// The array's own memory, for as long as this lives. Raises a `TypeError` for any other object,
  /// and throws an `InputError` for an array that cannot be used, or lies on another device.
  TensorView view(nb::handle array, std::string_view name, Access access);

  /// In place of `view`, for a plain tensor of PyTorch on the call's GPU: notes its layout, and
  /// gives its address. Empty for anything else, and wherever `view` might refuse or intercept.
  std::optional<void*> note_tensor(nb::handle array, Access access, Key& key);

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

  /// A view of what such a function gave.
  TensorView view_of_new(nb::handle array);

  /// Queues the kernels on the arrays' GPU, or simulates them.
  void launch(const Executable& executable, std::span<const KernelArgument> arguments,
              std::optional<i64> workspace_bytes = {});

  /// A CUDA graph holds a program's functions and may be replayed at any time, so a program that
  /// one captures is kept for ever. Whether this one is, and so need not be asked about again.
  bool keep_for_graphs(const Executable& executable);

 private:
  static constexpr int host = -1;

  TensorView read(const Library& library, nb::handle array, std::string_view name);
  TensorView read_in_place(const Library& library, nb::handle array);
  TensorView read_exported(const Library& library, nb::handle array);
  void place(const Library& library, int device_type, int ordinal);

  void note_stream(const Library& library);
  void simulate(const Program& program, std::span<const KernelArgument> arguments);
  void finish();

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
  nb::object written_;  ///< a list of PyTorch's tensors, or null
};

/// Whether it is PyTorch's.
bool is_tensor(nb::handle object);

/// Of a tensor that an `allocator` gave.
void* address_of_new(nb::handle tensor);

/// Takes what a function of Python's C API returned.
nb::object result_of(PyObject* returned);

const Device& gpu_at(int ordinal);

Extents extents_of(nb::handle shape);

/// Of "f32", "float32", or a type of NumPy, PyTorch or JAX. Raises a `TypeError` for anything else.
DType dtype_of_object(nb::handle object);

/// The Python function `cubist.<module>.<name>`.
nb::object python_function(const char* module, const char* name);

void bind_entry(nb::module_& module);
void bind_gpu_array(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_loaded(nb::module_& module);

}  // namespace cubist::python
