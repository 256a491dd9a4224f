// Tensor-core instructions, one call each. The tile level's `mma` and `copy` are built on them.
module;
#include <concepts>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

export module cubist.thread:tensor_cores;

import cubist.ir;
import :bundle;
import :call_site;
import :line;
import :pointer;
import :staged;
import :value;
import :var;

export namespace cubist {

/// What products of `T` accumulate in.
template <Scalar T>
using AccumulatorOf = std::conditional_t<Integer<T>, i32, f32>;

struct MatrixStrides {
  SwizzleWidth swizzle = SwizzleWidth::none;
  int leading_bytes = 16;
  int stride_bytes = 0;
};

namespace detail {

/// What a descriptor says of a shared tile. Only a wgmma can tell which stride must be which.
struct DescribedTile {
  MatrixStrides strides;
  int slab_bytes = 0;
};

}  // namespace detail

/// Where a wgmma operand lies in shared memory.
struct MatrixDescriptor {
  Value<u64> bits;
  std::optional<detail::DescribedTile> tile = std::nullopt;

  /// Of the operand that starts `bytes` further on, a multiple of 16.
  [[nodiscard]] MatrixDescriptor advanced(int bytes) const { return {bits + bytes / 16, tile}; }
};

/// Of a `SharedTile`, the swizzle and the strides must be the tile's.
MatrixDescriptor matrix_descriptor(const Address& start, const MatrixStrides& strides,
                                   Here here = {});

struct WgmmaOptions {
  Major a_major = Major::k;
  Major b_major = Major::k;
  Value<bool> accumulate = true;  ///< false discards what the accumulator held
};

namespace detail {

std::vector<AnyValue> load_matrix(const Address& row, int count, bool transposed);
void store_matrix(const Address& row, std::span<const AnyValue> words, bool transposed);

std::vector<AnyValue> mma_sync(const ir::MmaTypes& types, std::span<const AnyValue> a,
                               std::span<const AnyValue> b, std::span<const AnyValue> c);

/// `a` is absent when the instruction names registers for it.
void wgmma(const ir::Wgmma& instruction, const std::optional<MatrixDescriptor>& a,
           const MatrixDescriptor& b, const Value<bool>& accumulate);

template <class A, class B, int N>
ir::Wgmma wgmma_on(const Var<Line<AccumulatorOf<A>, N>>& accumulator, const WgmmaOptions& options) {
  return {.types = {.a = dtype_of<A>, .b = dtype_of<B>},
          .n = 2 * N,
          .accumulator = {.variable = accumulator.any().id()},
          .a_major = options.a_major,
          .b_major = options.b_major};
}

}  // namespace detail

/// ldmatrix: `N` (1, 2 or 4) matrices of 8 x 8 16-bit elements. Lanes 8j to 8j + 7 give the rows of
/// matrix j, and each lane gets two elements of each matrix.
template <int N>
Line<u32, N> load_matrix(const Address& row, bool transposed = false, Here here = {}) {
  const CallSite site{here};
  return Line<u32, N>{detail::Bundle::line(detail::load_matrix(row, N, transposed))};
}

template <int N>
void store_matrix(const Address& row, const Line<u32, N>& words, bool transposed = false,
                  Here here = {}) {
  const CallSite site{here};
  detail::store_matrix(row, words.bundle().values, transposed);
}

/// One warp's `a * b + c`, of 16 x 8 with a K of 32 bytes, on fragments in PTX's order.
template <Scalar A, Scalar B = A>
Line<AccumulatorOf<A>, 4> mma_sync(const Line<u32, 4>& a, const Line<u32, 2>& b,
                                   const Line<AccumulatorOf<A>, 4>& c, Here here = {}) {
  const CallSite site{here};
  return Line<AccumulatorOf<A>, 4>{
      detail::Bundle::line(detail::mma_sync({.a = dtype_of<A>, .b = dtype_of<B>}, a.bundle().values,
                                            b.bundle().values, c.bundle().values))};
}

/// Starts one warpgroup's product of 64 x 2N, with a K of 32 bytes. The cycle is `wgmma_fence`,
/// products, `wgmma_commit`, `wgmma_wait`; until the wait, their registers are off limits.
template <Scalar A, Scalar B = A, int N>
void wgmma(Var<Line<AccumulatorOf<A>, N>>& accumulator, const MatrixDescriptor& a,
           const MatrixDescriptor& b, const WgmmaOptions& options = {}, Here here = {}) {
  const CallSite site{here};
  detail::wgmma(detail::wgmma_on<A, B>(accumulator, options), a, b, options.accumulate);
}

template <Scalar A, Scalar B = A, int N>
void wgmma(Var<Line<AccumulatorOf<A>, N>>& accumulator, const Var<Line<u32, 4>>& a,
           const MatrixDescriptor& b, const WgmmaOptions& options = {}, Here here = {}) {
  const CallSite site{here};
  ir::Wgmma instruction = detail::wgmma_on<A, B>(accumulator, options);
  instruction.a_registers = ir::Registers{.variable = a.any().id()};
  detail::wgmma(instruction, std::nullopt, b, options.accumulate);
}

void wgmma_fence(Here here = {});
void wgmma_commit(Here here = {});

/// Waits until at most the `pending` newest groups are in flight.
void wgmma_wait(int pending = 0, Here here = {});

}  // namespace cubist
