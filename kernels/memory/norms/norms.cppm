// Softmax and the norms, over the last axis. `out` may be `x`.
module;
#include <boost/hana/define_struct.hpp>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.memory:norms;

import cubist.operation;
import :rowwise;
import :tiling;

export namespace cubist::library {

struct Softmax {
  static constexpr auto name = "softmax";
  static constexpr auto summary = "out = softmax(x), over the last axis";

  /// The kernel is the norms', and takes their `eps`, which it ignores.
  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (op::Input<As>, x), (op::Output<As>, out),
                             (op::Number<As>, eps));
  };
  using Settings = op::NoSettings;
  using Sizes = MatrixSizes;
  using Problem = Operands<op::Forms>;
  using Config = MemoryTiling;

  static Problem check(Operands<op::Views>& x, const Settings& settings);
  static Problem dynamic(Problem problem, op::Range range);
  static std::vector<Config> candidates(const Target& target, const Problem& problem);
  static void kernel(Scope& s, const Problem& problem, const Config& tiling,
                     const Operands<op::Staged>& x);
  static op::Reference reference(const Operands<op::Views>& x, const Settings& settings);
  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings& settings);
  static std::string formula(const Operands<op::Views>& x, const Settings& settings);
};

template <class As>
struct NormOperands {
  BOOST_HANA_DEFINE_STRUCT(NormOperands, (op::Input<As>, x), (op::Output<As>, out),
                           (op::Number<As>, eps), (std::optional<op::Input<As>>, weight),
                           (std::optional<op::Input<As>>, bias));
};

struct NormSettings {
  f32 eps = 1e-5F;

  static constexpr auto list =
      op::settings(op::setting("eps", &NormSettings::eps, "What a norm adds to the variance"));
};

struct NormSizes {
  int rows = 0;
  int columns = 0;
  bool weight = false;
  bool bias = false;

  static constexpr auto list =
      op::settings(op::setting("rows", &NormSizes::rows, "Rows of x").required(),
                   op::setting("cols", &NormSizes::columns, "Columns of x").required(),
                   op::setting("weight", &NormSizes::weight, "Multiply by a weight"),
                   op::setting("bias", &NormSizes::bias, "Add a bias"));
};

template <rowwise::Kind Kind>
struct Norm {
  static constexpr bool is_rms = Kind == rowwise::Kind::rms_norm;
  static constexpr auto name = is_rms ? "rms_norm" : "layer_norm";
  static constexpr auto summary = is_rms
                                      ? "out = rms_norm(x) * weight + bias, over the last axis"
                                      : "out = layer_norm(x) * weight + bias, over the last axis";

  template <class As>
  using Operands = NormOperands<As>;
  using Settings = NormSettings;
  using Sizes = NormSizes;
  using Problem = Operands<op::Forms>;
  using Config = MemoryTiling;

  static Problem check(Operands<op::Views>& x, const Settings& settings);
  static Problem dynamic(Problem problem, op::Range range);
  static std::vector<Config> candidates(const Target& target, const Problem& problem);
  static void kernel(Scope& s, const Problem& problem, const Config& tiling,
                     const Operands<op::Staged>& x);
  static op::Reference reference(const Operands<op::Views>& x, const Settings& settings);
  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings& settings);
  static std::string formula(const Operands<op::Views>& x, const Settings& settings);
};

using LayerNorm = Norm<rowwise::Kind::layer_norm>;
using RmsNorm = Norm<rowwise::Kind::rms_norm>;

}  // namespace cubist::library

export namespace cubist {

struct NormOptions {
  std::optional<TensorView> weight;
  std::optional<TensorView> bias;
  f32 eps = 1e-5F;
  bool exact = false;  ///< compiles for this very row count; a job takes it in `run`
};

/// The softmax of `x` over its last axis. `out` may be `x`.
void softmax(const Device& device, const TensorView& x, const TensorView& out,
             Stream stream = nullptr);

/// `(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis. `out` may be `x`.
void layer_norm(const Device& device, const TensorView& x, const TensorView& out,
                const NormOptions& options = {}, Stream stream = nullptr);

/// `x / sqrt(mean(x * x) + eps) * weight + bias`, over the last axis. `out` may be `x`.
void rms_norm(const Device& device, const TensorView& x, const TensorView& out,
              const NormOptions& options = {}, Stream stream = nullptr);

/// The `_job` forms check a call but do not run it, so that it can be tuned or shipped.
MemoryJob softmax_job(const TensorView& x, const TensorView& out);
MemoryJob layer_norm_job(const TensorView& x, const TensorView& out,
                         const NormOptions& options = {});
MemoryJob rms_norm_job(const TensorView& x, const TensorView& out, const NormOptions& options = {});

}  // namespace cubist
