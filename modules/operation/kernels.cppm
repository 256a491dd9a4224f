// The loaded kernels of all operations. Problems that expand to the same code share one, and the
// least recently used are dropped past a limit.
module;
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>

module cubist.operation.core:kernels;

import cubist.dispatch;
import :call;

namespace cubist::op {

/// Past this many problems, it forgets which kernel each one takes.
constexpr std::size_t most_problems = 4096;

struct CachedKernel {
  std::mutex loading;
  std::optional<Executable> executable;  ///< set before anyone but its loader gets the kernel
  std::atomic<u64> last_use = 0;
  std::atomic<bool> is_captured = false;

  void touch();
};

/// A problem, as one device runs it.
struct KernelRequest {
  Device device;
  Target target;
  detail::ProblemPointer problem;

  bool operator<(const KernelRequest& other) const;
};

/// Null unless it is loaded, and was picked since the tables last changed.
std::shared_ptr<CachedKernel> loaded_kernel(const KernelRequest& request);

/// What a request runs, before it is compiled.
struct Expanded {
  Program program;
  u64 generation = 0;
};

Expanded pick_and_expand(const KernelRequest& request);

struct Loaded {
  std::shared_ptr<CachedKernel> kernel;
  bool is_new = false;  ///< unless another problem has the same code
};

Loaded load_kernel(const KernelRequest& request, Expanded expanded);

/// Keeps it for ever: a CUDA graph holds its functions, and may be replayed at any time.
void pin(const std::shared_ptr<CachedKernel>& kernel);

i64 cache_limit();

}  // namespace cubist::op
