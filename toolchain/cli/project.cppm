// `cubist new`.
module;
#include <filesystem>
#include <string>

module cubist.command.files:project;

import cubist.base;

namespace cubist::cli {

/// Starts a CMake project from the templates of the package at `prefix`, and prints what to do
/// next. Throws an `InputError` if it cannot.
void new_project(const std::string& folder, const std::filesystem::path& prefix);

}  // namespace cubist::cli
