// The helper functions that stand before the kernels. Each is defined when it is first called.
module;
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda:prelude;

import cubist.ir;
import :code;
import :text;

namespace cubist::cuda {

/// What the C++ compiler may do with an instruction.
enum class Motion : u8 {
  free,        ///< a pure function of its inputs
  ordered,     ///< it keeps its place among the thread's other ordered instructions
  collective,  ///< ordered, and other threads must reach the very same copy of it
};

struct Input {
  std::string name;
  Code value;
};

/// A helper that is one asm statement.
struct Instruction {
  std::string name;
  /// `$result` stands for the results, in braces if there are several, `$N` for the immediate, and
  /// `$x` for the input x. An input called "map" is a tensor map.
  std::string ptx;
  std::vector<Input> inputs;
  std::vector<DType> results;
  Motion motion = Motion::ordered;
  std::optional<int> immediate;
};

/// PTX has no 8-bit operands and asm no predicates.
constexpr DType register_type(DType type) {
  return size_of(type) == 1 ? DType::u16 : type;
}

char constraint_of(DType type) {
  if (is_native_float(type)) {
    return type == DType::f32 ? 'f' : 'd';
  }
  if (size_of(type) == 8) {
    return 'l';
  }
  return size_of(type) == 4 ? 'r' : 'h';
}

/// `"r"(value)`, or with a `prefix` of "=", `"=r"(value)`.
std::string asm_operand(std::string_view prefix, DType type, std::string_view value) {
  return concat('"', prefix, constraint_of(type), "\"(", value, ')');
}

/// An asm statement in a helper's body. Each line of `ptx` becomes a literal of its own.
std::string asm_statement(Motion motion, std::string_view ptx,
                          const std::vector<std::string>& outputs,
                          const std::vector<std::string>& inputs) {
  const std::string opening = concat(motion == Motion::collective ? "" : "PER_THREAD ",
                                     motion == Motion::free ? "asm(" : "asm volatile(");
  std::vector<std::string> lines;
  for (const std::string_view line : split(ptx, "\n")) {
    lines.push_back(string_literal(line));
  }
  std::vector<std::string> sections{join(outputs), join(inputs)};
  if (motion != Motion::free) {
    sections.emplace_back("\"memory\"");
  }
  std::string compact = concat("  ", opening, lines.front());
  std::string spread = concat("  ", opening, "\n      ", join(lines, "\n      "));
  for (const std::string& section : sections) {
    const std::string part = section.empty() ? ":" : ": " + section;
    compact += ' ' + part;
    spread += '\n' + wrapped(part, 6, 2);
  }
  const bool fits = lines.size() == 1 && compact.size() + 2 <= line_width;
  return (fits ? compact : spread) + ");\n";
}

class Prelude {
 public:
  explicit Prelude(const Target& target) : target_(target) {}

  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] const std::string& text() const { return text_; }

  [[nodiscard]] const std::set<std::string>& names() const { return names_; }
  [[nodiscard]] const std::map<std::string, std::string>& definitions() const {
    return definitions_;
  }

  void reserve(const std::string& name) { names_.insert(name); }

  /// What a definition uses must be defined before it.
  void define(const std::string& name, std::string_view definition) {
    if (definition.starts_with('\n')) {
      definition.remove_prefix(1);
    }
    const auto [entry, is_new] = definitions_.try_emplace(name, definition);
    if (is_new) {
      reserve(name);
      text_ += concat('\n', definition, '\n');
    } else if (entry->second != definition) {
      throw InternalError(concat("the emitter has two helpers called ", name));
    }
  }

  /// Calls `<stem>_<type>`, where the type is the first argument's. In `definition`, `$name` is the
  /// helper's name, `$T` holds that type, `$S` is its name, and `$bits` its width.
  Code function(std::string_view stem, std::string_view definition, DType result,
                const std::vector<Code>& arguments, Substitutions substitutions = {}) {
    const DType type = arguments.front().type;
    const std::string name = concat(stem, '_', name_of(type));
    substitutions.insert(substitutions.end(), {{"name", name},
                                               {"T", storage_of(type)},
                                               {"S", std::string(name_of(type))},
                                               {"bits", concat(bits_of(type))}});
    define(name, substitute(definition, substitutions));
    return call(name, result, arguments);
  }

  /// A call of the instruction's helper. Several results come as a struct.
  Code operator()(const Instruction& instruction) {
    define(instruction.name, definition_of(instruction));
    std::vector<Code> arguments;
    arguments.reserve(instruction.inputs.size());
    for (const Input& input : instruction.inputs) {
      arguments.push_back(input.value);
    }
    const std::string callee = instruction.immediate
                                   ? concat(instruction.name, '<', *instruction.immediate, '>')
                                   : instruction.name;
    return call(callee, instruction.results.empty() ? DType::u32 : instruction.results.front(),
                arguments);
  }

  /// A pure instruction of the plain form `mnemonic result, a, b, c;`.
  Code compute(std::string name, std::string_view mnemonic, DType result,
               const std::vector<Code>& operands) {
    Instruction instruction{.name = std::move(name),
                            .ptx = concat(mnemonic, " $result"),
                            .results = {result},
                            .motion = Motion::free};
    char letter = 'a';
    for (const Code& operand : operands) {
      instruction.ptx += concat(", $", letter);
      instruction.inputs.push_back({concat(letter++), operand});
    }
    instruction.ptx += ';';
    return (*this)(instruction);
  }

 private:
  std::string return_type(const std::vector<DType>& results) {
    if (results.size() < 2) {
      return results.empty() ? "void" : storage_of(results.front());
    }
    const bool two = results.size() == 2;
    const std::string name = two ? "Two" : "Four";
    define(name,
           concat("template <class T>\nstruct ", name, " { T x, y", two ? "" : ", z, w", "; };"));
    return concat(name, '<', storage_of(results.front()), '>');
  }

  static std::string braced(const std::vector<std::string>& parts) {
    return parts.size() == 1 ? parts.front() : concat('{', join(parts), '}');
  }

  static std::string input_operand(const Input& input) {
    const DType type = input.value.type;
    if (input.name == "map") {
      return asm_operand("", DType::u64, "&map");
    }
    return asm_operand("", type, size_of(type) == 1 ? concat("u16(", input.name, ')') : input.name);
  }

  std::string definition_of(const Instruction& instruction) {
    std::vector<std::string> locals;
    std::vector<std::string> returned;
    std::vector<std::string> outputs;
    std::vector<std::string> numbers;
    for (const DType type : instruction.results) {
      const std::string local =
          instruction.results.size() == 1 ? "result" : concat('r', locals.size());
      numbers.push_back(concat('%', locals.size()));
      locals.push_back(local);
      outputs.push_back(asm_operand("=", type, local));
      returned.push_back(size_of(type) == 1 ? concat(storage_of(type), '(', local, ')') : local);
    }

    Substitutions substitutions{{"result", braced(numbers)}};
    std::vector<std::string> parameters;
    std::vector<std::string> inputs;
    for (const Input& input : instruction.inputs) {
      substitutions.push_back({input.name, concat('%', outputs.size() + inputs.size())});
      inputs.push_back(input_operand(input));
      parameters.push_back(
          concat(input.name == "map" ? "const TensorMap&" : storage_of(input.value.type), ' ',
                 input.name));
    }
    std::string text;
    if (instruction.immediate) {
      substitutions.push_back({"N", concat('%', outputs.size() + inputs.size())});
      inputs.emplace_back("\"n\"(N)");
      text = "template <int N>\n";
    }

    text += wrapped(concat("HELPER ", return_type(instruction.results), ' ', instruction.name, '(',
                           join(parameters), ") {"),
                    0) +
            '\n';
    if (!locals.empty()) {
      text += concat("  ", storage_of(register_type(instruction.results.front())), ' ',
                     join(locals), ";\n");
    }
    text += asm_statement(instruction.motion, substitute(instruction.ptx, substitutions), outputs,
                          inputs);
    if (!locals.empty()) {
      text += concat("  return ", braced(returned), ";\n");
    }
    return text + '}';
  }

  Target target_;
  std::map<std::string, std::string> definitions_;
  std::set<std::string> names_;
  std::string text_;
};

}  // namespace cubist::cuda
