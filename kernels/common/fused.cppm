// The epilogue that matmul and conv2d fuse: its checks, its staged form and its f64 form.
//
//   out = epilogue(activation(alpha * scales * sums + beta * c + bias)) + residual
//
// `cubist.kernels` does not export it.
module;
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.fused;

import cubist.dispatch;
export import cubist.kernels.components;
export import cubist.operation;

export namespace cubist::fused {

/// Each tensor broadcasts to the sums, whose last axis is the columns. A gate halves that axis.
struct Terms {
  f64 alpha = 1;
  std::vector<TensorView> scales;
  std::optional<f64> beta;
  std::optional<TensorView> c;
  std::optional<TensorView> bias;
  Activation activation = Activation::linear;
  std::optional<Epilogue<>> epilogue;
  std::vector<TensorView> epilogue_inputs;  ///< read in place of the tensors that it names
  std::optional<TensorView> residual;
};

/// A user's epilogue as a member of a problem. It holds none of the caller's memory.
using UserEpilogue = op::UserFunction<Epilogue<>>;

/// How many columns of the sums make one of the output.
int halves_of(Activation activation, const std::optional<Epilogue<>>& epilogue);

/// The tensors that it names: a call's `epilogue_inputs`.
std::vector<TensorView> tensors_of(const std::optional<Epilogue<>>& epilogue);

/// Refuses terms that do not suit `sums`, which has the result's type. Scales are the caller's to
/// check. It expands one use of the user's epilogue, to see what that computes at present.
UserEpilogue check(const char* call, const Terms& terms, const TensorView& sums);

/// `alpha` or `beta` as a kernel's number.
KernelArgument factor(f64 value, DType result);

/// The operand that `out` may be: c, else the residual, else an epilogue's input that is `out`.
std::string in_place_partner(const TensorView& out, bool has_c, bool has_residual,
                             const std::vector<TensorView>& epilogue_inputs);

/// For a description's `options`. A program without tf32 also serves arguments that permit it.
std::vector<op::FixedOption> options(Activation activation, const UserEpilogue& epilogue,
                                     bool tf32);

/// Whether the functions take as many registers as the erf of GELU does.
bool is_costly(Activation activation, const UserEpilogue& epilogue);

/// The terms in a kernel. A tensor of one axis is a row.
struct StagedTerms {
  std::vector<UntypedTensor> scales;
  op::StagedNumber alpha;
  op::StagedNumber beta;
  std::optional<UntypedTensor> c;
  std::optional<UntypedTensor> bias;
  Activation activation = Activation::linear;
  UserEpilogue epilogue;
  std::vector<UntypedTensor> epilogue_inputs;
  std::optional<UntypedTensor> residual;

  /// One for each of the chain's `inputs()`, in their order.
  [[nodiscard]] std::vector<UntypedTensor> tensors() const;

  /// The steps, in the order of the members. `C` is f32, or i32 for an i32 result.
  template <Scalar C = f32>
  [[nodiscard]] Epilogue<C> chain() const {
    Epilogue<C> steps;
    chain_into(steps);
    return steps;
  }

  void chain_into(Epilogue<f32>& steps) const;
  void chain_into(Epilogue<i32>& steps) const;
};

/// One row of the output in f64, from the row of `sums` at these indices of the other axes, and
/// from terms in host memory. The simulator evaluates a user's epilogue, in f32.
std::vector<op::Exact> finish(const Terms& on_host, const TensorView& sums, const Extents& row,
                              const std::vector<op::Exact>& sum_row);

/// What `finish` costs for one element, in multiply-adds.
f64 finishing_terms(const Terms& terms);

/// Such as "out = relu(2 * a @ b + bias)", where `product` is "a @ b", with any scales.
std::string formula(const Terms& terms, const std::string& product);

/// Replaces factors that could hide a term or overflow on random values, and sets the tolerance for
/// tensor cores that take `stage`.
void for_tuning(f64& alpha, std::optional<f64>& beta, DType stage, DType result,
                TuningOptions& tuning);

/// A command adds a `c` unless beta is 0, and takes addends of the inputs' type for an f32 result.
void for_command(std::optional<f64>& beta, std::optional<TensorView>& c,
                 std::optional<TensorView>& bias, std::optional<TensorView>& residual, DType input,
                 std::optional<DType> out_dtype);

}  // namespace cubist::fused

namespace cubist::fused {

/// The IR of one use of it.
std::string code_of(const Epilogue<>& epilogue);

/// Refuses one that has changed since its check, or whose result depends on an element's place.
void check_before_use(const UserEpilogue& epilogue);

/// Its values, by the simulator. `parts` is f32 [parts, rows, columns] on the host: for each half,
/// the sums and then each input.
std::vector<f32> evaluate(const Epilogue<>& epilogue, const TensorView& parts);

}  // namespace cubist::fused
