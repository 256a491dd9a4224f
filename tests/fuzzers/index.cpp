// Any bytes, as an index of shards, are refused with an `InputError`, or else name only files
// within the index's folder.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

import cubist.base;
import cubist.safetensors.formats;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::map<std::string, std::string> shards;
  try {
    shards = cubist::detail::safetensors::parse_index({reinterpret_cast<const char*>(data), size});
  } catch (const cubist::InputError&) {
    return 0;
  }
  for (const auto& [tensor, file] : shards) {
    const std::string path = (std::filesystem::path("/folder") / file).lexically_normal();
    if (!path.starts_with("/folder/")) {
      std::abort();
    }
  }
  return 0;
}
