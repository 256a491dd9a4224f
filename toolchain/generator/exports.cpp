module;
#include <algorithm>
#include <charconv>
#include <cstddef>
#include <string>
#include <vector>

module cubist.exports;

namespace cubist::detail {
namespace {

ExportShape parse_shape(const std::string& text) {
  ExportShape shape{text};
  for (std::size_t start = 0; start <= text.size();) {
    const std::string word = text.substr(start, text.find(',', start) - start);
    const char* const end = word.data() + word.size();
    i64 extent = -1;
    const bool is_number = std::from_chars(word.data(), end, extent).ptr == end && extent >= 0;
    if (!is_number && word != "dynamic") {
      throw InputError(concat("the shape '", text, "' has '", word, "' for an extent; write whole ",
                              "numbers or `dynamic` with commas between, as in dynamic,4096"));
    }
    shape.extents.push_back(is_number ? Dimension{extent} : dynamic);
    start += word.size() + 1;
  }
  return shape;
}

}  // namespace

void add_shape(std::vector<ExportShape>& shapes, const std::string& text) {
  const ExportShape shape = parse_shape(text);
  if (!shapes.empty() && shapes.front().extents.size() != shape.extents.size()) {
    throw InputError(concat("the shapes ", shapes.front().text, " and ", shape.text,
                            " have different numbers of extents"));
  }
  if (std::ranges::count(shapes, shape.text, &ExportShape::text) == 0) {
    shapes.push_back(shape);
  }
}

void Exporters::collect(Exports& exports, const ExportShape& shape,
                        const std::string& option) const {
  if (shape.extents.empty() && plain != nullptr) {
    plain(exports);
  } else if (!shape.extents.empty() && shaped != nullptr) {
    shaped(exports, shape.extents);
  } else if (shape.extents.empty()) {
    throw InputError(
        concat("without ", option, ", a source must define void cubist_exports(cubist::Exports&)"));
  } else {
    throw InputError(concat("with ", option, ", a source must define void cubist_exports(",
                            "cubist::Exports&, const std::vector<cubist::Dimension>&)"));
  }
}

}  // namespace cubist::detail
