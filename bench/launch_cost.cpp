// cubist-launch-cost: the host's time for a launch through Cubist, beside a bare cuLaunchKernelEx
// of the same cubin with parameters that are already prepared.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <string>
#include <vector>

import cubist.cuda;
import cubist.ir;
import cubist.kernels.matmul;

namespace {

using namespace cubist;

/// Few enough that the driver's queue never fills, so that the GPU's speed does not count.
constexpr int launches_per_batch = 100;
constexpr int batches = 301;

template <class Signature>
Signature* driver_function(const char* name) {
  const char* const chosen = std::getenv("CUBIST_CUDA_DRIVER");
  void* const library = dlopen(chosen == nullptr ? "libcuda.so.1" : chosen, RTLD_NOW);
  void* const function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) {
    throw DeviceError(detail::concat("the driver has no ", name));
  }
  return reinterpret_cast<Signature*>(function);
}

void check(CUresult result, const char* name) {
  if (result != CUDA_SUCCESS) {
    throw DeviceError(detail::concat(name, " failed with error ", static_cast<int>(result)));
  }
}

template <class Signature>
void call(const char* name, auto... arguments) {
  check(driver_function<Signature>(name)(arguments...), name);
}

/// As the CUDA runtime would, in any program that uses it.
void make_context_current() {
  CUcontext context = nullptr;
  call<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain", &context, 0);
  call<decltype(cuCtxPushCurrent_v2)>("cuCtxPushCurrent_v2", context);
}

ir::ArgumentValue value_of(const KernelArgument& argument) {
  if (!argument.is_tensor) {
    return {.type = argument.scalar_type, .is_tensor = false, .bits = argument.scalar_bits};
  }
  const TensorView& view = argument.tensor;
  ir::ArgumentValue value{
      .type = view.dtype(), .rank = view.rank(), .bits = reinterpret_cast<u64>(view.data())};
  std::ranges::copy(view.extents(), value.extents.begin());
  std::ranges::copy(view.strides(), value.strides.begin());
  return value;
}

/// The driver's call for a tiled map of bf16, with its arguments ready.
std::function<void(CUtensorMap&)> map_encoder(const ir::TensorMapRecipe& recipe,
                                              const ir::Binding& binding) {
  const auto values = [&](const std::vector<ir::ExpressionId>& ids) {
    std::array<cuuint64_t, ir::max_tensor_map_rank> numbers{};
    std::ranges::transform(ids, numbers.begin(), [&](ir::ExpressionId id) { return binding[id]; });
    return numbers;
  };
  const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  void* const address = reinterpret_cast<void*>(binding[recipe.address]);
  const auto extents = values(recipe.extents);
  const auto strides = values(recipe.byte_strides);
  const std::vector<cuuint32_t> box(recipe.box.begin(), recipe.box.end());
  const std::vector<cuuint32_t> steps(box.size(), 1);
  const auto swizzle =
      static_cast<CUtensorMapSwizzle>(std::min(static_cast<int>(recipe.swizzle) / 32, 3));
  return [=](CUtensorMap& map) {
    check(encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, static_cast<cuuint32_t>(box.size()),
                 address, extents.data(), strides.data(), box.data(), steps.data(),
                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "cuTensorMapEncodeTiled");
  };
}

/// A program of one kernel, with all done beforehand that can be.
class BareLaunch {
 public:
  BareLaunch(const Device& device, const Program& program,
             const std::vector<KernelArgument>& arguments, Stream stream) {
    std::vector<ir::ArgumentValue> given(arguments.size());
    std::ranges::transform(arguments, given.begin(), value_of);
    ir::Binding binding;
    binding.bind(program.plan, given, ir::modelled_capacity(program, device.target().sm_count));
    set_parameters(program.plan.launches.at(0), binding);
    configure(program, binding, stream);

    const CompiledProgram compiled = compile_to_cubin(program);
    CUmodule loaded = nullptr;
    call<decltype(cuModuleLoadData)>("cuModuleLoadData", &loaded, compiled.cubin.data());
    call<decltype(cuModuleGetFunction)>("cuModuleGetFunction", &function_, loaded,
                                        compiled.entry_points.at(0).c_str());
    call<decltype(cuFuncSetAttribute)>("cuFuncSetAttribute", function_,
                                       CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       static_cast<int>(config_.sharedMemBytes));
  }
  BareLaunch(const BareLaunch&) = delete;
  BareLaunch& operator=(const BareLaunch&) = delete;
  ~BareLaunch() = default;

  void operator()() {
    check(launch_(&config_, function_, parameters_.data(), nullptr), "cuLaunchKernelEx");
  }

  /// What a bare launch must do first when its tensors have moved.
  void encode_maps() {
    for (std::size_t i = 0; i < maps_.size(); ++i) {
      encoders_[i](maps_[i]);
    }
  }

 private:
  void set_parameters(const ir::Launch& launch, const ir::Binding& binding) {
    maps_.reserve(launch.tensor_maps.size());
    for (const ir::TensorMapRecipe& recipe : launch.tensor_maps) {
      encoders_.push_back(map_encoder(recipe, binding));
      parameters_.push_back(&maps_.emplace_back());
    }
    encode_maps();
    values_.reserve(launch.parameters.size());
    for (const ir::ExpressionId parameter : launch.parameters) {
      parameters_.push_back(&values_.emplace_back(binding[parameter]));
    }
  }

  void configure(const Program& program, const ir::Binding& binding, Stream stream) {
    const ir::Kernel& kernel = program.kernels.at(0);
    const ir::Launch& launch = program.plan.launches.at(0);
    if (kernel.cluster_size > 1) {
      attributes_.push_back({.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION});
      attributes_.back().value.clusterDim = {static_cast<unsigned>(kernel.cluster_size), 1, 1};
    }
    if (launch.dependent) {
      attributes_.push_back({.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION});
      attributes_.back().value.programmaticStreamSerializationAllowed = 1;
    }
    config_ = {.gridDimX = static_cast<unsigned>(binding[launch.blocks]),
               .gridDimY = 1,
               .gridDimZ = 1,
               .blockDimX = static_cast<unsigned>(kernel.block_size),
               .blockDimY = 1,
               .blockDimZ = 1,
               .sharedMemBytes = static_cast<unsigned>(cuda::emit_cuda(program).shared_bytes.at(0)),
               .hStream = stream,
               .attrs = attributes_.data(),
               .numAttrs = static_cast<unsigned>(attributes_.size())};
  }

  decltype(&cuLaunchKernelEx) launch_ =
      driver_function<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  CUfunction function_ = nullptr;
  CUlaunchConfig config_{};
  std::vector<CUlaunchAttribute> attributes_;
  std::vector<std::function<void(CUtensorMap&)>> encoders_;
  std::vector<CUtensorMap> maps_;
  std::vector<i64> values_;
  std::vector<void*> parameters_;
};

struct Way {
  const char* name;
  std::function<void()> launch;
  std::vector<f64> microseconds;
};

/// The first way is the bare one. Batches alternate, and the figure is their median.
void compare(const Device& device, Stream stream, const char* kernel, std::vector<Way> ways) {
  for (int batch = 0; batch < batches; ++batch) {
    for (Way& way : ways) {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < launches_per_batch; ++i) {
        way.launch();
      }
      const std::chrono::duration<f64, std::micro> taken = std::chrono::steady_clock::now() - start;
      way.microseconds.push_back(taken.count() / launches_per_batch);
      device.synchronize(stream);
    }
  }
  for (Way& way : ways) {
    std::ranges::sort(way.microseconds);
    const f64 median = way.microseconds[batches / 2];
    std::printf("%-12s %-28s %7.3f %+7.3f\n", kernel, way.name, median,
                median - ways.front().microseconds[batches / 2]);
  }
}

void scale_rows(Scope& s, In<f32, 2> x, In<f32, 1> gain, Out<f32, 2> y) {
  s.grid(x.extent(0), 256);
  const auto row = s.block_index();
  for (const auto column : s.range(s.thread_index(), x.extent(1), s.block_size())) {
    y(row, column) = x(row, column) * gain(row);
  }
}

/// Memory that Cubist did not allocate, and so must ask the driver about. It is never freed.
TensorView foreign_like(const TensorView& view) {
  CUdeviceptr address = 0;
  call<decltype(cuMemAlloc_v2)>("cuMemAlloc_v2", &address, view.span_bytes());
  return view.at_address(reinterpret_cast<void*>(address));
}

void time_elementwise(const Device& device, Stream stream) {
  const Tensor x = device.upload(std::vector<f32>(8 * 256), {8, 256});
  const Tensor gain = device.upload(std::vector<f32>(8));
  const Tensor y = device.allocate(DType::f32, {8, 256});
  const Executable kernel = compile(device, scale_rows);
  BareLaunch bare(device, kernel.program(), {x, gain, y}, stream);
  const std::array foreign{foreign_like(x), foreign_like(gain), foreign_like(y)};
  compare(device, stream, "elementwise",
          {{"cuLaunchKernelEx", std::ref(bare)},
           {"launch", [&] { kernel.launch({.stream = stream}, x, gain, y); }},
           {"launch, foreign memory",
            [&] { kernel.launch({.stream = stream}, foreign[0], foreign[1], foreign[2]); }}});
}

void time_gemm(const Device& device, Stream stream) {
  constexpr int places = 4096;  // far more than a thread remembers maps for
  const Tensor inputs = device.upload(std::vector<bf16>((places + 256) * 64), {places + 256, 64});
  const Tensor outputs = device.allocate(DType::bf16, {places + 256, 256});
  std::vector<std::vector<KernelArgument>> moving;
  moving.reserve(places);
  for (int place = 0; place < places; ++place) {
    const TensorView rows = inputs.slice(0, place, 256);
    moving.push_back(matmul_arguments(rows, rows.transposed(), outputs.slice(0, place, 256)));
  }
  const TensorView a = inputs.slice(0, 0, 256);
  const TensorView b = a.transposed();
  const TensorView out = outputs.slice(0, 0, 256);
  const Executable kernel =
      device.load(matmul_program(device.target(), MatmulProblem::of(a, b, out)));
  BareLaunch bare(device, kernel.program(), moving.front(), stream);
  std::size_t next = 0;
  const std::array foreign{foreign_like(a), foreign_like(b), foreign_like(out)};
  compare(device, stream, "TMA GEMM",
          {{"cuLaunchKernelEx", std::ref(bare)},
           {"launch", [&] { kernel.launch({.stream = stream}, a, b, out); }},
           {"launch, foreign memory",
            [&] { kernel.launch({.stream = stream}, foreign[0], foreign[1], foreign[2]); }},
           {"matmul", [&] { matmul(device, a, b, out, {.stream = stream}); }}});
  const auto encode_and_launch = [&] {
    bare.encode_maps();
    bare();
  };
  compare(device, stream, "TMA GEMM",
          {{"encode, cuLaunchKernelEx", encode_and_launch},
           {"launch, new addresses",
            [&] { kernel.launch({.stream = stream}, moving[next++ % places]); }}});
}

}  // namespace

int main() {
  try {
    const Device device = Device::cuda();
    make_context_current();
    const OwnedStream stream = device.create_stream();
    std::printf("%s, driver for CUDA %s\n%-12s %-28s %7s %7s\n", device.name().c_str(),
                device.driver_version().c_str(), "kernel", "call", "us", "over");
    time_elementwise(device, stream);
    time_gemm(device, stream);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cubist-launch-cost: %s\n", error.what());
    return 2;
  }
}
