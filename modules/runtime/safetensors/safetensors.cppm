// Tensors in safetensors and .npy files, as PyTorch and NumPy write them. Every failure is an
// `InputError` that names the file.
module;
#include <map>
#include <memory>
#include <string>
#include <vector>

export module cubist.safetensors;

export import cubist.runtime;

export namespace cubist {

/// An open checkpoint. Only the tensors that are asked for are read, so the others may be of any
/// size or type. Copies share it, and any number of threads may use it.
class SafetensorsFile {
 public:
  /// Takes a safetensors file; a .npy file, whose tensor has the file's name without its extension;
  /// an index of shards; or a folder of these. Reads each header, and checks it against the size of
  /// its file.
  explicit SafetensorsFile(const std::string& path);

  // Declared, since GCC 15 leaves the implicit ones undefined in importers.
  SafetensorsFile(const SafetensorsFile& other);
  SafetensorsFile(SafetensorsFile&& other) noexcept;
  SafetensorsFile& operator=(const SafetensorsFile& other);
  SafetensorsFile& operator=(SafetensorsFile&& other) noexcept;
  ~SafetensorsFile();

  /// In alphabetical order.
  [[nodiscard]] std::vector<std::string> names() const;

  [[nodiscard]] bool contains(const std::string& name) const;

  /// Of all shards together.
  [[nodiscard]] const std::map<std::string, std::string>& metadata() const;

  /// A tensor's type and extents, as a view with no data.
  [[nodiscard]] TensorView layout(const std::string& name) const;

  /// A dense copy in host memory, of what is stored: a quantised tensor's scales are other tensors.
  [[nodiscard]] Tensor read(const std::string& name) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// Writes views of host memory, of any strides. The file appears whole or not at all, and one that
/// was there is untouched until then.
void write_safetensors(const std::string& path, const std::map<std::string, TensorView>& tensors,
                       const std::map<std::string, std::string>& metadata = {});

}  // namespace cubist
