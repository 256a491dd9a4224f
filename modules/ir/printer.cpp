module;
#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

module cubist.ir;

namespace cubist::ir {
namespace {

using detail::concat;
using detail::join;

template <class... Arguments>
std::string to_text(Arguments... arguments) {
  std::array<char, 32> digits{};
  return {digits.data(),
          std::to_chars(digits.data(), digits.data() + digits.size(), arguments...).ptr};
}

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') {
      quoted += concat('\\', letter);
    } else if (const auto code = static_cast<u8>(letter); code < ' ') {
      quoted += concat(code < 16 ? "\\x0" : "\\x", to_text(code, 16));
    } else {
      quoted += letter;
    }
  }
  return quoted + '"';
}

/// A name as it is if it reads as one word, else quoted.
std::string word(std::string_view name) {
  constexpr std::string_view letters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  const bool plain = !name.empty() && name.find_first_not_of(letters) == std::string_view::npos;
  return plain ? std::string(name) : quote(name);
}

std::string label(char sigil, std::size_t number, std::string_view name) {
  return concat(sigil, number, name.empty() ? "" : concat('.', word(name)));
}

std::string digits_of(DType type, u64 bits) {
  if (type == DType::boolean) {
    return bits != 0 ? "true" : "false";
  }
  if (is_signed_integer(type)) {
    return to_text(to_integer(type, bits));
  }
  if (is_integer(type) && bits < (1U << 20)) {
    return to_text(bits);
  }
  const f64 value = decode(type, bits);
  if (!is_float(type) || std::isnan(value)) {
    return concat("0x", to_text(bits, 16));
  }
  return type == DType::f64 ? to_text(value) : to_text(static_cast<f32>(value));
}

std::string literal(DType type, u64 bits) {
  const bool obvious = type == DType::i32 || type == DType::boolean;
  return concat(digits_of(type, bits), obvious ? "" : concat(':', name_of(type)));
}

template <class Enum>
std::string pick(Enum value, std::initializer_list<std::string_view> names) {
  return std::string(names.begin()[index(value)]);
}

std::string describe(AtomicOp op) {
  return pick(op, {"add", "min", "max", "and", "or", "xor", "exchange", "compare_exchange"});
}

std::string describe(CacheHint hint) {
  return pick(hint, {"", " evict_first", " evict_last"});
}

template <class Range, class Describe>
std::string list(const Range& items, const Describe& describe_item) {
  std::vector<std::string> parts;
  parts.reserve(items.size());
  for (const auto& item : items) {
    parts.push_back(describe_item(item));
  }
  return join(parts);
}

struct AttributePrinter {
  const Kernel& kernel;

  std::string operator()(std::monostate /*none*/) const { return {}; }
  std::string operator()(MathFunction function) const { return std::string(name_of(function)); }
  std::string operator()(VariableId id) const { return label('v', index(id), kernel[id].name); }
  std::string operator()(TableId id) const { return label('t', index(id), kernel[id].name); }
  std::string operator()(SharedBufferId id) const { return label('s', index(id), kernel[id].name); }
  std::string operator()(AsyncCopy copy) const { return concat(copy.bytes, " bytes"); }
  std::string operator()(MatrixMove move) const { return move.transposed ? "transposed" : ""; }
  std::string operator()(const Text& text) const { return quote(text.text); }
  std::string operator()(const Promise& promise) const { return quote(promise.breach); }

  std::string operator()(const MemoryAccess& access) const {
    const bool scoped = access.order != MemoryOrder::weak || access.scope != MemoryScope::block;
    return concat(
        pick(access.space, {"global", "shared", "cluster"}),
        pick(access.order, {"", " relaxed", " acquire", " release", " acq_rel", " seq_cst"}),
        scoped ? " scope=" + pick(access.scope, {"block", "cluster", "device", "system"}) : "",
        describe(access.cache), access.read_only ? " read_only" : "");
  }
  std::string operator()(const Atomic& atomic) const {
    return concat(describe(atomic.op), ' ', (*this)(atomic.access));
  }
  std::string operator()(ShuffleMode mode) const {
    return pick(mode, {"index", "up", "down", "butterfly"});
  }
  std::string operator()(Unroll unroll) const {
    if (unroll.factor == 0) {
      return "unroll";
    }
    return unroll.factor == 1 ? "" : concat("unroll=", unroll.factor);
  }
  std::string operator()(GroupWait wait) const {
    return concat("pending=", wait.pending, wait.reads_only ? " reads_only" : "");
  }
  std::string operator()(const TensorCopy& copy) const {
    return concat('m', copy.map, copy.multicast ? " multicast" : "", describe(copy.cache),
                  copy.reduction ? " reduce=" + describe(*copy.reduction) : "");
  }
  std::string operator()(MmaTypes types) const {
    return concat(name_of(types.a), " x ", name_of(types.b));
  }
  std::string operator()(Registers range) const {
    return concat((*this)(range.variable), '+', range.first);
  }
  std::string operator()(const Wgmma& mma) const {
    const auto major = [](Major axis) { return pick(axis, {"k-major", "mn-major"}); };
    return concat((*this)(mma.types), " n=", mma.n, " d=", (*this)(mma.accumulator),
                  " a=", mma.a_registers ? (*this)(*mma.a_registers) : major(mma.a_major),
                  " b=", major(mma.b_major));
  }
  std::string operator()(RegisterBudget budget) const {
    return concat(budget.grows ? "grow to " : "shrink to ", budget.count);
  }
  std::string operator()(const InlinePtx& ptx) const {
    return concat(quote(ptx.text), ptx.has_effects ? "" : " pure");
  }
};

class Printer {
 public:
  Printer(const Program& program, const PrintOptions& options)
      : program_(program), plan_(program.plan), options_(options) {}

  std::string run() {
    line("program ", word(program_.name), " for ", name_of(program_.target));
    ++depth_;
    print_plan();
    --depth_;
    for (std::size_t i = 0; i < program_.kernels.size(); ++i) {
      text_ += '\n';
      print_kernel(program_.kernels[i], plan_.launches.at(i));
    }
    return text_;
  }

 private:
  template <class... Parts>
  void line(const Parts&... parts) {
    text_.append(2 * depth_, ' ');
    text_ += concat(parts..., '\n');
  }

  [[nodiscard]] std::string expression(ExpressionId id) const { return expressions_.at(index(id)); }

  [[nodiscard]] std::string expressions(const std::vector<ExpressionId>& ids) const {
    return concat('[', list(ids, [&](ExpressionId id) { return expression(id); }), ']');
  }

  [[nodiscard]] std::string leaf(const Expression& node) const {
    const auto argument = [&] { return word(plan_.arguments.at(node.argument).name); };
    switch (node.kind) {
      case ExpressionKind::address:
        return concat(argument(), ".address");
      case ExpressionKind::extent:
        return concat(argument(), ".extent(", node.axis, ')');
      case ExpressionKind::stride:
        return concat(argument(), ".stride(", node.axis, ')');
      case ExpressionKind::scalar:
        return argument();
      case ExpressionKind::sm_count:
        return "sm_count";
      case ExpressionKind::workspace:
        return "workspace";
      case ExpressionKind::resident_clusters:
        return concat("resident_clusters(", node.argument, ')');
      default:
        return concat(node.constant);
    }
  }

  void print_expressions() {
    int named = 0;
    for (const Expression& node : plan_.expressions) {
      if (!node.is_binary()) {
        expressions_.push_back(leaf(node));
        continue;
      }
      const std::string sign = pick(index(node.kind) - index(ExpressionKind::add),
                                    {"+", "-", "*", "/", "%", "min", "max", "==", "<="});
      expressions_.push_back(concat('$', named++));
      line(expressions_.back(), " = ", expression(node.operands[0]), ' ', sign, ' ',
           expression(node.operands[1]));
    }
  }

  void print_argument(const Argument& argument) {
    if (!argument.is_tensor) {
      line("argument ", word(argument.name), ": ", name_of(argument.type));
      return;
    }
    const auto& twin = argument.in_place_with;
    line("argument ", word(argument.name), ": ", pick(argument.access, {"in", "out", "in_out"}),
         ' ', name_of(argument.type), " rank ", argument.rank,
         twin ? ", in place with " + word(plan_.arguments.at(*twin).name) : "");
  }

  void print_plan() {
    for (const Argument& argument : plan_.arguments) {
      print_argument(argument);
    }
    print_expressions();
    for (const Check& check : plan_.checks) {
      line("check ", expression(check.condition), " else ", quote(check.message), ' ',
           expressions(check.values));
    }
    for (const Scratch& scratch : plan_.scratch) {
      line("scratch ", word(scratch.name), ": ", name_of(scratch.type), ", ",
           expression(scratch.bytes), " bytes at ", expression(scratch.offset),
           scratch.zeroed ? ", zeroed" : "");
    }
  }

  void print_tensor_map(std::size_t position, const TensorMapRecipe& map) {
    const std::string box =
        map.im2col ? concat("im2col [", join(map.im2col->lower_corner), "] to [",
                            join(map.im2col->upper_corner), "], ", map.im2col->channels,
                            " channels, ", map.im2col->pixels, " pixels")
                   : concat("box [", join(map.box), ']');
    line("tensor_map ", label('m', position, map.name), ": ", name_of(map.type), " at ",
         expression(map.address), ", extents ", expressions(map.extents), ", pitches ",
         expressions(map.byte_strides));
    line("    ", box, ", steps [", join(map.element_strides), "], swizzle ",
         map.swizzle == SwizzleWidth::none ? "none" : concat(index(map.swizzle)), ", L2 promotion ",
         map.l2_promotion_bytes, map.fills_nan ? ", fills NaN" : "");
  }

  void print_declarations(const Kernel& kernel, const Launch& launch) {
    for (std::size_t i = 0; i < launch.tensor_maps.size(); ++i) {
      print_tensor_map(i, launch.tensor_maps[i]);
    }
    for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
      line("parameter ", typed(kernel, kernel.parameters[i]), " = ",
           expression(launch.parameters.at(i)));
    }
    for (std::size_t i = 0; i < kernel.shared_buffers.size(); ++i) {
      const SharedBuffer& buffer = kernel.shared_buffers[i];
      line("shared ", label('s', i, buffer.name), ": ", name_of(buffer.type), ", ", buffer.bytes,
           " bytes at ", buffer.offset);
    }
    for (std::size_t i = 0; i < kernel.tables.size(); ++i) {
      const Table& table = kernel.tables[i];
      line("table ", label('t', i, table.name), ": ", name_of(table.type), " = [",
           list(table.elements, [&](u64 bits) { return digits_of(table.type, bits); }), ']');
    }
  }

  void print_kernel(const Kernel& kernel, const Launch& launch) {
    numbers_.assign(kernel.values.size(), std::nullopt);
    next_number_ = 0;
    line("kernel ", word(kernel.name), ": ", expression(launch.blocks), " blocks of ",
         kernel.block_size,
         kernel.cluster_size > 1 ? concat(", clusters of ", kernel.cluster_size) : "",
         kernel.blocks_per_sm > 1 ? concat(", ", kernel.blocks_per_sm, " per SM") : "",
         launch.dependent ? ", dependent" : "", " {");
    ++depth_;
    print_declarations(kernel, launch);
    --depth_;
    print_region(kernel, kernel.body);
    line('}');
  }

  std::string value(const Kernel& kernel, ValueId id) {
    if (const auto& bits = kernel[id].constant) {
      return literal(kernel[id].type, *bits);
    }
    auto& number = numbers_[index(id)];
    if (!number) {
      number = next_number_++;
    }
    return label('%', *number, kernel[id].name);
  }

  std::string typed(const Kernel& kernel, ValueId id) {
    return concat(value(kernel, id), ": ", name_of(kernel[id].type));
  }

  std::string statement(const Kernel& kernel, const Operation& operation) {
    std::string text = list(operation.results, [&](ValueId id) { return typed(kernel, id); });
    text += concat(text.empty() ? "" : " = ", info(operation.opcode).name);
    if (const auto attributes = std::visit(AttributePrinter{kernel}, operation.attributes);
        !attributes.empty()) {
      text += concat(" [", attributes, ']');
    }
    if (operation.opcode == Opcode::declare) {
      const Variable& variable = kernel[operation.get<VariableId>()];
      text += concat(' ', variable.length, " of ", name_of(variable.type));
    }
    if (!operation.operands.empty()) {
      text += ' ' + list(operation.operands, [&](ValueId id) { return value(kernel, id); });
    }
    return text;
  }

  void print_region(const Kernel& kernel, const Region& region) {
    ++depth_;
    for (const Operation& operation : region) {
      const bool located = options_.locations && operation.location != LocationId::unknown;
      line(statement(kernel, operation), operation.regions.empty() ? "" : " {",
           located ? "  // " + program_.locations.describe(operation.location) : "");
      if (operation.regions.empty()) {
        continue;
      }
      print_region(kernel, operation.regions[0]);
      if (operation.regions.size() > 1 && !operation.regions[1].empty()) {
        line("} else {");
        print_region(kernel, operation.regions[1]);
      }
      line('}');
    }
    --depth_;
  }

  const Program& program_;
  const Plan& plan_;
  PrintOptions options_;
  std::string text_;
  std::size_t depth_ = 0;
  std::vector<std::string> expressions_;
  std::vector<std::optional<std::size_t>> numbers_;
  std::size_t next_number_ = 0;
};

}  // namespace

std::string print(const Program& program, const PrintOptions& options) {
  return Printer(program, options).run();
}

}  // namespace cubist::ir
