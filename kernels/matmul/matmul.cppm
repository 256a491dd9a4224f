module;
#include <optional>
#include <vector>

export module cubist.kernels.matmul;

export import cubist.kernels.common;
export import cubist.kernels.components;
export import cubist.operation;
export import :problem;  // apart, since GCC 15 cannot use a partition that imports its module
import cubist.dispatch;  // GCC 15 needs it here, since a partition imports it

export namespace cubist {

/// Multiplies `a` [..., M, K] by `b` [..., K, N] into `out` [..., M, N], broadcasting the batch
/// axes. They may have any strides; docs/reference/matmul.md lists the types. What it cannot do
/// throws an `InputError` with the reason. The first call in a size class of M compiles a kernel
/// for it.
void matmul(const Device& device, const TensorView& a, const TensorView& b, const TensorView& out,
            const MatmulOptions& options = {});

/// What that call needs as a workspace; often 0.
i64 matmul_workspace_bytes(const Device& device, const TensorView& a, const TensorView& b,
                           const TensorView& out, const MatmulOptions& options = {});

/// That call, checked but not run: to tune, inspect or ship it.
op::Call<MatmulConfig> matmul_call(const TensorView& a, const TensorView& b, const TensorView& out,
                                   const MatmulOptions& options = {});

/// The config that `matmul` runs: a winner from the device's dispatch table if one applies, else
/// the first candidate for the size class. It compiles and times nothing.
MatmulConfig matmul_pick(const Device& device, const MatmulProblem& problem,
                         const std::optional<Target>& features = {});

/// The kernels of a config of your own, else of the problem's winner, else of its first candidate.
/// Their arguments are those of `MatmulOperands` that the problem has.
Program matmul_program(const Target& target, const MatmulProblem& problem,
                       const std::optional<MatmulConfig>& config = {});

/// A program that was made for other options refuses them; only the factors' values may differ.
std::vector<KernelArgument> matmul_arguments(const TensorView& a, const TensorView& b,
                                             const TensorView& out,
                                             const MatmulOptions& options = {});

/// The extents of the result, or an `InputError` with both shapes.
Extents matmul_extents(const TensorView& a, const TensorView& b,
                       Activation activation = Activation::linear);

/// The inputs' type; but bf16 for fp8, and i32 for i8.
DType matmul_result_type(DType input);

}  // namespace cubist
