module;
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

module cubist.graph;

namespace cubist {
namespace {

using detail::concat;
using graphs::reject;

// A placeholder is a mark that no real address has, then a buffer's index, then an offset.
constexpr int offset_bits = 42;
constexpr int index_bits = 20;
constexpr std::uintptr_t mark = std::uintptr_t{1} << (offset_bits + index_bits);

/// The inside of a quoted DOT label that shows exactly this text.
std::string escaped(const std::string& text) {
  std::string label;
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') {
      label += concat('\\', letter);
    } else if (letter == '&') {
      label += "&amp;";
    } else {
      label += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return label;
}

}  // namespace

std::vector<TensorView> ExecutableOp::outputs() const {
  std::vector all{output};
  all.insert(all.end(), other_outputs.begin(), other_outputs.end());
  return all;
}

TensorView Dag::add_buffer(DagBuffer buffer) {
  const TensorView& layout = buffer.view;
  if (layout.span_bytes() >> offset_bits != 0 || buffers_.size() >> index_bits != 0) {
    reject("a DAG has up to 2^", index_bits, " buffers, of less than 2^", offset_bits,
           " bytes, and cannot take ", layout.describe());
  }
  buffer.view = {reinterpret_cast<void*>(mark | buffers_.size() << offset_bits), layout.dtype(),
                 layout.extents(), layout.strides()};
  return buffers_.emplace_back(std::move(buffer)).view;
}

TensorView Dag::add_input(const std::string& name, DType dtype, const Extents& extents) {
  if (std::ranges::any_of(nodes_, [&](const auto& op) { return op.is_input && op.name == name; })) {
    reject("the DAG already has an input '", name, "'");
  }
  const TensorView view = add_buffer({.kind = DagBuffer::Kind::input,
                                      .view = {nullptr, dtype, extents},
                                      .name = name,
                                      .writers = {size()}});
  nodes_.push_back({.kind = "input", .output = view, .name = name, .is_input = true});
  parents_.emplace_back();
  return view;
}

TensorView Dag::add_constant(std::string name, const TensorView& layout, ConstantRecipe recipe) {
  if (!recipe.compute &&
      (recipe.parameters.size() != 1 || recipe.parameters[0].extents != layout.extents())) {
    reject("the constant '", name, "' needs a function, or one parameter of its own shape");
  }
  return add_buffer({.kind = DagBuffer::Kind::constant,
                     .view = layout,
                     .name = std::move(name),
                     .recipe = std::move(recipe)});
}

TensorView Dag::add_temporary(const TensorView& layout) {
  return add_buffer({.view = layout});
}

int Dag::add(ExecutableOp op) {
  const auto& declared = op.program.plan.arguments;
  if (op.is_input || declared.size() != op.arguments.size()) {
    reject("the program of '", op.kind, "' takes ", declared.size(), " arguments, but has ",
           op.arguments.size(), op.is_input ? "; an input comes from add_input" : "");
  }
  std::vector<int> parents;
  std::vector<int> written;
  for (std::size_t i = 0; i < declared.size(); ++i) {
    if (!op.arguments[i].is_tensor) {
      continue;
    }
    const int index = buffer_of(op.arguments[i].tensor);
    const DagBuffer& buffer = buffers_[index];
    const bool is_temporary = buffer.kind == DagBuffer::Kind::temporary;
    if (declared[i].access == Access::in && is_temporary && buffer.writers.empty()) {
      reject("'", op.kind, "' reads its argument ", i, ", which no earlier node writes");
    }
    if (declared[i].access != Access::in && !is_temporary) {
      reject("'", op.kind, "' writes to '", buffer.name, "', which is an input or a constant");
    }
    if (declared[i].access != Access::out) {
      parents.insert(parents.end(), buffer.writers.begin(), buffer.writers.end());
    }
    if (declared[i].access != Access::in && std::ranges::count(written, index) == 0) {
      written.push_back(index);
    }
  }
  for (const TensorView& output : op.outputs()) {
    if (std::ranges::count(written, buffer_of(output)) == 0) {
      reject(op.other_outputs.empty() ? "the" : "an", " output of '", op.kind,
             "' is not among the arguments that it writes");
    }
  }
  for (const int index : written) {
    buffers_[index].writers.push_back(size());
  }
  nodes_.push_back(std::move(op));
  parents_.push_back(std::move(parents));
  return size() - 1;
}

void Dag::set_name(int node, std::string name) {
  nodes_.at(node).name = std::move(name);
}

void Dag::add_output(const std::string& name, const TensorView& view) {
  if (outputs_.contains(name)) {
    reject("the DAG already has an output '", name, "'");
  }
  keep(view);
  outputs_.emplace(name, view);
}

void Dag::keep(const TensorView& view) {
  DagBuffer& buffer = buffers_[buffer_of(view)];
  if (buffer.kind == DagBuffer::Kind::temporary && buffer.writers.empty()) {
    reject("no node writes the ", view.describe(), " that is to be kept");
  }
  buffer.is_kept = true;
}

int Dag::buffer_of(const TensorView& view) const {
  const auto address = reinterpret_cast<std::uintptr_t>(view.data());
  const std::uintptr_t index = (address ^ mark) >> offset_bits;
  const auto offset = static_cast<i64>(address % (std::uintptr_t{1} << offset_bits));
  if (index >= buffers_.size() || offset + view.span_bytes() > buffers_[index].view.span_bytes()) {
    reject(view.describe(), " does not lie in a buffer of the DAG");
  }
  return static_cast<int>(index);
}

std::vector<ParameterType> Dag::parameters() const {
  const std::vector<graphs::Lifetime> lives = graphs::lifetimes(*this);
  std::map<std::string, ParameterType> by_name;
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    if (lives[index].is_used()) {
      for (const ParameterType& parameter : buffers_[index].recipe.parameters) {
        by_name.emplace(parameter.name, parameter);
      }
    }
  }
  std::vector<ParameterType> all;
  all.reserve(by_name.size());
  for (const auto& [name, parameter] : by_name) {
    all.push_back(parameter);
  }
  return all;
}

std::vector<graphs::Lifetime> graphs::lifetimes(const Dag& dag) {
  std::vector<Lifetime> lives(dag.buffers().size());
  for (int node = 0; node < dag.size(); ++node) {
    for (const KernelArgument& argument : dag[node].arguments) {
      if (argument.is_tensor) {
        Lifetime& life = lives[dag.buffer_of(argument.tensor)];
        life = {life.is_used() ? life.first : node, node};
      }
    }
  }
  for (std::size_t index = 0; index < lives.size(); ++index) {
    if (dag.buffers()[index].is_kept) {
      lives[index].last = dag.size();
    }
  }
  return lives;
}

std::string to_graphviz(const Dag& dag) {
  std::string text = "digraph {\n  node [shape=box];\n";
  const auto connect = [&](const std::vector<int>& sources, const std::string& to) {
    for (const int source : sources) {
      text += concat("  n", source, " -> ", to, ";\n");
    }
  };
  for (int node = 0; node < dag.size(); ++node) {
    const ExecutableOp& op = dag[node];
    std::vector<std::string> outputs;
    for (const TensorView& output : op.outputs()) {
      outputs.push_back(output.describe());
    }
    text +=
        concat("  n", node, " [label=\"", escaped(op.name), op.name.empty() ? "" : "\\n",
               escaped(op.kind), "\\n", escaped(op.config), op.config.empty() ? "" : "\\n",
               detail::join(outputs, "\\n"), "\"", op.is_input ? ", shape=ellipse" : "", "];\n");
    connect(dag.parents(node), concat("n", node));
  }
  int count = 0;
  for (const auto& [name, view] : dag.outputs()) {
    const std::string id = concat("output", count++);
    text += concat("  ", id, " [label=\"", escaped(name), "\\n", view.describe(),
                   "\", shape=ellipse];\n");
    connect(dag.buffers()[dag.buffer_of(view)].writers, id);
  }
  return text + "}\n";
}

}  // namespace cubist
