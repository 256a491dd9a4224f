// Two-dimensional convolution. See docs/reference/convolution.md.
module;
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.conv;

import cubist.dispatch;
export import cubist.kernels.common;
export import cubist.kernels.components;
export import cubist.operation;
export import :description;  // apart, since GCC 15 cannot use a partition that imports its module
export import :sources;
import cubist.kernels.gemm_model;

export namespace cubist {

/// Convolves `x` [N, H, W, C] with `weight` [K, R, S, C / groups] into `out` [N, P, Q, K], as
/// PyTorch does. What it cannot do throws an `InputError` with the reason. The first call in a size
/// class of N compiles a kernel.
void conv2d(const Device& device, const TensorView& x, const TensorView& weight,
            const TensorView& out, const Conv2dOptions& options = {});

/// What that call needs as a workspace; often 0.
i64 conv2d_workspace_bytes(const Device& device, const TensorView& x, const TensorView& weight,
                           const TensorView& out, const Conv2dOptions& options = {});

/// The extents of the result, or an `InputError` with both shapes.
Extents conv2d_extents(const TensorView& x, const TensorView& weight,
                       const Conv2dOptions& options = {});

/// The call, checked but not yet run: to inspect it, or to ship it for any N with `dynamic()`.
op::Call<Conv2dConfig> conv2d_call(const TensorView& x, const TensorView& weight,
                                   const TensorView& out, const Conv2dOptions& options = {});

std::string describe_conv2d(const Conv2dConfig& config);

/// The configs that `conv2d` chooses among, the most promising first. There is always one.
std::vector<Conv2dConfig> conv2d_candidates(const Target& target, const Conv2dProblem& problem);

/// The config that `conv2d` runs: a winner from the device's dispatch table if one applies, else
/// the first candidate. It compiles and times nothing.
Conv2dConfig conv2d_pick(const Device& device, const Conv2dProblem& problem);

/// The kernels for exactly this problem: in a config of your own, else in its tuned winner, else in
/// its first candidate.
Program conv2d_program(const Target& target, const Conv2dProblem& problem,
                       const std::optional<Conv2dConfig>& config = {});

/// Those of `library::Conv2d::Operands` that the call has. A program that was made for other
/// options refuses them; only the factors' values may differ.
std::vector<KernelArgument> conv2d_arguments(const TensorView& x, const TensorView& weight,
                                             const TensorView& out,
                                             const Conv2dOptions& options = {});

namespace detail {

/// The implicit GEMM of a problem whose method is `product`, as the cost model takes it.
GemmDescription conv2d_gemm(const Conv2dProblem& problem);

}  // namespace detail

}  // namespace cubist
