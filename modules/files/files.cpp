module;
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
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
#include <tuple>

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

/// The end of a chain of links, which need not exist.
fs::path past_links(fs::path path) {
  constexpr int most_links = 40;
  for (int links = 0; links <= most_links; ++links) {
    std::error_code is_no_link;
    const fs::path target = fs::read_symlink(path, is_no_link);
    if (is_no_link) {
      return path;
    }
    path = path.parent_path() / target;
  }
  throw InputError(std::generic_category().message(ELOOP));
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

/// Whoever may replace the file must get its lock, whatever the umask of the user who made that.
int open_lock(const std::string& path) {
  constexpr int flags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
  const int made = ::open(path.c_str(), flags | O_RDWR | O_CREAT | O_EXCL, 0666);
  if (made >= 0) {
    ::fchmod(made, 0666);
  }
  if (made >= 0 || errno != EEXIST) {
    return made;
  }
  // Only NFS needs a lock's file to be open for writing.
  const int opened = ::open(path.c_str(), flags | O_RDWR);
  return opened >= 0 ? opened : ::open(path.c_str(), flags | O_RDONLY);
}

}  // namespace

// A rename would replace a link, a device or a read-only file, none of which a write does.
std::string destination_of(const std::string& path) {
  FileStatus file{};
  const bool exists = ::stat(path.c_str(), &file) == 0;
  if (exists) {
    require_regular(file);
    checked(::access(path.c_str(), W_OK));
  } else if (errno != ENOENT) {
    checked(-1);
  }
  const fs::path destination = past_links(path);
  const std::string folder = destination.has_parent_path() ? destination.parent_path() : ".";
  FileStatus status{};
  if (::stat(folder.c_str(), &status) != 0 || ::access(folder.c_str(), W_OK) != 0) {
    const int cause = errno;
    throw InputError(concat(std::generic_category().message(cause),
                            cause == ENOENT ? ": there is no folder " : " in the folder ", folder));
  }
  const uid_t user = ::geteuid();
  if (exists && (status.st_mode & S_ISVTX) != 0 && user != 0 && user != file.st_uid &&
      user != status.st_uid) {
    throw InputError(concat("only its owner may replace a file in ", folder,
                            "; share it in a folder without the sticky bit"));
  }
  return destination;
}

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

std::string InputFile::text(i64 offset, i64 count) const {
  std::string bytes(std::clamp<i64>(size_ - offset, 0, count), '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

Replacement::Replacement(const std::string& path)
    : destination_(destination_of(path)),
      draft_(draft_beside(destination_)),
      descriptor_(::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  // A private file stays private, and a group's stays the group's. What a user may not set, or a
  // file system lacks, is refused harmlessly.
  if (FileStatus old{}; ::stat(destination_.c_str(), &old) == 0) {
    if (::fchown(descriptor_.number(), old.st_uid, old.st_gid) != 0) {
      std::ignore = ::fchown(descriptor_.number(), static_cast<uid_t>(-1), old.st_gid);
    }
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

FileLock::FileLock(const std::string& path) : descriptor_(open_lock(lock_beside(path))) {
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
  return file.text(0, file.size());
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
