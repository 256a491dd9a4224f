// Operations across a warp's lanes, all of which must take part. They take values, lines and
// structs with `fields`.
module;
#include <concepts>
#include <type_traits>
#include <vector>

export module cubist.thread:warp;

import cubist.ir;
import :bundle;
import :call_site;
import :fields;
import :functions;
import :scope;
import :staged;
import :value;

export namespace cubist {

namespace detail {

Bundle shuffle(ir::ShuffleMode mode, const Bundle& source, const Value<i32>& lane);
void check_group_width(int width);

template <class X>
auto shuffle_all(ir::ShuffleMode mode, const X& x, const Value<i32>& lane, Here here) {
  const CallSite site{here};
  const auto shuffle_part = [&](const Bundle& part) { return shuffle(mode, part, lane); };
  return map_bundles(snapshot(x), shuffle_part);
}

}  // namespace detail

/// `x` as lane `lane` holds it.
template <class X>
detail::ReturnedFor<X> shuffle(const X& x, const Value<i32>& lane, Here here = {}) {
  return detail::shuffle_all(ir::ShuffleMode::index, x, lane, here);
}

/// From the lane whose number differs in the bits of `mask`.
template <class X>
detail::ReturnedFor<X> shuffle_xor(const X& x, const Value<i32>& mask, Here here = {}) {
  return detail::shuffle_all(ir::ShuffleMode::butterfly, x, mask, here);
}

/// From `distance` lanes below. A lane that has none keeps its own.
template <class X>
detail::ReturnedFor<X> shuffle_up(const X& x, const Value<i32>& distance, Here here = {}) {
  return detail::shuffle_all(ir::ShuffleMode::up, x, distance, here);
}

/// From `distance` lanes above. A lane that has none keeps its own.
template <class X>
detail::ReturnedFor<X> shuffle_down(const X& x, const Value<i32>& distance, Here here = {}) {
  return detail::shuffle_all(ir::ShuffleMode::down, x, distance, here);
}

/// Bit `i` is lane `i`'s condition.
Value<u32> ballot(const Value<bool>& condition, Here here = {});

/// Whether the condition holds in any lane of the warp.
Value<bool> warp_any(const Value<bool>& condition, Here here = {});

/// Whether the condition holds in every lane of the warp.
Value<bool> warp_all(const Value<bool>& condition, Here here = {});

/// True in one lane, always the same one.
Value<bool> elect(Here here = {});

/// Combines `x` over each group of `width` neighbouring lanes, a power of two. Every lane gets the
/// result if `combine` is commutative.
template <class X, class Combine>
detail::ReturnedFor<X> warp_reduce(const X& x, const Combine& combine, int width = warp_size,
                                   Here here = {}) {
  const CallSite site{here};
  detail::check_group_width(width);
  auto total = detail::snapshot(x);
  for (int distance = width / 2; distance > 0; distance /= 2) {
    total = combine(total, shuffle_xor(total, distance));
  }
  return total;
}

/// The sum over each group of `width` neighbouring lanes. Every lane gets it.
template <Staged X>
auto warp_sum(const X& x, int width = warp_size, Here here = {}) {
  const auto add = [](const auto& a, const auto& b) { return a + b; };
  return warp_reduce(x, add, width, here);
}

template <Staged X>
auto warp_product(const X& x, int width = warp_size, Here here = {}) {
  const auto multiply = [](const auto& a, const auto& b) { return a * b; };
  return warp_reduce(x, multiply, width, here);
}

template <Staged X>
auto warp_min(const X& x, int width = warp_size, Here here = {}) {
  const auto lesser = [](const auto& a, const auto& b) { return min(a, b); };
  return warp_reduce(x, lesser, width, here);
}

template <Staged X>
auto warp_max(const X& x, int width = warp_size, Here here = {}) {
  const auto greater = [](const auto& a, const auto& b) { return max(a, b); };
  return warp_reduce(x, greater, width, here);
}

/// Lane `i` gets lanes 0 to `i`, combined in order.
template <class X, class Combine>
detail::ReturnedFor<X> warp_inclusive_scan(const X& x, const Combine& combine, Here here = {}) {
  const CallSite site{here};
  const Value<i32> lane = Scope::current().lane();
  auto total = detail::snapshot(x);
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const decltype(total) longer = combine(shuffle_up(total, distance), total);
    total = select(lane >= distance, longer, total);
  }
  return total;
}

/// Lane `i` gets lanes 0 to `i - 1`, and lane 0 gets `identity`.
template <class X, class Identity, class Combine>
decltype(auto) warp_exclusive_scan(const X& x, const Identity& identity, const Combine& combine,
                                   Here here = {}) {
  const CallSite site{here};
  const auto before = shuffle_up(warp_inclusive_scan(x, combine), 1);
  return select(Scope::current().lane() > 0, before, identity);
}

}  // namespace cubist
