// An entry is one file: a line with the format's version, a checksum of the rest, and then the
// key, cubin, PTX and log, each after its length. The file's name is only a hash of the key, so a
// read compares the key itself.
module;
#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

module cubist.runtime;

import cubist.files;
import :backend;
import :compiler;
import :library;

namespace cubist {

std::string cache_folder() {
  if (std::string chosen = detail::environment("CUBIST_CACHE_DIR"); !chosen.empty()) {
    return chosen;
  }
  // The XDG specification says to ignore a relative path.
  if (const std::string xdg = detail::environment("XDG_CACHE_HOME"); xdg.starts_with('/')) {
    return xdg + "/cubist";
  }
  const std::string home = detail::environment("HOME");
  return home.empty() ? "" : home + "/.cache/cubist";
}

}  // namespace cubist

namespace cubist::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view header = "cubist cubin cache 1\n";
constexpr std::string_view extension = ".cubin-1";  // so that versions can share a folder
constexpr u64 default_limit_bytes = u64{1} << 30;
constexpr i64 largest_entry_bytes = i64{1} << 30;

/// Empty if there is no folder for the cache.
fs::path entry_path(const std::string& key) {
  const fs::path folder = cache_folder();
  return folder.empty() ? folder : folder / "cubins" / concat(checksum(key), extension);
}

u64 limit_bytes() {
  const std::string text = environment("CUBIST_CACHE_BYTES");
  u64 limit = default_limit_bytes;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), limit);
  if (!text.empty() && (error != std::errc() || end != text.data() + text.size())) {
    warn_once(concat("CUBIST_CACHE_BYTES must be a whole number, but is '", text, "'; using ",
                     default_limit_bytes));
    return default_limit_bytes;
  }
  return limit;
}

void put_number(std::string& bytes, u64 number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

std::optional<u64> take_number(std::string_view& bytes) {
  u64 number = 0;
  if (bytes.size() < sizeof(number)) {
    return std::nullopt;
  }
  std::memcpy(&number, bytes.data(), sizeof(number));
  bytes.remove_prefix(sizeof(number));
  return number;
}

struct Entry {
  std::string key;
  CompilerOutput output;
};

std::string pack(const std::string& key, const CompilerOutput& output) {
  std::string body;
  for (const std::string* field : {&key, &output.cubin, &output.ptx, &output.log}) {
    put_number(body, field->size());
    body += *field;
  }
  std::string bytes(header);
  put_number(bytes, checksum(body));
  return bytes + body;
}

std::optional<Entry> unpack(std::string_view bytes) {
  if (!bytes.starts_with(header)) {
    return std::nullopt;
  }
  bytes.remove_prefix(header.size());
  if (const std::optional<u64> stored = take_number(bytes); stored != checksum(bytes)) {
    return std::nullopt;
  }
  Entry entry;
  CompilerOutput& output = entry.output;
  for (std::string* field : {&entry.key, &output.cubin, &output.ptx, &output.log}) {
    const std::optional<u64> size = take_number(bytes);
    if (!size || *size > bytes.size()) {
      return std::nullopt;
    }
    *field = bytes.substr(0, *size);
    bytes.remove_prefix(*size);
  }
  return entry;
}

/// Keeps the most recently used entries that fit. Other processes may be doing the same.
void evict(const fs::path& folder) {
  struct File {
    fs::file_time_type used;
    u64 bytes = 0;
    fs::path path;
  };
  std::vector<File> files;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    std::error_code gone;
    const u64 bytes = file.file_size(gone);
    if (!gone && file.path().filename().string().find(".cubin-") != std::string::npos) {
      files.push_back({file.last_write_time(gone), bytes, file.path()});
    }
  }
  std::ranges::sort(files, std::ranges::greater{}, &File::used);
  const u64 limit = limit_bytes();
  u64 total = 0;
  for (const File& file : files) {
    total += file.bytes;
    if (total > limit) {
      std::error_code gone;
      fs::remove(file.path, gone);
    }
  }
}

}  // namespace

std::optional<CompilerOutput> read_cached(const std::string& key) {
  const fs::path path = entry_path(key);
  std::error_code error;
  if (!fs::is_regular_file(path, error)) {
    return std::nullopt;
  }
  std::string bytes;
  try {
    bytes = read_file(path, largest_entry_bytes);
  } catch (const InputError&) {
    return std::nullopt;  // just evicted, or another user's
  }

  std::optional<Entry> entry = unpack(bytes);
  if (!entry) {
    warn_once(concat("the cached kernel ", path.string(), " is damaged; compiling it again"));
    return std::nullopt;
  }
  if (entry->key != key) {
    return std::nullopt;
  }
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);  // it may be read-only
  return std::move(entry->output);
}

void write_cached(const std::string& key, const CompilerOutput& output) {
  constexpr std::string_view remedy =
      "; each run will compile again. Set CUBIST_CACHE_DIR to a writable folder";
  const fs::path path = entry_path(key);
  if (path.empty()) {
    warn_once(concat("cannot cache kernels, since HOME is not set", remedy));
    return;
  }
  const auto warn = [&](const std::string& cause) {
    warn_once(
        concat("cannot cache kernels in ", path.parent_path().string(), " (", cause, ")", remedy));
  };
  try {
    prepare_folder_of(path);
    replace_file(path, pack(key, output));
    evict(path.parent_path());
  } catch (const InputError& error) {
    warn(error.what());
  } catch (const std::system_error& error) {
    warn(error.code().message());
  }
}

}  // namespace cubist::detail
