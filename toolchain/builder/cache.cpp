module;
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

module cubist.builder;

import cubist.files;
import cubist.process;
import cubist.runtime;
import :cache;

namespace cubist::builder {
namespace {

namespace fs = std::filesystem;
using detail::concat;

constexpr std::uintmax_t limit_bytes = std::uintmax_t{512} << 20;

/// A file that was used this lately may belong to a build in progress, so it stays.
constexpr std::chrono::minutes grace{10};

std::string prepared_folder() {
  const std::string parent = cache_folder();
  if (parent.empty()) {
    throw CompileError("there is no folder for builds: set CUBIST_CACHE_DIR or HOME");
  }
  const fs::path folder = fs::absolute(parent) / "builds";
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    throw CompileError(concat("cannot create ", folder.string(), ": ", error.message(),
                              "; set CUBIST_CACHE_DIR to a folder that you can write"));
  }
  return folder;
}

std::optional<std::string> contents_of(const std::string& path) {
  try {
    return detail::read_file(path, std::numeric_limits<i64>::max());
  } catch (const InputError&) {
    return std::nullopt;
  }
}

/// Whether the file exists. If so, it counts as just used.
bool touch(const std::string& path) {
  std::error_code error;
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return !error;
}

/// The prerequisites of the first rule, as Clang writes them.
std::vector<std::string> prerequisites_in(std::string_view rule) {
  std::vector<std::string> words{""};
  for (std::size_t i = 0; i < rule.size() && rule[i] != '\n'; ++i) {
    const std::string_view pair = rule.substr(i, 2);
    if (pair == "\\ " || pair == "\\#" || pair == "$$") {
      words.back() += rule[++i];
    } else if (pair == "\\\n") {
      ++i;
    } else if (rule[i] == ' ') {
      words.emplace_back();
    } else {
      words.back() += rule[i];
    }
  }
  words.erase(words.begin());
  // A scan lists them in another order, and no compiled ones, which the key covers.
  std::erase_if(words, [](const std::string& word) {
    return word.empty() || word.ends_with(".pcm") || word.ends_with(".pch");
  });
  std::ranges::sort(words);
  return words;
}

/// Null if a file is gone, or was written after `since`, and so perhaps while it was being read.
std::optional<std::string> checksums_of(const std::vector<std::string>& files,
                                        fs::file_time_type since = fs::file_time_type::max()) {
  std::string text;
  for (const std::string& file : files) {
    const std::optional<std::string> contents = contents_of(file);
    std::error_code error;
    if (!contents || fs::last_write_time(file, error) > since) {
      return std::nullopt;
    }
    text += concat(file, ' ', detail::checksum(*contents), '\n');
  }
  return text;
}

/// What another process has just removed counts as nothing.
std::uintmax_t bytes_in(const fs::path& entry) {
  std::error_code error;
  std::uintmax_t bytes = fs::file_size(entry, error);
  if (error) {
    bytes = 0;
    for (const fs::directory_entry& file : fs::directory_iterator(entry, error)) {
      bytes += bytes_in(file);
    }
  }
  return bytes;
}

}  // namespace

Cache::Cache() : folder_(prepared_folder()), scratch_(folder_) {}

std::string Cache::path_for(std::string_view key, std::string_view extension) const {
  return concat(folder_, '/', detail::checksum(key), extension);
}

std::string Cache::text(std::string_view contents, std::string_view extension) const {
  const std::string path = path_for(contents, extension);
  if (contents_of(path) != contents || !touch(path)) {
    scratch_.write("text", contents);
    fs::rename(scratch_.path("text"), path);
  }
  return path;
}

std::string Cache::result(const std::string& key, const Make& make, const Scan& scan) const {
  // A scan takes a tenth of a compile, so it is left out for a key that has had no result.
  const std::string mark = path_for(key, ".seen");
  const std::string depfile = scratch_.path("depfile");
  scratch_.write("depfile", "output:\n");
  if (touch(mark) && (!scan || scan(depfile))) {
    if (const auto inputs = checksums_of(prerequisites_in(scratch_.read("depfile")))) {
      if (std::string path = path_for(key + *inputs, ""); touch(path)) {
        return path;
      }
    }
  }

  const std::string output = scratch_.path("output");
  fs::remove_all(output);
  fs::create_directory(output);
  const fs::file_time_type start = fs::file_time_type::clock::now();
  make(output, depfile);

  // A result whose inputs are not known gets a name that no later run looks for.
  const std::string inputs = checksums_of(prerequisites_in(scratch_.read("depfile")), start)
                                 .value_or(concat(output, start.time_since_epoch().count()));
  const std::string path = path_for(key + inputs, "");
  // This fails if another process was first, whose result may be in use.
  std::error_code error;
  fs::rename(output, path, error);
  if (!touch(path)) {
    throw CompileError(concat("cannot create ", path, ": ", error.message()));
  }
  fs::rename(depfile, mark);
  trim();
  return path;
}

void Cache::trim() const {
  std::vector<std::pair<fs::file_time_type, fs::path>> entries;
  std::error_code gone;  // another process may be trimming too
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, gone)) {
    entries.emplace_back(entry.last_write_time(gone), entry.path());
  }
  std::ranges::sort(entries, std::greater{});

  const fs::file_time_type now = fs::file_time_type::clock::now();
  std::uintmax_t bytes = 0;
  for (const auto& [used, path] : entries) {
    bytes += bytes_in(path);
    // The scratch folder of a run is this old only if that was killed.
    if (path.filename().string().starts_with("cubist-")
            ? used < now - std::chrono::days{1}
            : bytes > limit_bytes && used < now - grace) {
      // In one step, so that no run finds half of it.
      fs::rename(path, scratch_.path("dropped"), gone);
      fs::remove_all(scratch_.path("dropped"), gone);
    }
  }
}

}  // namespace cubist::builder
