module;
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

export module cubist.tile:shared_tile;

import cubist.thread;
import :layout;

export namespace cubist {

/// How a tile lies in shared memory: as TMA writes it and wgmma reads it. Its contiguous axis, the
/// inner one, is cut into slabs as wide as the swizzle, which lie one after another. It is stored
/// in whole groups of 8 rows and 16 bytes. A vector, whose outer axis is 1, is a plain array.
struct TileFormat {
  DType type = DType::f32;
  int rows = 0;
  int columns = 0;
  bool column_major = false;
  int swizzle_bytes = 0;  ///< 0 for the widest that divides the inner axis
  bool padded = false;    ///< whole rows instead, 16 bytes apart; not for TMA or wgmma

  [[nodiscard]] constexpr int inner() const { return column_major ? rows : columns; }
  [[nodiscard]] constexpr int outer() const { return column_major ? columns : rows; }
  [[nodiscard]] constexpr bool is_vector() const { return outer() == 1; }

  [[nodiscard]] constexpr int stored_outer() const {
    return is_vector() ? 1 : (outer() + 7) / 8 * 8;
  }

  [[nodiscard]] constexpr int stored_inner() const {
    return (inner() * size_of(type) + 15) / 16 * 16 / size_of(type);
  }

  /// From one position on the outer axis to the next.
  [[nodiscard]] constexpr int row_bytes() const {
    return padded ? stored_inner() * size_of(type) + 16 : slab_width() * size_of(type);
  }

  /// A multiple of 128, at which TMA can start.
  [[nodiscard]] constexpr int bytes() const {
    const int row = padded ? row_bytes() : stored_inner() * size_of(type);
    return (stored_outer() * row + 127) / 128 * 128;
  }

  [[nodiscard]] constexpr SwizzleWidth swizzle() const {
    const int widest = std::gcd(stored_inner() * size_of(type), 128);
    return is_vector() || padded
               ? SwizzleWidth::none
               : static_cast<SwizzleWidth>(swizzle_bytes != 0 ? swizzle_bytes : widest);
  }

  /// In elements. A vector's slabs are the boxes in which TMA moves it.
  [[nodiscard]] constexpr int slab_width() const {
    if (is_vector()) {
      return stored_inner() <= 256 ? stored_inner() : std::gcd(stored_inner(), 256);
    }
    return static_cast<int>(swizzle()) / size_of(type);
  }

  /// From (row, column) to the offset in elements.
  [[nodiscard]] constexpr SwizzledLayout layout() const {
    const Layout rows_apart{.rows = {Mode{stored_outer(), row_bytes() / size_of(type)}},
                            .columns = {Mode{stored_inner(), 1}}};
    const Layout slabs = padded ? rows_apart
                                : tiled(Layout::row_major(stored_outer(), slab_width()),
                                        Layout::row_major(1, stored_inner() / slab_width()));
    return compose(Swizzle::of(swizzle(), size_of(type)),
                   column_major ? slabs.transposed() : slabs);
  }

  /// The rule that it breaks, or null.
  [[nodiscard]] constexpr const char* fault() const {
    if (rows < 1 || columns < 1 || i64{rows} * columns > 1 << 20) {
      return "a shared tile has 1 to 1048576 elements";
    }
    return stored_inner() % slab_width() != 0
               ? "a shared tile's swizzle must divide its contiguous axis"
               : nullptr;
  }
};

/// The blocks of a cluster that want the same tile: `blocks` of them, `rank_step` ranks apart.
struct Multicast {
  int blocks = 1;  ///< 0 for the whole cluster
  int rank_step = 1;
};

/// A tile of `T` to be allocated.
template <Scalar T>
struct TileSpec {
  TileFormat format;
  Multicast sharers;

  constexpr TileSpec(int rows, int columns)
      : format{.type = dtype_of<T>,
               .rows = rows,
               .columns = columns,
               .column_major = columns == 1 && rows > 1} {}

  /// A single row or column is contiguous either way.
  [[nodiscard]] constexpr TileSpec column_major(bool enabled = true) const {
    TileSpec spec = *this;
    spec.format.column_major = format.is_vector() ? format.column_major : enabled;
    return spec;
  }

  [[nodiscard]] constexpr TileSpec swizzled(SwizzleWidth width) const {
    TileSpec spec = *this;
    spec.format.swizzle_bytes = static_cast<int>(width);
    return spec;
  }

  /// Whole rows with 16 bytes between them, as bulk copies need. TMA and wgmma do not take them.
  [[nodiscard]] constexpr TileSpec padded() const {
    TileSpec spec = *this;
    spec.format.padded = true;
    return spec;
  }

  /// In a ring: these blocks always load the same tile, so each fetches a part for all of them.
  [[nodiscard]] constexpr TileSpec multicast(Multicast group = {.blocks = 0}) const {
    TileSpec spec = *this;
    spec.sharers = group;
    return spec;
  }
};

namespace detail {
bool is_column_major(const AnyTensor& tensor);
}  // namespace detail

/// A tile whose contiguous axis is the tensor's.
template <Scalar T, int Rank, Access Rights>
TileSpec<T> tile_of(const TensorRef<T, Rank, Rights>& tensor, int rows, int columns,
                    Here here = {}) {
  const CallSite site{here};
  return TileSpec<T>{rows, columns}.column_major(tensor.rank() > 1 &&
                                                 detail::is_column_major(tensor.any()));
}

/// In a constant expression, a tile that breaks a rule or overflows the target does not compile.
template <Scalar T>
consteval TileSpec<T> checked(const TileSpec<T>& spec, const Target& target, int copies = 1) {
  detail::refuse_broken_rule(spec.format.fault());
  if (spec.format.bytes() * copies > target.shared_bytes) {
    refuse("these tiles do not fit in the target's shared memory");
  }
  return spec;
}

namespace detail {

struct AnySharedTile {
  Address start;
  TileFormat storage;  ///< of the whole allocation
  int outer;
  int inner;
  int inner_offset = 0;  ///< within the first slab
  Multicast sharers;

  /// What is left of a part's position where `start` cannot move to it, because `start` stays at
  /// the beginning of a slab and of a group of 8 rows.
  Value<i32> outer_shift = 0;
  Value<i32> inner_shift = 0;

  /// The first of `copies` such tiles.
  static AnySharedTile allocate(const LocatedText& name, const TileFormat& format, int copies = 1);
  static AnySharedTile allocate_for_each_team(const LocatedText& name, const TileFormat& format);
  [[nodiscard]] AnySharedTile copy_number(const Value<i32>& copy) const;
  [[nodiscard]] AnySharedTile reused_as(const TileFormat& format) const;

  [[nodiscard]] int rows() const { return storage.column_major ? inner : outer; }
  [[nodiscard]] int columns() const { return storage.column_major ? outer : inner; }
  [[nodiscard]] int element_bytes() const { return size_of(storage.type); }
  [[nodiscard]] int slab_bytes() const {
    return (storage.padded ? 1 : storage.stored_outer()) * storage.slab_width() * element_bytes();
  }
  [[nodiscard]] bool is_whole() const {
    return outer == storage.outer() && inner == storage.inner();
  }
  [[nodiscard]] bool is_shifted() const {
    return outer_shift.known() != 0 || inner_shift.known() != 0;
  }

  /// The inner axis divides into aligned, contiguous runs of this many elements: 16 bytes at most.
  [[nodiscard]] int run_length() const;

  /// Whether ldmatrix and stmatrix can move it: it is whole groups of 8 rows and 16 bytes.
  [[nodiscard]] bool is_whole_matrices() const {
    return outer % 8 == 0 && run_length() * element_bytes() == 16;
  }

  /// Whether TMA can move it.
  [[nodiscard]] bool is_whole_boxes() const;

  [[nodiscard]] AnySharedTile transposed() const;
  [[nodiscard]] AnySharedTile part_of_rows(const Value<i32>& first, int count) const;
  [[nodiscard]] AnySharedTile part_of_columns(const Value<i32>& first, int count) const;

  /// Where an element would be without the swizzle, which is what TMA and wgmma are told.
  /// It leaves out a shift, so they take no shifted part.
  [[nodiscard]] int plain_offset(int outer_index, int inner_index) const;

  /// Constant parts of the position are given apart, so that they can fold into the instruction.
  [[nodiscard]] Address address(const Value<i32>& outer_index, const Value<i32>& inner_index,
                                int more_outer = 0, int more_inner = 0) const;
  [[nodiscard]] Address element(const Value<i32>& row, const Value<i32>& column, int more_rows = 0,
                                int more_columns = 0) const;

  /// An element's address for the user, which remembers where in the tile it lies.
  [[nodiscard]] Address pointer(const Value<i32>& row, const Value<i32>& column) const;
};

}  // namespace detail

/// A tile in shared memory, or a view of a part of one.
template <Scalar T>
class SharedTile : public detail::Handle<SharedTile<T>> {
 public:
  SharedTile(const SharedTile&) = default;
  using detail::Handle<SharedTile>::operator=;

  /// Within a role, each team gets one of its own.
  SharedTile(Scope& /*s*/, const LocatedText& name, const TileSpec<T>& spec)
      : tile_(detail::AnySharedTile::allocate_for_each_team(name, spec.format)) {}

  explicit SharedTile(const detail::AnySharedTile& tile) : tile_(tile) {}

  [[nodiscard]] int rows() const { return tile_.rows(); }
  [[nodiscard]] int columns() const { return tile_.columns(); }

  /// `count` rows from `first`. Any part can be copied. TMA and wgmma take one that starts at a
  /// multiple of 8 along the outer axis; and along the inner, at a multiple of the swizzle's width
  /// or, for wgmma, at a constant multiple of 32 bytes.
  [[nodiscard]] SharedTile rows(const Value<i32>& first, int count, Here here = {}) const {
    const CallSite site{here};
    return SharedTile{tile_.part_of_rows(first, count)};
  }

  [[nodiscard]] SharedTile columns(const Value<i32>& first, int count, Here here = {}) const {
    const CallSite site{here};
    return SharedTile{tile_.part_of_columns(first, count)};
  }

  [[nodiscard]] SharedTile row(const Value<i32>& index, Here here = {}) const {
    return rows(index, 1, here);
  }

  [[nodiscard]] SharedTile column(const Value<i32>& index, Here here = {}) const {
    return columns(index, 1, here);
  }

  [[nodiscard]] SharedTile transposed() const { return SharedTile{tile_.transposed()}; }

  /// The memory of this whole tile, holding another that is no larger.
  template <Scalar U>
  [[nodiscard]] SharedTile<U> reused_as(const TileSpec<U>& spec, Here here = {}) const {
    const CallSite site{here};
    return SharedTile<U>{tile_.reused_as(spec.format)};
  }

  /// For one thread's accesses. Elements are contiguous for 16 aligned bytes.
  [[nodiscard]] Pointer<T> pointer(const Value<i32>& row, const Value<i32>& column,
                                   Here here = {}) const {
    const CallSite site{here};
    Scope::current().assert_((row >= 0) & (row < rows()) & (column >= 0) & (column < columns()),
                             "the position lies inside the shared tile");
    return Pointer<T>{tile_.pointer(row, column)};
  }

  [[nodiscard]] const detail::AnySharedTile& any() const { return tile_; }

 private:
  friend detail::Handle<SharedTile>;
  SharedTile& operator=(const SharedTile&) && = default;  // to store, use copy()

  detail::AnySharedTile tile_;
};

/// The same memory, as elements of another type of the same size.
template <Scalar To, Scalar T>
  requires(sizeof(To) == sizeof(T))
SharedTile<To> bit_cast(const SharedTile<T>& tile) {
  detail::AnySharedTile view = tile.any();
  view.storage.type = dtype_of<To>;
  return SharedTile<To>{view};
}

}  // namespace cubist
