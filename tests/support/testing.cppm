// What the tests share. Importing it also moves Cubist's cache to a folder that is removed at exit.
module;
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module cubist.testing;

export import cubist.runtime;

export namespace cubist::testing {

/// The simulator, or the first GPU if CUBIST_TEST_DEVICE is "cuda", so that one suite serves both.
Device test_device(const SimulatorOptions& options = {});

/// The first GPU. Without one the test is skipped, or fails if CUBIST_TEST_DEVICE is "cuda".
Device gpu_or_skip();

/// A new folder, removed with all that is in it.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string file(std::string_view name) const;

 private:
  std::string path_;
};

/// Sets an environment variable, or unsets it for null, and puts it back at the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(std::string name, const char* value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  std::string name_;
  std::optional<std::string> before_;
};

/// Standard normal values. A seed gives the same ones with any C++ library.
template <Scalar T>
std::vector<T> normal_values(i64 count, u64 seed);

/// Whole numbers from `-limit` to `limit`.
template <Scalar T>
std::vector<T> integer_values(i64 count, u64 seed, int limit = 3);

/// A cubin's SASS. It needs the CUDA toolkit that the tests were built with.
std::string disassemble(std::span<const std::byte> cubin);

/// Checks that it holds each of `instructions`, spills no register, and writes none that a wgmma
/// may be using.
void check_sass(const std::string& sass, const std::vector<std::string>& instructions);

}  // namespace cubist::testing

namespace cubist::testing {

Tensor normal_tensor(DType dtype, i64 count, u64 seed);
Tensor integer_tensor(DType dtype, i64 count, u64 seed, int limit);

template <Scalar T>
std::vector<T> elements_of(const Tensor& host) {
  const T* const first = static_cast<const T*>(host.data());
  return std::vector<T>(first, first + host.size());
}

template <Scalar T>
std::vector<T> normal_values(i64 count, u64 seed) {
  return elements_of<T>(normal_tensor(dtype_of<T>, count, seed));
}

template <Scalar T>
std::vector<T> integer_values(i64 count, u64 seed, int limit) {
  return elements_of<T>(integer_tensor(dtype_of<T>, count, seed, limit));
}

const ScratchFolder private_cache;
const ScopedVariable cache_variable("CUBIST_CACHE_DIR", private_cache.path().c_str());

}  // namespace cubist::testing
