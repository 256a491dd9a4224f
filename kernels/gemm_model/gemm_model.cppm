// Which configs of `pipelined_matmul` suit a GEMM, and how long each takes. Matmul and convolution
// both pick by it: see docs/how-to/tuning.md.
module;
#include <functional>
#include <vector>

export module cubist.kernels.gemm_model;

export import cubist.kernels.components;

export namespace cubist {

/// How the tiles of one operand are loaded.
struct GemmOperand {
  Major major = Major::k;

  /// What it takes up in memory; 0 for all its elements. An image is smaller than its patches.
  f64 bytes = 0;

  bool is_im2col = false;

  /// Whether its pitch is no multiple of 128 bytes, so that a tile's row lies in two lines of L2.
  bool straddles_lines = false;

  friend bool operator==(const GemmOperand&, const GemmOperand&) = default;
};

/// All that the model knows of `batches` products of `m` x `k` by `k` x `n`.
struct GemmDescription {
  i64 m = 0;
  i64 n = 0;
  i64 k = 0;
  i64 batches = 1;
  DType stage = DType::bf16;  ///< the operands' type in shared memory
  DType output = DType::bf16;
  GemmOperand a;
  GemmOperand b;

  int matrix_inputs = 0;  ///< of the epilogue, such as C or a residual
  int vector_inputs = 0;  ///< such as a bias or scales
  Activation activation = Activation::linear;

  /// Whether the output and the epilogue's inputs all move in aligned vectors.
  bool is_aligned = true;

  /// Whether `m` is the top of a size class. Its candidates are then a few that serve the classes
  /// around it too, so that those share their kernels.
  bool is_size_class = false;

  friend bool operator==(const GemmDescription&, const GemmDescription&) = default;
};

/// The largest M of the size class that this one is in. The weight has N x K elements.
i64 top_of_gemm_class(i64 m, i64 weight_elements);

using ConfigFilter = std::function<bool(const PipelineConfig&)>;

/// The configs that are valid, that leave the epilogue its registers and that `allows` passes, the
/// fastest first. There are none without wgmma, or if K is 0.
std::vector<PipelineConfig> pipeline_candidates(const Target& target, const GemmDescription& gemm,
                                                const ConfigFilter& allows = {});

/// In clocks of an SM.
f64 pipeline_time(const Target& target, const GemmDescription& gemm, const PipelineConfig& config);

namespace detail {

/// What the analytic model makes of a config. The fitted network reads the features, and gives a
/// factor for each term. The time is the sum of the scaled terms.
struct Estimate {
  std::vector<f32> terms;  ///< in clocks
  std::vector<f32> features;
};

Estimate estimate(const Target& target, const GemmDescription& gemm, const PipelineConfig& config);

/// Bytes that the card's memory moves in one clock.
f64 dram_bytes_per_clock(const Target& target);

}  // namespace detail

}  // namespace cubist

namespace cubist {

/// Tiles, or parts of tiles, to be dealt to blocks.
i64 work_items(const GemmDescription& gemm, const PipelineConfig& config);

/// Iterations of the main loop over all of K.
i64 step_count(const GemmDescription& gemm, const PipelineConfig& config);

/// Whether each of the config's devices has something to gain on this many SMs. The network has
/// been fitted only where that holds.
bool fits_grid(const Target& target, const GemmDescription& gemm, const PipelineConfig& config);

struct TimedConfig {
  f64 time = 0;
  PipelineConfig config;
};

/// All for exactly this GEMM, and the few for its size class. The fastest come first.
std::vector<TimedConfig> timed_candidates(const Target& target, const GemmDescription& gemm,
                                          const ConfigFilter& allows);
std::vector<TimedConfig> class_candidates(const Target& target, const GemmDescription& gemm,
                                          const ConfigFilter& allows);

}  // namespace cubist
