module;
#include <filesystem>
#include <functional>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

module cubist.builder;

import cubist.process;
import :cache;
import :modules;
import :package;

namespace cubist::builder {
namespace {

namespace fs = std::filesystem;
using detail::concat;

/// What follows is the start of this file, for diagnostics and the simulator's reports.
std::string line_directive(std::string_view path) {
  std::string text = "#line 1 \"";
  for (const char letter : path) {
    const auto code = static_cast<unsigned char>(letter);
    const bool is_plain = code >= ' ' && code <= '~' && letter != '"' && letter != '\\';
    text += is_plain ? std::string{letter} : concat('\\', code / 64, code / 8 % 8, code % 8);
  }
  return text + "\"\n";
}

CommandLine operator+(CommandLine command, const CommandLine& more) {
  command.insert(command.end(), more.begin(), more.end());
  return command;
}

class Build {
 public:
  explicit Build(const Source& source) : source_(source), package_(cache_.scratch()) {
    compiler_ = package_.compiler(cache_.text(package_.toolchain_overlay(), ".json")) +
                CommandLine{"-O" + source.optimisation, "-iquote", folder()};
    if (source.has_debug_info) {
      compiler_.emplace_back("-g");
    }
    for (const std::string& folder : source.include_folders) {
      compiler_ = compiler_ + CommandLine{"-I", folder};
    }
    for (const std::string& definition : source.definitions) {
      compiler_ = compiler_ + CommandLine{"-D", definition};
    }
  }

  Built make(const std::string& text, Product product) {
    const auto is_packaged = [&](const std::string& name) { return package_.has_module(name); };
    for (const ModuleUnit& unit :
         imported_units(text, CommandLine{folder()} + source_.include_folders, is_packaged)) {
      const std::string interface = compile(unit.path, {"--precompile", "./" / fs::path(unit.path)}, ".pcm");
      compiler_.push_back(concat("-fmodule-file=", unit.name, '=', interface));
      objects_.push_back(compile(unit.path, {"-Qunused-arguments", "-c", interface}, ".o"));
    }

    // Clang reads a copy, so that the file cannot change between its hash and its compile.
    std::string whole = line_directive(source_.path) + text;
    if (product == Product::checker || product == Product::loadable) {
      whole += "\n\n" + line_directive("<the list of kernels>") + package_.kernel_lister();
    }
    objects_.push_back(compile(source_.path, {"-c", cache_.text(whole, ".cpp")}, ".o"));
    return {.path = link(product), .toolchain = package_.toolchain()};
  }

 private:
  [[nodiscard]] std::string folder() const {
    const fs::path parent = fs::path(source_.path).parent_path();
    return parent.empty() ? "." : parent;
  }

  /// Relative paths in a command mean other files in another folder.
  [[nodiscard]] std::string key_of(const CommandLine& command) const {
    std::string key = package_.identity() + fs::current_path().string();
    for (const std::string& word : command) {
      key += '\0' + word;
    }
    return key;
  }

  [[nodiscard]] std::string compile(const std::string& name, const CommandLine& input,
                                    std::string_view extension) const {
    const CommandLine command = compiler_ + input;
    const auto run = [&](const std::string& output, const std::string& depfile) {
      const CommandLine outputs{"-o", output, "-MD", "-MT", "output", "-MF", depfile};
      if (!run_program(cache_.scratch(), command + outputs, detail::Errors::shown).succeeded) {
        throw CompileError(name + " does not compile");
      }
    };
    return cache_.result(key_of(command), extension, run);
  }

  [[nodiscard]] std::string link(Product product) const {
    const CommandLine command = package_.linker(product, objects_);
    const auto run = [&](const std::string& output, const std::string& /*depfile*/) {
      const auto [succeeded, log] = run_program(
          cache_.scratch(), command + CommandLine{"-o", output}, detail::Errors::captured);
      if (log.find("undefined symbol: main\n") != std::string::npos) {
        throw CompileError(concat(source_.path, " has no main function. To run its kernels on ",
                                  "random inputs, use `cubist check`"));
      }
      std::cerr << log;
      if (!succeeded) {
        throw CompileError(source_.path + " does not link");
      }
    };
    return cache_.result(key_of(command), product == Product::loadable ? ".so" : "", run);
  }

  const Source& source_;
  Cache cache_;
  Package package_;
  CommandLine compiler_;
  CommandLine objects_;
};

}  // namespace

Built build(const Source& source, Product product) {
  // First, so that a misspelt name does not wait for the toolchain.
  const std::string text = read_source(source.path);
  return Build(source).make(text, product);
}

}  // namespace cubist::builder
