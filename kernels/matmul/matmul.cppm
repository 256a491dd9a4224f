module;
#include <optional>

export module cubist.kernels.matmul;

export import cubist.kernels.common;
export import cubist.kernels.components;
export import :problem;  // apart, since GCC 15 cannot use a partition that imports its module

export namespace cubist {

/// Multiplies `a` [..., M, K] by `b` [..., K, N] into `out` [..., M, N], broadcasting the batch
/// axes. They may have any strides; docs/matmul.md lists the types. What it cannot do throws an
/// `InputError` with the reason. The first call for a problem compiles a kernel for it.
void matmul(const Device& device, const TensorView& a, const TensorView& b, const TensorView& out,
            const MatmulOptions& options = {});

/// What that call needs as a workspace; often 0.
i64 matmul_workspace_bytes(const Device& device, const TensorView& a, const TensorView& b,
                           const TensorView& out, const MatmulOptions& options = {});

/// The extents of the result, or an `InputError` with both shapes.
Extents matmul_extents(const TensorView& a, const TensorView& b,
                       Activation activation = Activation::linear);

/// The inputs' type; but bf16 for fp8, and i32 for i8.
DType matmul_result_type(DType input);

}  // namespace cubist
