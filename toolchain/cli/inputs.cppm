module;
#include <map>
#include <optional>
#include <string>
#include <vector>

export module cubist.cli:inputs;

import cubist.safetensors;
import :input_files;
import :operation;
import :option;

export namespace cubist::cli {

/// The limit for the tensors of one run, together.
constexpr i64 max_gibibytes = 8;

/// Where an operation's tensors come from.
struct Source {
  std::vector<std::string> files;  ///< as `InputFiles` takes them
  std::optional<DType> dtype;      ///< of generated inputs
  std::optional<DType> out_dtype;
};

/// Tensors that own their memory.
using Storage = std::map<std::string, Tensor>;

Tensors views_of(const Storage& storage);

/// A tensor with the layout of `view`, over `elements`, which has one axis.
Tensor arranged_as(const TensorView& view, Tensor elements);

/// An operation's tensors, from files or generated.
class Inputs {
 public:
  Inputs(const Operation& operation, const Source& source);

  [[nodiscard]] const Tensors& layouts() const { return layouts_; }

  /// Throws an `InputError` if they would take too much memory.
  void check_size() const;

  /// In host memory. "out" is filled with NaN, so that an element left unwritten shows.
  [[nodiscard]] Storage load(u64 seed) const;

 private:
  std::optional<InputFiles> files_;
  Tensors layouts_;
};

}  // namespace cubist::cli
