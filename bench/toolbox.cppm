// The small kernels that make a benchmark's inputs and check its outputs on the device, where a
// row takes milliseconds instead of minutes.
module;
#include <functional>

export module cubist.bench.toolbox;

export import cubist.bench.harness;

export namespace cubist::bench {

/// A row for each set, with room for `count` elements, and as well aligned as a tensor of its own.
Tensor allocate_sets(const Rig& rig, DType dtype, int sets, i64 count);

/// The same, with the same standard normal values in each row: bf16, f16, f32 or e4m3.
Tensor normal_sets(const Rig& rig, DType dtype, int sets, i64 count, u64 seed);

TensorView one_set(const TensorView& sets, int set, const Extents& extents);

/// `a` [batch, M, K] times the transpose of `weight` [batch, N, K], in f64.
Tensor exact_product(const Rig& rig, const TensorView& a, const TensorView& weight);

/// A pass that sets `x = relu(x + factor * addend)`, for tensors laid out as these two are:
/// [batch, M, N], with the addend perhaps broadcast. `x` has the addend's type, or f64.
std::function<void(const TensorView& x, const TensorView& addend)> add_and_rectify(
    const Rig& rig, const TensorView& x, const TensorView& addend, f32 factor);

/// Compares dense outputs of one type with `exact`.
std::function<Accuracy(const TensorView& output)> judge_against(const Rig& rig, DType dtype,
                                                                Tensor exact);

}  // namespace cubist::bench
