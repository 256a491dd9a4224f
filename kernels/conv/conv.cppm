module;
#include <optional>

export module cubist.kernels.conv;

export import cubist.kernels.common;
export import cubist.kernels.components;
export import :problem;  // apart, since GCC 15 cannot use a partition that imports its module
export import :sources;

export namespace cubist {

/// Convolves `x` [N, H, W, C] with `weight` [K, R, S, C / groups] into `out` [N, P, Q, K], as
/// PyTorch does. What it cannot do throws an `InputError` with the reason. The first call for a
/// problem compiles a kernel for it.
void conv2d(const Device& device, const TensorView& x, const TensorView& weight,
            const TensorView& out, const Conv2dOptions& options = {});

/// What that call needs as a workspace; often 0.
i64 conv2d_workspace_bytes(const Device& device, const TensorView& x, const TensorView& weight,
                           const TensorView& out, const Conv2dOptions& options = {});

/// The extents of the result, or an `InputError` with both shapes.
Extents conv2d_extents(const TensorView& x, const TensorView& weight,
                       const Conv2dOptions& options = {});

}  // namespace cubist
