// Copies between tiles in tensors, shared memory and registers. The whole team calls each one. They
// choose their instructions by the target and by what is known of the tensor's alignment: TMA, then
// cp.async or vectors, then single elements; ldmatrix and stmatrix for 16-bit elements.
module;
#include <concepts>
#include <optional>
#include <string>
#include <vector>

export module cubist.tile:copy;

import cubist.thread;
import :register_tile;
import :shared_tile;

export namespace cubist {

struct NoStaging {};
inline constexpr NoStaging no_staging;

/// The shared memory through which an MMA's fragments go to TMA. Unless one is named, a role gets
/// 4 KB for each warp if that fits; if not, threads store the tile.
class Staging {
 public:
  Staging() = default;

  /// Threads store the tile.
  Staging(NoStaging /*none*/) : is_declined_(true) {}

  /// A tile that no other team uses, and no copy or MMA in flight. Its contents are lost, and it is
  /// free again on return.
  template <Scalar T>
  Staging(const SharedTile<T>& tile) : lent_(tile.any()) {}

  [[nodiscard]] bool is_declined() const { return is_declined_; }
  [[nodiscard]] const std::optional<detail::AnySharedTile>& lent() const { return lent_; }

 private:
  bool is_declined_ = false;
  std::optional<detail::AnySharedTile> lent_;
};

struct StoreOptions {
  Staging staging;

  /// A promise that the kernel does not touch these elements again, so that no barrier waits for
  /// TMA to have stored them.
  bool is_final = false;
};

namespace detail {

void copy_to_shared(const AnySharedTile& to, const AnyTensorTile& from);
void copy_to_shared(const AnySharedTile& to, const Bundle& from);
void write_shared(const AnySharedTile& to, const Bundle& from);
void prefetch(const AnySharedTile& like, const AnyTensorTile& from);
void copy_to_tensor(const AnyTensorTile& to, const AnySharedTile& from,
                    std::optional<AtomicOp> reduce = {});
void copy_to_tensor(const AnyTensorTile& to, const Bundle& from,
                    std::optional<AtomicOp> reduce = {}, const Bundle* row_numbers = nullptr,
                    const StoreOptions& options = {});
Bundle copy_to_registers(const AnySharedTile& from);
Bundle copy_to_registers(const AnyTensorTile& from, int rows, int columns,
                         const std::optional<AnyValue>& other, const Bundle* row_numbers = nullptr);

template <class To, class From>
constexpr void check_same_elements() {
  static_assert(std::same_as<To, From>,
                "copy() does not convert: cast<T>() the tile in registers first");
}

}  // namespace detail

/// Whether what is known of a tensor lets TMA move its tiles, with the last axis contiguous.
template <Scalar T, int Rank, Access Rights>
bool tma_can_load(const TensorRef<T, Rank, Rights>& tensor) {
  return !detail::tma_obstacle(tensor.any(), false);
}

template <Scalar T, int Rank, Access Rights>
bool tma_can_store(const TensorRef<T, Rank, Rights>& tensor) {
  return !detail::tma_obstacle(tensor.any(), true);
}

/// Whether the kernel can read an output's memory too, as it is `InOut`, in place or a workspace.
/// A `TensorMap`'s store to it then needs a `global_proxy_fence()` after those reads.
template <Scalar T, int Rank, Access Rights>
bool may_be_read(const TensorRef<T, Rank, Rights>& tensor) {
  return tensor.any().may_be_read();
}

/// Waits until the team has stopped using `to`, and returns once all of it can read the copy, by
/// any instruction. To overlap copies with work, use a `Ring`.
template <Scalar T, Scalar U>
void copy(const SharedTile<T>& to, const TensorTile<U>& from, Here here = {}) {
  detail::check_same_elements<T, U>();
  const CallSite site{here};
  detail::copy_to_shared(to.any(), from.any().facing(to.rows(), to.columns()));
}

/// Stores a register tile in shared memory.
template <Scalar T, StagedTile X>
void copy(const SharedTile<T>& to, const X& from, Here here = {}) {
  detail::check_same_elements<T, ElementOf<X>>();
  const CallSite site{here};
  detail::copy_to_shared(to.any(), from.read().bundle());
}

/// The stores of that copy alone: the barriers and fences around them are the caller's.
template <Scalar T, StagedTile X>
void write_fragments(const SharedTile<T>& to, const X& from, Here here = {}) {
  detail::check_same_elements<T, ElementOf<X>>();
  const CallSite site{here};
  detail::write_shared(to.any(), from.read().bundle());
}

/// Starts bringing into L2 what a TMA load from `from` into `like` would read. It is only a hint,
/// so it may come before `wait_for_previous_kernel`, and does nothing where TMA cannot.
template <Scalar T>
void prefetch(const SharedTile<T>& like, const TensorTile<T>& from, Here here = {}) {
  const CallSite site{here};
  detail::prefetch(like.any(), from.any().facing(like.rows(), like.columns()));
}

/// Barriers, fences and flags order a store to a tensor as they do a thread's, whichever mechanism
/// it takes. Its corner is not negative. The source can be reused on return.
template <Scalar T, Scalar U>
void copy(const TensorTile<T>& to, const SharedTile<U>& from, Here here = {}) {
  detail::check_same_elements<T, U>();
  const CallSite site{here};
  detail::copy_to_tensor(to.any().facing(from.rows(), from.columns()), from.any());
}

/// Stores a register tile in a tensor. What overhangs the tensor is dropped.
template <Scalar T, StagedTile X>
void copy(const TensorTile<T>& to, const X& from, Here here = {}) {
  detail::check_same_elements<T, ElementOf<X>>();
  const CallSite site{here};
  const auto tile = from.read();
  detail::copy_to_tensor(to.any().facing(tile.rows(), tile.columns()), tile.bundle());
}

template <Scalar T, StagedTile X>
void copy(const TensorTile<T>& to, const X& from, const StoreOptions& options, Here here = {}) {
  detail::check_same_elements<T, ElementOf<X>>();
  const CallSite site{here};
  const auto tile = from.read();
  detail::copy_to_tensor(to.any().facing(tile.rows(), tile.columns()), tile.bundle(), std::nullopt,
                         nullptr, options);
}

/// One element, which all of the team has, is stored once.
template <Scalar T, detail::StagedScalar X>
void copy(const TensorTile<T>& to, const X& value, std::optional<AtomicOp> reduce = {},
          Here here = {}) {
  detail::check_same_elements<T, ElementOf<X>>();
  const CallSite site{here};
  detail::copy_to_tensor(to.any(), detail::filled_tile(1, 1, value.read().bundle()), reduce);
}

/// Combines each element into the tensor, once and atomically.
template <Scalar T, StagedTile X>
void copy(const TensorTile<T>& to, const X& from, AtomicOp reduce, const StoreOptions& options = {},
          Here here = {}) {
  detail::check_same_elements<T, ElementOf<X>>();
  const CallSite site{here};
  const auto tile = from.read();
  detail::copy_to_tensor(to.any().facing(tile.rows(), tile.columns()), tile.bundle(), reduce,
                         nullptr, options);
}

template <Scalar T, Scalar U>
void copy(const TensorTile<T>& to, const SharedTile<U>& from, AtomicOp reduce, Here here = {}) {
  detail::check_same_elements<T, U>();
  const CallSite site{here};
  detail::copy_to_tensor(to.any().facing(from.rows(), from.columns()), from.any(), reduce);
}

/// Loads a shared tile into registers.
template <Scalar T>
RegisterTile<T> to_registers(const SharedTile<T>& from, Here here = {}) {
  const CallSite site{here};
  return RegisterTile<T>{detail::copy_to_registers(from.any())};
}

template <Scalar T>
struct LoadOptions {
  std::optional<Value<T>> other;  ///< what the overhang reads as; zero if absent

  [[nodiscard]] std::optional<detail::AnyValue> any() const {
    return other ? std::optional{other->any()} : std::nullopt;
  }
};

/// Loads `rows` x `columns` elements of a tensor, from the corner that `at` names. What overhangs
/// the tensor reads as `options.other`, or as zero.
template <Scalar T>
RegisterTile<T> to_registers(const TensorTile<T>& from, TileExtent rows, TileExtent columns,
                             const LoadOptions<T>& options = {}, Here here = {}) {
  const CallSite site{here};
  return RegisterTile<T>{
      detail::copy_to_registers(from.any().facing(rows, columns), rows, columns, options.any())};
}

template <Scalar T, Scalar U>
void copy(Var<RegisterTile<T>>& to, const SharedTile<U>& from, Here here = {}) {
  detail::check_same_elements<T, U>();
  const CallSite site{here};
  to = to_registers(from);
}

template <Scalar T, Scalar U>
void copy(Var<RegisterTile<T>>& to, const TensorTile<U>& from, Here here = {}) {
  detail::check_same_elements<T, U>();
  const CallSite site{here};
  const detail::Bundle& shape = to.any().shape();
  to = to_registers(from, detail::tile_rows(shape), detail::tile_columns(shape));
}

}  // namespace cubist
