// Tiles for kernels that work row by row. They move in 16-byte vectors wherever a row starts, and
// number the rows of a tensor of any rank as if it were reshaped to a matrix.
module;
#include <concepts>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

export module cubist.tile:row_window;

import cubist.thread;
import :register_tile;

namespace cubist::detail {

struct WindowState;

}  // namespace cubist::detail

export namespace cubist {

struct WindowOptions {
  bool in_order = false;      ///< keeps each row's elements in their order, as a scan needs
  bool column_major = false;  ///< vectors run down the columns
  int vector = 0;             ///< their most elements, a power of two; 0 for 16 bytes
  int threads_across = 0;     ///< that share a row; 0 picks a number
};

namespace detail {

template <Scalar T, int Rank, Access Rights>
RegisterTile<T> tile_for(const TensorRef<T, Rank, Rights>& tensor);

template <class X>
X::Tile tile_for(const X& tensor);

template <class X>
using TileFor = decltype(tile_for(std::declval<const X&>()));

}  // namespace detail

/// A window's elements in shared memory, where each thread has its own.
template <class Tile>
class BufferedTile {
 public:
  explicit BufferedTile(std::function<detail::Bundle()> read) : read_(std::move(read)) {}

  /// Waits until they have arrived. It can be called any number of times.
  [[nodiscard]] Tile read(Here here = {}) const {
    const CallSite site{here};
    return Tile{read_()};
  }

 private:
  std::function<detail::Bundle()> read_;
  detail::Birth birth_;
};

/// `rows` x `columns` elements of a tensor from (`row`, `column`). Its tiles have `rows` rows, each
/// with that row's elements in an order of the window's own, and padding among them. So they suit
/// element-wise work and `row_reduce`; `column_index()` tells where each element lies.
class RowWindow : public detail::Handle<RowWindow> {
 public:
  RowWindow(const RowWindow&) = default;
  RowWindow(RowWindow&&) noexcept = default;
  using detail::Handle<RowWindow>::operator=;

  /// The vectors are aligned to the rows of `x`.
  template <class X>
  RowWindow(const X& x, const Index& row, const Index& column, TileExtent rows, TileExtent columns,
            const WindowOptions& options = {}, Here here = {})
      : state_(place(x.any(), row, column, rows, columns, options, here)) {}

  /// From a tensor with rows as long as those of `x`. One of fewer axes, such as a weight, is
  /// broadcast. Padding, and what overhangs the tensor, reads as `other`.
  template <class X>
  [[nodiscard]] detail::TileFor<X> load(const X& from, f64 other = 0, Here here = {}) const {
    const CallSite site{here};
    return detail::TileFor<X>{load_bundle(from.any(), other)};
  }

  /// Starts the same load into shared memory, for rows too long to stay in registers.
  template <class X>
  [[nodiscard]] BufferedTile<detail::TileFor<X>> buffer(const X& from, f64 other = 0,
                                                        Here here = {}) const {
    const CallSite site{here};
    return BufferedTile<detail::TileFor<X>>{buffer_bundle(from.any(), other)};
  }

  /// `tile` is as wide as the window's tiles, or is broadcast.
  template <class X>
  void store(const X& to, const detail::TileFor<X>& tile, Here here = {}) const {
    const CallSite site{here};
    store_bundle(to.any(), tile.bundle());
  }

  /// Each element's column in the tensor. Unless the window is `in_order`, that of padding is no
  /// less than the window's first.
  template <class T = i32>
    requires std::same_as<T, i32> || std::same_as<T, i64>
  [[nodiscard]] RegisterTile<T> column_index(Here here = {}) const {
    const CallSite site{here};
    return RegisterTile<T>{column_bundle(dtype_of<T>)};
  }

  /// False for padding, and for columns that overhang `x`; `contains` also for rows that do.
  [[nodiscard]] RegisterTile<bool> has_column(Here here = {}) const;
  [[nodiscard]] RegisterTile<bool> contains(Here here = {}) const;

  /// A row's indices, on all axes but the last.
  using Row = std::vector<Value<i64>>;

  /// The same window, with row `map(r)` of a tensor in place of each row `r`.
  [[nodiscard]] RowWindow rows_through(FunctionRef<Row(const Row&)> map, Here here = {}) const;

  /// Cuts a tile of the window, or a struct of them, into tiles in which each thread has one
  /// column. Combining those takes no communication, so a loop can leave `row_reduce` to its end.
  template <class X>
  [[nodiscard]] std::vector<X> slices(const X& tiles, Here here = {}) const {
    const CallSite site{here};
    std::vector<X> all;
    for (int number = 0; number < slice_count(); ++number) {
      const auto cut = [&](const detail::Bundle& tile) { return slice_bundle(tile, number); };
      all.push_back(detail::map_bundles(tiles, cut));
    }
    return all;
  }

 private:
  friend detail::Handle<RowWindow>;
  RowWindow& operator=(const RowWindow&) && = default;  // to store, use store()

  using State = std::shared_ptr<const detail::WindowState>;

  static State place(const detail::AnyTensor& x, const Index& row, const Index& column, int rows,
                     int columns, const WindowOptions& options, Here here);

  [[nodiscard]] detail::Bundle load_bundle(const detail::AnyTensor& from, f64 other) const;
  [[nodiscard]] std::function<detail::Bundle()> buffer_bundle(const detail::AnyTensor& from,
                                                              f64 other) const;
  void store_bundle(const detail::AnyTensor& to, const detail::Bundle& tile) const;
  [[nodiscard]] detail::Bundle column_bundle(DType type) const;
  [[nodiscard]] int slice_count() const;
  [[nodiscard]] detail::Bundle slice_bundle(const detail::Bundle& tile, int number) const;

  State state_;
};

}  // namespace cubist
