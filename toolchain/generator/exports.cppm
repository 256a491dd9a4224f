// What a source's `cubist_exports` gives, for the generator and for `cubist check`.
module;
#include <string>
#include <vector>

export module cubist.exports;

import cubist;

export namespace cubist::detail {

/// One of the `SHAPES` of `cubist_add_kernels`. Without `SHAPES`, there is one with no extents.
struct ExportShape {
  std::string text;
  std::vector<Dimension> extents;
};

/// Adds a shape such as "dynamic,4096", unless it is there. Throws an `InputError`.
void add_shape(std::vector<ExportShape>& shapes, const std::string& text);

/// The two forms of `cubist_exports`. One that the sources lack is null.
struct Exporters {
  void (*plain)(Exports&) = nullptr;
  void (*shaped)(Exports&, const std::vector<Dimension>&) = nullptr;

  /// Calls the form that suits the shape. `option` is how the user gives shapes, for the error.
  void collect(Exports& exports, const ExportShape& shape, const std::string& option) const;
};

}  // namespace cubist::detail
