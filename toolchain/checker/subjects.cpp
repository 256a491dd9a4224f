// The programs of a file: its exports, or else its kernel functions.
module;
#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.checker;

import cubist.command.input_files;
import cubist.command.spellings;
import cubist.untyped;

namespace cubist::checker {
namespace {

using loadable::Argument;
using loadable::Function;
using loadable::Parameter;
using Kind = Parameter::Kind;

/// For an extent that a function needs at expansion. It is a whole number of most tiles.
constexpr i64 usual_extent = 64;

class Finder {
 public:
  Finder(const loadable::File& file, Options& options) : file_(file), options_(options) {
    if (!options.input_files.empty()) {
      files_.emplace(options.input_files, std::nullopt);
    }
  }

  Subjects find() {
    const bool has_exports = file_.exports != nullptr || file_.shaped_exports != nullptr;
    if (file_.exports == nullptr && has_exports && options_.shapes.empty()) {
      throw InputError(
          "its cubist_exports takes a shape: give each of your SHAPES, as in --shape dynamic,4096");
    }
    if (file_.shaped_exports == nullptr && !options_.shapes.empty()) {
      throw InputError(concat("--shape: the file has no cubist_exports that takes a shape. For a ",
                              "tensor's, write --shape NAME=", options_.shapes.front().text));
    }
    for (const Target& target : options_.targets) {
      if (has_exports) {
        add_exports(target);
      } else {
        add_functions(target);
      }
    }
    check_names();
    // With nothing else to check, what seemed a helper may be the kernel, called from a lambda.
    if (subjects_.programs.empty() && subjects_.omissions.empty()) {
      subjects_.omissions = helpers_;
    }
    return std::move(subjects_);
  }

 private:
  bool is_wanted(const std::string& name) {
    names_.insert(name);
    return options_.only.empty() || std::ranges::count(options_.only, name) != 0;
  }

  /// Reads the argument's tensor, if a file has one.
  void meet(const std::string& argument, bool is_tensor) {
    arguments_.insert(argument);
    Given& given = options_.given;
    if (!is_tensor || !files_ || !files_->contains(argument) || given.tensors.contains(argument)) {
      return;
    }
    if (given.extents.contains(argument) || given.values.contains(argument)) {
      throw InputError(concat("--inputs gives ", argument, ", so it takes no --shape or --values"));
    }
    const TensorView tensor = given.tensors[argument] = files_->read(argument);
    given.extents[argument] = {tensor.extents().begin(), tensor.extents().end()};
  }

  void add_exports(const Target& target) {
    const detail::Exporters exporters{.plain = file_.exports, .shaped = file_.shaped_exports};
    const std::vector<detail::ExportShape> none(1);
    for (const detail::ExportShape& shape : options_.shapes.empty() ? none : options_.shapes) {
      Exports exports(target);
      exporters.collect(exports, shape, "--shape");
      for (Program program : exports.programs()) {
        if (!is_wanted(program.name)) {
          continue;
        }
        for (const ir::Argument& argument : program.plan.arguments) {
          meet(argument.name, argument.is_tensor);
        }
        subjects_.programs.push_back({program.name, target, shape.text, std::move(program)});
      }
    }
  }

  void add_functions(const Target& target) {
    for (const Function& function : file_.functions) {
      if (!is_wanted(function.name)) {
        continue;
      }
      for (const Parameter& parameter : function.parameters) {
        meet(parameter.name, parameter.kind == Kind::tensor);
      }
      // A function that another calls is a helper, unless it proves to be a whole kernel.
      const bool may_be_helper = function.is_called && options_.only.empty();
      if (const std::string reason = obstacle(function); !reason.empty()) {
        if (target == options_.targets.front()) {
          (may_be_helper ? helpers_ : subjects_.omissions)
              .push_back({function.name, concat(function.place, ": ", reason)});
        }
        continue;
      }
      try {
        subjects_.programs.push_back({function.name, target, "", expand(function, target)});
      } catch (const ExpansionError& error) {
        if (!may_be_helper) {
          subjects_.programs.push_back(
              {.name = function.name, .target = target, .error = error.what()});
        }
      }
    }
  }

  [[nodiscard]] std::string obstacle(const Function& function) const {
    if (!function.refusal.empty()) {
      return function.refusal;
    }
    const Given& given = options_.given;
    for (const Parameter& parameter : function.parameters) {
      const std::string& name = parameter.name;
      if (!parameter.is_staged() && !parameter.default_value && !parameter.is_optional &&
          !given.values.contains(name)) {
        return concat(name, " is ", parameter.describe(), ": give it with --values ", name,
                      "=VALUE, or add the kernel in a cubist_exports");
      }
      if (parameter.kind != Kind::tensor) {
        continue;
      }
      if (!parameter.type && !given.tensors.contains(name)) {
        return concat(name, " has no element type: give it with --inputs ", name,
                      "=FILE, or add the kernel in a cubist_exports");
      }
      if (parameter.rank == any_rank && !given.extents.contains(name)) {
        return concat(name, " has no rank: give it with --shape ", name,
                      "=N,N..., or add the kernel in a cubist_exports");
      }
    }
    return {};
  }

  [[nodiscard]] Argument host_value(const Parameter& parameter) const {
    const auto given = options_.given.values.find(parameter.name);
    if (given == options_.given.values.end()) {
      return parameter.default_value.value_or(Argument{});
    }
    try {
      const auto& range = given->second.range;
      if (!range || range->first != range->second) {
        throw InputError("it is compiled in, so it takes one value");
      }
      const std::string& text = range->first;
      if (parameter.kind != Kind::number) {
        return text;
      }
      if (is_float(*parameter.type)) {
        return f64{cli::parse_real(text)};
      }
      return parse_whole(text, *parameter.type);
    } catch (const InputError& error) {
      throw InputError(concat("--values ", parameter.name, ": ", error.what()));
    }
  }

  /// Dense tensors, with the extents that the user gave, or else `usual_extent`.
  [[nodiscard]] std::vector<Argument> example_for(const Function& function) const {
    const Given& given = options_.given;
    std::vector<Argument> arguments;
    for (const Parameter& parameter : function.parameters) {
      if (parameter.kind != Kind::tensor) {
        arguments.push_back(parameter.is_staged() ? Argument{i64{0}} : host_value(parameter));
        continue;
      }
      const auto extents = given.extents.find(parameter.name);
      arguments.emplace_back(TensorView(
          nullptr, parameter.type ? *parameter.type : given.tensors.at(parameter.name).dtype(),
          extents != given.extents.end() ? extents->second
                                         : std::vector(parameter.rank, usual_extent)));
      static_cast<void>(parameter.accept(arguments.back()));
    }
    return arguments;
  }

  /// All extents are dynamic, but the unknowns in `statics`.
  [[nodiscard]] static Program expand_with(const Function& function, const Target& target,
                                           const std::vector<Argument>& example,
                                           const std::map<int, i64>& statics) {
    std::vector<loadable::Given> given;
    int unknown = 0;
    for (const Argument& argument : example) {
      const bool is_staged = function.parameters[given.size()].is_staged();
      const auto* view = std::get_if<TensorView>(&argument);
      const int rank = view != nullptr ? view->rank() : 0;
      TensorSpec spec = shape();
      for (int axis = 0; axis < rank; ++axis) {
        spec.extents->push_back(statics.contains(unknown + axis) ? view->extent(axis) : dynamic);
      }
      if (rank == 2 && view->stride(1) != 1) {
        spec = spec.column_major();
      }
      given.push_back(view != nullptr ? loadable::Given{TypedSpec{view->dtype(), spec}} : argument);
      unknown += is_staged ? std::max(rank, 1) : 0;
    }
    return function.expand({.target = target}, given);
  }

  /// As a call from Python does, it makes an extent static only if the function needs that.
  [[nodiscard]] Program expand(const Function& function, const Target& target) const {
    const std::vector<Argument> example = example_for(function);
    std::string first_error;
    try {
      return expand_with(function, target, example, {});
    } catch (const ExpansionError& error) {
      first_error = error.what();
    }
    std::string usual_error;
    for (const std::vector<Argument>& each : variants_of(function, example)) {
      try {
        return expand_for(function, target, each);
      } catch (const ExpansionError& error) {
        usual_error = usual_error.empty() ? error.what() : usual_error;
      }
    }
    throw ExpansionError(
        usual_error == first_error
            ? first_error
            : concat(usual_error, "\nThat is with ", usual_extent, " for each extent that was ",
                     "not given, and row-major tensors. Give --shape NAME=N,N... for ",
                     tensors_of(function),
                     ", or add the kernel with its specs in a cubist_exports"));
  }

  [[nodiscard]] static Program expand_for(const Function& function, const Target& target,
                                          const std::vector<Argument>& example) {
    Program aligned = loadable::specialise(function, target, example);
    try {
      return expand_with(function, target, example,
                         Constraints(aligned, find_uses(aligned), 1, false).fixed);
    } catch (const ExpansionError&) {
      return aligned;  // it needs extents that are multiples of 16 too
    }
  }

  /// The example, and then the same with one guessed extent halved or doubled, or with one matrix
  /// column-major.
  [[nodiscard]] std::vector<std::vector<Argument>> variants_of(
      const Function& function, const std::vector<Argument>& example) const {
    std::vector<std::vector<Argument>> variants{example};
    for (const i64 other : {usual_extent / 2, usual_extent * 2}) {
      for (std::size_t i = 0; i < example.size(); ++i) {
        const auto* view = std::get_if<TensorView>(&example[i]);
        if (view == nullptr || options_.given.extents.contains(function.parameters[i].name)) {
          continue;
        }
        for (int axis = 0; axis < view->rank(); ++axis) {
          std::vector extents(view->rank(), usual_extent);
          extents[axis] = other;
          variants.emplace_back(example)[i] = TensorView(nullptr, view->dtype(), extents);
        }
      }
    }
    for (std::size_t i = 0; i < example.size(); ++i) {
      if (const auto* view = std::get_if<TensorView>(&example[i]);
          view != nullptr && view->rank() == 2) {
        variants.emplace_back(example)[i] = view->as_strided(view->extents(), {1, view->extent(0)});
      }
    }
    return variants;
  }

  static std::string tensors_of(const Function& function) {
    std::vector<std::string> names;
    for (const Parameter& parameter : function.parameters) {
      if (parameter.kind == Kind::tensor) {
        names.push_back(parameter.name);
      }
    }
    return join(names);
  }

  void check_names() const {
    const auto check = [](const char* option, const std::string& name, const char* kind,
                          const std::set<std::string>& known) {
      if (!known.contains(name)) {
        throw InputError(concat(option, ": there is no ", kind, " named '", name, "'",
                                known.empty() ? "" : "; there are " + join(known)));
      }
    };
    for (const std::string& name : options_.only) {
      check("--only", name, "export or kernel", names_);
    }
    for (const auto& [name, extents] : options_.given.extents) {
      check("--shape", name, "argument", arguments_);
    }
    for (const auto& [name, values] : options_.given.values) {
      check("--values", name, "argument", arguments_);
    }
    for (const std::string& file : options_.input_files) {
      const std::vector<std::string> names = cli::InputFiles({file}, std::nullopt).names();
      if (std::ranges::none_of(names,
                               [&](auto name) { return options_.given.tensors.contains(name); })) {
        throw InputError(concat("--inputs: no tensor in ", file, " has an argument's name (",
                                join(arguments_), "); NAME=FILE gives a tensor another name"));
      }
    }
  }

  const loadable::File& file_;
  Options& options_;
  std::optional<cli::InputFiles> files_;
  Subjects subjects_;
  std::vector<Omission> helpers_;
  std::set<std::string> names_;
  std::set<std::string> arguments_;  ///< of the programs that are wanted
};

}  // namespace

Subjects find_subjects(const loadable::File& file, Options& options) {
  return Finder(file, options).find();
}

}  // namespace cubist::checker
