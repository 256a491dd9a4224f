module;
#include <concepts>
#include <optional>
#include <type_traits>
#include <vector>

export module cubist.thread:pointer;

import cubist.ir;
import :bundle;
import :call_site;
import :handle;
import :line;
import :staged;
import :value;

export namespace cubist {

/// How an atomic access is ordered, and which threads it is atomic with.
struct Ordering {
  MemoryOrder order = MemoryOrder::relaxed;
  MemoryScope scope = MemoryScope::device;
};

namespace detail {

/// Where a pointer lies in a shared tile, or in a part of one. Rows run along the contiguous axis.
/// Each check refuses, or has the simulator report, a use that would take the bytes out of order.
struct TilePlace {
  SwizzleWidth swizzle = SwizzleWidth::none;
  int width = 0;  ///< of a slab, in bytes; for padded rows, their pitch
  int slab_rows = 0;
  bool is_plain = false;  ///< the tile is an ordinary row-major array

  // The pointer's position and the part's end, from the start of a slab and of a group of 8 rows.
  AnyValue row;
  AnyValue byte;
  AnyValue end_row;
  AnyValue end_byte;

  void check_run(const Value<i32>& bytes, const char* user) const;
  void check_box(const ir::TensorMapRecipe& map, int box_bytes) const;
  void check_descriptor(SwizzleWidth described) const;
};

}  // namespace detail

/// A place in global, shared or cluster memory. Nothing checks its bounds on the GPU.
class Address : public detail::Handle<Address> {
 public:
  Address(const Address&) = default;
  using detail::Handle<Address>::operator=;

  Address(const detail::AnyValue& bits, const ir::MemoryAccess& access, bool writable)
      : bits_(bits), access_(access), writable_(writable) {}

  [[nodiscard]] Address plus_bytes(const Index& bytes) const;

  /// The same place in the shared memory of the cluster's block `rank`.
  [[nodiscard]] Address on_peer(const Value<i32>& rank, Here here = {}) const;

  /// The same place in a shared tile, for a copy or a descriptor that means to take its bytes in
  /// another order than the tile's.
  [[nodiscard]] Address untiled() const { return {bits_, access_, writable_}; }

  /// For inline PTX. Shared addresses fit in 32 bits.
  [[nodiscard]] Value<u64> bits() const;

  // The rest is for the DSL's own use.
  [[nodiscard]] const detail::AnyValue& any() const { return bits_; }
  [[nodiscard]] const ir::MemoryAccess& access() const { return access_; }
  [[nodiscard]] Address moved_to(const detail::AnyValue& bits) const;
  [[nodiscard]] Address ordered(const Ordering& ordering) const;
  [[nodiscard]] Address in_tile(const detail::TilePlace& place) const;
  [[nodiscard]] const std::optional<detail::TilePlace>& tile_place() const { return tile_place_; }

  /// That `bytes` bytes from here on are consecutive elements, which in a shared tile few are.
  void check_run(const Value<i32>& bytes, const char* user) const;

  /// The address, once it is known to lie in `space`. `role` says what it was given as.
  [[nodiscard]] const detail::AnyValue& in(ir::Space space, const char* role) const;
  void check_writable() const;

  /// Consecutive elements, in the widest vectors that `alignment` bytes allow.
  [[nodiscard]] detail::Bundle load_bundle(DType type, int count, int alignment) const;
  void store_bundle(const detail::Bundle& line, int alignment) const;

 private:
  friend detail::Handle<Address>;
  Address& operator=(const Address&) && = default;  // to store, use store()

  detail::AnyValue bits_;
  ir::MemoryAccess access_;
  bool writable_;
  std::optional<detail::TilePlace> tile_place_;
};

/// The address of an element, from `TensorRef::pointer`.
template <Scalar T>
class Pointer : public Address, public detail::Handle<Pointer<T>> {
 public:
  Pointer(const Pointer&) = default;
  using detail::Handle<Pointer>::operator=;

  explicit Pointer(const Address& address) : Address(address) {}

  friend inline Pointer operator+(const Pointer& pointer, const Index& elements) {
    const CallSite site{elements.here};
    if (!elements.staged) {
      return Pointer{pointer.plus_bytes(elements.host * sizeof(T))};
    }
    return Pointer{pointer.plus_bytes(Value<i64>{elements.as(DType::i64)} * i64{sizeof(T)})};
  }

  [[nodiscard]] Pointer on_peer(const Value<i32>& rank, Here here = {}) const {
    return Pointer{Address::on_peer(rank, here)};
  }

  [[nodiscard]] Value<T> load(Here here = {}) const {
    const CallSite site{here};
    return Value<T>{load_bundle(dtype_of<T>, 1, sizeof(T))};
  }

  /// The pointer must be aligned to the line's size, or to 16 bytes if that is less.
  template <int N>
  [[nodiscard]] Line<T, N> load(Here here = {}) const {
    const CallSite site{here};
    return Line<T, N>{load_bundle(dtype_of<T>, N, N * sizeof(T))};
  }

  void store(const Value<T>& value, Here here = {}) const {
    const CallSite site{here};
    store_bundle(value.bundle(), sizeof(T));
  }

  template <int N>
  void store(const Line<T, N>& line, Here here = {}) const {
    const CallSite site{here};
    store_bundle(line.bundle(), N * sizeof(T));
  }

 private:
  friend detail::Handle<Pointer>;
  Pointer& operator=(const Pointer&) && = default;  // to store, use store()
};

}  // namespace cubist
