// Writes IR by hand, so that the emitter is tested on what it is given and not on what the DSL and
// the simplifier happen to produce.
module;
#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

export module cubist.testing.sketch;

export import cubist.clang_cuda;
export import cubist.cuda;
export import cubist.ir;
export import cubist.testing;

export namespace cubist::testing {

using Value = ir::ValueId;
using Values = std::vector<Value>;
using Block = std::function<void()>;

class Sketch {
 public:
  explicit Sketch(const Target& target, int block_size = 128) {
    program.name = "sketch";
    program.target = target;
    program.kernels.push_back({.name = "sketch", .block_size = block_size});
    program.plan.expressions.push_back({.constant = 1});
    program.plan.launches.emplace_back();
    regions_.push_back(&kernel().body);
    out = parameter(DType::u64, "out");
  }

  ir::Kernel& kernel() { return program.kernels.front(); }

  Value parameter(DType type, std::string name = "") {
    const Value value = named(kernel().add_value(type), std::move(name));
    kernel().parameters.push_back(value);
    program.plan.launches.front().parameters.emplace_back();
    return value;
  }

  Value named(Value value, std::string name) {
    kernel().values[ir::index(value)].name = std::move(name);
    return value;
  }

  Value constant(DType type, u64 bits) { return kernel().add_constant(type, bits); }
  Value integer(DType type, i64 value) { return constant(type, ir::wrap_to(type, value)); }
  Value index(i64 value) { return integer(DType::i32, value); }
  Value word(i64 value) { return integer(DType::u32, value); }
  DType type_of(Value value) { return kernel()[value].type; }

  Values add(ir::Opcode opcode, Values operands = {}, ir::Attributes attributes = {},
             const std::vector<DType>& types = {}) {
    Values results;
    for (const DType type : types) {
      results.push_back(kernel().add_value(type));
    }
    regions_.back()->push_back({.opcode = opcode,
                                .operands = std::move(operands),
                                .results = results,
                                .attributes = std::move(attributes),
                                .location = location});
    return results;
  }

  Value make(ir::Opcode opcode, DType type, Values operands = {}, ir::Attributes attributes = {}) {
    return add(opcode, std::move(operands), std::move(attributes), {type}).front();
  }

  /// Arithmetic whose result has its last operand's type.
  Value compute(ir::Opcode opcode, Values operands) {
    const DType type = type_of(operands.back());
    return make(opcode, type, std::move(operands));
  }

  Value plus(Value value, i64 amount) {
    return compute(ir::Opcode::add, {value, integer(type_of(value), amount)});
  }

  /// A value of which the compilers know nothing.
  Value unknown(DType type) {
    return make(ir::Opcode::load, type, {next_slot()},
                ir::MemoryAccess{.space = ir::Space::global});
  }

  /// Stores a value, so that the compilers must compute it.
  void keep(Value value) {
    add(ir::Opcode::store, {next_slot(), value}, ir::MemoryAccess{.space = ir::Space::global});
  }

  void keep(const Values& values) {
    for (const Value value : values) {
      keep(value);
    }
  }

  ir::VariableId variable(std::string name, DType type, int length = 1) {
    const auto id = static_cast<ir::VariableId>(kernel().variables.size());
    kernel().variables.push_back({.name = std::move(name), .type = type, .length = length});
    add(ir::Opcode::declare, {}, id);
    return id;
  }

  ir::VariableId zeros(std::string name, DType type, int length) {
    const ir::VariableId id = variable(std::move(name), type, length);
    for (int i = 0; i < length; ++i) {
      write(id, constant(type, 0), i);
    }
    return id;
  }

  Value read(ir::VariableId variable, int element = 0) {
    return make(ir::Opcode::read_variable, kernel()[variable].type, {index(element)}, variable);
  }

  void write(ir::VariableId variable, Value value, int element = 0) {
    add(ir::Opcode::write_variable, {index(element), value}, variable);
  }

  Value shared(std::string name, int bytes) {
    const auto id = static_cast<ir::SharedBufferId>(kernel().shared_buffers.size());
    const int offset = static_cast<int>(ceil_div(kernel().shared_bytes(), 1024)) * 1024;
    kernel().shared_buffers.push_back({.name = std::move(name), .bytes = bytes, .offset = offset});
    return make(ir::Opcode::shared_address, DType::u32, {}, id);
  }

  int tensor_map(std::string name, std::size_t rank, bool im2col = false) {
    ir::TensorMapRecipe map{.name = std::move(name)};
    map.extents.resize(rank);
    if (im2col) {
      map.im2col.emplace();
    }
    auto& maps = program.plan.launches.front().tensor_maps;
    maps.push_back(std::move(map));
    return static_cast<int>(maps.size()) - 1;
  }

  void branch(Value condition, const Block& then, const Block& otherwise = [] {}) {
    add(ir::Opcode::branch, {condition});
    nest(then);
    nest(otherwise);
  }

  void for_loop(Values bounds, const std::function<void(Value)>& body, int unroll = 1) {
    const DType type = type_of(bounds.front());
    const Value counter = make(ir::Opcode::for_loop, type, std::move(bounds), ir::Unroll{unroll});
    nest([&] { body(counter); });
  }

  void loop(const Block& body) {
    add(ir::Opcode::loop);
    nest(body);
  }

  ir::Program program;
  Value out{};
  ir::LocationId location = ir::LocationId::unknown;

 private:
  Value next_slot() { return plus(out, 16 * slots_++); }

  void nest(const Block& body) {
    regions_.push_back(&regions_.back()->back().regions.emplace_back());
    body();
    regions_.pop_back();
  }

  std::vector<ir::Region*> regions_;
  i64 slots_ = 0;
};

struct Build {
  std::string compiler;
  std::string cubin;
  std::string ptx;
  std::string log;
};

/// What Clang CUDA and NVRTC each make of the program.
std::vector<Build> build_with_both(const ir::Program& program, int wait_timeout_ms = 0) {
  const std::string source = cuda::emit_cuda(program, {.wait_timeout_ms = wait_timeout_ms}).text;
  const cuda::ClangOutput clang = cuda::compile_with_clang(source, program.target);
  const CompiledProgram nvrtc =
      compile_to_cubin(program, {.wait_timeout_ms = wait_timeout_ms, .ptx = true});
  const std::string cubin(reinterpret_cast<const char*>(nvrtc.cubin.data()), nvrtc.cubin.size());
  return {{"Clang", clang.cubin, clang.ptx, clang.log}, {"NVRTC", cubin, nvrtc.ptx, nvrtc.log}};
}

int occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

}  // namespace cubist::testing
