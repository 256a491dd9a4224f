module;
#include <optional>

export module cubist.kernels.attention;

export import cubist.kernels.common;
export import :problem;  // apart, since GCC 15 cannot use a partition that imports its module

export namespace cubist {

/// `out = softmax(scale * q * k^T) * v`, for `q` and `out` [B, Hq, Sq, D] and `k` and `v`
/// [B, Hkv, Sk, D], with any strides. A query that sees no key gives zeros.
///
/// The inputs are all bf16 or all f16, and `out` has their type or f32. Hq is a multiple of Hkv.
/// Anything else throws an `InputError`. The first call for a problem compiles a kernel for it.
void attention(const Device& device, const TensorView& q, const TensorView& k, const TensorView& v,
               const TensorView& out, const AttentionOptions& options = {});

}  // namespace cubist
