module;
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

module cubist.command:source;

import cubist.operation.core;
import :option;

namespace cubist::cli {

/// What a command line says of one operation's call. Its options refer to it, so it stays in place.
class Source {
 public:
  /// A setting or a size whose option is `taken` gets "--op-" before its name.
  Source(const op::Operation& operation, std::set<std::string> taken);
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;

  [[nodiscard]] const op::Operation& operation() const { return *operation_; }
  [[nodiscard]] const std::string& name() const { return operation_->name; }

  Options options();

  /// Those that describe generated inputs, and so exclude a file.
  Options generation_options();

  [[nodiscard]] std::vector<std::string> optional_outputs() const;

  /// For help: the names of the inputs and of the outputs.
  [[nodiscard]] std::string describe_operands() const;

  /// Throws an `InputError` that names the options which the call cannot do without.
  void check_complete() const;

  [[nodiscard]] const std::string& option_of(const op::SettingInfo& info) const;

  std::vector<std::string> files;  ///< as `InputFiles` takes them
  std::optional<DType> dtype;      ///< of generated inputs
  std::optional<DType> out_dtype;
  std::vector<std::string> wanted;  ///< optional outputs
  op::SettingValues settings;
  op::SettingValues sizes;

  /// An option and its value, if that became a whole number only by being rounded to f32.
  std::optional<std::string> rounded;

 private:
  void add_options(Options& options, const op::SettingInfo& info, op::SettingValues& values);
  [[nodiscard]] std::string needed(std::span<const op::SettingInfo> infos,
                                   const op::SettingValues& values) const;

  const op::Operation* operation_;
  std::map<const op::SettingInfo*, std::string> options_;
};

}  // namespace cubist::cli
