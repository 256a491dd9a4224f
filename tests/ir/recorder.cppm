// Writes IR directly, for tests that must not depend on the DSL.
module;
#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

export module cubist.test.recorder;

export import cubist.ir;

export namespace cubist::ir {

/// Appends to the newest kernel of its program.
class Recorder {
 public:
  using Body = std::function<void()>;

  Program program{.name = "test", .target = sm_90a};
  LocationId location = LocationId::unknown;

  Recorder() = default;
  explicit Recorder(int block_size, i64 blocks = 4) { begin_kernel("k", block_size, blocks); }

  void begin_kernel(const std::string& name, int block_size, i64 blocks) {
    program.kernels.push_back({.name = name, .block_size = block_size});
    program.plan.launches.push_back({.blocks = expression({.constant = blocks})});
  }

  Kernel& kernel() { return program.kernels.back(); }
  Launch& launch() { return program.plan.launches.back(); }
  DType type_of(ValueId id) { return kernel()[id].type; }

  int argument(const Argument& declared) {
    program.plan.arguments.push_back(declared);
    return static_cast<int>(program.plan.arguments.size()) - 1;
  }

  ExpressionId expression(const Expression& node) {
    program.plan.expressions.push_back(node);
    return static_cast<ExpressionId>(program.plan.expressions.size() - 1);
  }

  void require(ExpressionId left, ExpressionKind relation, ExpressionId right) {
    program.plan.checks.push_back(
        {.condition = expression({.kind = relation, .operands = {left, right}})});
  }

  ValueId parameter(DType type, ExpressionId source) {
    launch().parameters.push_back(source);
    return kernel().parameters.emplace_back(kernel().add_value(type));
  }

  /// A new scalar argument, of which nothing is known.
  ValueId unknown(const std::string& name, DType type = DType::i32) {
    const int position = argument({.name = name, .type = type, .is_tensor = false});
    const ValueId id =
        parameter(type, expression({.kind = ExpressionKind::scalar, .argument = position}));
    kernel().values[index(id)].name = name;
    return id;
  }

  ValueId bits(DType type, u64 pattern) { return kernel().add_constant(type, pattern); }
  ValueId number(i64 n, DType type = DType::i32) { return bits(type, wrap_to(type, n)); }

  Operation& effect(Opcode opcode, std::vector<ValueId> operands = {}, Attributes attributes = {}) {
    return region().emplace_back(Operation{.opcode = opcode,
                                           .operands = std::move(operands),
                                           .attributes = std::move(attributes),
                                           .location = location});
  }

  ValueId value(Opcode opcode, DType type, std::vector<ValueId> operands = {},
                Attributes attributes = {}) {
    return effect(opcode, std::move(operands), std::move(attributes))
        .results.emplace_back(kernel().add_value(type));
  }

  /// Arithmetic or a comparison.
  ValueId binary(Opcode opcode, ValueId a, ValueId b) {
    const bool compares = opcode >= Opcode::equal && opcode <= Opcode::less_equal;
    return value(opcode, compares ? DType::boolean : type_of(a), {a, b});
  }
  ValueId binary(Opcode opcode, ValueId a, i64 b) {
    return binary(opcode, a, number(b, type_of(a)));
  }

  ValueId convert(DType type, ValueId x) { return value(Opcode::convert, type, {x}); }
  ValueId thread() { return value(Opcode::thread_index, DType::i32); }

  ValueId checked(ValueId position, ValueId extent) {
    return value(Opcode::checked_index, type_of(position), {position, extent}, Text{"x"});
  }

  /// Keeps a value alive.
  void show(ValueId id) { effect(Opcode::print, {id}, Text{"{}"}); }

  VariableId declare(DType type, int length = 1) {
    const auto id = static_cast<VariableId>(kernel().variables.size());
    kernel().variables.push_back({.type = type, .length = length});
    effect(Opcode::declare, {}, id);
    return id;
  }
  ValueId read(VariableId id, ValueId element) {
    return value(Opcode::read_variable, kernel()[id].type, {element}, id);
  }
  void write(VariableId id, ValueId element, ValueId x) {
    effect(Opcode::write_variable, {element, x}, id);
  }

  void branch(ValueId condition, const Body& then, const Body& otherwise = [] {}) {
    std::vector regions{nested(then), nested(otherwise)};
    effect(Opcode::branch, {condition}).regions = std::move(regions);
  }

  void for_loop(ValueId start, ValueId stop, ValueId step, const std::function<void(ValueId)>& body,
                Unroll unroll = {}) {
    const ValueId counter = kernel().add_value(type_of(start));
    Region inner = nested([&] { body(counter); });
    Operation& operation = effect(Opcode::for_loop, {start, stop, step}, unroll);
    operation.results = {counter};
    operation.regions.push_back(std::move(inner));
  }

  void loop(const Body& body) {
    Region inner = nested(body);
    effect(Opcode::loop).regions.push_back(std::move(inner));
  }

  /// Verifies before and after.
  [[nodiscard]] Program simplified() const {
    Program copy = program;
    verify(copy);
    simplify(copy);
    verify(copy);
    return copy;
  }

  /// The simplified kernel's operations as text, after a newline.
  [[nodiscard]] std::string listing() const {
    const Program result = simplified();
    const std::string text = print(result);
    std::size_t start = text.find("{\n") + 1;
    for (std::size_t i = 0; i < result.kernels.front().parameters.size(); ++i) {
      start = text.find('\n', start + 1);
    }
    return text.substr(start, text.size() - start - 3);
  }

  /// How many such operations survive simplification.
  [[nodiscard]] int count(Opcode opcode) const {
    int found = 0;
    const Program result = simplified();
    walk(result.kernels.front().body,
         [&](const Operation& operation) { found += operation.opcode == opcode ? 1 : 0; });
    return found;
  }

 private:
  Region& region() { return open_.empty() ? kernel().body : open_.back(); }

  Region nested(const Body& body) {
    open_.emplace_back();
    body();
    Region inner = std::move(open_.back());
    open_.pop_back();
    return inner;
  }

  std::vector<Region> open_;
};

}  // namespace cubist::ir
