// Tile products on tensor cores: wgmma where the target has it and the team is whole warpgroups,
// and mma.sync elsewhere. `a` is M x K, `b` is K x N, and K takes a multiple of 32 bytes. K must be
// the contiguous axis of both, unless their elements have 16 bits.
module;
#include <concepts>
#include <variant>
#include <vector>

export module cubist.tile:mma;

import cubist.thread;
import :mma_token;
import :register_tile;
import :shared_tile;

export namespace cubist {

struct MmaOptions {
  Value<bool> accumulate = true;  ///< false discards what the accumulator held
};

namespace detail {

using LeftOperand = std::variant<AnySharedTile, Bundle>;

void mma(const AnyVariable& accumulator, const LeftOperand& a, const AnySharedTile& b,
         const MmaOptions& options);

template <class Sum, class A>
constexpr void check_mma_types() {
  static_assert(!std::same_as<A, f32>, "tensor cores take f32 as tf32: cast<tf32>() the operands");
  static_assert(std::same_as<Sum, AccumulatorOf<A>>,
                "floats accumulate in f32, and integers in i32");
}

}  // namespace detail

/// Starts `sum += a * b` as one group. Until `mma_wait`, leave the accumulator and the operands be.
template <Scalar Sum, Scalar A, Scalar B>
MmaToken mma_async(Accumulator<Sum>& sum, const SharedTile<A>& a, const SharedTile<B>& b,
               const MmaOptions& options = {}, Here here = {}) {
  detail::check_mma_types<Sum, A>();
  const CallSite site{here};
  detail::mma(sum.any(), a.any(), b.any(), options);
  return MmaToken::of_newest_group();
}

template <Scalar Sum, StagedTile A, Scalar B>
MmaToken mma_async(Accumulator<Sum>& sum, const A& a, const SharedTile<B>& b,
               const MmaOptions& options = {}, Here here = {}) {
  detail::check_mma_types<Sum, ElementOf<A>>();
  const CallSite site{here};
  detail::mma(sum.any(), a.read().bundle(), b.any(), options);
  return MmaToken::of_newest_group();
}

/// Waits until at most the `pending` newest groups are in flight.
void mma_wait(int pending = 0, Here here = {});

/// Waits for this product and those before it. Later ones stay in flight.
inline void mma_wait(const MmaToken& product, Here here = {}) {
  mma_wait(product.later_groups(), here);
}

/// `sum += a * b`, complete on return.
template <Scalar Sum, class A, Scalar B>
void mma(Accumulator<Sum>& sum, const A& a, const SharedTile<B>& b, const MmaOptions& options = {},
         Here here = {}) {
  mma_async(sum, a, b, options, here);
  mma_wait(0, here);
}

}  // namespace cubist
