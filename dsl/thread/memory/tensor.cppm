module;
#include <array>
#include <concepts>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

export module cubist.thread:tensor;

import cubist.base;
import :any_tensor;
import :bundle;
import :call_site;
import :element;
import :handle;
import :line;
import :pointer;
import :size;
import :staged;
import :tensor_tile;
import :value;

export namespace cubist {

/// As a rank: the tensor's spec decides, and wrong numbers of indices are refused at expansion.
constexpr int any_rank = -1;

/// One index for each axis, in braces.
template <int Rank>
struct Coordinates {
  std::vector<Index> indices;
  Here here;

  Coordinates(Here caller = {})
    requires(Rank <= 0)
      : here(caller) {}

  template <std::convertible_to<Index>... Rest>
  Coordinates(const Index& first, const Rest&... rest) : indices{first, rest...}, here(first.here) {
    static_assert(Rank == any_rank || sizeof...(Rest) + 1 == Rank,
                  "a tensor takes one index for each of its axes");
  }

  template <class X>
    requires HostNumber<X> || detail::StagedScalar<X>
  Coordinates(const X& only, Here caller = {}) : Coordinates(Index{only, caller}) {}
};

/// A tensor as a kernel sees it: an argument, a part of the workspace, a shared, local or constant
/// array, a `VirtualTensor`, or a view of one of those. Accesses are bounds-checked.
template <Scalar T, int Rank, Access Rights>
class TensorRef : public detail::Handle<TensorRef<T, Rank, Rights>> {
  static constexpr bool readable = Rights != Access::out;
  static constexpr bool writable = Rights != Access::in;

  static constexpr int rank_plus(int change) { return Rank == any_rank ? any_rank : Rank + change; }

 public:
  TensorRef(const TensorRef&) = default;
  TensorRef(TensorRef&&) noexcept = default;
  using detail::Handle<TensorRef>::operator=;

  explicit TensorRef(detail::AnyTensor tensor) : tensor_(std::move(tensor)) {
    tensor_.writable = writable;
  }

  /// An `InOut` can stand for an `In` or an `Out`, and any rank for `any_rank`.
  template <int OtherRank, Access OtherRights>
    requires((OtherRank == Rank || Rank == any_rank) &&
             (OtherRights == Rights || OtherRights == Access::in_out))
  TensorRef(const TensorRef<T, OtherRank, OtherRights>& other) : TensorRef(other.any()) {}

  [[nodiscard]] int rank() const { return tensor_.rank(); }

  /// Negative axes count from the end.
  [[nodiscard]] Size extent(int axis, Here here = {}) const {
    const CallSite site{here};
    return tensor_.axis(axis).extent;
  }

  /// In elements.
  [[nodiscard]] Size stride(int axis, Here here = {}) const {
    const CallSite site{here};
    return tensor_.axis(axis).stride;
  }

  /// An `In` gives the element's value. The others give an element that can be assigned to, which
  /// for an `InOut` is also its value at this point.
  template <class... Rest>
  auto operator()(const Index& first, const Rest&... rest) const {
    // Repeated here, since Clang would not trace the one in `Coordinates` to the caller's line.
    static_assert(Rank == any_rank || sizeof...(Rest) + 1 == Rank,
                  "a tensor takes one index for each of its axes");
    return element({first, rest...});
  }

  auto operator()(Here here = {}) const { return element(Coordinates<Rank>{here}); }

  /// `N` elements along the last axis, from an index that is a multiple of `N`. They move as one
  /// vector if the tensor's declared strides and alignment allow.
  template <int N>
  [[nodiscard]] Line<T, N> load(const Coordinates<Rank>& at) const {
    static_assert(readable, "an Out tensor cannot be read: declare it InOut");
    const CallSite site{at.here};
    return Line<T, N>{tensor_.load(at.indices, N)};
  }

  /// Stores a value, or a line at an index that is a multiple of its size.
  template <detail::ValueOrLineOf<T> X>
  void store(const Coordinates<Rank>& at, const X& line) const {
    static_assert(writable, "an In tensor cannot be written: declare it Out or InOut");
    const CallSite site{at.here};
    tensor_.store(at.indices, detail::bundle_of<T>(line, {}));
  }

  /// Gives `fallback` out of range, where it reads nothing.
  [[nodiscard]] Value<T> load_or(const Coordinates<Rank>& at, const Value<T>& fallback) const {
    return Value<T>{load_or<1>(at, fallback).bundle()};
  }

  template <int N>
  [[nodiscard]] Line<T, N> load_or(const Coordinates<Rank>& at, const Line<T, N>& fallback) const {
    static_assert(readable, "an Out tensor cannot be read: declare it InOut");
    const CallSite site{at.here};
    return Line<T, N>{tensor_.load_or(at.indices, fallback.bundle())};
  }

  /// Stores those elements that are in range.
  template <detail::ValueOrLineOf<T> X>
  void store_if(const Coordinates<Rank>& at, const X& line) const {
    static_assert(writable, "an In tensor cannot be written: declare it Out or InOut");
    const CallSite site{at.here};
    tensor_.store_if(at.indices, detail::bundle_of<T>(line, {}));
  }

  /// Whether these coordinates are in range.
  [[nodiscard]] Value<bool> contains(const Coordinates<Rank>& at) const {
    const CallSite site{at.here};
    return tensor_.contains(at.indices);
  }

  /// The address of an element, for atomics and copy instructions.
  template <class... Rest>
  [[nodiscard]] Pointer<T> pointer(const Index& first, const Rest&... rest) const {
    const CallSite site{first.here};
    return Pointer<T>{tensor_.address(Coordinates<Rank>{first, rest...}.indices)};
  }

  /// The tile over the last two axes whose first element is here. A tensor of one axis is a row.
  template <class... Rest>
  [[nodiscard]] TensorTile<T> at(const Index& first, const Rest&... rest) const {
    const CallSite site{first.here};
    const Coordinates<Rank> corner{first, rest...};
    if constexpr (sizeof...(Rest) == 0) {
      tensor_.check_index_count(1);
      return TensorTile<T>{
          {.tensor = tensor_.broadcast(0, 1), .corner = {0, first}, .has_one_axis = true}};
    } else {
      return TensorTile<T>{{tensor_, corner.indices}};
    }
  }

  /// Axis `i` of the view is axis `order[i]` of this tensor.
  [[nodiscard]] TensorRef permuted(std::initializer_list<int> order, Here here = {}) const {
    const CallSite site{here};
    return TensorRef{tensor_.permuted(order)};
  }

  /// With the last two axes swapped.
  [[nodiscard]] TensorRef transposed(Here here = {}) const {
    const CallSite site{here};
    return TensorRef{tensor_.transposed()};
  }

  /// `count` indices from `first`. At a staged position it may overhang the tensor, and the part
  /// that does is out of range.
  [[nodiscard]] TensorRef slice(int axis, const Index& first, const Size& count) const {
    const CallSite site{first.here};
    return TensorRef{tensor_.sliced(axis, first, count)};
  }

  /// Block `position` of a partition into blocks of `extents`; those at the edges overhang.
  [[nodiscard]] TensorRef tile(std::initializer_list<Size> extents,
                               const Coordinates<Rank>& position) const {
    const CallSite site{position.here};
    tensor_.check_index_count(extents.size());
    detail::AnyTensor view = tensor_;
    int axis = 0;
    for (const Size& extent : extents) {
      view = view.tiled(axis, position.indices.at(axis), extent);
      ++axis;
    }
    return TensorRef{std::move(view)};
  }

  /// Without `axis`, which stays at `index`.
  [[nodiscard]] auto select(int axis, const Index& index) const {
    const CallSite site{index.here};
    return TensorRef<T, rank_plus(-1), Rights>{tensor_.selected(axis, index)};
  }

  /// With a new axis at position `axis`, along which the elements repeat.
  [[nodiscard]] auto broadcast(int axis, const Size& extent, Here here = {}) const {
    const CallSite site{here};
    return TensorRef<T, rank_plus(1), Rights>{tensor_.broadcast(axis, extent)};
  }

  template <int KnownRank>
  [[nodiscard]] TensorRef<T, KnownRank, Rights> with_rank(Here here = {}) const {
    const CallSite site{here};
    tensor_.check_index_count(KnownRank);
    return TensorRef<T, KnownRank, Rights>{tensor_};
  }

  /// Without bounds checks on the GPU. The simulator still reports accesses that leave the array.
  [[nodiscard]] TensorRef unchecked() const { return TensorRef{tensor_.unchecked()}; }

  [[nodiscard]] TensorRef with_cache_hint(CacheHint hint) const {
    TensorRef view = *this;
    view.tensor_.cache = hint;
    return view;
  }

  /// A shared array as the cluster's block `rank` holds it.
  [[nodiscard]] TensorRef on_peer(const Value<i32>& rank, Here here = {}) const {
    const CallSite site{here};
    const auto* start = std::get_if<Address>(&tensor_.storage);
    if (start == nullptr) {
      refuse(tensor_.name, " is not in shared memory, so a peer has no copy of it");
    }
    TensorRef view = *this;
    view.tensor_.storage = start->on_peer(rank);
    return view;
  }

  [[nodiscard]] const detail::AnyTensor& any() const { return tensor_; }

 private:
  friend detail::Handle<TensorRef>;
  TensorRef& operator=(const TensorRef&) && = default;  // to store, assign to elements

  [[nodiscard]] auto element(const Coordinates<Rank>& at) const {
    const CallSite site{at.here};
    if constexpr (Rights == Access::in) {
      return Value<T>{tensor_.load(at.indices, 1)};
    } else if constexpr (Rights == Access::out) {
      return OutElement<T>{tensor_, at.indices};
    } else {
      return Element<T>{tensor_, at.indices};
    }
  }

  detail::AnyTensor tensor_;
};

/// A tensor parameter that the kernel only reads.
template <Scalar T, int Rank = 1>
using In = TensorRef<T, Rank, Access::in>;

/// A tensor parameter that the kernel only writes.
template <Scalar T, int Rank = 1>
using Out = TensorRef<T, Rank, Access::out>;

/// A tensor that the kernel both reads and writes.
template <Scalar T, int Rank = 1>
using InOut = TensorRef<T, Rank, Access::in_out>;

/// A parameter that TMA must be able to move. An argument that it cannot is refused with the
/// reason, where a plain `In` or `Out` would take a slower path.
template <Scalar T, int Rank, Access Rights>
struct TmaTensor : TensorRef<T, Rank, Rights> {
  using TensorRef<T, Rank, Rights>::TensorRef;
};

/// An `In` that TMA must be able to load.
template <Scalar T, int Rank = 2>
using TmaIn = TmaTensor<T, Rank, Access::in>;

/// An `Out` that TMA must be able to store.
template <Scalar T, int Rank = 2>
using TmaOut = TmaTensor<T, Rank, Access::out>;

}  // namespace cubist
