// Shared libraries that are loaded at run time, so that programs start without them.
module;
#include <dlfcn.h>

#include <cstdlib>
#include <string>

module cubist.runtime:library;

import cubist.base;

namespace cubist::detail {

/// Empty if the variable is not set.
std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// It is never unloaded: NVIDIA's libraries leave threads and exit handlers behind.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path)
      : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) {
      failure_ = dlerror();
    }
  }

  [[nodiscard]] bool is_open() const { return handle_ != nullptr; }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::string& failure() const { return failure_; }
  [[nodiscard]] void* find(const char* symbol) const { return dlsym(handle_, symbol); }

 private:
  std::string path_;
  void* handle_;
  std::string failure_;
};

/// A function of a shared library. Its absence throws a `Failure`.
template <class Signature, class Failure>
struct Symbol {
  Symbol(const SharedLibrary& library, const char* symbol)
      : name(symbol), function(reinterpret_cast<Signature*>(library.find(symbol))) {
    if (function == nullptr) {
      throw Failure(concat(library.path(), " has no function ", symbol,
                           ": it is too old, or not NVIDIA's library"));
    }
  }

  const char* name;
  Signature* function;
};

}  // namespace cubist::detail
