// The kernels of one C++ file, with their types erased.
module;
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

export module cubist.loadable:file;

import cubist;
import cubist.untyped;

export namespace cubist::loadable {

/// What a call passes for one parameter. `std::monostate` is an absent optional. An enumerator is
/// its name or its number, and so is a `DType`.
using Argument = std::variant<std::monostate, TensorView, bool, i64, u64, f64, std::string>;

struct Enumerator {
  std::string name;
  i64 value;
};

/// A parameter after the `Scope&`. A struct counts as its fields, named as in "config.threads".
struct Parameter {
  /// A tensor and a scalar (a `Value` or a `Size`) are passed at launch. The rest are host values,
  /// which are compiled in.
  enum class Kind : u8 { tensor, scalar, number, enumeration, dtype, text };

  std::string name;
  Kind kind = Kind::tensor;
  std::optional<DType> type;  ///< of a scalar, a number or a tensor; absent for an untyped tensor
  int rank = any_rank;
  Access access = Access::in;
  bool demands_tma = false;
  bool is_optional = false;
  std::vector<Enumerator> enumerators;
  std::optional<Argument> default_value;

  [[nodiscard]] bool is_staged() const { return kind == Kind::tensor || kind == Kind::scalar; }

  /// What it takes, as in "a rank-2 tensor of f32".
  [[nodiscard]] std::string describe() const;

  /// `argument` in the form that the kernel reads: an enumerator as its number, for one. Throws an
  /// `InputError` if it does not fit.
  [[nodiscard]] Argument accept(const Argument& argument) const;
};

/// What an expansion is told about one parameter: a tensor's spec, a host value, or that an
/// optional is absent. Any number stands for a scalar that is present.
using Given = std::variant<TypedSpec, Argument>;

class Reader;

/// A function whose first parameter is `Scope&`.
struct Function {
  std::string name;   ///< without its namespaces
  std::string scope;  ///< its named namespaces and classes, as in "samples::"
  std::string place;  ///< "file.cpp:12"
  Here here;

  /// Why it cannot be called from outside C++, with the remedy. Empty if it can.
  std::string refusal;

  /// Whether another function of the file calls it, as a helper is called.
  bool is_called = false;

  std::vector<Parameter> parameters;
  void (*body)(Reader&) = nullptr;

  /// Takes one `Given` for each parameter. The program's arguments have the parameters' names.
  [[nodiscard]] Program expand(const ExpandOptions& options, std::span<const Given> given) const;
};

struct File {
  std::vector<Function> functions;  ///< in the file's order

  /// The file's two forms of `cubist_exports`, or null.
  void (*exports)(Exports&) = nullptr;
  void (*shaped_exports)(Exports&, const std::vector<Dimension>&) = nullptr;
};

}  // namespace cubist::loadable
