// Memory-bound kernels. Tensors may have any strides, and results are the same from run to run.
// Each call has a `_job` form, which gives its program. What cannot be done throws an `InputError`.
module;
#include <array>
#include <optional>
#include <vector>

export module cubist.kernels.memory;

export import cubist.kernels.common;
export import cubist.untyped;
export import :functions;
export import :job;

export namespace cubist {

// ---- Softmax and norms, over the last axis. `out` may be `x`. ----

struct NormOptions {
  std::optional<TensorView> weight;
  std::optional<TensorView> bias;
  f32 eps = 1e-5F;
};

MemoryJob softmax_job(const TensorView& x, const TensorView& out);
MemoryJob layer_norm_job(const TensorView& x, const TensorView& out,
                         const NormOptions& options = {});
MemoryJob rms_norm_job(const TensorView& x, const TensorView& out, const NormOptions& options = {});

inline void softmax(const Device& device, const TensorView& x, const TensorView& out,
                    Stream stream = nullptr) {
  softmax_job(x, out).run(device, stream);
}

inline void layer_norm(const Device& device, const TensorView& x, const TensorView& out,
                       const NormOptions& options = {}, Stream stream = nullptr) {
  layer_norm_job(x, out, options).run(device, stream);
}

inline void rms_norm(const Device& device, const TensorView& x, const TensorView& out,
                     const NormOptions& options = {}, Stream stream = nullptr) {
  rms_norm_job(x, out, options).run(device, stream);
}

// ---- Reductions and scans, over any axis ----

/// `out` has the extents of `x` without `axis`, or with 1 there.
MemoryJob reduce_job(const AnyOperator& op, const TensorView& x, const TensorView& out,
                     int axis = -1);

inline void reduce(const Device& device, const AnyOperator& op, const TensorView& x,
                   const TensorView& out, int axis = -1, Stream stream = nullptr) {
  reduce_job(op, x, out, axis).run(device, stream);
}

struct ScanOptions {
  int axis = -1;
  bool exclusive = false;  ///< whether each element is left out of its own result
};

/// Each element of `out`, which may be `x`, is the reduction of `x` up to there. There is no mean.
MemoryJob scan_job(const AnyOperator& op, const TensorView& x, const TensorView& out,
                   const ScanOptions& options = {});

inline void scan(const Device& device, const AnyOperator& op, const TensorView& x,
                 const TensorView& out, const ScanOptions& options = {}, Stream stream = nullptr) {
  scan_job(op, x, out, options).run(device, stream);
}

// ---- Element by element. Inputs broadcast to `out`, which may be one of them. ----

MemoryJob map_job(const Elementwise& function, const std::vector<TensorView>& inputs,
                  const TensorView& out);

/// Copies `x` to the type and the layout of `out`.
MemoryJob convert_job(const TensorView& x, const TensorView& out);

/// The form with erf.
MemoryJob gelu_job(const TensorView& x, const TensorView& out);

inline void map(const Device& device, const Elementwise& function,
                const std::vector<TensorView>& inputs, const TensorView& out,
                Stream stream = nullptr) {
  map_job(function, inputs, out).run(device, stream);
}

inline void convert(const Device& device, const TensorView& x, const TensorView& out,
                    Stream stream = nullptr) {
  convert_job(x, out).run(device, stream);
}

/// Converts, and swaps the last two axes.
inline void transpose(const Device& device, const TensorView& x, const TensorView& out,
                      Stream stream = nullptr) {
  convert_job(x.transposed(), out).run(device, stream);
}

inline void gelu(const Device& device, const TensorView& x, const TensorView& out,
                 Stream stream = nullptr) {
  gelu_job(x, out).run(device, stream);
}

// ---- Random numbers ----

/// Uniform on [0, 1), or standard normal.
enum class Distribution : u8 { uniform, normal };

/// An element depends only on these and on its place in row-major order.
struct RandomKey {
  u64 seed = 0;
  u64 sequence = 0;  ///< change it to draw again with one seed

  /// One u64 or i64 on the device: the counter to start from. The call moves it past those that it
  /// used, so each call, and each replay of a CUDA graph, draws new numbers. A capture needs it.
  std::optional<TensorView> offset;
};

MemoryJob random_job(Distribution distribution, const RandomKey& key, const TensorView& out);

inline void fill_random(const Device& device, Distribution distribution, const RandomKey& key,
                        const TensorView& out, Stream stream = nullptr) {
  random_job(distribution, key, out).run(device, stream);
}

// ---- Pooling of [N, H, W, C] ----

enum class Pooling : u8 { max, average };

/// Each pair is the height, then the width.
struct PoolOptions {
  std::array<int, 2> window{2, 2};
  std::optional<std::array<int, 2>> stride;  ///< the window, unless given
  std::array<int, 2> padding{0, 0};          ///< at most half of the window
  bool counts_padding = true;                ///< in an average's divisor
};

Extents pool_extents(const TensorView& x, const PoolOptions& options);

MemoryJob pool_job(Pooling pooling, const TensorView& x, const TensorView& out,
                   const PoolOptions& options = {});

inline void pool(const Device& device, Pooling pooling, const TensorView& x, const TensorView& out,
                 const PoolOptions& options = {}, Stream stream = nullptr) {
  pool_job(pooling, x, out, options).run(device, stream);
}

}  // namespace cubist
