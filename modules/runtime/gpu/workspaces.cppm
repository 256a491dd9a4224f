// The workspace of a launch whose caller passes none.
module;
#include <cuda.h>

module cubist.runtime:workspaces;

import cubist.base;
import :driver;
import :executable;

namespace cubist::detail {

/// It is allocated and freed in stream order. Under capture it belongs to the graph instead, since
/// a graph that allocates can be neither instantiated twice, nor cloned, nor nested in another.
class PooledWorkspace {
 public:
  PooledWorkspace(const Gpu& gpu, i64 bytes, Stream stream);
  PooledWorkspace(const PooledWorkspace&) = delete;
  PooledWorkspace& operator=(const PooledWorkspace&) = delete;
  ~PooledWorkspace();

  [[nodiscard]] u64 address() const { return address_; }

 private:
  const Driver& driver_;
  Stream stream_;
  CUdeviceptr address_ = 0;
  bool is_from_pool_ = false;
};

/// Frees the workspaces of graphs that were destroyed. It may wait for the whole GPU.
void free_idle_workspaces(const Gpu& gpu);

}  // namespace cubist::detail
