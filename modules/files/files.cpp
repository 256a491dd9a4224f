module;
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

module cubist.files;

import cubist.base;

namespace cubist::detail {
namespace {

namespace fs = std::filesystem;
using FileStatus = struct stat;

constexpr std::string_view draft_prefix = ".cubist-";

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
  std::string resolved = fs::canonical(path, error);
  if (error) {
    throw InputError(error.message());
  }
  return resolved;
}

std::string draft_beside(const std::string& path) {
  std::random_device random;
  return fs::path(path).replace_filename(concat(draft_prefix, random(), "-", random()));
}

/// The file itself will not do, since a replacement is another file. Links share their target's.
std::string lock_beside(const std::string& path) {
  fs::path file = destination_of(path);
  return file.replace_filename(concat(".", file.filename().string(), ".lock"));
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

FileLock::FileLock(const std::string& path)
    : descriptor_(::open(lock_beside(path).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  transfer([&] { return ::flock(descriptor_.number(), LOCK_EX); });
}

u64 checksum(std::string_view bytes) {
  u64 hash = 0xcbf29ce484222325;
  for (const char byte : bytes) {
    hash = (hash ^ static_cast<u8>(byte)) * 0x100000001b3;
  }
  return hash;
}

std::string read_file(const std::string& path, i64 most_bytes) {
  const InputFile file(path);
  if (file.size() > most_bytes) {
    throw InputError(concat("it has ", file.size(), " bytes, and the limit is ", most_bytes));
  }
  std::string contents(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

void replace_file(const std::string& path, std::string_view contents) {
  Replacement file(path);
  file.append(std::as_bytes(std::span(contents)));
  file.commit();
}

void prepare_folder_of(const std::string& path) {
  const auto abandoned = fs::file_time_type::clock::now() - std::chrono::hours(1);
  try {
    const fs::path folder = fs::absolute(path).parent_path();
    fs::create_directories(folder);
    for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
      std::error_code gone;
      if (file.path().filename().string().starts_with(draft_prefix) &&
          file.last_write_time(gone) < abandoned && !gone) {
        fs::remove(file.path(), gone);
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw InputError(error.code().message());
  }
}

}  // namespace cubist::detail
