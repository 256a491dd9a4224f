// Files that are read at offsets, and replaced in one step. Each failure is an `InputError` that
// gives the cause; the caller adds the path.
module;
#include <cstddef>
#include <span>
#include <string>

export module cubist.safetensors.file;

import cubist.base;

namespace cubist::detail::safetensors {

class Descriptor {
 public:
  /// Takes the result of `open`.
  explicit Descriptor(int number);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

export class InputFile {
 public:
  explicit InputFile(const std::string& path);

  [[nodiscard]] i64 size() const { return size_; }
  void read(i64 offset, std::span<std::byte> bytes) const;

 private:
  Descriptor descriptor_;
  i64 size_ = 0;
};

/// A draft beside `path`, which takes its place at `commit`, and is removed otherwise.
export class Replacement {
 public:
  explicit Replacement(const std::string& path);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  void append(std::span<const std::byte> bytes);
  void commit();

 private:
  std::string destination_;
  std::string draft_;
  Descriptor descriptor_;
};

}  // namespace cubist::detail::safetensors
