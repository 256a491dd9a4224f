// The extension's entry point, its exceptions, and the interpreter's exit.
module;
#include <nanobind/nanobind.h>
#include <pthread.h>

#include <chrono>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

module cubist.python;

import cubist.runtime;

namespace cubist::python {
namespace {

// The interpreter's lock guards these.
int running_calls = 0;
std::optional<std::thread::id> exiting_thread;

void wait_for_calls() {
  exiting_thread = std::this_thread::get_id();
  while (running_calls > 0) {
    const WithoutGil released;
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
}

/// A message may quote a file's bytes, which need not be UTF-8.
nb::object text_of(std::string_view bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "backslashreplace");
}

template <class... Arguments>
void set_error(const char* type, const Error& error, const Arguments&... arguments) {
  const nb::object raised = python_function("_errors", type);
  PyErr_SetObject(raised.ptr(), raised(text_of(error.what()), arguments...).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const HazardError& error) {
    const Report report = error.verdict().report.value_or(Report{});
    set_error("HazardError", error, text_of(name_of(report.hazard)), text_of(report.kernel),
              text_of(report.buffer), report.seed);
  } catch (const InputError& error) {
    set_error("InputError", error);
  } catch (const ExpansionError& error) {
    set_error("ExpansionError", error);
  } catch (const CompileError& error) {
    set_error("CompileError", error);
  } catch (const OutOfMemory& error) {
    set_error("OutOfMemory", error);
  } catch (const DeviceError& error) {
    set_error("DeviceError", error);
  } catch (const DeviceFault& error) {
    set_error("DeviceFault", error);
  } catch (const Error& error) {
    set_error("Error", error);
  }
}

void bind(nb::module_& module) {
  // Caches of Python objects live until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(wait_for_calls));
  pthread_atfork(nullptr, nullptr, [] { running_calls = 0; });

  module.attr("version") = CUBIST_VERSION;
  module.def("check_target", [](const char* name) { parse_target(name); });
  bind_entry(module);
  bind_gpu_array(module);
  bind_operations(module);
  bind_loaded(module);
}

}  // namespace

RunningCall::RunningCall() {
  if (exiting_thread && *exiting_thread != std::this_thread::get_id()) {
    PyErr_SetNone(PyExc_SystemExit);
    throw nb::python_error();
  }
  ++running_calls;
}

RunningCall::~RunningCall() {
  --running_calls;
}

nb::object result_of(PyObject* returned) {
  return returned != nullptr ? nb::steal(returned) : throw nb::python_error();
}

nb::object python_function(const char* module, const char* name) {
  return nb::module_::import_((std::string{"cubist."} + module).c_str()).attr(name);
}

}  // namespace cubist::python

extern "C++" {
NB_MODULE(_native, module) {
  cubist::python::bind(module);
}
}
