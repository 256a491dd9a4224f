module;
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <random>
#include <span>
#include <string>
#include <system_error>

module cubist.safetensors.file;

import cubist.base;

namespace cubist::detail::safetensors {
namespace {

using FileStatus = struct stat;

template <class Result>
Result checked(Result result) {
  if (result < 0) {
    throw InputError(std::generic_category().message(errno));
  }
  return result;
}

/// Repeats a system call that a signal interrupted.
std::size_t transfer(auto call) {
  ssize_t count = call();
  while (count < 0 && errno == EINTR) {
    count = call();
  }
  return checked(count);
}

void require_regular(const FileStatus& status) {
  if (!S_ISREG(status.st_mode)) {
    throw InputError(S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a regular file");
  }
}

/// A rename would replace a link, a device or a read-only file, none of which a write does.
std::string destination_of(const std::string& path) {
  FileStatus status{};
  if (::stat(path.c_str(), &status) != 0) {
    return path;
  }
  require_regular(status);
  checked(::access(path.c_str(), W_OK));
  std::error_code error;
  std::string resolved = std::filesystem::canonical(path, error);
  if (error) {
    throw InputError(error.message());
  }
  return resolved;
}

std::string draft_beside(const std::string& path) {
  std::random_device random;
  return std::filesystem::path(path).replace_filename(concat(".cubist-", random(), "-", random()));
}

}  // namespace

Descriptor::Descriptor(int number) : number_(checked(number)) {}

Descriptor::~Descriptor() {
  ::close(number_);
}

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(const std::string& path)
    : descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  FileStatus status{};
  checked(::fstat(descriptor_.number(), &status));
  require_regular(status);
  size_ = status.st_size;
}

void InputFile::read(i64 offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const std::size_t count =
        transfer([&] { return ::pread(descriptor_.number(), bytes.data(), bytes.size(), offset); });
    if (count == 0) {
      throw InputError("it was truncated after it was opened");
    }
    bytes = bytes.subspan(count);
    offset += static_cast<i64>(count);
  }
}

Replacement::Replacement(const std::string& path)
    : destination_(destination_of(path)),
      draft_(draft_beside(destination_)),
      descriptor_(::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  // A private file stays private. File systems without modes refuse this, harmlessly.
  if (FileStatus old{}; ::stat(destination_.c_str(), &old) == 0) {
    ::fchmod(descriptor_.number(), old.st_mode & 0777);
  }
}

Replacement::~Replacement() {
  if (!draft_.empty()) {
    ::unlink(draft_.c_str());
  }
}

void Replacement::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    bytes = bytes.subspan(
        transfer([&] { return ::write(descriptor_.number(), bytes.data(), bytes.size()); }));
  }
}

void Replacement::commit() {
  checked(::fsync(descriptor_.number()));
  checked(std::rename(draft_.c_str(), destination_.c_str()));
  draft_.clear();
}

}  // namespace cubist::detail::safetensors
