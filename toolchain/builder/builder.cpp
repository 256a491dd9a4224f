module;
#include <algorithm>
#include <filesystem>
#include <functional>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

module cubist.builder;

import cubist.process;
import :cache;
import :sources;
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
    compiler_ = package_.compiler(cache_.text(package_.toolchain_overlay(), ".json"));
    compiler_.push_back("-O" + source.optimisation);
    if (source.has_debug_info) {
      compiler_.emplace_back("-g");
    }
    for (const std::string& definition : source.definitions) {
      compiler_ = compiler_ + CommandLine{"-D", definition};
    }
    // Relative paths mean other files in another folder.
    inputs_ = {"-iquote", folder(), "-fdebug-compilation-dir=" + fs::current_path().string()};
    for (const std::string& folder : source.include_folders) {
      inputs_ = inputs_ + CommandLine{"-I", folder};
    }
  }

  Built make(const std::string& text, Product product) {
    const bool lists_kernels = product == Product::checker || product == Product::loadable;
    if (lists_kernels) {  // toolchain/loadable/guard.cpp has the handler
      compiler_ =
          compiler_ + CommandLine{"-fsanitize=integer-divide-by-zero", "-fno-sanitize-recover=all"};
    }
    const auto is_packaged = [&](const std::string& name) { return package_.has_module(name); };
    for (const ModuleUnit& unit :
         imported_units(text, CommandLine{folder()} + source_.include_folders, is_packaged)) {
      if (unit.path.empty()) {
        // No error yet, since the import may be in a comment or under #if.
        hint_ = concat(". No .cppm file beside it declares the module '", unit.name,
                       "'; if that is yours, give its folder with -I");
        continue;
      }
      const std::string made = compile(unit.path, "./" / fs::path(unit.path));
      inputs_.push_back(concat("-fmodule-file=", unit.name, '=', made, "/unit.pcm"));
    }
    precompile(leading_standard_includes(text));

    // Clang reads a copy, so that the file cannot change between its hash and its compile.
    const std::string whole =
        line_directive(source_.path) + (lists_kernels ? with_kernel_list(text) : text);
    const bool is_interface = source_.path.ends_with(".cppm");
    compile(source_.path, cache_.text(whole, is_interface ? ".cppm" : ".cpp"));
    return {.path = link(product), .toolchain = package_.toolchain()};
  }

 private:
  [[nodiscard]] std::string folder() const {
    const fs::path parent = fs::path(source_.path).parent_path();
    return parent.empty() ? "." : parent;
  }

  [[nodiscard]] std::string key_of(const CommandLine& command) const {
    std::string key = package_.identity();
    for (const std::string& word : command) {
      key += '\0' + word;
    }
    return key;
  }

  /// A module must have all of its imports straight after its declaration.
  [[nodiscard]] std::string with_kernel_list(const std::string& text) const {
    const std::string head = text.substr(0, end_of_module_declaration(text));
    const std::string import = "\nimport cubist.loadable;\n";
    const std::string list = "\n\n#line 1 \"<the list of kernels>\"\n" + package_.kernel_lister();
    if (head.empty()) {
      return concat(text, '\n', import, list);
    }
    return concat(head, import, "#line ", std::ranges::count(head, '\n') + 1, '\n',
                  text.substr(head.size()), list);
  }

  /// Parsing standard headers would be half of each compile, and they outlast most edits.
  void precompile(const std::string& includes) {
    if (includes.empty()) {
      return;
    }
    const CommandLine command =
        compiler_ +
        CommandLine{
            "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp", "-xc++-header", "-c",
            cache_.text(includes, ".h")};
    const auto run = [&](const std::string& folder, const std::string& /*depfile*/) {
      // If it fails, as for a misspelt name, the file's own compile says why, with the line.
      run_program(cache_.scratch(), command + CommandLine{"-w", "-o", folder + "/std.pch"},
                  detail::Errors::captured);
    };
    if (const std::string header = cache_.result(key_of(command), run) + "/std.pch";
        fs::exists(header)) {
      inputs_ = inputs_ + CommandLine{"-include-pch", header};
    }
  }

  /// Adds an object, and gives its folder, where a module's interface is unit.pcm.
  std::string compile(const std::string& name, const std::string& path) {
    const CommandLine command = compiler_ + inputs_ + CommandLine{"-c", path};
    const auto run = [&](const std::string& folder, const std::string& depfile) {
      CommandLine outputs{"-o", folder + "/unit.o", "-MD", "-MT", "output", "-MF", depfile};
      if (path.ends_with(".cppm")) {
        outputs.push_back("-fmodule-output=" + folder + "/unit.pcm");
      }
      if (!run_program(cache_.scratch(), command + outputs, detail::Errors::shown).succeeded) {
        throw CompileError(name + " does not compile" + hint_);
      }
    };
    const auto scan = [&](const std::string& depfile) {
      const CommandLine outputs{"-M", "-w", "-MT", "output", "-MF", depfile};
      return run_program(cache_.scratch(), command + outputs, detail::Errors::captured).succeeded;
    };
    const std::string made = cache_.result(key_of(command), run, scan);
    objects_.push_back(made + "/unit.o");
    return made;
  }

  [[nodiscard]] std::string link(Product product) const {
    const CommandLine command = package_.linker(product, objects_);
    const std::string name = product == Product::loadable ? "/kernels.so" : "/program";
    const auto run = [&](const std::string& folder, const std::string& /*depfile*/) {
      const auto [succeeded, log] = run_program(
          cache_.scratch(), command + CommandLine{"-o", folder + name}, detail::Errors::captured);
      if (log.find("undefined symbol: main\n") != std::string::npos) {
        throw CompileError(concat(source_.path, " has no main function. To run its kernels on ",
                                  "random inputs, use `cubist check`"));
      }
      std::cerr << log;
      if (!succeeded) {
        throw CompileError(source_.path + " does not link");
      }
    };
    return cache_.result(key_of(command), run) + name;
  }

  const Source& source_;
  Cache cache_;
  Package package_;
  CommandLine compiler_;
  CommandLine inputs_;  ///< options that find the user's headers and modules
  CommandLine objects_;
  std::string hint_;
};

}  // namespace

Built build(const Source& source, Product product) {
  // First, so that a misspelt name does not wait for the toolchain.
  const std::string text = read_source(source.path);
  return Build(source).make(text, product);
}

}  // namespace cubist::builder
