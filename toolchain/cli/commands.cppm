// What can be done with an operation. command.cpp offers every command for every operation.
module;
#include <memory>
#include <string>
#include <vector>

module cubist.command:commands;

import cubist.base;
import :option;
import :source;

namespace cubist::cli {

enum class ExitStatus : u8 { done = 0, wrong = 1, bad_input = 2 };

class Command {
 public:
  virtual ~Command() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string summary() const = 0;
  virtual Options options() = 0;

  [[nodiscard]] virtual ExitStatus execute(const Source& source) const = 0;
};

std::unique_ptr<Command> run_command();
std::unique_ptr<Command> emit_command();
std::unique_ptr<Command> inspect_command();
std::unique_ptr<Command> tune_command();

/// `cubist size-class`, which takes no operation but one of these.
inline constexpr const char* size_class_forms = "matmul M N K, attention HQ KLEN D or elements N";
ExitStatus print_size_class(const std::vector<std::string>& words);

}  // namespace cubist::cli
