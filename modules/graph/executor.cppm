module;
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

export module cubist.graph:executor;

import cubist.operation.core;
import cubist.safetensors;
import :dag;

export namespace cubist {

/// Where parameters come from. Tensors that the DAG does not ask for are ignored.
class ParameterSource {
 public:
  ParameterSource() = default;
  ParameterSource(SafetensorsFile file) : file_(std::move(file)) {}

  /// Views of host memory, which must last until the executor is made.
  ParameterSource(NamedTensors tensors) : tensors_(std::move(tensors)) {}

  /// In alphabetical order.
  [[nodiscard]] std::vector<std::string> names() const;

  /// A tensor's type and extents, if it is there.
  [[nodiscard]] std::optional<TensorView> layout(const std::string& name) const;
  [[nodiscard]] Tensor read(const std::string& name) const;

 private:
  std::optional<SafetensorsFile> file_;
  NamedTensors tensors_;
};

/// A DAG with its kernels, its parameters and its memory on a device. One run at a time may use it.
class Executor {
 public:
  /// Parameters that are missing or misshapen throw an `InputError` that names them, before
  /// anything is compiled.
  Executor(const Device& device, Dag dag, const ParameterSource& parameters = {});

  Executor(Executor&&) noexcept;
  Executor& operator=(Executor&&) noexcept;
  ~Executor();

  /// Queues the DAG and returns. The inputs are on the device, dense and aligned to 16 bytes.
  ///
  /// On a GPU it is one CUDA graph, which is captured again whenever an input's address changes.
  /// On a stream that is itself being captured, the kernels join that capture.
  void run(const NamedTensors& inputs, Stream stream = nullptr);

  /// In the executor's memory, where the next run overwrites it. It may have any strides.
  [[nodiscard]] TensorView output(const std::string& name) const;

  /// The same for any view of the DAG whose buffer is not reused.
  [[nodiscard]] TensorView resolve(const TensorView& placeholder) const;

  /// What all the values between the nodes take, outputs included.
  [[nodiscard]] i64 temporary_bytes() const;

  [[nodiscard]] const Dag& dag() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cubist

namespace cubist::graphs {

/// The tensors that turn a parameter's codes into its values: (code - zero point) * scale.
struct Quantisation {
  std::string scale;
  std::optional<std::string> zero_point;
};

using Quantisations = std::map<std::string, Quantisation>;

/// Leaves out the parameters whose scales the graph takes too. Refuses scales that would be lost.
Quantisations find_quantised(const std::vector<ParameterType>& wanted,
                             const ParameterSource& source);

/// As f64.
Tensor dequantised(const std::string& name, const Quantisation& quantisation,
                   const ParameterSource& source);

/// Dense, and of type `dtype`. `name` is for the error if a number does not fit.
Tensor converted(const TensorView& source, DType dtype, const std::string& name);

/// Names all that the source lacks, or has in another shape or kind of type.
Quantisations check_parameters(const std::vector<ParameterType>& wanted,
                               const ParameterSource& source);

/// The bytes of a constant buffer.
std::vector<std::byte> make_constant(const DagBuffer& buffer, const ParameterSource& source,
                                     const Quantisations& quantised);

}  // namespace cubist::graphs
