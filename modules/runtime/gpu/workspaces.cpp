module;
#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <list>
#include <mutex>
#include <string>

module cubist.runtime;

import :driver;
import :workspaces;

namespace cubist::detail {
namespace {

/// Launches that one capture records on one stream run one after another, and so share it.
struct GraphWorkspace {
  const Gpu* gpu = nullptr;
  CUdeviceptr address = 0;
  i64 bytes = 0;
  cuuint64_t capture = 0;
  Stream stream = nullptr;
  std::atomic<bool> is_idle = true;
};

struct GraphWorkspaces {
  std::mutex mutex;
  std::list<GraphWorkspace> all;
};

/// It is never destroyed, since a user's graphs may outlive it.
GraphWorkspaces& graph_workspaces() {
  static auto& workspaces = *new GraphWorkspaces;
  return workspaces;
}

/// The driver calls it once a graph, its instances and their work are gone. It must not call back.
void retire(void* workspace) {
  static_cast<GraphWorkspace*>(workspace)->is_idle = true;
}

void free_idle(const Gpu& gpu) {
  graph_workspaces().all.remove_if([&](const GraphWorkspace& workspace) {
    const bool is_free = workspace.gpu == &gpu && workspace.is_idle;
    if (is_free) {
      gpu.release(gpu.driver.free, workspace.address);
    }
    return is_free;
  });
}

GraphWorkspace& allocate_workspace(const Gpu& gpu, i64 bytes) {
  CUdeviceptr address = 0;
  CUresult result = gpu.driver.allocate.function(&address, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    free_idle(gpu);
    gpu.trim_pool();
    result = gpu.driver.allocate.function(&address, bytes);
  }
  if (result != CUDA_SUCCESS) {
    gpu.fail_allocation(result, bytes, "a captured launch's workspace");
  }
  return graph_workspaces().all.emplace_back(&gpu, address, bytes);
}

CUdeviceptr lend_to_graph(const Gpu& gpu, i64 bytes, Stream stream, cuuint64_t capture,
                          CUgraph graph) {
  const std::scoped_lock lock(graph_workspaces().mutex);
  GraphWorkspace* chosen = nullptr;
  for (GraphWorkspace& workspace : graph_workspaces().all) {
    if (workspace.gpu != &gpu || workspace.bytes < bytes) {
      continue;
    }
    if (workspace.is_idle) {
      chosen = chosen == nullptr || workspace.bytes < chosen->bytes ? &workspace : chosen;
    } else if (workspace.capture == capture && workspace.stream == stream) {
      return workspace.address;
    }
  }
  GraphWorkspace& workspace = chosen != nullptr ? *chosen : allocate_workspace(gpu, bytes);
  const Driver& driver = gpu.driver;
  CUuserObject object = nullptr;
  driver.call(driver.object_create, &object, &workspace, retire, 1U,
              CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  workspace.is_idle = false;
  workspace.stream = nullptr;
  const CUresult result = driver.graph_retain.function(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (result != CUDA_SUCCESS) {
    driver.attempt(driver.object_release, object, 1U);
    driver.fail(result, driver.graph_retain.name);
  }
  workspace.capture = capture;
  workspace.stream = stream;
  return workspace.address;
}

}  // namespace

PooledWorkspace::PooledWorkspace(const Gpu& gpu, i64 bytes, Stream stream)
    : driver_(gpu.driver), stream_(stream) {
  const OutsideCapture scope(gpu);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  driver_.call(driver_.capture_info, stream, &status, &capture, &graph, nullptr, nullptr, nullptr);
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    address_ = lend_to_graph(gpu, bytes, stream, capture, graph);
    return;
  }
  if (gpu.workspaces == nullptr) {
    throw InputError(concat(gpu.name, " cannot allocate in stream order; pass a workspace of ",
                            bytes, " bytes in the launch's options"));
  }
  const CUresult result = driver_.pool_allocate.function(&address_, bytes, gpu.workspaces, stream);
  if (result != CUDA_SUCCESS) {
    gpu.fail_allocation(result, bytes, "a launch's workspace");
  }
  is_from_pool_ = true;
}

PooledWorkspace::~PooledWorkspace() {
  if (!is_from_pool_) {
    return;
  }
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  const bool relaxed = driver_.attempt(driver_.capture_mode, &mode);
  driver_.attempt(driver_.pool_free, address_, stream_);
  if (relaxed) {
    driver_.attempt(driver_.capture_mode, &mode);
  }
}

void free_idle_workspaces(const Gpu& gpu) {
  const std::scoped_lock lock(graph_workspaces().mutex);
  free_idle(gpu);
}

}  // namespace cubist::detail
