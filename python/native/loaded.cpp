// Calls of the kernels of a file that `cubist.load` built. python/cubist/_load.py is their front.
module;
#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <exception>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "../../toolchain/loadable/guard.hpp"

module cubist.python;

import cubist;
import cubist.loadable;

namespace cubist::python {
namespace {

using detail::concat;
using loadable::Argument;
using loadable::Parameter;
using Kind = Parameter::Kind;

std::string string_of(nb::handle text) {
  const auto bytes = nb::steal<nb::bytes>(PyUnicode_AsUTF8String(text.ptr()));
  if (!bytes.is_valid()) {
    throw nb::python_error();
  }
  return {bytes.c_str(), bytes.size()};
}

nb::str text_of(const std::string& text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

/// Empty unless it is a Python number that 64 bits hold, or a string.
std::optional<Argument> plain_argument(nb::handle object) {
  if (PyBool_Check(object.ptr())) {
    return object.is(Py_True);
  }
  if (PyFloat_Check(object.ptr())) {
    return PyFloat_AsDouble(object.ptr());
  }
  if (PyUnicode_Check(object.ptr())) {
    return string_of(object);
  }
  if (i64 number = 0; PyLong_Check(object.ptr()) && nb::try_cast(object, number)) {
    return number;
  }
  if (u64 number = 0; PyLong_Check(object.ptr()) && nb::try_cast(object, number)) {
    return number;
  }
  return std::nullopt;
}

/// For a parameter that is no tensor. Whether the value suits it is for the kernel to say.
Argument host_argument(const std::string& kernel, const Parameter& parameter, nb::handle object) {
  if (parameter.kind == Kind::dtype) {
    return static_cast<i64>(dtype_of_object(object));
  }
  std::optional<Argument> argument = plain_argument(object);
  if (!argument) {
    argument = plain_argument(python_function("_load", "plain_value")(object));
  }
  const bool is_text = argument && std::holds_alternative<std::string>(*argument);
  if (argument &&
      (parameter.kind == Kind::enumeration || is_text == (parameter.kind == Kind::text))) {
    return *argument;
  }
  const std::string start =
      concat(kernel, ": argument '", parameter.name, "' must be ", parameter.describe(), ", but ");
  if (!argument && PyLong_Check(object.ptr())) {
    throw InputError(start + "is an integer of more than 64 bits");
  }
  throw nb::type_error(concat(start, "has the type ", nb::inst_name(object).c_str()).c_str());
}

template <class Values>
nb::object launch(const loadable::Kernel& kernel, const Values& values, bool is_dispatched) {
  const std::span<const Parameter> parameters = kernel.parameters();
  if (values.size() != parameters.size()) {
    throw nb::type_error("a launch takes one value for each parameter");
  }
  Arrays arrays{kernel.name().c_str(), is_dispatched};
  std::vector<Argument> arguments;
  arguments.reserve(parameters.size());
  for (const nb::handle value : values) {
    const Parameter& parameter = parameters[arguments.size()];
    if (parameter.is_optional && value.is_none()) {
      arguments.emplace_back();
    } else if (parameter.kind == Kind::tensor) {
      arguments.emplace_back(arrays.view(value, parameter.name, parameter.access));
    } else {
      arguments.push_back(host_argument(kernel.name(), parameter, value));
    }
    if (arrays.is_intercepted()) {
      return nb::not_implemented();
    }
  }

  const Device& device = arrays.device();
  std::optional<Executable> executable = kernel.find(device, arguments);
  if (!executable) {
    const WithoutGil released;
    executable = kernel.load(device, arguments);
  }
  arrays.keep_for_graphs(*executable);
  arrays.launch(*executable, loadable::launch_arguments(parameters, arguments));
  return nb::none();
}

/// It takes the calls that give every argument by position, with PyTorch's tensors as their arrays.
Shortcut shortcut_to(const loadable::Kernel& kernel) {
  const auto call = [kernel](Objects values, PyObject* /*names*/, Objects named) {
    const auto is_plain = [](const Parameter& parameter, nb::handle value) {
      return parameter.kind != Kind::tensor || value.is_none() || is_tensor(value);
    };
    if (!named.empty() || !std::ranges::equal(kernel.parameters(), values, is_plain)) {
      return nb::object{};
    }
    const nb::object result = launch(kernel, values, false);
    return result.is_none() ? result : nb::object{};
  };
  return {call};
}

nb::object object_of(const Argument& argument) {
  const auto convert = []<class T>(const T& value) -> nb::object {
    if constexpr (std::same_as<T, std::string>) {
      return text_of(value);
    } else if constexpr (std::integral<T> || std::floating_point<T>) {
      return nb::cast(value);
    } else {
      return nb::none();
    }
  };
  return std::visit(convert, argument);
}

/// Each has its name, its access if it is a tensor, what it takes, whether that includes None, and
/// then its default if any.
nb::list describe_parameters(const loadable::Kernel& kernel) {
  nb::list all;
  for (const Parameter& parameter : kernel.parameters()) {
    const char* const written = parameter.access == Access::out ? "out" : "in_out";
    const char* const access = parameter.access == Access::in ? "in" : written;
    nb::list facts;
    facts.append(text_of(parameter.name));
    facts.append(parameter.kind == Kind::tensor ? nb::cast(access) : nb::none());
    facts.append(text_of(parameter.describe()));
    facts.append(parameter.is_optional);
    if (parameter.default_value) {
      facts.append(object_of(*parameter.default_value));
    }
    all.append(nb::tuple(facts));
  }
  return all;
}

loadable::Kernel with_choices(const loadable::Kernel& kernel, bool exact,
                              const nb::dict& in_place) {
  loadable::Choices choices{.exact = exact};
  for (const auto& [written, partner] : in_place) {
    choices.in_place.emplace_back(string_of(written), string_of(partner));
  }
  return kernel.with(choices);
}

std::vector<std::vector<Dimension>> shapes_of(const nb::list& shapes) {
  std::vector<std::vector<Dimension>> all;
  for (const nb::handle shape : shapes) {
    std::vector<Dimension>& extents = all.emplace_back();
    for (const nb::handle extent : shape) {
      extents.push_back(extent.is_none() ? dynamic : Dimension{nb::cast<i64>(extent)});
    }
  }
  return all;
}

/// toolchain/loadable/initialisers.ld has kept the loader from running these.
void initialise_globals(void* object) {
  using Initialiser = void (*)();
  const std::span all{static_cast<Initialiser*>(dlsym(object, "cubist_initialisers_begin")),
                      static_cast<Initialiser*>(dlsym(object, "cubist_initialisers_end"))};
  const auto initialise_all = [&] {
    for (const Initialiser initialise : all) {
      initialise();
    }
  };
  try {
    loadable::call_guarded_on_new_thread(initialise_all);
  } catch (const std::exception& error) {
    throw InputError(concat("the initialiser of a global variable threw: ", error.what()));
  } catch (...) {
    throw InputError("the initialiser of a global variable threw an exception");
  }
}

/// The object is never closed: exceptions, programs and threads may hold addresses in it.
loadable::Kernels open_kernels(const nb::bytes& path, const nb::list& shapes) {
  const RunningCall running;
  const std::vector<std::vector<Dimension>> all_shapes = shapes_of(shapes);
  void* const object = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (object == nullptr) {
    throw InputError(dlerror());
  }
  auto* const list =
      reinterpret_cast<void (*)(loadable::File&)>(dlsym(object, "cubist_list_kernels"));
  if (list == nullptr) {
    throw InputError("it was not made by `cubist build FILE.cpp --loadable`");
  }
  const WithoutGil released;
  initialise_globals(object);
  loadable::File file;
  list(file);
  return {std::move(file), all_shapes};
}

nb::list names_of(const loadable::Kernels& kernels) {
  nb::list names;
  for (const std::string& name : kernels.names()) {
    names.append(text_of(name));
  }
  return names;
}

}  // namespace

void bind_loaded(nb::module_& module) {
  nb::class_<loadable::Kernel>(module, "FileKernel")
      .def("parameters", describe_parameters)
      .def("with_choices", with_choices)
      .def("launch", launch<nb::tuple>)
      .def("shortcut", shortcut_to);

  const auto find = [](const loadable::Kernels& kernels, const nb::str& name) {
    return kernels.find(string_of(name));
  };
  nb::class_<loadable::Kernels>(module, "FileKernels").def("names", names_of).def("find", find);

  module.def("open_kernels", open_kernels);
  module.def("cache_folder", [] { return nb::bytes(cache_folder().c_str()); });
}

}  // namespace cubist::python
