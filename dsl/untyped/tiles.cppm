// Register tiles whose element type is a host value.
module;
#include <span>
#include <utility>
#include <vector>

export module cubist.untyped:tiles;

import cubist.tile;
import :lines;

export namespace cubist {

/// Like a `RegisterTile`, with its type chosen at expansion. To compute, take it `as` a typed one.
/// A struct of these can be reduced, scanned, selected and held in a `Var`.
class UntypedTile {
  RegisterTile<u32> carrier_;  ///< of any type, so that `fields` can reach its bundle

 public:
  static constexpr auto fields = field_list(&UntypedTile::carrier_);

  explicit UntypedTile(detail::Bundle bundle) : carrier_(std::move(bundle)) {}
  UntypedTile(const UntypedTile&) = default;
  UntypedTile& operator=(const UntypedTile&) & = default;
  ~UntypedTile() = default;

  template <Scalar T>
  UntypedTile(const RegisterTile<T>& tile) : carrier_(tile.bundle()) {}

  /// `element` is a line of one.
  static UntypedTile filled(TileExtent rows, TileExtent columns, const UntypedLine& element,
                            Here here = {});

  /// `function` of one element from each tile, which are broadcast together. It also runs on a
  /// layout's padding and in each thread that holds an element, so it has no side effect.
  static UntypedTile zip(std::span<const UntypedTile> tiles,
                         FunctionRef<UntypedLine(std::span<const UntypedLine>)> function,
                         Here here = {});

  [[nodiscard]] DType dtype() const { return bundle().type(); }
  [[nodiscard]] int rows() const { return carrier_.rows(); }
  [[nodiscard]] int columns() const { return carrier_.columns(); }

  /// As `cast` and `bit_cast` do.
  [[nodiscard]] UntypedTile converted(DType dtype, Here here = {}) const;
  [[nodiscard]] UntypedTile reinterpreted(DType dtype, Here here = {}) const;

  template <Scalar T>
  [[nodiscard]] RegisterTile<T> as(Here here = {}) const {
    return RegisterTile<T>{converted(dtype_of<T>, here).bundle()};
  }

  [[nodiscard]] UntypedTile column(const Value<i32>& index, Here here = {}) const {
    return carrier_.column(index, here);
  }

  [[nodiscard]] UntypedTile with_layout(const TileLayout& layout, Here here = {}) const {
    return carrier_.with_layout(layout, here);
  }

  [[nodiscard]] const detail::Bundle& bundle() const { return carrier_.bundle(); }
};

}  // namespace cubist
