module;
#include <optional>
#include <vector>

export module cubist.kernels.attention;

export import cubist.operation;
export import :description;  // apart, since GCC 15 cannot use a partition that imports its module
import cubist.dispatch;      // GCC 15 needs it here, since a partition imports it

export namespace cubist {

/// `out = softmax(scale * q * k^T) * v`, for `q` and `out` [B, Hq, Sq, D] and `k` and `v`
/// [B, Hkv, Sk, D], with any strides. A query that sees no key gives zeros.
///
/// The inputs are all bf16 or all f16, and `out` has their type or f32. Hq is a multiple of Hkv.
/// Anything else throws an `InputError`. One compiled kernel serves many values of B, Sq and Sk.
void attention(const Device& device, const TensorView& q, const TensorView& k, const TensorView& v,
               const TensorView& out, const AttentionOptions& options = {});

/// The workspace that this call needs: 0, unless a second kernel merges a decode's splits.
i64 attention_workspace_bytes(const Device& device, const TensorView& q, const TensorView& k,
                              const TensorView& v, const TensorView& out,
                              const AttentionOptions& options = {});

/// The same call, checked but not run: to tune it, compare it with f64, or ship it.
op::Call<AttentionTiling> attention_call(const TensorView& q, const TensorView& k,
                                         const TensorView& v, const TensorView& out,
                                         const AttentionOptions& options = {});

/// The kernels for exactly this problem. A `score` replaces the problem's own function.
Program attention_program(const Target& target, const AttentionProblem& problem,
                          const ScoreFunction& score = {},
                          const std::optional<AttentionTiling>& tiling = {});

/// What that program is launched with. One that was made for other options refuses them.
std::vector<KernelArgument> attention_arguments(const TensorView& q, const TensorView& k,
                                                const TensorView& v, const TensorView& out,
                                                const AttentionOptions& options = {});

}  // namespace cubist
