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

/// ASCII text, as Windows PowerShell saves it.
inline std::string as_utf16(const std::string& text) {
  std::string bytes = "\xFF\xFE";
  for (const char letter : text) {
    bytes += {letter, '\0'};
  }
  return bytes;
}

inline auto count_files(const std::string& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}
