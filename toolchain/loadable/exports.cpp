// Choosing among the programs that a file exports under one name.
module;
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "guard.hpp"

module cubist.loadable;

import cubist;
import cubist.exports;
import cubist.ir;
import :specialisations;

namespace cubist::loadable {
namespace {

using detail::concat;
using Arguments = std::span<const Argument>;

/// Whether it has a name such as "input0_f32", which an argument gets if its spec has none.
bool is_unnamed(const ir::Argument& argument, std::size_t position) {
  return argument.name.ends_with(concat(position, '_', name_of(argument.type)));
}

std::vector<Parameter> parameters_of(const Program& program, const Function* namesake) {
  std::vector<Parameter> own =
      namesake != nullptr ? namesake->parameters : std::vector<Parameter>{};
  std::erase_if(own, [](const Parameter& parameter) { return !parameter.is_staged(); });
  const std::vector<ir::Argument>& arguments = program.plan.arguments;
  std::vector<Parameter> parameters;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const bool is_renamed = own.size() == arguments.size() && is_unnamed(arguments[i], i);
    parameters.push_back(
        {.name = is_renamed ? own[i].name : arguments[i].name,
         .kind = arguments[i].is_tensor ? Parameter::Kind::tensor : Parameter::Kind::scalar,
         .type = arguments[i].type,
         .rank = arguments[i].rank,
         .access = arguments[i].access});
  }
  return parameters;
}

/// All that a program's checks can depend on.
void add_arguments(Key& key, Arguments arguments) {
  for (const Argument& argument : arguments) {
    key += static_cast<char>(argument.index());
    if (const auto* view = std::get_if<TensorView>(&argument)) {
      const auto starts_here = [&](const Argument& other) {
        const auto* tensor = std::get_if<TensorView>(&other);
        return tensor != nullptr && tensor->data() == view->data();
      };
      key += {static_cast<char>(view->dtype()), static_cast<char>(view->rank()),
              static_cast<char>(std::ranges::find_if(arguments, starts_here) - arguments.begin())};
      add_number(key, std::countr_zero(reinterpret_cast<std::uintptr_t>(view->data()) | 256U));
      for (int axis = 0; axis < view->rank(); ++axis) {
        add_number(key, view->extents()[axis]);
        add_number(key, view->strides()[axis]);
      }
    } else if (const auto* number = std::get_if<i64>(&argument)) {
      add_number(key, *number);
    }
  }
}

class ExportSpecialisations final : public Specialisations {
 public:
  ExportSpecialisations(std::shared_ptr<ExportedPrograms> exports, const Program& first,
                        const Function* namesake)
      : Specialisations(first.name, parameters_of(first, namesake)), exports_(std::move(exports)) {}

  [[nodiscard]] Kernel with(const Choices& /*choices*/) const override {
    throw InputError(concat(name, " is an export, so the specs in cubist_exports settle its ",
                            "shapes, and what is in place with what"));
  }

  std::optional<Executable> find(const Device& device, Arguments given) override {
    thread_local Key key;
    key.clear();
    add_number(key, static_cast<i64>(device.id()));
    if (std::optional<Executable> only = cache_.find(key).executable) {
      return only;
    }
    add_arguments(key, given);
    return cache_.find(key).executable;
  }

  Executable load(const Device& device, Arguments given) override {
    const std::scoped_lock lock(mutex_);
    std::vector<Candidate>& candidates = candidates_on(device);
    Candidate& chosen = first_to_accept(candidates, launch_arguments(parameters, given));
    if (!chosen.loaded) {
      chosen.loaded = device.load(chosen.checker.program(), {.keeps_operations = false});
    }
    Key key;
    add_number(key, static_cast<i64>(device.id()));
    if (candidates.size() > 1) {
      add_arguments(key, given);
    }
    cache_.keep(key, {.executable = chosen.loaded});
    return *chosen.loaded;
  }

 private:
  struct Candidate {
    Executable checker;  ///< on a simulator, so that only what is chosen is compiled
    std::optional<Executable> loaded;
  };

  std::vector<Candidate>& candidates_on(const Device& device) {
    std::vector<Candidate>& candidates = candidates_[device.id()];
    if (!candidates.empty()) {
      return candidates;
    }
    const Device simulator = Device::simulator({}, device.target());
    std::vector<Candidate> found;
    for (Program program : exports_->on(device.target())) {
      if (program.name != name) {
        continue;
      }
      for (std::size_t i = 0; i < std::min(parameters.size(), program.plan.arguments.size()); ++i) {
        program.plan.arguments[i].name = parameters[i].name;
      }
      found.push_back({simulator.load(std::move(program))});
    }
    if (found.empty()) {
      throw InputError(
          concat("the file does not export ", name, " for ", name_of(device.target())));
    }
    return candidates = std::move(found);
  }

  /// If none does, the last one's refusal is thrown, since that is the most general.
  static Candidate& first_to_accept(std::vector<Candidate>& candidates,
                                    std::span<const KernelArgument> arguments) {
    for (std::size_t i = 0;; ++i) {
      try {
        static_cast<void>(candidates[i].checker.workspace_bytes(arguments));
        return candidates[i];
      } catch (const InputError&) {
        if (i + 1 == candidates.size()) {
          throw;
        }
      }
    }
  }

  std::shared_ptr<ExportedPrograms> exports_;
  std::mutex mutex_;
  std::map<u64, std::vector<Candidate>> candidates_;  ///< by the device's id
  Cache cache_;
};

}  // namespace

ExportedPrograms::ExportedPrograms(const File& file,
                                   const std::vector<std::vector<Dimension>>& shapes)
    : exporters_{file.exports, file.shaped_exports} {
  for (const std::vector<Dimension>& shape : shapes) {
    std::vector<std::string> words;
    words.reserve(shape.size());
    for (const Dimension& extent : shape) {
      words.push_back(extent.value ? concat(*extent.value) : "dynamic");
    }
    detail::add_shape(shapes_, detail::join(words, ","));
  }
  std::ranges::stable_sort(shapes_, {}, [](const detail::ExportShape& shape) {
    return std::ranges::count_if(shape.extents, [](const Dimension& each) { return !each.value; });
  });
  if (shapes_.empty() && file.exports != nullptr) {
    shapes_.emplace_back();
  }
}

const std::vector<Program>& ExportedPrograms::on(const Target& target) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [known, programs] : expanded_) {
    if (known == target) {
      return *programs;
    }
  }
  Exports exports{target};
  const auto collect = [&] {
    for (const detail::ExportShape& shape : shapes_) {
      exporters_.collect(exports, shape, "shapes");
    }
  };
  try {
    call_guarded_on_new_thread(collect);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw ExpansionError(concat("cubist_exports threw an exception: ", error.what()));
  } catch (...) {
    throw ExpansionError("cubist_exports threw something that is no std::exception");
  }
  return *expanded_.emplace_back(target, std::make_unique<std::vector<Program>>(exports.programs()))
              .second;
}

Kernel kernel_of(std::shared_ptr<ExportedPrograms> exports, const Program& first,
                 const Function* namesake) {
  return Kernel{std::make_shared<ExportSpecialisations>(std::move(exports), first, namesake)};
}

}  // namespace cubist::loadable
