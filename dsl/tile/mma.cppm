// Tile products. `a` is M x K and `b` is K x N, of any extents, and each lies in registers or in
// shared memory. They run by wgmma where it applies, else by mma.sync, and f32 by FMA.
module;
#include <concepts>
#include <memory>
#include <utility>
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
  bool tf32 = false;              ///< rounds f32 operands to tf32, for the tensor cores
};

namespace detail {

using Factor = std::variant<AnySharedTile, Bundle>;

template <Scalar T>
Factor factor_of(const SharedTile<T>& tile) {
  return tile.any();
}

template <StagedTile X>
Factor factor_of(const X& tile) {
  return without_promotion(tile.read().bundle());
}

template <Scalar T>
T element_in(const SharedTile<T>& tile);
template <StagedTile X>
ElementOf<X> element_in(const X& tile);

void mma(const AnyVariable& accumulator, const Factor& a, const Factor& b,
         const MmaOptions& options, bool waits);

/// `c` may be null.
Bundle dot(const Factor& a, const Factor& b, const Bundle* c);

}  // namespace detail

/// A shared tile, a register tile, or a `Var` of one.
template <class X>
concept MmaOperand = requires(const X& tile) { detail::element_in(tile); };

/// The elements of a product with this operand: i32 for integers, and else f32.
template <MmaOperand X>
using ProductOf = AccumulatorOf<decltype(detail::element_in(std::declval<const X&>()))>;

namespace detail {

template <class Sum, class A>
constexpr void check_sum_type() {
  constexpr bool agrees = std::same_as<Sum, ProductOf<A>>;
  static_assert(agrees, "floats accumulate in f32, and integers in i32");
}

}  // namespace detail

/// Starts `sum += a * b` as one group. Until `mma_wait`, leave the accumulator and the shared
/// operands be.
template <Scalar Sum, MmaOperand A, MmaOperand B>
MmaToken mma_async(Accumulator<Sum>& sum, const A& a, const B& b, const MmaOptions& options = {},
                   Here here = {}) {
  detail::check_sum_type<Sum, A>();
  const CallSite site{here};
  const detail::Factor left = detail::factor_of(a);
  detail::mma(sum.any(), left, detail::factor_of(b), options, false);
  return MmaToken::of_newest_group();
}

/// Waits until at most the `pending` newest groups are in flight.
void mma_wait(int pending = 0, Here here = {});

/// Waits for this product and those before it. Later ones stay in flight.
inline void mma_wait(const MmaToken& product, Here here = {}) {
  mma_wait(product.later_groups(), here);
}

/// `sum += a * b`, complete on return.
template <Scalar Sum, MmaOperand A, MmaOperand B>
void mma(Accumulator<Sum>& sum, const A& a, const B& b, const MmaOptions& options = {},
         Here here = {}) {
  detail::check_sum_type<Sum, A>();
  const CallSite site{here};
  const detail::Factor left = detail::factor_of(a);
  detail::mma(sum.any(), left, detail::factor_of(b), options, true);
}

/// The matrix product `a * b`.
template <MmaOperand A, MmaOperand B>
RegisterTile<ProductOf<A>> dot(const A& a, const B& b, Here here = {}) {
  const CallSite site{here};
  const detail::Factor left = detail::factor_of(a);
  return RegisterTile<ProductOf<A>>{detail::dot(left, detail::factor_of(b), nullptr)};
}

/// `c + a * b`. A single row or column of `c` is broadcast.
template <MmaOperand A, MmaOperand B, StagedTile C>
RegisterTile<ProductOf<A>> dot(const A& a, const B& b, const C& c, Here here = {}) {
  detail::check_sum_type<ElementOf<C>, A>();
  const CallSite site{here};
  const detail::Factor left = detail::factor_of(a);
  const detail::Factor right = detail::factor_of(b);
  const detail::Bundle addend = detail::without_promotion(c.read().bundle());
  return RegisterTile<ProductOf<A>>{detail::dot(left, right, &addend)};
}

}  // namespace cubist
