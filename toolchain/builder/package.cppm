// The package and its toolchain, and the commands that use them.
module;
#include <filesystem>
#include <string>

module cubist.builder:package;

import cubist.process;
import :product;

namespace cubist::builder {

using detail::CommandLine;

class Package {
 public:
  /// Creates the toolchain if it is missing, and refuses one that did not build the package.
  explicit Package(const detail::Scratch& scratch);

  [[nodiscard]] const std::string& toolchain() const { return toolchain_; }

  /// Changes with any file of the package that a build reads, and with the toolchain.
  [[nodiscard]] const std::string& identity() const { return identity_; }

  [[nodiscard]] bool has_module(const std::string& name) const;

  /// Text to compile after a file, which lists its kernels.
  [[nodiscard]] std::string kernel_lister() const;

  /// Each lacks only its inputs and its output.
  [[nodiscard]] CommandLine compiler(const std::string& toolchain_overlay) const;
  [[nodiscard]] CommandLine linker(Product product, const CommandLine& objects) const;

  /// A file system overlay for Clang. The compiled interfaces name headers by their paths in the
  /// toolchain that built them, and it leads those to this one's.
  [[nodiscard]] std::string toolchain_overlay() const;

 private:
  std::filesystem::path prefix_;
  std::filesystem::path libraries_;
  std::string toolchain_;
  std::string built_with_;  ///< that toolchain's folder
  std::string identity_;
};

}  // namespace cubist::builder
