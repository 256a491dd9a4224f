// A kernel's constant arrays. Each is defined when it is first read.
module;
#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

module cubist.cuda:tables;

import cubist.ir;
import :code;
import :prelude;
import :text;

namespace cubist::cuda {

class Tables {
 public:
  Tables(const ir::Kernel& kernel, std::size_t kernel_number)
      : kernel_(&kernel), kernel_number_(kernel_number), arrays_(kernel.tables.size()) {}

  Code read(Prelude& prelude, ir::TableId id, const Code& index) {
    const ir::Table& table = (*kernel_)[id];
    std::optional<Code>& array = arrays_[ir::index(id)];
    if (!array) {
      const std::string stem = identifier_from(table.name);
      array = identifier(
          concat(stem, stem.empty() ? "" : "_", "table_", kernel_number_, '_', ir::index(id)),
          element_type(table));
      define(prelude, *array, table);
    }
    const Code element{
        .text = concat(array->text, '[', index.text, ']'), .type = array->type, .calls = true};
    return array->type == table.type ? element : reinterpret(table.type, element);
  }

 private:
  /// Floats that have no decimal literal, and narrow ones, are stored as their bits.
  static DType element_type(const ir::Table& table) {
    const auto has_decimal = [&](u64 bits) { return decimal(table.type, bits).has_value(); };
    const bool is_plain =
        table.type == DType::boolean || is_integer(table.type) ||
        (is_native_float(table.type) && std::ranges::all_of(table.elements, has_decimal));
    return is_plain ? table.type : unsigned_of(table.type);
  }

  static void define(Prelude& prelude, const Code& array, const ir::Table& table) {
    std::vector<std::string> elements;
    elements.reserve(table.elements.size());
    for (const u64 bits : table.elements) {
      elements.push_back(array.type == table.type ? literal(table.type, bits).text : hex(bits));
    }
    prelude.define(array.text, concat("static __device__ const ", storage_of(array.type), ' ',
                                      array.text, "[] = {\n", wrapped(join(elements), 4, 0), "};"));
  }

  const ir::Kernel* kernel_;
  std::size_t kernel_number_;
  std::vector<std::optional<Code>> arrays_;
};

}  // namespace cubist::cuda
