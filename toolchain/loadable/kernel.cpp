module;
#include <algorithm>
#include <concepts>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

module cubist.loadable;

import cubist;
import :specialisations;

namespace cubist::loadable {
namespace {

using detail::concat;

constexpr std::size_t most_entries = 1024;

void check_count(const std::string& name, std::size_t parameters, std::size_t arguments) {
  if (arguments != parameters) {
    throw InputError(concat(name, " has ", parameters, " parameters, but got ", arguments));
  }
}

/// The functions that a name may mean: those with exactly that full name, or else those whose full
/// name ends so. Any that can be called hide those that cannot.
std::vector<const Function*> functions_named(const File& file, std::string_view name) {
  const auto rank = [&](const Function& function) {
    const std::string full = concat("::", function.scope, function.name);
    if (!full.ends_with(concat("::", name))) {
      return 0;
    }
    return (function.refusal.empty() ? 3 : 1) + (full.size() == name.size() + 2 ? 1 : 0);
  };
  std::vector<const Function*> found;
  int best = 1;
  for (const Function& function : file.functions) {
    if (rank(function) > best) {
      best = rank(function);
      found.clear();
    }
    if (rank(function) == best) {
      found.push_back(&function);
    }
  }
  return found;
}

const Function* only_function(const File& file, std::string_view name) {
  const std::vector<const Function*> found = functions_named(file, name);
  return found.size() == 1 && found.front()->refusal.empty() ? found.front() : nullptr;
}

std::string explain_ambiguity(std::string_view name, const std::vector<const Function*>& found) {
  std::vector<std::string> places;
  places.reserve(found.size());
  for (const Function* function : found) {
    places.push_back(concat(function->scope, function->name, " at ", function->place));
  }
  const bool are_overloads = found.front()->scope == found.back()->scope;
  return concat(name, " names ", found.size(), " functions (", detail::join(places), "); ",
                are_overloads ? "give each overload a name of its own"
                              : concat("ask for one with its namespace, as in kernels[\"",
                                       found.front()->scope, found.front()->name, "\"]"));
}

}  // namespace

Cache::Entry Cache::find(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    return {};
  }
  found->second.last_use = ++uses_;
  return found->second;
}

void Cache::keep(const Key& key, Entry entry) {
  decltype(entries_)::node_type dropped;  // unloading may wait for the GPU, so it follows the lock
  const std::scoped_lock lock(mutex_);
  entry.last_use = ++uses_;
  std::swap(entries_[key], entry);
  if (entries_.size() > most_entries) {
    dropped = entries_.extract(
        std::ranges::min_element(entries_, {}, [](const auto& at) { return at.second.last_use; }));
  }
}

void check_arguments(const std::string& name, std::span<const Parameter> parameters,
                     std::span<const Argument> arguments) {
  check_count(name, parameters.size(), arguments.size());
  try {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      static_cast<void>(parameters[i].accept(arguments[i]));
    }
  } catch (const InputError& error) {
    throw InputError(concat(name, ": ", error.what()));
  }
}

std::vector<KernelArgument> launch_arguments(std::span<const Parameter> parameters,
                                             std::span<const Argument> arguments) {
  check_count("the kernel", parameters.size(), arguments.size());
  std::vector<KernelArgument> passed;
  passed.reserve(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const auto pass = [&]<class T>(const T& value) {
      if constexpr (Launchable<T>) {
        passed.emplace_back(value);
      } else {
        static_cast<void>(parameters[i].accept(value));
      }
    };
    if (parameters[i].is_staged()) {
      std::visit(pass, arguments[i]);
    }
  }
  return passed;
}

const std::string& Kernel::name() const {
  return state_->name;
}

std::span<const Parameter> Kernel::parameters() const {
  return state_->parameters;
}

Kernel Kernel::with(const Choices& choices) const {
  return state_->with(choices);
}

std::optional<Executable> Kernel::find(const Device& device,
                                       std::span<const Argument> arguments) const {
  check_count(name(), parameters().size(), arguments.size());
  return state_->find(device, arguments);
}

Executable Kernel::load(const Device& device, std::span<const Argument> arguments) const {
  check_count(name(), parameters().size(), arguments.size());
  return state_->load(device, arguments);
}

Kernels::Kernels(File file, const std::vector<std::vector<Dimension>>& shapes)
    : file_(std::make_shared<const File>(std::move(file))),
      exports_(std::make_shared<ExportedPrograms>(*file_, shapes)) {
  exports_->on(sm_90a);
}

std::vector<std::string> Kernels::names() const {
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    if (std::ranges::count(names, name) == 0) {
      names.push_back(name);
    }
  };
  for (const Program& program : exports_->on(sm_90a)) {
    add(program.name);
  }
  for (const Function& function : file_->functions) {
    if (only_function(*file_, function.name) == &function) {
      add(function.name);
    } else if (only_function(*file_, function.scope + function.name) == &function) {
      add(function.scope + function.name);
    }
  }
  return names;
}

Kernel Kernels::find(std::string_view name) const {
  const Function* function = only_function(*file_, name);
  const std::vector<Program>& programs = exports_->on(sm_90a);
  if (const auto first = std::ranges::find(programs, name, &Program::name);
      first != programs.end()) {
    return kernel_of(exports_, *first, function);
  }
  if (function != nullptr) {
    return kernel_of(*function, {});
  }
  const std::vector<const Function*> found = functions_named(*file_, name);
  if (found.empty()) {
    const bool lacks_shapes = file_->shaped_exports != nullptr && programs.empty();
    throw InputError(concat(
        "the file has no kernel named ", name,
        names().empty() ? "; a kernel is a function whose first parameter is Scope&, or an export"
                        : "; it has " + detail::join(names()),
        lacks_shapes ? ". Its cubist_exports takes a shape, so load it with shapes=[...]" : ""));
  }
  if (!found.front()->refusal.empty()) {
    throw InputError(concat(found.front()->place, ": ", name,
                            " cannot be called as a kernel: ", found.front()->refusal));
  }
  throw InputError(explain_ambiguity(name, found));
}

}  // namespace cubist::loadable
