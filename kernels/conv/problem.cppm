// A call's options, the problem that they make, and the programs that serve it.
module;
#include <array>
#include <compare>
#include <optional>
#include <string>
#include <variant>
#include <vector>

export module cubist.kernels.conv:problem;

export import cubist.kernels.common;
export import cubist.kernels.components;
export import :sources;
import cubist.dispatch.key;

export namespace cubist {

/// `out = activation(alpha * scales * pixel_scales * convolution + beta * c + bias) + residual`,
/// computed in f32 and rounded once. Each pair is the height, then the width.
struct Conv2dOptions {
  std::array<int, 2> stride{1, 1};
  std::array<int, 2> padding{0, 0};
  std::array<int, 2> dilation{1, 1};
  int groups = 1;

  f32 alpha = 1;
  Beta beta;  ///< a `c` needs one

  /// [N, P, Q, K], of `out`'s type. It may be `out`, and is not read if `beta` is 0.
  std::optional<TensorView> c;

  /// [K], of `out`'s type or f32.
  std::optional<TensorView> bias;

  /// The same: a factor for each filter, such as a folded batch norm's.
  std::optional<TensorView> scales;

  /// [N, P, Q], of `out`'s type: a factor for each output pixel, such as a mask.
  std::optional<TensorView> pixel_scales;

  /// With SwiGLU, the first half of the filters gates the second, and `out` has K / 2 channels. It
  /// takes one group, and no residual.
  Activation activation = Activation::linear;

  /// Like `c`. It may be `out` if there is no `c`.
  std::optional<TensorView> residual;

  /// Lets f32 operands be rounded to tf32, for tensor cores.
  bool tf32 = false;

  Stream stream = nullptr;

  /// See `conv2d_workspace_bytes`. Without it, a call that needs one allocates it in stream order.
  TensorView workspace;
};

enum class ConvMethod : u8 {
  product,  ///< an implicit GEMM for each group
  halo,     ///< for images of a few channels: patches come from input rows in shared memory
  direct,   ///< for groups of a few channels, as in a depthwise filter: no tensor cores
};

/// What one compiled convolution serves. The views may have no memory behind them.
struct Conv2dProblem {
  ConvMethod method = ConvMethod::product;
  ConvWindow window;
  int groups = 1;
  TensorForm x;
  TensorForm weight;

  /// For a product, these are [groups, pixels, filters].
  TensorForm out;
  std::optional<TensorForm> c;
  std::optional<TensorForm> bias;
  std::optional<TensorForm> scales;
  std::optional<TensorForm> pixel_scales;
  std::optional<TensorForm> residual;

  bool has_alpha = false;  ///< other than 1
  bool tf32 = false;
  Activation activation = Activation::linear;

  static Conv2dProblem of(const TensorView& x, const TensorView& weight, const TensorView& out,
                          const Conv2dOptions& options = {});

  /// In each group.
  [[nodiscard]] int channels() const { return static_cast<int>(weight.extents[3]); }
  [[nodiscard]] int filters() const { return static_cast<int>(weight.extents[0] / groups); }

  friend std::strong_ordering operator<=>(const Conv2dProblem&, const Conv2dProblem&) = default;
};

struct HaloConfig {
  int rows = 4;  ///< of the output, in each tile of 64 columns
  int blocks_per_sm = 3;
};

struct DirectConfig {
  int pixels = 4;  ///< that each thread makes, side by side
};

/// A product is pipelined on im2col TMA, or gathered by cp.async into a `Stage`.
using Conv2dConfig = std::variant<PipelineConfig, Stage, HaloConfig, DirectConfig>;

std::string describe_conv2d(const Conv2dConfig& config);

/// The configs that `conv2d` chooses among, the most promising first. There is always one.
std::vector<Conv2dConfig> conv2d_candidates(const Target& target, const Conv2dProblem& problem);

/// The config that `conv2d` runs: a winner from the device's dispatch table if one applies, else
/// the first candidate. It compiles and times nothing.
Conv2dConfig conv2d_pick(const Device& device, const Conv2dProblem& problem);

/// The kernels of the first candidate, or of a config of your own.
Program conv2d_program(const Target& target, const Conv2dProblem& problem,
                       const std::optional<Conv2dConfig>& config = {});

/// x, weight and out, then those that the problem has of alpha, beta, scales, pixel_scales, c, bias
/// and residual. A program that was made for other options refuses them; only the factors' values
/// may differ.
std::vector<KernelArgument> conv2d_arguments(const TensorView& x, const TensorView& weight,
                                             const TensorView& out,
                                             const Conv2dOptions& options = {});

namespace detail {

TableKey conv2d_key(const Device& device, const Conv2dProblem& problem);

}  // namespace detail

}  // namespace cubist

namespace cubist::conv {

/// The most elements of shared memory that the halo and the direct kernel may fill.
constexpr i64 most_halo_elements = 12288;
constexpr i64 most_direct_taps = 384;

/// How the halo kernel lays out K, and the input under a tile.
struct HaloShape {
  static constexpr int tile_columns = 64;

  i64 run;     ///< one row of a filter, padded to a multiple of 8
  i64 depth;   ///< all of its rows, padded to a multiple of 16
  i64 height;  ///< of the input
  i64 pitch;   ///< the elements in each of those rows

  static HaloShape of(const ConvWindow& window, int channels, int rows);
};

/// How many filters make one channel of the output.
constexpr int halves_of(Activation activation) {
  return activation == Activation::swiglu ? 2 : 1;
}

/// The `fixed_options` of its programs.
std::string fixed_options_of(const Conv2dProblem& problem);

/// The type in shared memory.
DType stage_type(const Conv2dProblem& problem);

/// The channels in one step of a product.
int slice_of(const Conv2dProblem& problem);

/// A group's channels, padded to whole runs of 16 bytes.
int padded_channels(const Conv2dProblem& problem);

/// The rule that keeps a config from a problem, or null.
const char* objection(const Target& target, const Conv2dProblem& problem,
                      const Conv2dConfig& config);

Program program_for(const Target& target, const Conv2dProblem& problem,
                    const PipelineConfig& config);
Program program_for(const Target& target, const Conv2dProblem& problem, const Stage& config);
Program program_for(const Target& target, const Conv2dProblem& problem, const HaloConfig& config);
Program program_for(const Target& target, const Conv2dProblem& problem, const DirectConfig& config);

}  // namespace cubist::conv
