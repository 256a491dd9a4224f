module;
#include <filesystem>
#include <string>

module cubist.command.files;

import :project;

void cubist::cli::new_project(const std::string& /*folder*/, const std::filesystem::path& /*prefix*/) {}
