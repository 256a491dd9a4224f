// Files that are read at offsets, and replaced in one step. Each failure is an `InputError` that
// gives the cause; the caller adds the path.
module;
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

export module cubist.files;

import cubist.base;

namespace cubist::detail {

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

  /// Those of the `count` bytes from `offset` that the file has.
  [[nodiscard]] std::string text(i64 offset, i64 count) const;

 private:
  Descriptor descriptor_;
  i64 size_ = 0;
};

/// Gives what `action` does. An `InputError` from it gains "cannot VERB PATH: ".
export template <class Action>
auto naming_file(std::string_view verb, const std::string& path, const Action& action) {
  try {
    return action();
  } catch (const InputError& error) {
    throw InputError(concat("cannot ", verb, " ", path, ": ", error.what()));
  }
}

/// The file that a write to `path` makes or replaces, past any links. Throws if it cannot be
/// written.
export std::string destination_of(const std::string& path);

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

/// Waits until no other thread or process holds one for `path`, which need not exist. It ends with
/// its process, and leaves an empty hidden file beside `path`.
export class FileLock {
 public:
  explicit FileLock(const std::string& path);

 private:
  Descriptor descriptor_;
};

/// FNV-1a, which is the same in every process and release.
export u64 checksum(std::string_view bytes);

export std::string read_file(const std::string& path, i64 most_bytes);

/// Readers see the old file or the whole new one.
export void replace_file(const std::string& path, std::string_view contents);

/// Makes the folder of `path`, and removes the drafts that killed writers left there long ago.
export void prepare_folder_of(const std::string& path);

/// Without a byte order mark, and converted if that is UTF-16's.
export std::string as_utf8(std::string_view bytes);

/// "line 3, column 7", for the byte at `offset`.
export std::string place_in(std::string_view text, std::size_t offset);

/// The place and the cause, if `text` is not one whole JSON value.
export std::optional<std::string> json_fault(std::string_view text);

}  // namespace cubist::detail
