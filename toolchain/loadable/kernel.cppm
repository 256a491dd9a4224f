// A file's kernels by name, each specialised for the arguments of its calls.
module;
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

export module cubist.loadable:kernel;

import cubist;
import :file;

namespace cubist::loadable {
class Specialisations;
class ExportedPrograms;
}  // namespace cubist::loadable

export namespace cubist::loadable {

struct Choices {
  /// Whether every extent and stride is static.
  bool exact = false;

  /// Each written tensor that may be the very same view as another, and that other.
  std::vector<std::pair<std::string, std::string>> in_place;
};

/// The program for one argument for each parameter. It assumes the tensors' types, ranks and
/// alignment, whether they are dense, and which extents and strides are 1 or a multiple of 16 or of
/// 16 bytes. Any other extent or stride is static only if the function does not expand without it.
Program specialise(const Function& function, const Target& target,
                   std::span<const Argument> arguments, const Choices& choices = {});

/// The tensors and scalars among the arguments that are present.
std::vector<KernelArgument> launch_arguments(std::span<const Parameter> parameters,
                                             std::span<const Argument> arguments);

/// A function or an export, with the programs that were loaded for its latest calls. Copies share
/// those, and any number of threads may use it.
class Kernel {
 public:
  explicit Kernel(std::shared_ptr<Specialisations> state) : state_(std::move(state)) {}

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] std::span<const Parameter> parameters() const;

  /// The same function under other choices. An export has made its own, and is refused.
  [[nodiscard]] Kernel with(const Choices& choices) const;

  /// What `load` gave for such arguments, if it is still kept. It neither expands nor compiles.
  [[nodiscard]] std::optional<Executable> find(const Device& device,
                                               std::span<const Argument> arguments) const;

  [[nodiscard]] Executable load(const Device& device, std::span<const Argument> arguments) const;

 private:
  std::shared_ptr<Specialisations> state_;
};

class Kernels {
 public:
  /// `shapes` are for a `cubist_exports` that takes one. The exports are expanded here, for sm_90a.
  Kernels(File file, const std::vector<std::vector<Dimension>>& shapes);

  /// Those that `find` gives.
  [[nodiscard]] std::vector<std::string> names() const;

  /// An export, or else a function, whose name may start with its namespaces. Throws an
  /// `InputError` that says why there is none.
  [[nodiscard]] Kernel find(std::string_view name) const;

 private:
  std::shared_ptr<const File> file_;
  std::shared_ptr<ExportedPrograms> exports_;
};

}  // namespace cubist::loadable
