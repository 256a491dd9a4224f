// Builds one C++ file against the package's compiled interfaces, with the pinned Clang.
module;
#include <filesystem>
#include <string>
#include <vector>

export module cubist.builder;

import cubist.base;
export import :product;

export namespace cubist::builder {

struct Source {
  std::string path;
  std::vector<std::string> include_folders;  ///< which are searched for modules too
  std::vector<std::string> definitions;      ///< NAME or NAME=VALUE
  std::string optimisation = "0";
  bool has_debug_info = false;
};

struct Built {
  std::string path;  ///< in the cache. Other sources or options give another path
  std::string toolchain;
};

/// The installed package, or the build folder, that holds this program.
std::filesystem::path package_prefix();

/// Creates the toolchain if it is missing. Clang's diagnostics go to stderr, and a file that does
/// not build is a `CompileError`.
Built build(const Source& source, Product product);

}  // namespace cubist::builder
