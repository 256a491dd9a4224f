// Tuning by the arguments of a library call. For any other operation, use its call's `tune`.
module;
#include <optional>

export module cubist.kernels.tuning;

export import cubist.dispatch;
export import cubist.kernels.attention;
export import cubist.kernels.conv;
export import cubist.kernels.matmul;

export namespace cubist {

/// Judges the first 32 candidates of this call, or a `shortlist` of them, on random values of its
/// own. The same call then runs the winner, in this process and in later ones. The tensors are
/// neither read nor written, and may have no memory behind them.
TableEntry tune_matmul(const Device& device, const TensorView& a, const TensorView& b,
                       const TensorView& out, const MatmulOptions& options = {},
                       const TuningOptions& tuning = {});

TableEntry tune_conv2d(const Device& device, const TensorView& x, const TensorView& weight,
                       const TensorView& out, const Conv2dOptions& options = {},
                       const TuningOptions& tuning = {});

TableEntry tune_attention(const Device& device, const TensorView& q, const TensorView& k,
                          const TensorView& v, const TensorView& out,
                          const AttentionOptions& options = {}, const TuningOptions& tuning = {});

}  // namespace cubist
