// From Python's arrays to views, a device and a stream. python/cubist/_libraries.py says what is
// particular to each library of arrays.
module;
#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.python;

import cubist.dlpack;
import cubist.runtime;

namespace cubist::python {

/// What is known of one Python type.
struct Library {
  nb::object type;  ///< held, so that its address is never another's
  nb::object adaptor;
  i64 number = 0;
  bool is_immutable = false;

  /// The rest is PyTorch's alone, whose tensors are read without a call into Python.
  const DLPackExchangeAPI* exchange = nullptr;
  bool is_subclass = false;
  nb::object modes;    ///< the variables of the module of dispatch modes
  nb::object in_mode;  ///< the name of one
  nb::object is_tracing;
  nb::object forward_ad;  ///< that module's variables
  nb::object dual_level;  ///< the name of one
  nb::object is_grad_enabled;
  nb::object mark_written;
  nb::object requires_grad;  ///< the attribute's descriptor
  descrgetfunc get = nullptr;
  nb::object is_negated;
  std::size_t impl_word = 0;  ///< these three are from `_negative_bit` in _libraries.py
  std::size_t keys_word = 0;
  u64 negative_key = 0;
};

namespace {

using detail::concat;

/// It is never destroyed, since its Python objects cannot be once the interpreter is gone.
const Library& library_of(nb::handle array) {
  static auto& libraries = *new std::map<PyObject*, Library>;
  static const Library* last = nullptr;
  const nb::handle type = array.type();
  if (last != nullptr && last->type.is(type)) {
    return *last;
  }
  if (const auto found = libraries.find(type.ptr()); found != libraries.end()) {
    last = &found->second;
    return *last;
  }
  Library library{.type = nb::borrow(type),
                  .adaptor = python_function("_libraries", "library_of")(type)};
  const nb::handle adaptor = library.adaptor;
  library.is_immutable = nb::cast<bool>(adaptor.attr("is_immutable"));
  if (const nb::object exchange = adaptor.attr("exchange"); !exchange.is_none()) {
    library.exchange = static_cast<const DLPackExchangeAPI*>(
        nb::cast<nb::capsule>(exchange).data("dlpack_exchange_api"));
    library.is_subclass = nb::cast<bool>(adaptor.attr("is_subclass"));
    library.modes = adaptor.attr("modes");
    library.in_mode = nb::steal(PyUnicode_InternFromString("_is_in_torch_dispatch_mode"));
    library.is_tracing = adaptor.attr("is_tracing");
    library.forward_ad = adaptor.attr("forward_ad");
    library.dual_level = nb::steal(PyUnicode_InternFromString("_current_level"));
    library.is_grad_enabled = adaptor.attr("is_grad_enabled");
    library.mark_written = adaptor.attr("mark_written");
    library.requires_grad = adaptor.attr("requires_grad");
    library.get = reinterpret_cast<descrgetfunc>(
        PyType_GetSlot(Py_TYPE(library.requires_grad.ptr()), Py_tp_descr_get));
    library.is_negated = adaptor.attr("is_negated");
    const nb::object bit = adaptor.attr("negative_bit");
    library.impl_word = nb::cast<std::size_t>(bit[0]);
    library.keys_word = nb::cast<std::size_t>(bit[1]);
    library.negative_key = nb::cast<u64>(bit[2]);
  }
  library.number = std::ssize(libraries);
  return libraries.try_emplace(type.ptr(), std::move(library)).first->second;
}

bool is_true(const nb::object& flag) {
  return flag.is(Py_True);
}

bool is_traced(const Library& torch) {
  PyObject* const level = PyDict_GetItem(torch.forward_ad.ptr(), torch.dual_level.ptr());
  return PyDict_GetItem(torch.modes.ptr(), torch.in_mode.ptr()) != Py_False || level == nullptr ||
         PyLong_AsLong(level) >= 0 ||
         is_true(result_of(PyObject_CallNoArgs(torch.is_tracing.ptr())));
}

bool needs_gradient(const Library& torch, nb::handle tensor) {
  return is_true(result_of(torch.get(torch.requires_grad.ptr(), tensor.ptr(), nullptr))) &&
         is_true(result_of(PyObject_CallNoArgs(torch.is_grad_enabled.ptr())));
}

/// Whether its values are the negatives of what its memory holds.
bool is_negated(const Library& torch, nb::handle tensor) {
  if (torch.negative_key == 0) {
    return is_true(torch.is_negated(tensor));
  }
  const u64* const words = reinterpret_cast<const u64* const*>(tensor.ptr())[torch.impl_word];
  return (words[torch.keys_word] & torch.negative_key) != 0;
}

DLTensor described(const Library& torch, nb::handle tensor) {
  DLTensor result;
  if (torch.exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &result) != 0) {
    throw nb::python_error();
  }
  return result;
}

void append(nb::object& list, nb::handle item) {
  if (!list.is_valid()) {
    list = nb::list();
  }
  nb::borrow<nb::list>(list).append(item);
}

/// Memory from PyTorch's allocator, which gives it again only to later work on the same stream.
struct Workspace {
  nb::object tensor;
  TensorView view;
};

/// Allocating one would cost a warm call a quarter more, so a few streams keep a small one. A
/// call takes it out while it launches, since another thread may use that stream too.
using KeptWorkspaces = std::map<std::pair<int, Stream>, Workspace>;
constexpr std::size_t most_kept_workspaces = 4;
constexpr i64 largest_kept_workspace = i64{32} << 20;

std::string device_name(int ordinal) {
  return ordinal < 0 ? "the host" : concat("GPU ", ordinal);
}

/// The first line of what Python raised.
std::string reason_of(const nb::python_error& error) {
  const std::string words = nb::str(error.value()).c_str();
  return words.substr(0, words.find('\n'));
}

const Device& simulator_of(const std::string& target, int sm_count) {
  static auto& simulators = *new std::map<std::pair<std::string, int>, Device>;
  const Device fresh = Device::simulator({.sm_count = sm_count}, parse_target(target));
  return simulators.try_emplace({target, sm_count}, fresh).first->second;
}

/// The capsule's destructor frees the tensor, so the view lasts as long as the capsule does.
TensorView view_in(const nb::capsule& capsule) {
  constexpr const char* versioned = "dltensor_versioned";
  if (PyCapsule_IsValid(capsule.ptr(), versioned) == 0) {
    return from_dlpack(static_cast<DLManagedTensor*>(capsule.data("dltensor"))->dl_tensor);
  }
  DLManagedTensorVersioned lent = *static_cast<DLManagedTensorVersioned*>(capsule.data(versioned));
  lent.deleter = nullptr;
  const TensorView view = from_dlpack(&lent);
  return view.at_address(view.data());  // which lets go of `lent` while that still exists
}

}  // namespace

Arrays::Arrays(const char* function, bool is_dispatched)
    : function_(function), is_dispatched_(is_dispatched) {}

TensorView Arrays::view(nb::handle array, std::string_view name, Access access) {
  const Library& library = library_of(array);
  const bool is_eager_tensor = library.exchange != nullptr && !is_dispatched_;
  if (is_eager_tensor && !is_intercepted_) {
    is_intercepted_ = library.is_subclass || (library_ == nullptr && is_traced(library)) ||
                      needs_gradient(library, array);
  }
  if (is_intercepted_) {
    return {};
  }
  if (library_ == nullptr) {
    first_ = array;
    first_name_ = name;
  }
  TensorView view = read(library, array, name);
  if (is_eager_tensor && is_negated(library, array)) {
    is_intercepted_ = true;
  }
  if (library.is_immutable) {
    view = view.read_only();
  }
  if (access != Access::in) {
    if (view.is_read_only()) {
      throw InputError(concat(function_, " writes '", name, "', but that array is read-only"));
    }
    if (is_eager_tensor) {
      append(written_, array);
    }
  }
  return view;
}

std::optional<void*> Arrays::note_tensor(nb::handle array, Access access, Key& key) {
  const Library& library = library_of(array);
  DLTensor tensor;
  if (library.exchange == nullptr || library.is_subclass ||
      (library_ == nullptr && is_traced(library)) || needs_gradient(library, array)) {
    return std::nullopt;
  }
  if (library.exchange->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  if (tensor.device.device_type != kDLCUDA || tensor.byte_offset != 0 ||
      (library_ != nullptr && tensor.device.device_id != ordinal_) || is_negated(library, array)) {
    return std::nullopt;
  }
  if (library_ == nullptr) {
    library_ = &library;
    ordinal_ = tensor.device.device_id;
    note_stream(library);
    key.note(~ordinal_);
  }
  if (access != Access::in) {
    append(written_, array);
  }
  const int alignment = std::countr_zero(reinterpret_cast<u64>(tensor.data) | 16);
  key.note(i64{std::bit_cast<u32>(tensor.dtype)} << 24 | tensor.ndim << 8 | alignment);
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    key.note(tensor.shape[axis]);
    key.note(tensor.strides[axis]);
  }
  return tensor.data;
}

TensorView Arrays::view_of_new(nb::handle array) {
  const Library& library = library_of(array);
  if (library.exchange != nullptr) {
    return from_dlpack(described(library, array));
  }
  // Nobody else has seen it yet, so even a library of immutable arrays may have it written.
  const TensorView view = read_exported(library, array);
  return {view.data(), view.dtype(), view.extents(), view.strides()};
}

TensorView Arrays::read(const Library& library, nb::handle array, std::string_view name) {
  // An array of another library than the first has its own stream, which exporting it waits for.
  const bool shares_stream = library_ == nullptr || library_->exchange == library.exchange;
  try {
    return library.exchange != nullptr && shares_stream ? read_in_place(library, array)
                                                        : read_exported(library, array);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) {
      throw;
    }
    if (library.exchange != nullptr && !is_dispatched_) {
      is_intercepted_ = true;  // such as a tensor of vmap, or of the meta device
      return {};
    }
    throw nb::type_error(concat(function_, ": '", name, "', of type ", nb::inst_name(array).c_str(),
                                ", cannot be read through DLPack: ", reason_of(error))
                             .c_str());
  } catch (const InputError& error) {
    throw InputError(concat(function_, ": '", name, "': ", error.what()));
  }
}

TensorView Arrays::read_in_place(const Library& library, nb::handle array) {
  const DLTensor tensor = described(library, array);
  place(library, tensor.device.device_type, tensor.device.device_id);
  return from_dlpack(tensor);
}

TensorView Arrays::read_exported(const Library& library, nb::handle array) {
  const nb::object where = library.adaptor.attr("device_of")(array);
  place(library, nb::cast<int>(where[0]), nb::cast<int>(where[1]));
  const nb::object stream =
      ordinal_ == host ? nb::none() : nb::cast(reinterpret_cast<std::uintptr_t>(stream_));
  const nb::object capsule = library.adaptor.attr("export")(array, stream);
  must_wait_ = must_wait_ || !library.adaptor.is(library_->adaptor) ||
               !is_true(library.adaptor.attr("has_streams"));
  TensorView view = view_in(nb::borrow<nb::capsule>(held_.emplace_back(capsule)));
  const nb::object type = library.adaptor.attr("foreign_type")(array);
  if (type.is_none()) {
    return view;
  }
  const TensorView typed{view.data(), dtype_of_object(type), view.extents(), view.strides()};
  return view.is_read_only() ? typed.read_only() : typed;
}

void Arrays::place(const Library& library, int device_type, int ordinal) {
  if (device_type == kDLCPU || device_type == kDLCUDAHost) {
    ordinal = host;
  } else if (device_type != kDLCUDA && device_type != kDLCUDAManaged) {
    throw InputError(
        concat("it lies neither on the host nor on a CUDA device, but on one of "
               "DLPack's type ",
               device_type));
  }
  if (library_ != nullptr) {
    if (ordinal != ordinal_) {
      throw InputError(concat("it is on ", device_name(ordinal), ", but '", first_name_, "' is on ",
                              device_name(ordinal_), "; a call's arrays must share a device"));
    }
    return;
  }
  library_ = &library;
  ordinal_ = ordinal;
  if (ordinal != host) {
    note_stream(library);
  }
}

void Arrays::note_stream(const Library& library) {
  void* stream = nullptr;
  if (library.exchange == nullptr) {
    stream =
        reinterpret_cast<void*>(nb::cast<std::uintptr_t>(library.adaptor.attr("stream")(ordinal_)));
  } else if (library.exchange->current_work_stream(kDLCUDA, ordinal_, &stream) != 0) {
    throw nb::python_error();
  }
  stream_ = static_cast<Stream>(stream);
}

const Device& Arrays::device() {
  if (device_ != nullptr) {
    return *device_;
  }
  if (ordinal_ != host) {
    device_ = &gpu_at(ordinal_);
  } else {
    const nb::object chosen = python_function("_simulator", "current")();
    seed_ = nb::cast<u64>(chosen.attr("seed"));
    device_ =
        &simulator_of(nb::str(chosen.attr("arch")).c_str(), nb::cast<int>(chosen.attr("sm_count")));
  }
  return *device_;
}

i64 Arrays::origin() const {
  return (library_ != nullptr ? library_->number << 32 : 0) | (ordinal_ - host);
}

nb::object Arrays::allocator(const TensorView& layout) const {
  nb::list shape;
  nb::list strides;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    shape.append(layout.extent(axis));
    strides.append(layout.stride(axis));
  }
  return library_->adaptor.attr("allocator")(
      nb::tuple(shape), nb::tuple(strides), std::string{name_of(layout.dtype())}.c_str(), ordinal_);
}

bool Arrays::keep_for_graphs(const Executable& executable) {
  // The first few are kept in any case, so that their calls need not ask the driver.
  constexpr std::size_t kept_unasked = 256;
  static auto& kept = *new std::map<const Program*, Executable>;
  const Program* const program = &executable.program();
  if (kept.contains(program)) {
    return true;
  }
  return ordinal_ != host && (kept.size() < kept_unasked || device().is_capturing(stream_)) &&
         kept.emplace(program, executable).second;
}

void Arrays::launch(const Executable& executable, std::span<const KernelArgument> arguments,
                    std::optional<i64> workspace_bytes) {
  if (ordinal_ == host) {
    simulate(executable.program(), arguments);
    return;
  }
  if (!workspace_bytes && !executable.program().plan.scratch.empty()) {
    workspace_bytes = executable.workspace_bytes(arguments);
  }
  const auto queue = [&](const TensorView& workspace) {
    const WithoutGil released;
    executable.launch({.stream = stream_, .workspace = workspace}, arguments);
  };
  const i64 bytes = workspace_bytes.value_or(0);
  if (bytes == 0 || library_->exchange == nullptr) {
    queue({});
    finish();
    return;
  }

  // What a graph or a compiled function uses must come from its own pool.
  static auto& kept = *new KeptWorkspaces;
  const bool is_kept =
      bytes <= largest_kept_workspace && !is_dispatched_ && !device().is_capturing(stream_);
  auto taken = is_kept ? kept.extract({ordinal_, stream_}) : KeptWorkspaces::node_type{};
  Workspace fresh;
  Workspace& workspace = taken ? taken.mapped() : fresh;
  if (workspace.view.size() < bytes) {
    workspace.tensor = library_->adaptor.attr("workspace")(bytes, ordinal_);
    workspace.view = view_of_new(workspace.tensor);
  }
  queue(workspace.view);
  if (taken) {
    kept.insert(std::move(taken));
  } else if (is_kept && kept.size() < most_kept_workspaces) {
    kept.try_emplace({ordinal_, stream_}, std::move(fresh));
  }
  finish();
}

void Arrays::simulate(const Program& program, std::span<const KernelArgument> arguments) {
  const int sm_count = device().target().sm_count;
  Verdict verdict;
  {
    const WithoutGil released;
    verdict = cubist::simulate(program, {.sm_count = sm_count, .seed = seed_, .counts = false},
                               arguments);
  }
  finish();
  const std::string gaps = verdict.outcome == Outcome::incomplete
                               ? concat(program.name, ": ", describe(verdict))
                               : std::string{};
  python_function("_simulator", "tell")(nb::bytes(verdict.printed.data(), verdict.printed.size()),
                                        nb::bytes(gaps.data(), gaps.size()));
  if (verdict.outcome == Outcome::hazard) {
    throw HazardError(std::move(verdict));
  }
}

void Arrays::finish() {
  if (written_.is_valid()) {
    library_of(PyList_GetItem(written_.ptr(), 0)).mark_written(written_);
  }
  if (must_wait_ && ordinal_ != host) {
    const Device& gpu = device();
    const WithoutGil released;
    gpu.synchronize(stream_);
  }
}

bool is_tensor(nb::handle object) {
  return library_of(object).exchange != nullptr;
}

void* address_of_new(nb::handle tensor) {
  return described(library_of(tensor), tensor).data;
}

const Device& gpu_at(int ordinal) {
  static auto& gpus = *new std::map<int, Device>;
  auto found = gpus.find(ordinal);
  if (found == gpus.end()) {
    found = gpus.emplace(ordinal, Device::cuda(ordinal)).first;
  }
  return found->second;
}

Extents extents_of(nb::handle shape) {
  Extents extents;
  for (const nb::handle extent : shape) {
    extents.push_back(nb::cast<i64>(extent));
  }
  return extents;
}

DType dtype_of_object(nb::handle object) {
  return parse_dtype(nb::str(python_function("_dtypes", "name_of")(object)).c_str()).value();
}

}  // namespace cubist::python
