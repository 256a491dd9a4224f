// A residual addition fused into an RMS norm: one pass that reads two tensors and writes two.
module;
#include <boost/hana/define_struct.hpp>
#include <optional>
#include <vector>

export module cubist.kernels.add_rms_norm;

export import cubist.kernels.memory;
import cubist.operation;

export namespace cubist::library {

struct AddRmsNorm {
  static constexpr auto name = "add_rms_norm";
  static constexpr auto summary =
      "sum = x + residual, and out = rms_norm(sum) * weight + bias, over the last axis";

  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (op::Input<As>, x), (op::Input<As>, residual),
                             (op::Output<As>, out), (op::Output<As>, sum), (op::Number<As>, eps),
                             (std::optional<op::Input<As>>, weight),
                             (std::optional<op::Input<As>>, bias));
  };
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
};

}  // namespace cubist::library

export namespace cubist {

/// `sum = x + residual`, and `out` is the RMS norm of that sum before it is rounded. Each output
/// may be either input.
void add_rms_norm(const Device& device, const TensorView& x, const TensorView& residual,
                  const TensorView& out, const TensorView& sum, const NormOptions& options = {},
                  Stream stream = nullptr);

}  // namespace cubist
