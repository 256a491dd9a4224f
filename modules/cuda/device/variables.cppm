// A kernel's variables: their declarations and their elements.
module;
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.cuda:variables;

import cubist.ir;
import :body;
import :code;
import :text;
import :usage;

namespace cubist::cuda {

class Variables {
 public:
  Variables(const ir::Kernel& kernel, const Usage& usage, Names& names, Body& body)
      : kernel_(kernel),
        usage_(usage),
        names_(names),
        body_(body),
        arrays_(kernel.variables.size()) {}

  /// Returns how many of the operations that follow went into the declaration.
  std::size_t declare(ir::VariableId id, std::span<const ir::Operation> rest) {
    const ir::Variable& variable = kernel_[id];
    const Code& array = arrays_[ir::index(id)] =
        identifier(names_.claim(variable.name, "var"), variable.type);
    const std::string declaration =
        concat(storage_of(variable.type), ' ', array.text,
               variable.length > 1 ? concat('[', variable.length, ']') : "");
    if (variable.length == 1 && !rest.empty() && writes(rest.front(), id)) {
      body_.line(concat(declaration, " = ", body_[rest.front().operands[1]].text, ';'));
      return 1;
    }
    if (starts_by_zeroing(rest, id)) {
      body_.line(declaration + " = {};");
      return variable.length;
    }
    // A kernel may read what it never wrote and then discard it, which C++ does not allow. Zeros
    // cost nothing in plain registers, but they would in local memory or in an accumulator.
    const bool zeroed = !usage_.feeds_wgmma(id) && !usage_.has_dynamic_index(id);
    body_.line(concat(declaration, zeroed ? " = {};" : ";"));
    return 0;
  }

  [[nodiscard]] Code element(ir::VariableId id, const Code& index) const {
    Code code = arrays_[ir::index(id)];
    if (kernel_[id].length > 1) {
      code.text += concat('[', index.text, ']');
      code.calls = index.calls;
    }
    return code;
  }

  /// A pointer to the first of the registers.
  [[nodiscard]] Code pointer(const ir::Registers& registers) const {
    Code code = arrays_[ir::index(registers.variable)];
    code.text += registers.first == 0 ? "" : concat(" + ", registers.first);
    return code;
  }

 private:
  static bool writes(const ir::Operation& operation, ir::VariableId id) {
    return operation.opcode == ir::Opcode::write_variable && operation.get<ir::VariableId>() == id;
  }

  [[nodiscard]] bool starts_by_zeroing(std::span<const ir::Operation> rest,
                                       ir::VariableId id) const {
    const auto length = static_cast<std::size_t>(kernel_[id].length);
    for (std::size_t i = 0; i < length; ++i) {
      if (i == rest.size() || !writes(rest[i], id) || kernel_[rest[i].operands[0]].constant != i ||
          kernel_[rest[i].operands[1]].constant != u64{0}) {
        return false;
      }
    }
    return true;
  }

  const ir::Kernel& kernel_;
  const Usage& usage_;
  Names& names_;
  Body& body_;
  std::vector<Code> arrays_;
};

}  // namespace cubist::cuda
