module;
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

module cubist.builder;

import cubist.files;
import cubist.process;
import :package;

namespace cubist::builder {
namespace {

namespace fs = std::filesystem;
using detail::concat;

std::string first_line(const std::string& text) {
  return text.substr(0, text.find('\n'));
}

std::string stamp_of(const fs::path& file) {
  struct stat status{};
  stat(file.c_str(), &status);
  return concat(file.string(), ' ', status.st_size, ' ', status.st_ctim.tv_sec, '.',
                status.st_ctim.tv_nsec, '\n');
}

std::vector<fs::path> files_under(const fs::path& folder) {
  std::vector<fs::path> files{fs::recursive_directory_iterator(folder), {}};
  std::ranges::sort(files);
  return files;
}

}  // namespace

fs::path package_prefix() {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path();
}

Package::Package(const detail::Scratch& scratch)
    : prefix_(package_prefix()), libraries_(prefix_ / "lib/cubist") {
  const fs::path record = libraries_ / "interfaces/compiler.json";
  if (!fs::exists(record)) {
    throw CompileError(concat("there are no compiled interfaces in ", libraries_.string(),
                              ". Run the command from its package, which Clang must have built"));
  }
  const nlohmann::json built = nlohmann::json::parse(detail::read_file(record, 1 << 16));
  built_with_ = built.at("toolchain");

  const detail::Finished found =
      run_program(scratch, {prefix_ / "bin/cubist-env"}, detail::Errors::shown);
  if (!found.succeeded) {
    throw CompileError("there is no toolchain to build with");
  }
  toolchain_ = first_line(found.output);

  const std::string clang = toolchain_ + "/bin/clang++";
  const std::string version =
      first_line(run_program(scratch, {clang, "--version"}, detail::Errors::captured).output);
  const std::string wanted = built.at("version");
  if (version != wanted) {
    throw CompileError(concat("this package's interfaces were compiled by ", wanted, ", and ",
                              clang, " is ", version,
                              ". Unset CUBIST_ENV, or set it to that toolchain"));
  }

  identity_ = stamp_of(clang) + stamp_of(prefix_ / "share/cubist/list_kernels.inc");
  for (const fs::path& file : files_under(libraries_)) {
    identity_ += stamp_of(file);
  }
}

bool Package::has_module(const std::string& name) const {
  return fs::exists(libraries_ / "interfaces" / (name + ".pcm"));
}

std::string Package::kernel_lister() const {
  const fs::path path = prefix_ / "share/cubist/list_kernels.inc";
  const auto read = [&] { return detail::read_file(path, 1 << 16); };
  return detail::naming_file("read", path, read);
}

CommandLine Package::compiler(const std::string& toolchain_overlay) const {
  return {toolchain_ + "/bin/clang++",
          "-std=c++20",
          "-ffp-contract=off",
          "-fPIC",
          "-fprebuilt-module-path=" + (libraries_ / "interfaces").string(),
          "-fplugin=" + (libraries_ / "libcubist_clang_plugin.so").string(),
          "-ivfsoverlay",
          prefix_ / "share/cubist/sources.json",
          "-ivfsoverlay",
          toolchain_overlay};
}

CommandLine Package::linker(Product product, const CommandLine& objects) const {
  // The toolchain's own configuration would put its folder in the program's search path.
  CommandLine command{toolchain_ + "/bin/clang++", "--no-default-config", "-fuse-ld=lld",
                      "-pthread", "--sysroot=" + toolchain_ + "/x86_64-conda-linux-gnu/sysroot"};
  command.insert(command.end(), objects.begin(), objects.end());
  if (product != Product::loadable) {
    command.insert(command.end(), {"-Wl,--whole-archive", libraries_ / "libcubist_uncaught.a",
                                   "-Wl,--no-whole-archive"});
  }
  if (product == Product::standalone) {
    for (const fs::path& file : files_under(libraries_)) {
      // The generator has a `main`.
      if (file.extension() == ".a" && file.filename() != "libcubist_generator.a") {
        command.push_back(file);
      }
    }
    command.insert(command.end(), {"-static-libstdc++", "-static-libgcc", "-ldl"});
    return command;
  }
  command.insert(command.end(), {libraries_ / "libcubist.so", "-nostdlib++", "-ldl"});
  if (product == Product::loadable || product == Product::checker) {
    // toolchain/loadable/guard.cpp makes exceptions of these.
    command.emplace_back("-Wl,--wrap=__assert_fail,--wrap=__ubsan_handle_divrem_overflow_abort");
  }
  if (product == Product::loadable) {
    // Python has loaded libcubist.so already, from wherever the package is by then.
    command.insert(command.end(), {"-shared", "-Wl,-Bsymbolic,--no-gnu-unique,--no-undefined"});
    command.insert(command.end(), {"-T", prefix_ / "share/cubist/initialisers.ld"});
    return command;
  }
  if (product == Product::checker) {
    command.insert(command.end(), {"-Wl,--wrap=main", libraries_ / "libcubist_checker.a"});
  }
  command.insert(command.end(), {"-Xlinker", "-rpath", "-Xlinker", libraries_});
  return command;
}

std::string Package::toolchain_overlay() const {
  const nlohmann::json root{
      {"type", "directory-remap"}, {"name", built_with_}, {"external-contents", toolchain_}};
  return nlohmann::json{{"version", 0}, {"roots", nlohmann::json::array({root})}}.dump();
}

}  // namespace cubist::builder
