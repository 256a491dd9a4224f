// The pinned environment has no cuBLAS, so the little of its interface that is needed is declared
// here, for CUDA 13. cuBLAS is column-major: it sees out^T = weight @ a^T.
module;
#include <dlfcn.h>

#include <array>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <vector>

module cubist.bench.cublas;

namespace cubist::bench {
namespace {

using detail::concat;

/// Any of the libraries' opaque objects.
using Handle = void*;

constexpr int status_not_supported = 15;
constexpr int as_stored = 0;
constexpr int transposed = 1;
constexpr int default_algorithm = -1;
constexpr int compute_f32 = 68;
constexpr int compute_tf32 = 77;

constexpr int matmul_transpose_first = 3;
constexpr int matmul_transpose_second = 4;
constexpr int matmul_epilogue = 7;
constexpr int matmul_bias_pointer = 8;
constexpr int layout_batch_count = 5;
constexpr int layout_batch_stride = 6;
constexpr int preference_workspace_bytes = 1;

constexpr u32 epilogue_none = 1;
constexpr u32 epilogue_relu = 2;
constexpr u32 epilogue_bias = 4;

/// What NVIDIA advises for Hopper.
constexpr std::size_t workspace_bytes = std::size_t{32} << 20;

constexpr f32 one = 1;
constexpr f32 zero = 0;

struct Heuristic {
  std::array<u64, 8> algorithm{};
  std::size_t workspace_bytes = 0;
  int status = 0;
  float waves = 0;
  std::array<int, 4> reserved{};
};

int data_type(DType type) {
  switch (type) {
    case DType::f32:
      return 0;
    case DType::f16:
      return 2;
    case DType::bf16:
      return 14;
    case DType::e4m3:
      return 28;
    default:
      throw InputError(concat("the benchmark does not call cuBLAS on ", name_of(type)));
  }
}

int compute_type(const GemmShape& shape) {
  return shape.input == DType::f32 ? compute_tf32 : compute_f32;
}

/// An operand as cuBLAS finds it in memory. Its pitch is its rows.
struct Stored {
  int operation;
  int rows;
  int columns;
};

Stored weight_of(const GemmShape& shape) {
  return shape.b_is_n_major ? Stored{as_stored, shape.n, shape.k}
                            : Stored{transposed, shape.k, shape.n};
}

Stored a_of(const GemmShape& shape) {
  return shape.a_is_m_major ? Stored{transposed, shape.m, shape.k}
                            : Stored{as_stored, shape.k, shape.m};
}

void* open_library(const std::string& name) {
  const char* const home = std::getenv("CUDA_HOME");
  const std::string toolkit = home == nullptr ? "/usr/local/cuda" : home;
  for (const std::string& folder : {std::string(), toolkit + "/lib64/", toolkit + "/lib/"}) {
    if (void* library = dlopen((folder + name).c_str(), RTLD_NOW)) {
      return library;
    }
  }
  throw DeviceError(concat("cannot load ", name, " from the loader's path or from ", toolkit,
                           "; install cuBLAS, or set CUDA_HOME to its toolkit"));
}

template <class... Parameters>
class Function {
 public:
  Function(void* library, const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(dlsym(library, name))) {
    if (function_ == nullptr) {
      throw DeviceError(concat("cuBLAS has no function ", name));
    }
  }

  void operator()(Parameters... arguments) const {
    const int status = function_(arguments...);
    if (status == status_not_supported) {
      throw InputError(concat(name_, " does not support it"));
    }
    if (status != 0) {
      throw DeviceError(concat(name_, " failed with status ", status));
    }
  }

  /// Calls this function on `object` when the last copy of the result goes.
  std::shared_ptr<void> at_end(Handle object) const { return {object, function_}; }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

using SetAttribute = Function<Handle, int, const void*, std::size_t>;
using Owned = std::shared_ptr<void>;

template <class T>
void set(const SetAttribute& setter, const Owned& object, int attribute, T value) {
  setter(object.get(), attribute, static_cast<const void*>(&value), sizeof(T));
}

}  // namespace

class Libraries {
 public:
  Libraries(const Device& device, Stream queue)
      : stream(queue), workspace(device.allocate(DType::u8, {workspace_bytes})) {
    Handle made = nullptr;
    create(&made);
    handle = destroy.at_end(made);
    set_stream(made, stream);
    set_workspace(made, workspace.data(), workspace_bytes);
    lt_create(&made);
    lt_handle = lt_destroy.at_end(made);
  }

  void* lt = open_library("libcublasLt.so.13");
  void* blas = open_library("libcublas.so.13");

  Function<Handle*> create{blas, "cublasCreate_v2"};
  Function<Handle> destroy{blas, "cublasDestroy_v2"};
  Function<Handle, int*> get_version{blas, "cublasGetVersion_v2"};
  Function<Handle, Stream> set_stream{blas, "cublasSetStream_v2"};
  Function<Handle, void*, std::size_t> set_workspace{blas, "cublasSetWorkspace_v2"};
  Function<Handle, int, int, int, int, int, const void*, const void*, int, int, const void*, int,
           int, const void*, void*, int, int, int, int>
      gemm{blas, "cublasGemmEx"};
  Function<Handle, int, int, int, int, int, const void*, const void*, int, int, i64, const void*,
           int, int, i64, const void*, void*, int, int, i64, int, int, int>
      gemm_batched{blas, "cublasGemmStridedBatchedEx"};

  Function<Handle*> lt_create{lt, "cublasLtCreate"};
  Function<Handle> lt_destroy{lt, "cublasLtDestroy"};
  Function<Handle*, int, int> matmul_create{lt, "cublasLtMatmulDescCreate"};
  Function<Handle> matmul_destroy{lt, "cublasLtMatmulDescDestroy"};
  SetAttribute matmul_set{lt, "cublasLtMatmulDescSetAttribute"};
  Function<Handle*, int, u64, u64, i64> layout_create{lt, "cublasLtMatrixLayoutCreate"};
  Function<Handle> layout_destroy{lt, "cublasLtMatrixLayoutDestroy"};
  SetAttribute layout_set{lt, "cublasLtMatrixLayoutSetAttribute"};
  Function<Handle*> preference_create{lt, "cublasLtMatmulPreferenceCreate"};
  Function<Handle> preference_destroy{lt, "cublasLtMatmulPreferenceDestroy"};
  SetAttribute preference_set{lt, "cublasLtMatmulPreferenceSetAttribute"};
  Function<Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, Heuristic*, int*> suggest{
      lt, "cublasLtMatmulAlgoGetHeuristic"};
  Function<Handle, Handle, const void*, const void*, Handle, const void*, Handle, const void*,
           const void*, Handle, void*, Handle, const void*, void*, std::size_t, Stream>
      matmul{lt, "cublasLtMatmul"};

  Stream stream;
  Tensor workspace;
  Owned handle;
  Owned lt_handle;
};

namespace {

Owned make_layout(const Libraries& api, DType type, int rows, int columns, int batch) {
  Handle made = nullptr;
  api.layout_create(&made, data_type(type), rows, columns, rows);
  Owned layout = api.layout_destroy.at_end(made);
  if (batch > 1) {
    set(api.layout_set, layout, layout_batch_count, batch);
    set(api.layout_set, layout, layout_batch_stride, i64{rows} * columns);
  }
  return layout;
}

Owned make_operation(const Libraries& api, const GemmShape& shape) {
  Handle made = nullptr;
  api.matmul_create(&made, compute_type(shape), data_type(DType::f32));
  Owned operation = api.matmul_destroy.at_end(made);
  set(api.matmul_set, operation, matmul_transpose_first, weight_of(shape).operation);
  set(api.matmul_set, operation, matmul_transpose_second, a_of(shape).operation);
  const u32 fused = (shape.relu ? epilogue_relu : 0) | (shape.bias ? epilogue_bias : 0);
  set(api.matmul_set, operation, matmul_epilogue, fused == 0 ? epilogue_none : fused);
  if (shape.bias) {
    // The heuristics look at its alignment. Each call sets the real one.
    set(api.matmul_set, operation, matmul_bias_pointer, api.workspace.data());
  }
  return operation;
}

struct LtProblem {
  std::shared_ptr<const Libraries> api;
  GemmShape shape;
  Owned operation = make_operation(*api, shape);
  Owned weight =
      make_layout(*api, shape.input, weight_of(shape).rows, weight_of(shape).columns, shape.batch);
  Owned a = make_layout(*api, shape.input, a_of(shape).rows, a_of(shape).columns, shape.batch);
  Owned out = make_layout(*api, shape.output, shape.n, shape.m, shape.batch);

  [[nodiscard]] std::vector<Heuristic> suggestions(int count) const {
    Handle made = nullptr;
    api->preference_create(&made);
    const Owned preference = api->preference_destroy.at_end(made);
    set(api->preference_set, preference, preference_workspace_bytes, u64{workspace_bytes});
    std::vector<Heuristic> found(count);
    api->suggest(api->lt_handle.get(), operation.get(), weight.get(), a.get(), out.get(), out.get(),
                 preference.get(), count, found.data(), &count);
    found.resize(count);
    std::erase_if(found, [](const Heuristic& heuristic) { return heuristic.status != 0; });
    return found;
  }

  void run(const Heuristic& heuristic, const GemmTensors& tensors) const {
    if (shape.bias) {
      set(api->matmul_set, operation, matmul_bias_pointer, tensors.bias.data());
    }
    const TensorView& c = shape.beta == 0 ? tensors.out : tensors.c;
    api->matmul(api->lt_handle.get(), operation.get(), &one, tensors.weight.data(), weight.get(),
                tensors.a.data(), a.get(), &shape.beta, c.data(), out.get(), tensors.out.data(),
                out.get(), heuristic.algorithm.data(), api->workspace.data(), workspace_bytes,
                api->stream);
  }
};

}  // namespace

Cublas::Cublas(const Device& device, Stream stream)
    : libraries_(std::make_shared<Libraries>(device, stream)) {}

int Cublas::version() const {
  int version = 0;
  libraries_->get_version(libraries_->handle.get(), &version);
  return version;
}

void Cublas::multiply(const GemmShape& shape, const GemmTensors& tensors) const {
  const Libraries& api = *libraries_;
  const int input = data_type(shape.input);
  const int output = data_type(shape.output);
  const int m = shape.m;
  const int n = shape.n;
  const int k = shape.k;
  const Stored weight = weight_of(shape);
  const Stored a = a_of(shape);
  if (shape.batch == 1) {
    api.gemm(api.handle.get(), weight.operation, a.operation, n, m, k, &one, tensors.weight.data(),
             input, weight.rows, tensors.a.data(), input, a.rows, &zero, tensors.out.data(), output,
             n, compute_type(shape), default_algorithm);
  } else {
    api.gemm_batched(api.handle.get(), weight.operation, a.operation, n, m, k, &one,
                     tensors.weight.data(), input, weight.rows, i64{n} * k, tensors.a.data(), input,
                     a.rows, i64{m} * k, &zero, tensors.out.data(), output, n, i64{m} * n,
                     shape.batch, compute_type(shape), default_algorithm);
  }
}

std::vector<std::function<void(const GemmTensors&)>> Cublas::heuristics(const GemmShape& shape,
                                                                        int count) const {
  const LtProblem problem{libraries_, shape};
  std::vector<std::function<void(const GemmTensors&)>> calls;
  for (const Heuristic& heuristic : problem.suggestions(count)) {
    calls.emplace_back(
        [problem, heuristic](const GemmTensors& tensors) { problem.run(heuristic, tensors); });
  }
  return calls;
}

}  // namespace cubist::bench
