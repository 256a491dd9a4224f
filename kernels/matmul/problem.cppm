// A call's options, the problem that they make, and the programs that serve it.
module;
#include <compare>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

export module cubist.kernels.matmul:problem;

export import cubist.kernels.common;
export import cubist.kernels.components;
import cubist.dispatch.key;

export namespace cubist {

/// `out = activation(alpha * row_scales * column_scales * (a * b) + beta * c + bias) + residual`,
/// computed in f32 and rounded once. An i32 result is computed in i32.
struct MatmulOptions {
  f32 alpha = 1;
  Beta beta;  ///< a `c` needs one

  /// Of `out`'s type, and broadcast to the product's shape. It may be `out`, and is not read if
  /// `beta` is 0.
  std::optional<TensorView> c;

  /// [N], of `out`'s type; for a float `out`, also of f32.
  std::optional<TensorView> bias;

  /// f32 [M] and [N], or [1] for all: the scales of quantized operands.
  std::optional<TensorView> row_scales;
  std::optional<TensorView> column_scales;

  /// With SwiGLU, `out` has N / 2 columns.
  Activation activation = Activation::linear;

  /// Like `c`. It may be `out` if there is no `c`.
  std::optional<TensorView> residual;

  /// Lets f32 operands be rounded to tf32, for tensor cores.
  bool tf32 = false;

  /// Uses only the features and the shared memory of this older target.
  std::optional<Target> features;

  Stream stream = nullptr;

  /// See `matmul_workspace_bytes`. Without it, a call that needs one allocates it in stream order.
  TensorView workspace;
};

/// What one compiled matmul serves. The views may have no memory behind them.
struct MatmulProblem {
  TensorForm a;
  TensorForm b;
  TensorForm out;
  std::optional<TensorForm> c;
  std::optional<TensorForm> bias;
  std::optional<TensorForm> row_scales;
  std::optional<TensorForm> column_scales;
  std::optional<TensorForm> residual;
  bool has_alpha = false;  ///< other than 1
  bool tf32 = false;
  Activation activation = Activation::linear;

  /// Leaves M to each launch, with the strides that step over it. The forms' own M, which must be
  /// at least 2, is then only the one that the config is chosen for.
  bool any_m = false;

  static MatmulProblem of(const TensorView& a, const TensorView& b, const TensorView& out,
                          const MatmulOptions& options = {});

  [[nodiscard]] i64 m() const { return a.extents[a.extents.size() - 2]; }
  [[nodiscard]] i64 n() const { return b.extents[b.extents.size() - 1]; }
  [[nodiscard]] i64 k() const { return a.extents[a.extents.size() - 1]; }
  [[nodiscard]] i64 batches() const;

  friend std::strong_ordering operator<=>(const MatmulProblem&, const MatmulProblem&) = default;
};

/// The strategies of `DoubleBuffered` that the library uses, each with its copy mechanism.
enum class Loading : u8 { async_cyclic, async_slices, tma, sync_cyclic, sync_strided };

struct BufferedConfig : Stage {
  Loading loading = Loading::async_cyclic;

  [[nodiscard]] constexpr bool is_synchronous() const { return loading >= Loading::sync_cyclic; }
};

/// One of the two kernels, and how it cuts up its work.
using MatmulConfig = std::variant<PipelineConfig, BufferedConfig>;

/// In one line, such as "128x256 cluster 2x1 deferred".
std::string describe(const MatmulConfig& config);

/// The configs that `matmul` chooses among, the fastest first by a model of their time. There is
/// always one.
std::vector<MatmulConfig> matmul_candidates(const Target& target, const MatmulProblem& problem);

/// The config that `matmul` runs: a winner from the device's dispatch table if one applies, else
/// the first candidate. It compiles and times nothing.
MatmulConfig matmul_pick(const Device& device, const MatmulProblem& problem,
                         const std::optional<Target>& features = {});

/// The kernels of the first candidate, or of a config of your own. Their arguments are a, b and
/// out, then those of alpha, the row scales, the column scales, beta, c, bias and the residual that
/// the problem has.
Program matmul_program(const Target& target, const MatmulProblem& problem,
                       const std::optional<MatmulConfig>& config = {});

/// A program that was made for other options refuses them; only the factors' values may differ.
std::vector<KernelArgument> matmul_arguments(const TensorView& a, const TensorView& b,
                                             const TensorView& out,
                                             const MatmulOptions& options = {});

namespace detail {

/// The device's own, or `features` with the device's count of SMs.
Target matmul_target(const Device& device, const std::optional<Target>& features);

TableKey matmul_key(const Device& device, const Target& target, const MatmulProblem& problem);

/// In clocks of an SM.
f64 modelled_time(const Target& target, const MatmulProblem& problem, const MatmulConfig& config);

}  // namespace detail

}  // namespace cubist

namespace cubist {

/// Tile coordinates are i32, and the last tile may overhang.
constexpr i64 longest_axis = std::numeric_limits<i32>::max() - 4096;

/// The `fixed_options` of its programs.
std::string fixed_options_of(const MatmulProblem& problem);

/// The type in shared memory.
DType stage_type(const Target& target, const MatmulProblem& problem);

/// 2 for a gated activation.
int halves_of(const MatmulProblem& problem);

/// An operand as rows (M or N) by K.
TensorForm by_depth(const MatmulProblem& problem, InputIdent ident);

/// The axis to keep contiguous in shared memory: the operand's own, if the MMAs can take that.
Major stage_major(const MatmulProblem& problem, InputIdent ident);

/// Whether asynchronous copies need a packed copy of it.
bool needs_packing(const MatmulProblem& problem, InputIdent ident);

bool has_epilogue_inputs(const MatmulProblem& problem);

/// Whether the output and the epilogue's tensors all move in aligned vectors.
bool has_aligned_epilogue(const MatmulProblem& problem);

/// Tiles, or parts of tiles, to be dealt to blocks.
i64 block_count(const MatmulProblem& problem, const PipelineConfig& config);

Program program_for(const Target& target, const MatmulProblem& problem,
                    const PipelineConfig& config);
Program program_for(const Target& target, const MatmulProblem& problem,
                    const BufferedConfig& config);

}  // namespace cubist
