// Running compilers. Each failure is a `CompileError`.
module;
#include <string>
#include <string_view>
#include <vector>

export module cubist.process;

import cubist.base;

export namespace cubist::detail {

/// A folder for one compilation's files, removed with them.
class Scratch {
 public:
  /// In the system's temporary folder.
  Scratch();
  explicit Scratch(const std::string& parent);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] std::string path(std::string_view name) const;
  void write(std::string_view name, std::string_view contents) const;
  [[nodiscard]] std::string read(std::string_view name) const;

 private:
  std::string folder_;
};

using CommandLine = std::vector<std::string>;

enum class Errors : u8 { captured, shown };

struct Finished {
  bool succeeded = false;
  std::string output;
};

/// Runs a program, with no shell between. Throws if it cannot start, or is killed.
Finished run_program(const Scratch& scratch, CommandLine command, Errors errors);

/// Replaces this process by the program.
[[noreturn]] void become(const std::string& program, CommandLine arguments);

}  // namespace cubist::detail
