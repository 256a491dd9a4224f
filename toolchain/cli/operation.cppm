module;
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

export module cubist.cli:operation;

import cubist.dispatch;
import cubist.reference;
import cubist.safetensors;
import :input_files;
import :option;

export namespace cubist::cli {

/// An operation's inputs by name, and its result as "out". Views have no data until it is needed,
/// so that a problem is refused before anything is allocated.
using Tensors = std::map<std::string, TensorView>;

/// Judges an operation's candidates for these layouts, and adds them to the device's table.
using Tuner = std::function<TableEntry(const Device&, const Tensors&, const TuningOptions&)>;

/// A library kernel, as the commands see it. What it cannot do throws an `InputError`.
class Operation {
 public:
  virtual ~Operation() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string summary() const = 0;
  virtual Options options() = 0;

  /// The options that describe generated inputs, and so exclude a file.
  virtual Options shape_options() = 0;

  /// The layouts of all its tensors, "out" too. A file's tensor that is given the type f32 is
  /// widened when it is read.
  [[nodiscard]] virtual Tensors layouts(const InputFiles& file,
                                        std::optional<DType> out_dtype) const = 0;
  [[nodiscard]] virtual Tensors layouts(DType generated, std::optional<DType> out_dtype) const = 0;

  /// What it computes from these tensors, in the form of "out = relu(a @ b)".
  [[nodiscard]] virtual std::string formula(const Tensors& tensors) const = 0;

  /// What the simulator would have to do, with the padding of tiles.
  [[nodiscard]] virtual f64 multiply_adds(const Tensors& tensors) const = 0;

  [[nodiscard]] virtual Program program(const Target& target, const Tensors& tensors) const = 0;
  [[nodiscard]] virtual std::vector<KernelArgument> arguments(const Tensors& tensors) const = 0;
  [[nodiscard]] virtual reference::Comparison check(const Tensors& on_host) const = 0;

  [[nodiscard]] virtual Tuner tuner() const {
    throw InputError("only matmul and conv2d can be tuned, not " + name());
  }
};

std::unique_ptr<Operation> matmul_operation();
std::unique_ptr<Operation> attention_operation();
std::unique_ptr<Operation> conv2d_operation();

/// "softmax", "layer_norm", "rms_norm" or "sum".
std::unique_ptr<Operation> rowwise_operation(std::string name);

}  // namespace cubist::cli
