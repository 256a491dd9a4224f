module;
#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <sstream>
#include <string>
#include <system_error>

module cubist.command.files;

import :project;

namespace cubist::cli {
namespace {

namespace fs = std::filesystem;
using detail::concat;

/// As a POSIX shell reads it.
std::string shell_word(const std::string& text) {
  constexpr const char* plain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./";
  if (text.find_first_not_of(plain) == std::string::npos) {
    return text;
  }
  std::string word = "'";
  for (const char letter : text) {
    word += letter == '\'' ? "'\\''" : std::string{letter};
  }
  return word + '\'';
}

/// Its bare name if PATH leads to this package, which pip puts further down the same prefix.
std::string command_named(const std::string& name, const fs::path& prefix) {
  const char* const path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::error_code is_missing;
    const fs::path found = fs::canonical(fs::path(folder) / name, is_missing);
    if (is_missing) {
      continue;
    }
    const fs::path root = found.parent_path().parent_path();
    if (folder.starts_with('/') && std::ranges::mismatch(root, prefix).in1 == root.end()) {
      return name;
    }
    break;
  }
  return shell_word(prefix / "bin" / name);
}

void copy_template(const fs::path& from, const fs::path& to) {
  const fs::directory_iterator files(from);
  if (fs::exists(to) && !fs::is_directory(to)) {
    throw InputError(concat(to.string(), " is a file; name a new or empty folder"));
  }
  if (!fs::create_directories(to) && !fs::is_empty(to)) {
    throw InputError(concat(to.string(), " is not empty; name a new or empty folder"));
  }
  for (const fs::path& file : files) {
    // Under its own name, it would apply to Cubist's repository and wheel.
    const fs::path copy = to / (file.filename() == "gitignore" ? ".gitignore" : file.filename());
    fs::copy_file(file, copy);
    fs::permissions(copy, fs::perms::owner_write, fs::perm_options::add);
  }
}

}  // namespace

void new_project(const std::string& folder, const fs::path& prefix) {
  if (folder.empty()) {
    throw InputError("expected a folder's name, not ''");
  }
  try {
    copy_template(prefix / "share/cubist/template", folder);
  } catch (const fs::filesystem_error& error) {
    throw InputError(concat("cannot start a project in ", folder, ": ", error.path1().string(),
                            ": ", error.code().message()));
  }

  if (!fs::exists(prefix / "lib/cmake/cubist")) {
    std::cerr << "cubist: " << prefix.string()
              << " is a build folder, in which CMake finds no package. "
              << "Install Cubist, and use its cubist-env below: see docs/how-to/install.md\n";
  }
  const std::string cubist = command_named("cubist", prefix);
  const std::string in_toolchain = command_named("cubist-env", prefix);
  std::cout << "Started a project in " << folder << ". To build and test it:\n\n";
  if (!fs::equivalent(folder, ".")) {
    std::cout << "  cd " << shell_word(folder.starts_with('-') ? "./" + folder : folder) << '\n';
  }
  std::cout << "  " << in_toolchain << " cmake --preset default\n"
            << "  " << in_toolchain << " cmake --build --preset default\n"
            << "  " << in_toolchain << " ctest --preset default\n\n"
            << "Or with no build folder:\n\n"
            << "  " << cubist << " run test.cpp\n"
            << "  " << cubist << " check kernels.cppm\n";
}

}  // namespace cubist::cli
