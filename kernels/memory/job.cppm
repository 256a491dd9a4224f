module;
#include <functional>
#include <string>
#include <vector>

export module cubist.kernels.memory:job;

import cubist.kernels.common;

export namespace cubist {

/// How a memory-bound kernel spreads its work. The library chooses whatever is left at 0. All but
/// `vectors` and `batches` are powers of two.
struct MemoryTiling {
  int threads = 0;      ///< in a block
  int row_threads = 0;  ///< those of a block that share a row
  int vectors = 0;      ///< that a thread loads before it uses one
  int cluster = 0;      ///< the blocks that share a row of a softmax or a norm
  int batches = 0;      ///< the most times that they hold `vectors`; past 1, in shared memory
};

/// One call of a memory-bound kernel, checked but not yet run. Its arguments are the call's tensors
/// with their axes sorted and merged. As constructed, it does nothing.
class MemoryJob {
 public:
  using Expand = std::function<Program(const ExpandOptions&, const MemoryTiling&)>;

  MemoryJob() = default;

  /// `expand` depends on nothing but `name`, `settings` and the forms of the tensors.
  MemoryJob(std::string name, std::vector<i64> settings, std::vector<KernelArgument> arguments,
            Expand expand);

  /// For a job with a user's function, whose meaning can change between runs. `sample` expands one
  /// call of it. Each run does that again, and takes a kernel that was made from the same code.
  [[nodiscard]] MemoryJob following(Expand sample) &&;

  /// For a job that a CUDA graph must not replay: `run` on a capturing stream throws the reason.
  [[nodiscard]] MemoryJob never_captured(const char* reason) &&;

  /// To inspect, tune or ship. A tiling that is not valid throws an `InputError`.
  [[nodiscard]] Program program(const Target& target, const MemoryTiling& tiling = {}) const;
  [[nodiscard]] const std::vector<KernelArgument>& arguments() const { return arguments_; }

  /// Queues the work. The first job of its kind on a device compiles a kernel, which is kept.
  void run(const Device& device, Stream stream = nullptr) const;

 private:
  std::string name_ = "nothing";
  std::vector<i64> settings_;
  std::vector<KernelArgument> arguments_;
  Expand expand_;
  Expand sample_;
  const char* against_capture_ = nullptr;
};

}  // namespace cubist
