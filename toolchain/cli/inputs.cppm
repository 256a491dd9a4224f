module;
#include <map>
#include <optional>
#include <string>
#include <vector>

module cubist.command:inputs;

import cubist.command.input_files;
import cubist.operation.core;
import :source;

namespace cubist::cli {

/// The limit for the tensors of one run, together.
constexpr i64 max_gibibytes = 8;

/// Tensors that own their memory.
using Storage = std::map<std::string, Tensor>;

NamedTensors views_of(const Storage& storage);

/// A copy of a host tensor, with the same strides.
Tensor copy_to(const Device& device, const TensorView& host);

/// Such as "x f32[2, 3], out f32[2]".
std::string describe_tensors(const op::AnyCall& call);

/// A checked call and its tensors, from files or generated. They have no memory until `load`, so
/// that a problem is refused before anything is allocated.
class Inputs {
 public:
  explicit Inputs(const Source& source);

  [[nodiscard]] const op::AnyCall& call() const { return call_; }

  /// Throws an `InputError` if they would take too much memory.
  void check_size() const;

  /// In host memory. Outputs are filled with NaN, so that an element left unwritten shows.
  [[nodiscard]] Storage load(u64 seed) const;

  /// What the call's programs take, for these tensors.
  [[nodiscard]] std::vector<KernelArgument> arguments(const Storage& storage) const;

 private:
  [[nodiscard]] op::Request request_for(const Source& source,
                                        const op::SettingValues& settings) const;
  void check_types(const Source& source) const;
  void check_flags(const Source& source) const;

  const op::Operation* operation_;  ///< which may be a variant of the call's own
  std::optional<InputFiles> files_;
  op::Request request_;
  op::AnyCall call_;
};

}  // namespace cubist::cli
