module;
#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

module cubist.command.files;

import cubist.builder;
import cubist.files;
import cubist.process;
import :project;

namespace cubist::cli {
namespace {

namespace fs = std::filesystem;
using builder::Product;
using Words = std::vector<std::string>;

constexpr int bad_input = 2;

const std::vector<OtherCommand> file_commands{
    {"run", "or build and run a C++ file that has a main function"},
    {"check", "Run every kernel of a C++ file on the simulator, with random inputs"},
    {"build", "Build one C++ file into a program that stands alone"},
    {"new", "Start a CMake project with a kernel and a test"}};

/// Operations have plain names, so a word with a dot or a slash is a file.
bool runs_a_file(const Words& words) {
  if (words.size() < 2 || words[0] != "run") {
    return false;
  }
  const std::string& first = words[1];
  const auto starts_with = [&](std::string_view option) { return first.starts_with(option); };
  return std::ranges::any_of(std::array{"-I", "-D", "-O", "-g"}, starts_with) ||
         (!starts_with("-") && first.find_first_of("./") != std::string::npos);
}

void declare(CLI::App& app, builder::Source& source) {
  app.add_option("file", source.path, "C++ that imports Cubist")->required()->type_name("FILE.cpp");
  app.add_option("-I", source.include_folders, "Also look here for headers and .cppm modules")
      ->type_name("FOLDER")
      ->allow_extra_args(false);
  app.add_option("-D", source.definitions, "Define a macro")
      ->type_name("NAME[=VALUE]")
      ->allow_extra_args(false);
  app.add_option("-O", source.optimisation, "Optimise the host code; kernels always are")
      ->check(CLI::IsMember({"0", "1", "2", "3"}))
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
      ->capture_default_str();
  app.add_flag("-g", source.has_debug_info, "Add debugging information");
}

void parse(CLI::App& app, const Words& words) {
  app.parse(Words{words.rbegin(), words.rend()});
}

[[noreturn]] void build_and_become(const builder::Source& source, Product product,
                                   const Words& arguments) {
  const builder::Built built = builder::build(source, product);
  setenv("CUDA_HOME", built.toolchain.c_str(), 0);  // which has NVRTC
  detail::become(built.path, arguments);
}

void run_file(CLI::App& app, const Words& words) {
  builder::Source source;
  declare(app, source);
  app.footer(
      "The program's own arguments follow --. Exit status: its own, or 2 if it does not build.");
  const auto dashes = std::ranges::find(words, "--");
  try {
    parse(app, {words.begin(), dashes});
  } catch (const CLI::ExtrasError& error) {
    throw InputError(detail::concat(error.what(),
                                    ". The options are -I, -D, -O and -g; put the "
                                    "program's own arguments after --"));
  }
  Words arguments{fs::path(source.path).stem()};
  arguments.insert(arguments.end(), dashes + (dashes == words.end() ? 0 : 1), words.end());
  build_and_become(source, Product::program, arguments);
}

/// The parser does not know which of the checker's options take a value, so it must meet the file
/// before them.
Words with_file_first(Words words) {
  const auto is_source = [](const std::string& word) {
    constexpr std::array extensions{".cpp", ".cppm", ".cc", ".cxx", ".c++", ".cu"};
    return !word.starts_with('-') &&
           std::ranges::count(extensions, fs::path(word).extension()) != 0;
  };
  if (const auto file = std::ranges::find_if(words, is_source); file != words.end()) {
    std::rotate(words.begin(), file, file + 1);
  }
  return words;
}

void check_file(CLI::App& app, const Words& words) {
  builder::Source source;
  declare(app, source);
  app.allow_extras();
  try {
    parse(app, with_file_first(words));
  } catch (const CLI::CallForHelp&) {
    const fs::path options = builder::package_prefix() / "share/cubist/check_options.txt";
    std::cout << app.help() << '\n' << detail::read_file(options, 1 << 16);
    return;
  }
  Words arguments{"cubist check", source.path};
  const Words options = app.remaining();
  arguments.insert(arguments.end(), options.begin(), options.end());
  build_and_become(source, Product::checker, arguments);
}

void copy_product(const std::string& product, const std::string& path) {
  const auto read = [](const std::string& file) {
    return detail::read_file(file, std::numeric_limits<i64>::max());
  };
  if (fs::is_regular_file(path) && !detail::InputFile(path).text(0, 4).starts_with("\177ELF") &&
      fs::file_size(path) != 0) {
    throw InputError("it exists and is not a program, so it is kept");
  }
  detail::replace_file(path, read(product));
  fs::permissions(path, fs::status(product).permissions());
}

void build_file(CLI::App& app, const Words& words) {
  builder::Source source;
  std::string output;
  bool is_loadable = false;
  declare(app, source);
  app.add_option("-o,--output", output, "Where to put it; otherwise it stays in the cache")
      ->type_name("FILE");
  app.add_flag("--loadable", is_loadable, "Make a shared object for Python's cubist.load instead");
  app.footer("It prints the path of what it built.");
  parse(app, words);

  const std::string product =
      builder::build(source, is_loadable ? Product::loadable : Product::standalone).path;
  if (!output.empty()) {
    detail::naming_file("write", output, [&] { copy_product(product, output); });
  }
  std::cout << (output.empty() ? product : output) << '\n';
}

void start_project(CLI::App& app, const Words& words) {
  std::string folder;
  app.add_option("folder", folder, "A new or empty folder")->required()->type_name("FOLDER");
  parse(app, words);
  new_project(folder, builder::package_prefix());
}

int guarded(const Words& words, void (*command)(CLI::App&, const Words&)) {
  const auto described = std::ranges::find(file_commands, words[0], &OtherCommand::name);
  CLI::App app(words[0] == "run" ? "Build one file, and run it" : described->summary,
               "cubist " + words[0]);
  try {
    command(app, {words.begin() + 1, words.end()});
    return EXIT_SUCCESS;
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const std::exception& error) {
    std::cerr << "cubist: " << error.what() << '\n';
    return bad_input;
  }
}

}  // namespace

int main_of_cubist(int argc, char** argv, const std::vector<const op::Operation*>& operations) {
  const Words words(argv + 1, argv + argc);
  const std::string name = words.empty() ? "" : words[0];
  if (runs_a_file(words)) {
    return guarded(words, run_file);
  }
  if (name == "check") {
    return guarded(words, check_file);
  }
  if (name == "build") {
    return guarded(words, build_file);
  }
  if (name == "new") {
    return guarded(words, start_project);
  }
  return operation_command(argc, argv, operations, file_commands);
}

}  // namespace cubist::cli
