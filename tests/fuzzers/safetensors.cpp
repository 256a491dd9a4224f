// Any bytes, as a safetensors or a .npy file, are read or refused with an `InputError`.
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

import cubist.safetensors;

namespace {

using namespace cubist;

std::string file_of(const std::uint8_t* data, std::size_t size) {
  static const int file = memfd_create("input", 0);
  if (ftruncate(file, 0) != 0 || std::cmp_not_equal(pwrite(file, data, size, 0), size)) {
    std::abort();
  }
  return "/proc/self/fd/" + std::to_string(file);
}

/// A tensor of a type or a rank that Cubist lacks is refused alone.
i64 bytes_read(const SafetensorsFile& file, const std::string& name) {
  try {
    return file.read(name).size_bytes();
  } catch (const InputError&) {
    return 0;
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  i64 bytes = 0;
  try {
    const SafetensorsFile file(file_of(data, size));
    for (const std::string& name : file.names()) {
      bytes += bytes_read(file, name);
    }
  } catch (const InputError&) {
    return 0;
  }
  if (std::cmp_greater(bytes, size)) {
    std::abort();
  }
  return 0;
}
