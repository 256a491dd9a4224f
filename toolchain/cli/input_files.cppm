module;
#include <optional>
#include <string>
#include <vector>

export module cubist.command.input_files;

import cubist.safetensors;

export namespace cubist::cli {

/// The tensors of all the files after `--inputs`, by name.
class InputFiles {
 public:
  /// Each is a path, or "NAME=PATH" for a file of one tensor. A lone .npy file gives the tensor
  /// `only`, if the operation can do with just one.
  InputFiles(const std::vector<std::string>& arguments, const std::optional<std::string>& only);

  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool contains(const std::string& name) const;
  [[nodiscard]] TensorView layout(const std::string& name) const;
  [[nodiscard]] Tensor read(const std::string& name) const;

  /// Throws an `InputError` if `used` leaves out a whole file, or a quantised tensor's scales.
  void check_use(const std::vector<std::string>& used) const;

 private:
  struct File {
    std::string path;
    SafetensorsFile tensors;
    std::optional<std::string> alias;  ///< of its one tensor

    [[nodiscard]] bool offers(const std::string& name) const;
    [[nodiscard]] std::string stored(const std::string& name) const;
  };

  [[nodiscard]] const File& file_of(const std::string& name) const;

  std::vector<File> files_;
};

/// The path in one of those arguments.
std::string input_path(const std::string& argument);

}  // namespace cubist::cli
