// Matmul's description: its operands and settings, the problem that they make, and its configs.
module;
#include <boost/hana/define_struct.hpp>
#include <compare>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

export module cubist.kernels.matmul:problem;

export import cubist.kernels.common;
export import cubist.kernels.components;
export import cubist.operation;
import cubist.dispatch;

export namespace cubist {

/// `out = epilogue(activation(alpha * row_scales * column_scales * (a * b) + beta * c + bias)) +
/// residual`, computed in f32 and rounded once. An i32 result is computed in i32.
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

  /// Your own steps, after the activation and before the residual. The tensors that they name
  /// broadcast to the product's shape. With a gate, `out` has N / 2 columns.
  std::optional<Epilogue<>> epilogue;

  /// Compiles for this very M and batch count, rather than for their size class.
  bool exact = false;
};

/// The kernel's arguments, in order.
template <class As>
struct MatmulOperands {
  BOOST_HANA_DEFINE_STRUCT(MatmulOperands, (op::Input<As>, a), (op::Input<As>, b),
                           (op::Output<As>, out), (op::Number<As>, alpha),
                           (std::optional<op::Input<As>>, row_scales),
                           (std::optional<op::Input<As>>, column_scales), (op::Number<As>, beta),
                           (std::optional<op::Input<As>>, c), (std::optional<op::Input<As>>, bias),
                           (std::optional<op::Input<As>>, residual),
                           (std::vector<op::Input<As>>, epilogue_inputs));
};

/// What one compiled matmul serves. The views may have no memory behind them.
struct MatmulProblem : MatmulOperands<op::Forms> {
  bool has_alpha = false;  ///< other than 1
  bool tf32 = false;
  Activation activation = Activation::linear;
  op::UserFunction<Epilogue<>> epilogue;

  /// Leaves M to each launch, with the strides that step over it. The forms' own M, which must be
  /// at least 2, is then only the one that the config is chosen for.
  bool any_m = false;

  /// The greatest M of a size class; 0 if M is static, or may be any.
  i64 most_m = 0;

  static MatmulProblem of(const TensorView& a, const TensorView& b, const TensorView& out,
                          const MatmulOptions& options = {});

  [[nodiscard]] i64 m() const { return a.extents[a.extents.size() - 2]; }
  [[nodiscard]] i64 n() const { return b.extents[b.extents.size() - 1]; }
  [[nodiscard]] i64 k() const { return a.extents[a.extents.size() - 1]; }
  [[nodiscard]] i64 batches() const;
  [[nodiscard]] bool has_dynamic_m() const { return any_m || most_m != 0; }

  friend std::strong_ordering operator<=>(const MatmulProblem&, const MatmulProblem&) = default;
};

/// The strategies of `DoubleBuffered` that the library uses, each with its copy mechanism.
enum class Loading : u8 { async_cyclic, async_slices, tma, sync_cyclic, sync_strided };

struct BufferedConfig : Stage {
  Loading loading = Loading::async_cyclic;

  [[nodiscard]] constexpr bool is_synchronous() const { return loading >= Loading::sync_cyclic; }
};

/// One of the kernels, and how it cuts up its work.
using MatmulConfig = std::variant<PipelineConfig, BufferedConfig, SmallConfig>;

/// In one line, such as "128x256 cluster 2x1 deferred".
std::string describe(const MatmulConfig& config);

/// The configs that `matmul` chooses among, the fastest first by a model of their time. There is
/// always one.
std::vector<MatmulConfig> matmul_candidates(const Target& target, const MatmulProblem& problem);

namespace library {

struct Matmul {
  static constexpr auto name = "matmul";
  static constexpr auto summary =
      "out = epilogue(alpha * a @ b + beta * c + bias), for a [..., M, K] and b [..., K, N]";

  template <class As>
  using Operands = MatmulOperands<As>;
  using Problem = MatmulProblem;
  using Config = MatmulConfig;

  struct Settings {
    f64 alpha = 1;
    std::optional<f64> beta;
    Activation activation = Activation::linear;
    bool tf32 = false;
    std::optional<Epilogue<>> epilogue;  ///< it reads `epilogue_inputs`, in the order of its own

    static constexpr auto list = op::settings(
        op::setting("alpha", &Settings::alpha, "Scales the product"),
        op::setting("beta", &Settings::beta, "Scales c (default: 1 if there is a c, else 0)"),
        op::setting("epilogue", &Settings::activation, "The activation")
            .among("linear relu gelu silu swiglu"),
        op::setting("tf32", &Settings::tf32, "Round f32 operands to tf32, for tensor cores"),
        op::opaque(&Settings::epilogue));
  };

  struct Sizes {
    i32 m = 0;
    i32 n = 0;
    i32 k = 0;
    std::optional<i32> batch;
    Major a_major = Major::k;
    Major b_major = Major::k;
    bool bias = false;
    bool scales = false;
    bool residual = false;

    static constexpr auto list = op::settings(
        op::setting("m", &Sizes::m, "Rows of a").required(),
        op::setting("n", &Sizes::n, "Columns of b").required(),
        op::setting("k", &Sizes::k, "Columns of a, and rows of b").required(),
        op::setting("batch", &Sizes::batch, "Matrices in each of a and b"),
        op::setting("a_major", &Sizes::a_major, "The contiguous axis of a").among("k m"),
        op::setting("b_major", &Sizes::b_major, "The contiguous axis of b; k in a linear layer")
            .among("k n"),
        op::setting("bias", &Sizes::bias, "Add a bias"),
        op::setting("scales", &Sizes::scales, "Scale each row and each column"),
        op::setting("residual", &Sizes::residual, "Add a residual"));
  };

  static Problem check(Operands<op::Views>& x, const Settings& settings);
  static Problem dynamic(Problem problem, op::Range range);
  static std::vector<op::FixedOption> options(const Problem& problem);

  static std::vector<Config> candidates(const Target& target, const Problem& problem);
  static f64 cost(const Target& target, const Problem& problem, const Config& config);
  static void kernel(Scope& s, const Problem& problem, const Config& config,
                     const Operands<op::Staged>& x);

  static TableKey key(const Target& target, const Problem& problem);
  static std::string describe(const Config& config) { return cubist::describe(config); }
  static std::optional<Config> parse(const Target& target, const Problem& problem,
                                     const std::string& text);

  static op::Reference reference(const Operands<op::Views>& on_host, const Settings& settings);
  static void for_tuning(const Operands<op::Views>& x, Settings& settings, TuningOptions& tuning);

  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings& settings);
  static void for_command(Operands<op::Views>& x, Settings& settings,
                          std::optional<DType> out_dtype);
  static std::string formula(const Operands<op::Views>& x, const Settings& settings);
  static f64 work(const Target& target, const Problem& problem);
};

}  // namespace library

namespace detail {

/// In clocks of an SM.
f64 modelled_time(const Target& target, const MatmulProblem& problem, const MatmulConfig& config);

}  // namespace detail

}  // namespace cubist

namespace cubist {

/// Tile coordinates are i32, and the last tile may overhang.
constexpr i64 longest_axis = std::numeric_limits<i32>::max() - 4096;

/// The greatest M of the size class of this problem's, which is at least 2; and the same for the
/// first batch axis.
i64 top_of_m_class(const MatmulProblem& problem);
i64 top_of_batch_class(i64 batches);

/// The type in shared memory.
DType stage_type(const Target& target, const MatmulProblem& problem);

/// 2 for a gate.
int halves_of(const MatmulProblem& problem);

/// An operand as rows (M or N) by K.
TensorForm by_depth(const MatmulProblem& problem, InputIdent ident);

/// The axis to keep contiguous in shared memory: the operand's own, if the MMAs can take that.
Major stage_major(const MatmulProblem& problem, InputIdent ident);

/// Whether asynchronous copies need a packed copy of it.
bool needs_packing(const MatmulProblem& problem, InputIdent ident);

bool has_epilogue_inputs(const MatmulProblem& problem);

/// How many of those count as whole matrices: c, the residual and a user's.
int epilogue_matrices(const MatmulProblem& problem);

/// Whether its functions take many registers, as GELU's erf does and a user's may.
bool has_costly_epilogue(const MatmulProblem& problem);

/// Whether the output and the epilogue's tensors all move in aligned vectors.
bool has_aligned_epilogue(const MatmulProblem& problem);

/// Each adds its kernels to the program.
void add_kernels(Scope& s, const MatmulProblem& problem, const PipelineConfig& config,
                 const MatmulOperands<op::Staged>& x);
void add_kernels(Scope& s, const MatmulProblem& problem, const BufferedConfig& config,
                 const MatmulOperands<op::Staged>& x);
void add_kernels(Scope& s, const MatmulProblem& problem, const SmallConfig& config,
                 const MatmulOperands<op::Staged>& x);

/// None unless the problem is a batch of many small matrices.
std::vector<SmallConfig> small_candidates(const MatmulProblem& problem);

/// In clocks of an SM; and in the simulator's multiply-adds.
f64 small_time(const Target& target, const MatmulProblem& problem, const SmallConfig& config);
f64 small_work(const MatmulProblem& problem, const SmallConfig& config);

}  // namespace cubist
