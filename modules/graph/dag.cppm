module;
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

export module cubist.graph:dag;

import cubist.runtime;

export namespace cubist {

/// One launch of a program, or one of the graph's inputs.
struct ExecutableOp {
  std::string kind;    ///< what it computes: "conv2d + batch_norm + relu"
  std::string config;  ///< how, where there is a choice: "128x64 splits 2"
  Program program;
  std::vector<KernelArgument> arguments;  ///< scalars, and views of the DAG's buffers
  TensorView output;
  std::string name;  ///< of the graph node that became it; may be empty
  bool is_input = false;
  std::vector<TensorView> other_outputs;  ///< after `output`

  [[nodiscard]] std::vector<TensorView> outputs() const;
};

struct ParameterType {
  std::string name;
  DType dtype = DType::f32;
  Extents extents;
};

/// How the host makes a constant, once, when the parameters are loaded.
struct ConstantRecipe {
  using Values = std::vector<f64>;  ///< in row-major order

  std::vector<ParameterType> parameters;

  /// Gets the values of each of `parameters`. Without it, the constant is the one parameter.
  std::function<Values(std::span<const Values>)> compute;
};

struct DagBuffer {
  enum class Kind : u8 { input, constant, temporary };

  Kind kind = Kind::temporary;
  TensorView view;
  std::string name;  ///< of an input or a constant
  ConstantRecipe recipe;
  bool is_kept = false;      ///< whether it must outlast a run
  std::vector<int> writers;  ///< nodes
};

/// Programs, in an order in which they can run, and the buffers between them.
///
/// A buffer has no memory until an `Executor` gives it some. Its view has a placeholder for an
/// address, so that it can be sliced, transposed and specialised for like any other.
class Dag {
 public:
  /// A dense buffer that the caller passes to each run, and the node that stands for it.
  TensorView add_input(const std::string& name, DType dtype, const Extents& extents);

  /// Of these two, the buffer has the type, the extents and the strides of `layout`.
  TensorView add_constant(std::string name, const TensorView& layout, ConstantRecipe recipe);
  TensorView add_temporary(const TensorView& layout);

  /// Gives the node's index. Its parents follow from its arguments, and it may read only what
  /// earlier nodes have written, so there are no cycles.
  int add(ExecutableOp op);

  void set_name(int node, std::string name);
  void add_output(const std::string& name, const TensorView& view);

  /// Keeps the view's buffer from being reused.
  void keep(const TensorView& view);

  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }
  [[nodiscard]] const ExecutableOp& operator[](int node) const { return nodes_.at(node); }

  /// The writers of each argument that it reads, so one node may be there twice.
  [[nodiscard]] const std::vector<int>& parents(int node) const { return parents_.at(node); }

  [[nodiscard]] const std::vector<DagBuffer>& buffers() const { return buffers_; }
  [[nodiscard]] const std::map<std::string, TensorView>& outputs() const { return outputs_; }

  /// The index of the buffer that a view lies in, or an `InputError`.
  [[nodiscard]] int buffer_of(const TensorView& view) const;

  /// What an executor will load, in alphabetical order.
  [[nodiscard]] std::vector<ParameterType> parameters() const;

 private:
  TensorView add_buffer(DagBuffer buffer);

  std::vector<ExecutableOp> nodes_;
  std::vector<std::vector<int>> parents_;
  std::vector<DagBuffer> buffers_;
  std::map<std::string, TensorView> outputs_;
};

/// In the DOT language.
std::string to_graphviz(const Dag& dag);

}  // namespace cubist

namespace cubist::graphs {

/// The nodes between which a buffer is in use. What outlasts a run ends after the last node.
struct Lifetime {
  int first = -1;
  int last = -1;

  [[nodiscard]] bool is_used() const { return last >= 0; }
};

/// One for each buffer.
std::vector<Lifetime> lifetimes(const Dag& dag);

}  // namespace cubist::graphs
