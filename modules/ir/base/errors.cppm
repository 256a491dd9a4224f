module;
#include <stdexcept>

export module cubist.base:errors;

export namespace cubist {

/// The base of all that Cubist throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file, an option or a launch's arguments cannot be used.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A kernel misuses the language. The message starts with the file and line at fault.
class ExpansionError : public Error {
 public:
  using Error::Error;
};

/// A device compiler is missing, or refused a kernel.
class CompileError : public Error {
 public:
  using Error::Error;
};

/// The driver is missing, too old, or refused a call. A device that was usable still is.
class DeviceError : public Error {
 public:
  using Error::Error;
};

class OutOfMemory : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// A kernel faulted on the GPU. The process cannot use that GPU again.
class DeviceFault : public Error {
 public:
  using Error::Error;
};

/// A bug in Cubist.
class InternalError : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// Fails a constant expression unless `rule` is null. The compiler's trace of the call quotes it.
constexpr void refuse_broken_rule(const char* rule) {
  if (rule != nullptr) {
    throw ExpansionError(rule);
  }
}

}  // namespace detail

}  // namespace cubist
