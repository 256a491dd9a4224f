#pragma once

#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

/// Returns `path`.
inline std::string write_file(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

inline std::string contents_of(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator(file), {}};
}

inline auto count_files(const std::string& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}
