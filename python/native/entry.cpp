// The base class of the package's functions. Python calls it with no frame, tuple or dictionary,
// which would be a tenth of a warm call. python/cubist/_entry.py has the other half.
module;
#include <nanobind/nanobind.h>
#include <structmember.h>

#include <array>
#include <cstddef>
#include <exception>
#include <span>

module cubist.python;

namespace cubist::python {
namespace {

struct Entry {
  PyObject base;
  vectorcallfunc call;
  PyObject* owner;  ///< of `shortcut`
  const Shortcut* shortcut;
};

PyObject* call_in_python(PyObject* self, PyObject* const* values, std::size_t count,
                         PyObject* names) {
  static PyObject* const name = PyUnicode_InternFromString("_call");
  const nb::object method = nb::steal(PyObject_GetAttr(self, name));
  return method.is_valid() ? PyObject_Vectorcall(method.ptr(), values, count, names) : nullptr;
}

PyObject* call(PyObject* self, PyObject* const* values, std::size_t count, PyObject* names) {
  if (const Shortcut* const shortcut = reinterpret_cast<Entry*>(self)->shortcut) {
    try {
      const auto positional = static_cast<std::size_t>(PyVectorcall_NARGS(count));
      const std::size_t named = names == nullptr ? 0 : PyTuple_Size(names);
      if (nb::object result =
              shortcut->call({values, positional}, names, {values + positional, named});
          result.is_valid()) {
        return result.release().ptr();
      }
    } catch (nb::python_error& error) {
      error.restore();
      return nullptr;
    } catch (const std::exception&) {
      // nanobind raises what a function of its own throws.
      const auto rethrow = [thrown = std::current_exception()] { std::rethrow_exception(thrown); };
      return PyObject_CallNoArgs(nb::cpp_function(rethrow).ptr());
    }
  }
  return call_in_python(self, values, count, names);
}

PyObject* create(PyTypeObject* type, PyObject* /*arguments*/, PyObject* /*named*/) {
  PyObject* const self = PyType_GenericAlloc(type, 0);
  if (self != nullptr) {
    reinterpret_cast<Entry*>(self)->call = call;
  }
  return self;
}

void destroy(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  Py_XDECREF(reinterpret_cast<Entry*>(self)->owner);
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

nb::object entry_type() {
  static std::array<PyMemberDef, 2> members{
      PyMemberDef{"__vectorcalloffset__", T_PYSSIZET, offsetof(Entry, call), READONLY}};
  std::array<PyType_Slot, 5> slots{PyType_Slot{Py_tp_new, reinterpret_cast<void*>(create)},
                                   {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                   {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                   {Py_tp_members, members.data()}};
  PyType_Spec spec{"cubist._native.Entry", sizeof(Entry), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
                   slots.data()};
  return result_of(PyType_FromSpec(&spec));
}

/// Assigning the attribute would also make it what a call runs.
void show_call(const nb::type_object& type, nb::handle function) {
  result_of(PyObject_GenericGetDict(type.ptr(), nullptr))["__call__"] = function;
  PyType_Modified(reinterpret_cast<PyTypeObject*>(type.ptr()));
}

}  // namespace

void bind_entry(nb::module_& module) {
  const nb::object type = entry_type();
  const auto set_shortcut = [type = nb::handle{type}](nb::handle self, const nb::object& shortcut) {
    if (!nb::isinstance(self, type) || reinterpret_cast<Entry*>(self.ptr())->owner != nullptr) {
      throw nb::type_error("only a new entry takes a shortcut");
    }
    auto* const entry = reinterpret_cast<Entry*>(self.ptr());
    entry->shortcut = nb::cast<const Shortcut*>(shortcut);
    entry->owner = shortcut.inc_ref().ptr();
  };
  module.attr("Entry") = type;
  const nb::class_<Shortcut> shortcut(module, "Shortcut");
  module.def("set_shortcut", set_shortcut);
  module.def("show_call", show_call);
}

}  // namespace cubist::python
