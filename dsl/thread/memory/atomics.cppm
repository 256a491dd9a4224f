// Atomic accesses and fences. Each read-modify-write gives the old value.
module;
#include <initializer_list>
#include <type_traits>
#include <vector>

export module cubist.thread:atomics;

import cubist.base;
import :bundle;
import :call_site;
import :line;
import :pointer;
import :staged;
import :value;

export namespace cubist {

namespace detail {

AnyValue atomic(AtomicOp op, const Address& target, std::initializer_list<AnyValue> operands,
                const Ordering& ordering, Here here);

/// Updates consecutive elements, each atomically, with the widest instructions that the target and
/// `alignment` bytes allow.
void atomic_reduce(AtomicOp op, const Address& target, const Bundle& line, int alignment);

/// The pointer alone decides `T`, so that the value may be a literal.
template <class T>
using ValueFor = std::type_identity_t<Value<T>>;

}  // namespace detail

/// Integers have 32 or 64 bits. Floats, and pairs of f16 or bf16, take `add`, `min` and `max`.
template <Scalar T>
Value<T> atomic(AtomicOp op, const Pointer<T>& target, const detail::ValueFor<T>& value,
                const Ordering& ordering = {}, Here here = {}) {
  return Value<T>{detail::atomic(op, target, {value.any()}, ordering, here)};
}

/// Adds `value` to the target atomically, and returns what the target held before.
template <Scalar T>
Value<T> atomic_add(const Pointer<T>& target, const detail::ValueFor<T>& value,
                    const Ordering& ordering = {}, Here here = {}) {
  return atomic(AtomicOp::add, target, value, ordering, here);
}

/// Each element is a relaxed atomic of its own. The pointer is aligned as for a store of the line.
template <Scalar T, int N>
void atomic_add(const Pointer<T>& target, const Line<T, N>& line, Here here = {}) {
  const CallSite site{here};
  detail::atomic_reduce(AtomicOp::add, target, line.bundle(), N * sizeof(T));
}

template <Scalar T>
Value<T> atomic_subtract(const Pointer<T>& target, const detail::ValueFor<T>& value,
                         const Ordering& ordering = {}, Here here = {}) {
  const CallSite site{here};
  return atomic(AtomicOp::add, target, -value, ordering);
}

/// Stores `desired` if the target holds `expected`.
template <Integer T>
Value<T> atomic_compare_exchange(const Pointer<T>& target, const detail::ValueFor<T>& expected,
                                 const detail::ValueFor<T>& desired, const Ordering& ordering = {},
                                 Here here = {}) {
  return Value<T>{detail::atomic(AtomicOp::compare_exchange, target,
                                 {expected.any(), desired.any()}, ordering, here)};
}

template <Scalar T>
Value<T> atomic_load(const Pointer<T>& source, const Ordering& ordering = {}, Here here = {}) {
  return Pointer<T>{source.ordered(ordering)}.load(here);
}

template <Scalar T>
void atomic_store(const Pointer<T>& target, const detail::ValueFor<T>& value,
                  const Ordering& ordering = {}, Here here = {}) {
  Pointer<T>{target.ordered(ordering)}.store(value, here);
}

/// Orders this thread's memory accesses before it against those after it, within a scope.
void fence(const Ordering& ordering = {.order = MemoryOrder::acq_rel}, Here here = {});

/// Orders ordinary accesses to shared memory before later ones by TMA, bulk copies and wgmma. A
/// target that has none of those needs, and gets, no instruction.
void proxy_fence(Here here = {});

/// The same for global memory.
void global_proxy_fence(Here here = {});

}  // namespace cubist
