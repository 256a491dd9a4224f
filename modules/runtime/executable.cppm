module;
#include <array>
#include <concepts>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

export module cubist.runtime:executable;

import cubist.base;
import cubist.sim.verdict;
import :compile;
import :tensor;

extern "C++" {
struct CUstream_st;
}

namespace cubist::detail {
class LoadedProgram;
}  // namespace cubist::detail

export namespace cubist {

/// The same type as `cudaStream_t` and `CUstream`. Null is the default stream. The simulator runs
/// work at once, and reports work on two streams that conflicts unless the host waited in between.
using Stream = CUstream_st*;

/// The simulator found a race, a deadlock or a fault.
class HazardError : public Error {
 public:
  explicit HazardError(Verdict verdict);

  [[nodiscard]] const Verdict& verdict() const { return *verdict_; }

 private:
  std::shared_ptr<const Verdict> verdict_;  // shared, so that copying an exception cannot throw
};

/// A tensor or a scalar. A scalar converts to the kernel's type if that holds it exactly; a float
/// also rounds to a narrower float, unless it overflows.
struct KernelArgument {
  KernelArgument(const TensorView& view) : tensor(view), is_tensor(true) {}

  template <Scalar T>
  KernelArgument(T scalar) : scalar_type(dtype_of<T>), scalar_bits(to_bits(scalar)) {}

  TensorView tensor;
  bool is_tensor = false;
  DType scalar_type = DType::u8;
  u64 scalar_bits = 0;

  /// On the first of a list from a call such as `matmul_arguments`: the options that the list was
  /// made for. A launch refuses it if the program's `fixed_options` differ.
  std::shared_ptr<const std::string> options;
};

template <class T>
concept Launchable = std::convertible_to<const T&, KernelArgument>;

struct LaunchOptions {
  Stream stream = nullptr;

  /// Dense, aligned to 256 bytes, at least `workspace_bytes` long, and apart from every argument.
  /// Without it, a launch that needs a workspace allocates and frees one in stream order.
  TensorView workspace;
};

/// A program loaded on a device. Copies share it, and any number of threads may launch it. It must
/// outlive a CUDA graph that captured it, unless `Device::capture` made the graph.
class Executable {
 public:
  explicit Executable(std::shared_ptr<const detail::LoadedProgram> loaded)
      : loaded_(std::move(loaded)) {}

  /// Queues the program's kernels and returns. Arguments that it refuses, such as memory that is
  /// not the device's, throw an `InputError`. The simulator runs the kernels before returning, and
  /// throws a `HazardError` at a hazard.
  void launch(const LaunchOptions& options, std::span<const KernelArgument> arguments) const;

  template <Launchable... Arguments>
  void launch(const LaunchOptions& options, const Arguments&... arguments) const {
    launch(options, std::array<KernelArgument, sizeof...(arguments)>{arguments...});
  }

  /// Launches on the default stream.
  template <Launchable... Arguments>
  void operator()(const Arguments&... arguments) const {
    launch({}, arguments...);
  }

  [[nodiscard]] i64 workspace_bytes(std::span<const KernelArgument> arguments) const;

  template <Launchable... Arguments>
  [[nodiscard]] i64 workspace_bytes(const Arguments&... arguments) const {
    return workspace_bytes(std::array<KernelArgument, sizeof...(arguments)>{arguments...});
  }

  [[nodiscard]] const Program& program() const;

  /// The compiler's warnings, or the simulator's incomplete verdicts so far. Each has also been
  /// printed once to stderr.
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  std::shared_ptr<const detail::LoadedProgram> loaded_;
};

/// Runs a program on host memory or a simulator's tensors, outside any stream, and returns a hazard
/// instead of throwing it.
Verdict simulate(const Program& program, const SimulatorOptions& options,
                 std::span<const KernelArgument> arguments);

template <Launchable... Arguments>
Verdict simulate(const Program& program, const SimulatorOptions& options,
                 const Arguments&... arguments) {
  return simulate(program, options, std::array<KernelArgument, sizeof...(arguments)>{arguments...});
}

}  // namespace cubist
