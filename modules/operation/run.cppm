// Running calls: the short way from a repeated one to its kernel, warming, and the cache of
// kernels.
module;
#include <functional>

export module cubist.operation.core:run;

import cubist.dispatch;
import cubist.dispatch.calls;
import :call;
import :operands;

export namespace cubist::op {

struct WarmOptions {
  int threads = 0;  ///< that compile; 0 for one on each processor
  std::function<void(const TuningProgress&)> progress;
};

/// Loads every kernel that `calls(n)` needs for each n from `first` to `last`, in parallel, and
/// gives the number that it loaded. While it runs `calls`, operations on this thread are checked
/// and noted but not run, so their tensors need no memory. Any other work in `calls` happens as
/// usual.
i64 warm(i64 first, i64 last, const std::function<void(i64)>& calls,
         const WarmOptions& options = {});

struct CacheStatistics {
  i64 kernels = 0;   ///< that are loaded
  i64 captured = 0;  ///< of those, that a CUDA graph may need, and that are never dropped
  i64 loads = 0;     ///< so far: each is a compile, unless its cubin was on disk
};

CacheStatistics cache_statistics();

/// Past this many kernels, the least recently used are dropped. Captured ones do not count.
constexpr i64 default_cache_limit = 400;
void set_cache_limit(i64 kernels);

/// With `false`, picks pass over the tables' entries for a call's very shape, as a benchmark of
/// untuned speed needs.
void use_tuned_shapes(bool enabled);

namespace detail {

using cubist::detail::CallForm;

/// A call that has not been checked yet.
struct Invoked {
  const Device& device;
  const RunOptions& options;
  Slots slots;
  CallForm& form;             ///< with the operation and its settings noted
  bool has_function = false;  ///< of the user's, whose meaning may change from call to call
  std::function<AnyCall()> check;
};

CallForm begin_form(const Operation& operation, const Device& device);
void run(const Invoked& call);
i64 workspace_bytes(const Invoked& call);

}  // namespace detail

}  // namespace cubist::op
