// A program on a GPU: loading its cubin, and launching by its plan.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.runtime;

import cubist.cuda;
import cubist.ir;
import :backend;
import :compiler;
import :driver;
import :workspaces;

namespace cubist::detail {
namespace {

/// Host memory in which a kernel with time-outs marks the site of its trap.
class FaultRecord {
 public:
  FaultRecord(const Gpu& gpu, cuda::DeviceSource source) : gpu_(gpu), source_(std::move(source)) {
    const std::size_t sites = source_.fault_sites.size();
    void* memory = nullptr;
    gpu.driver.call(gpu.driver.host_allocate, &memory, sites * sizeof(u64),
                    CU_MEMHOSTALLOC_DEVICEMAP);
    marks_ = {static_cast<u64*>(memory), sites};
    std::ranges::fill(marks_, 0);
    witness_ = gpu.driver.add_witness([this] { return cuda::describe_faults(source_, marks_); });
  }
  FaultRecord(const FaultRecord&) = delete;
  FaultRecord& operator=(const FaultRecord&) = delete;
  ~FaultRecord() {
    gpu_.driver.remove_witness(witness_);
    gpu_.release(gpu_.driver.host_free, marks_.data());
  }

  /// With unified addressing, which every supported GPU has, the device uses the host's address.
  [[nodiscard]] i64 address() const { return reinterpret_cast<i64>(marks_.data()); }

 private:
  const Gpu& gpu_;
  cuda::DeviceSource source_;
  std::span<u64> marks_;
  Driver::Witnesses::iterator witness_;
};

/// What a launch fills in. Each thread keeps some, so that launches neither allocate nor lock, and
/// one that resembles a program's last launch works out only what has changed.
struct LaunchState {
  u64 program_id = 0;  ///< for which `binding` and `maps` hold; 0 if for none
  std::vector<ir::ArgumentValue> arguments;
  u64 workspace = 0;

  ir::Binding binding;
  std::vector<CUtensorMap> maps;  ///< of all the program's kernels
  std::vector<i64> values;        ///< the driver reads a narrower parameter from the low bytes
  std::vector<void*> parameters;
};

/// Equal, but for a tensor's address.
bool are_alike(const ir::ArgumentValue& a, const ir::ArgumentValue& b) {
  if ((!a.is_tensor && a.bits != b.bits) || a.type != b.type || a.rank != b.rank ||
      a.is_tensor != b.is_tensor) {
    return false;
  }
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.extents[axis] != b.extents[axis] || a.strides[axis] != b.strides[axis]) {
      return false;
    }
  }
  return true;
}

struct LoadedKernel {
  CUfunction function = nullptr;
  unsigned shared_bytes = 0;
  std::size_t first_map = 0;
};

u64 reserve_recipe_ids(u64 count) {
  static std::atomic<u64> next = 1;
  return next.fetch_add(count);
}

u64 new_program_id() {
  static std::atomic<u64> count = 0;
  return ++count;
}

class GpuProgram final : public LoadedProgram {
 public:
  GpuProgram(const Gpu& gpu, Program loaded, const cuda::DeviceSource& source,
             const CompiledProgram& compiled, bool keeps_operations)
      : LoadedProgram(std::move(loaded), gpu.target.sm_count),
        gpu_(gpu),
        driver_(gpu.driver),
        warnings_(compiled.warnings) {
    const OutsideCapture scope(gpu);
    CUmodule handle = nullptr;
    driver_.call(driver_.module_load, &handle, compiled.cubin.data());
    module_ = {handle, [&gpu](CUmodule held) { gpu.release(gpu.driver.module_unload, held); }};

    for (std::size_t i = 0; i < program().kernels.size(); ++i) {
      LoadedKernel& kernel = kernels_.emplace_back();
      kernel.shared_bytes = source.shared_bytes.at(i);
      kernel.first_map = map_count_;
      map_count_ += program().plan.launches.at(i).tensor_maps.size();
      driver_.call(driver_.module_function, &kernel.function, handle,
                   source.entry_points.at(i).c_str());
      driver_.call(driver_.function_set, kernel.function,
                   CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, source.shared_bytes[i]);
      if (ir::asks_residency(program().plan, i)) {
        set_fitting_clusters(
            i, fitting_clusters(gpu, kernel.function, program().kernels[i], kernel.shared_bytes));
      }
    }
    first_recipe_id_ = reserve_recipe_ids(map_count_);
    if (!source.fault_sites.empty()) {
      faults_.emplace(gpu, source);
    }
    if (!keeps_operations) {
      drop_operations();
    }
  }

  void launch(const LaunchOptions& options,
              std::span<const ir::ArgumentValue> arguments) const override {
    thread_local std::vector<LaunchState> thread_states(64);
    LaunchState& state = thread_states[id_ % 64];
    const ir::Plan& plan = program().plan;
    auto workspace = reinterpret_cast<u64>(options.workspace.data());
    const bool is_alike = state.program_id == id_ && state.workspace == workspace &&
                          std::ranges::equal(state.arguments, arguments, are_alike);
    constexpr auto bits = &ir::ArgumentValue::bits;
    const bool repeats = is_alike && std::ranges::equal(state.arguments, arguments, {}, bits, bits);
    if (!repeats) {
      state.program_id = 0;
      if (!is_alike || !state.binding.move(plan, arguments, moving_)) {
        state.binding.bind(plan, arguments, capacity(), workspace);
      }
    }
    const i64 workspace_bytes = state.binding.workspace_bytes();

    const CurrentContext context(gpu_);
    std::optional<PooledWorkspace> pooled;
    if (workspace != 0) {
      check_workspace(options.workspace, workspace_bytes, plan, arguments);
    } else if (workspace_bytes != 0) {
      workspace = pooled.emplace(gpu_, workspace_bytes, options.stream).address();
      state.binding.bind(plan, arguments, capacity(), workspace);
    }

    // All that can be refused is refused before anything is written.
    ReachCheck reach(gpu_, options.stream);
    check_reach(plan, arguments, options.workspace,
                [&](u64 first, u64 bytes) { return reach.objection(first, bytes); });
    for (std::size_t i = 0; !repeats && i < kernels_.size(); ++i) {
      prepare(i, state);
    }
    if (!repeats && !pooled) {
      state.arguments.assign(arguments.begin(), arguments.end());
      state.workspace = workspace;
      state.program_id = id_;
    }
    // A dependent launch (PDL) may overlap only a kernel, not the zeroing of its own workspace.
    bool may_overlap = !zero_scratch(state.binding, workspace, options.stream) && !pooled;
    for (std::size_t i = 0; i < kernels_.size(); ++i) {
      if (state.binding[plan.launches[i].blocks] != 0) {
        launch_kernel(i, state, options.stream, may_overlap);
        may_overlap = true;
      }
    }
  }

  [[nodiscard]] std::vector<std::string> warnings() const override { return warnings_; }

 private:
  void prepare(std::size_t index, LaunchState& state) const {
    const ir::Launch& launch = program().plan.launches[index];
    const ir::Kernel& kernel = program().kernels[index];
    const i64 blocks = state.binding[launch.blocks];
    if (blocks < 0 || blocks > std::numeric_limits<i32>::max() ||
        (kernel.cluster_size > 1 && blocks % kernel.cluster_size != 0)) {
      throw InputError(concat("kernel '", kernel.name, "' cannot have ", blocks,
                              " blocks: a grid has 0 to 2^31 - 1, in whole clusters of ",
                              kernel.cluster_size));
    }
    state.maps.resize(std::max(state.maps.size(), map_count_));
    if (blocks != 0) {
      std::size_t map = kernels_[index].first_map;
      for (const ir::TensorMapRecipe& recipe : launch.tensor_maps) {
        encode_tensor_map(driver_, recipe, first_recipe_id_ + map, state.binding, state.maps[map]);
        ++map;
      }
    }
  }

  /// Whether there was any to zero.
  [[nodiscard]] bool zero_scratch(const ir::Binding& binding, u64 workspace, Stream stream) const {
    bool zeroed = false;
    for (const ir::Scratch& scratch : program().plan.scratch) {
      if (scratch.zeroed && binding[scratch.bytes] > 0) {
        driver_.call(driver_.fill, workspace + binding[scratch.offset], u8{0},
                     binding[scratch.bytes], stream);
        zeroed = true;
      }
    }
    return zeroed;
  }

  void gather_parameters(std::size_t index, LaunchState& state) const {
    const ir::Launch& launch = program().plan.launches[index];
    state.values.clear();
    for (const ir::ExpressionId parameter : launch.parameters) {
      state.values.push_back(state.binding[parameter]);
    }
    if (faults_) {
      state.values.push_back(faults_->address());
    }
    state.parameters.clear();
    for (std::size_t map = 0; map < launch.tensor_maps.size(); ++map) {
      state.parameters.push_back(&state.maps[kernels_[index].first_map + map]);
    }
    for (i64& value : state.values) {
      state.parameters.push_back(&value);
    }
  }

  void launch_kernel(std::size_t index, LaunchState& state, Stream stream, bool may_overlap) const {
    const ir::Launch& launch = program().plan.launches[index];
    const ir::Kernel& kernel = program().kernels[index];
    std::array<CUlaunchAttribute, 2> attributes{};
    CUlaunchConfig config{.gridDimX = static_cast<unsigned>(state.binding[launch.blocks]),
                          .gridDimY = 1,
                          .gridDimZ = 1,
                          .blockDimX = static_cast<unsigned>(kernel.block_size),
                          .blockDimY = 1,
                          .blockDimZ = 1,
                          .sharedMemBytes = kernels_[index].shared_bytes,
                          .hStream = stream,
                          .attrs = attributes.data()};
    if (kernel.cluster_size > 1) {
      CUlaunchAttribute& cluster = attributes.at(config.numAttrs++);
      cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      cluster.value.clusterDim = {static_cast<unsigned>(kernel.cluster_size), 1, 1};
    }
    if (launch.dependent && may_overlap) {
      CUlaunchAttribute& overlap = attributes.at(config.numAttrs++);
      overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      overlap.value.programmaticStreamSerializationAllowed = 1;
    }
    gather_parameters(index, state);
    const CUresult result = driver_.launch.function(&config, kernels_[index].function,
                                                    state.parameters.data(), nullptr);
    if (result != CUDA_SUCCESS) {
      driver_.fail(result, concat("launching '", kernel.name, "' on ", config.gridDimX,
                                  " blocks of ", kernel.block_size, " threads"));
    }
  }

  const Gpu& gpu_;
  const Driver& driver_;
  std::vector<std::string> warnings_;
  std::optional<FaultRecord> faults_;
  std::shared_ptr<CUmod_st> module_;
  std::vector<LoadedKernel> kernels_;
  std::size_t map_count_ = 0;
  u64 first_recipe_id_ = 0;
  u64 id_ = new_program_id();
  std::vector<ir::ExpressionId> moving_ = ir::address_dependents(program().plan);
};

}  // namespace

Executable load_on_gpu(const Gpu& gpu, Program program, const CompileOptions& options) {
  const auto source = emit_source(program, options);
  const CompiledProgram compiled = options.cubin.empty()
                                       ? compile_source(program, source, gpu.target, options)
                                       : CompiledProgram{.cubin = options.cubin};
  for (const std::string& warning : compiled.warnings) {
    warn_once(concat(program.name, ": ", warning));
  }
  return Executable(std::make_shared<GpuProgram>(gpu, std::move(program), source, compiled,
                                                 options.keeps_operations));
}

}  // namespace cubist::detail
