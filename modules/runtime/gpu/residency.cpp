// Asks the driver how much of a grid runs at once.
module;
#include <cuda.h>

#include <cstddef>

module cubist.runtime;

import cubist.ir;
import :driver;

namespace cubist::detail {

i64 fitting_clusters(const Gpu& gpu, CUfunction function, const ir::Kernel& kernel,
                     unsigned shared_bytes) {
  int count = 0;
  if (kernel.cluster_size == 1) {
    gpu.driver.call(gpu.driver.active_blocks, &count, function, kernel.block_size,
                    std::size_t{shared_bytes});
    return i64{count} * gpu.target.sm_count;
  }
  const auto blocks = static_cast<unsigned>(kernel.cluster_size);
  CUlaunchAttribute cluster{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
  cluster.value.clusterDim = {blocks, 1, 1};
  const CUlaunchConfig config{.gridDimX = blocks,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(kernel.block_size),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = shared_bytes,
                              .attrs = &cluster,
                              .numAttrs = 1};
  gpu.driver.call(gpu.driver.active_clusters, &count, function, &config);
  return count;
}

}  // namespace cubist::detail
