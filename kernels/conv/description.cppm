// A call's options, the kernels' configs, and conv2d's description as an operation.
module;
#include <array>
#include <boost/hana/define_struct.hpp>
#include <compare>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

export module cubist.kernels.conv:description;

import cubist.dispatch;
export import cubist.kernels.common;
export import cubist.kernels.components;
export import cubist.operation;
export import :sources;

export namespace cubist {

/// `out = epilogue(activation(alpha * scales * pixel_scales * convolution + beta * c + bias)) +
/// residual`, computed in f32 and rounded once. Each pair is the height, then the width.
struct Conv2dOptions {
  std::array<int, 2> stride{1, 1};
  std::array<int, 2> padding{0, 0};
  std::array<int, 2> dilation{1, 1};
  int groups = 1;

  f32 alpha = 1;
  Beta beta;  ///< a `c` needs one

  /// Of `out`'s type, and broadcast to [N, P, Q, K]. It may be `out`, and is not read if `beta` is
  /// 0.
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

  /// Element-wise functions of your own. Their tensors are views that broadcast to [N, P, Q, K]. A
  /// gate halves the channels, as SwiGLU does.
  std::optional<Epilogue<>> epilogue;

  /// Compiles for this very N, rather than for its size class.
  bool exact = false;
};

enum class ConvMethod : u8 {
  product,  ///< an implicit GEMM for each group
  halo,     ///< for images of a few channels: patches come from input rows in shared memory
  direct,   ///< for groups of a few channels, as in a depthwise filter: no tensor cores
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

namespace library {

struct Conv2d {
  static constexpr auto name = "conv2d";
  static constexpr auto summary =
      "out = conv2d(x, weight) + bias, for x [N, H, W, C] and weight [K, R, S, C / groups]";

  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (op::Input<As>, x), (op::Input<As>, weight),
                             (op::Output<As>, out), (op::Number<As>, alpha), (op::Number<As>, beta),
                             (std::optional<op::Input<As>>, scales),
                             (std::optional<op::Input<As>>, pixel_scales),
                             (std::optional<op::Input<As>>, c),
                             (std::optional<op::Input<As>>, bias),
                             (std::vector<op::Input<As>>, epilogue_inputs),
                             (std::optional<op::Input<As>>, residual));
  };

  static constexpr i64 most = std::numeric_limits<int>::max();

  struct Settings {
    std::array<int, 2> stride{1, 1};
    std::array<int, 2> padding{0, 0};
    std::array<int, 2> dilation{1, 1};
    int groups = 1;
    f64 alpha = 1;
    std::optional<f64> beta;
    Activation activation = Activation::linear;
    bool tf32 = false;
    std::optional<Epilogue<>> epilogue;

    static constexpr auto list = op::settings(
        op::setting("stride", &Settings::stride, "Between windows").within(1, most),
        op::setting("padding", &Settings::padding, "Zeros on each side"),
        op::setting("dilation", &Settings::dilation, "Between taps").within(1, most),
        op::setting("groups", &Settings::groups, "Of channels and of filters").within(1, most),
        op::setting("alpha", &Settings::alpha, "The factor of the convolution"),
        op::setting("beta", &Settings::beta, "The factor of the tensor c"),
        op::setting("epilogue", &Settings::activation, "The activation")
            .among("linear relu gelu silu swiglu"),
        op::setting("tf32", &Settings::tf32, "Let f32 be rounded to tf32"),
        op::opaque(&Settings::epilogue));
  };

  struct Sizes {
    int n = 1;
    std::array<int, 2> hw{1, 1};
    int c = 0;
    int k = 0;
    std::array<int, 2> filter{3, 3};
    bool bias = false;

    static constexpr auto list = op::settings(
        op::setting("n", &Sizes::n, "Images"),
        op::setting("hw", &Sizes::hw, "Their height and width").within(1, most).required(),
        op::setting("c", &Sizes::c, "Their channels").required(),
        op::setting("k", &Sizes::k, "Filters").required(),
        op::setting("filter", &Sizes::filter, "Their height and width").within(1, most),
        op::setting("bias", &Sizes::bias, "Add a bias"));
  };

  /// What one compiled convolution serves. For a product, `out` is [groups, pixels, filters], and
  /// so is each of the epilogue's tensors whose pixels are evenly spaced. All others have four
  /// axes.
  struct Problem : Operands<op::Forms> {
    ConvMethod method = ConvMethod::product;
    ConvWindow window;
    int groups = 1;
    bool tf32 = false;
    Activation activation = Activation::linear;
    op::UserFunction<Epilogue<>> epilogue;

    /// The largest N that a launch may have. In a size class it keeps offsets in 32 bits, if it
    /// can.
    i64 most_images = 0;

    /// The views may have no memory behind them.
    static Problem of(const TensorView& x, const TensorView& weight, const TensorView& out,
                      const Conv2dOptions& options = {});

    /// In each group.
    [[nodiscard]] int channels() const { return static_cast<int>(weight.extents[3]); }
    [[nodiscard]] int filters() const { return static_cast<int>(weight.extents[0] / groups); }

    /// Of the output, in the whole batch.
    [[nodiscard]] i64 pixels() const { return x.extents[0] * window.outputs(); }

    friend std::strong_ordering operator<=>(const Problem&, const Problem&) = default;
  };

  using Config = Conv2dConfig;

  static Problem check(Operands<op::Views>& given, const Settings& settings);
  static Problem dynamic(Problem problem, op::Range range);
  static std::vector<op::FixedOption> options(const Problem& problem);
  static TableKey key(const Target& target, const Problem& problem);

  static std::vector<Config> candidates(const Target& target, const Problem& problem);
  static f64 cost(const Target& target, const Problem& problem, const Config& config);
  static std::string describe(const Config& config);
  static std::optional<Config> parse(const Target& target, const Problem& problem,
                                     const std::string& config_name);

  static void kernel(Scope& s, const Problem& problem, const Config& config,
                     const Operands<op::Staged>& staged);
  static op::Reference reference(const Operands<op::Views>& on_host, const Settings& settings);

  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings& settings);
  static void for_command(Operands<op::Views>& given, Settings& settings,
                          std::optional<DType> out_dtype);
  static void for_tuning(const Operands<op::Views>& given, Settings& settings,
                         TuningOptions& tuning);
  static std::string formula(const Operands<op::Views>& given, const Settings& settings);
  static f64 work(const Target& target, const Problem& problem);
};

}  // namespace library

using Conv2dProblem = library::Conv2d::Problem;

}  // namespace cubist
