// What a `Kernel` is made of: a function or an export, and a cache of its loaded programs.
module;
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

module cubist.loadable:specialisations;

import cubist;
import cubist.exports;
import :file;
import :kernel;

namespace cubist::loadable {

/// The bytes of all that a program assumes about a call.
using Key = std::string;

inline void add_number(Key& key, i64 number) {
  key.append(reinterpret_cast<const char*>(&number), sizeof number);
}

/// For each parameter, a bit for each static extent and then one for each static stride.
using Pins = std::vector<u16>;

/// Keeps the entries that were used last.
class Cache {
 public:
  /// A program; or else the extents and strides whose values a longer key must add.
  struct Entry {
    std::optional<Executable> executable;
    std::shared_ptr<const Pins> pins;
    u64 last_use = 0;
  };

  /// An entry with neither, if there is none.
  Entry find(const Key& key);

  void keep(const Key& key, Entry entry);

 private:
  std::mutex mutex_;
  std::unordered_map<Key, Entry> entries_;
  u64 uses_ = 0;
};

class Specialisations {
 public:
  Specialisations(std::string own_name, std::vector<Parameter> own_parameters)
      : name(std::move(own_name)), parameters(std::move(own_parameters)) {}
  Specialisations(const Specialisations&) = delete;
  Specialisations& operator=(const Specialisations&) = delete;
  virtual ~Specialisations() = default;

  [[nodiscard]] virtual Kernel with(const Choices& choices) const = 0;
  virtual std::optional<Executable> find(const Device& device, std::span<const Argument> given) = 0;
  virtual Executable load(const Device& device, std::span<const Argument> given) = 0;

  const std::string name;
  const std::vector<Parameter> parameters;
};

/// Throws an `InputError`, which starts with `name`, unless each parameter accepts its argument.
void check_arguments(const std::string& name, std::span<const Parameter> parameters,
                     std::span<const Argument> arguments);

Kernel kernel_of(const Function& function, const Choices& choices);

/// What a file's `cubist_exports` adds, for each target that was asked for.
class ExportedPrograms {
 public:
  ExportedPrograms(const File& file, const std::vector<std::vector<Dimension>>& shapes);

  /// In the order in which a call tries those of one name.
  const std::vector<Program>& on(const Target& target);

 private:
  detail::Exporters exporters_;
  std::vector<detail::ExportShape> shapes_;
  std::mutex mutex_;
  std::vector<std::pair<Target, std::unique_ptr<const std::vector<Program>>>> expanded_;
};

/// `first` is the first program of its name. `namesake`, unless it is null, is the function of that
/// name, which names the arguments that the export did not.
Kernel kernel_of(std::shared_ptr<ExportedPrograms> exports, const Program& first,
                 const Function* namesake);

}  // namespace cubist::loadable
