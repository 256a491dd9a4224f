// The controls and the records of the fake CUDA driver.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

struct FakeLaunch {
  std::string kernel;
  unsigned blocks = 0;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  unsigned cluster = 0;  ///< 0 without the attribute
  bool dependent = false;
  void* stream = nullptr;
  std::vector<std::vector<std::uint64_t>> parameters;
};

struct FakeMap {
  int type = 0;
  std::vector<std::uint64_t> extents;
  std::vector<std::uint64_t> byte_strides;
  std::vector<int> box;  ///< for im2col: the lower corner, the upper one, channels and pixels
  std::vector<int> element_strides;
  int swizzle = 0;
  int promotion = 0;
  int fill = 0;
};

/// Memory that another library allocated.
struct FakeMemory {
  enum class Kind : std::uint8_t { device, pinned, managed, pooled, mapped };

  std::uint64_t first = 0;
  std::uint64_t bytes = 0;
  Kind kind = Kind::device;
  std::uint64_t mapped_bytes = 0;  ///< of a reservation, from its start
  int ordinal = 0;
  bool is_accessible = true;
};

/// Each loaded copy of the library has its own for each thread, so that launches take no lock that
/// would hide a race from ThreadSanitizer.
struct FakeDriver {
  int version = 13000;
  std::vector<int> capabilities{90};  ///< one for each GPU
  std::size_t memory_bytes = std::size_t{1} << 20;
  std::map<std::string, int> failures;       ///< the error that a function returns
  std::vector<std::size_t> parameter_bytes;  ///< of any kernel that is launched

  /// By default, tests may make up any low address.
  std::vector<FakeMemory> foreign{{.first = 0x10000, .bytes = std::uint64_t{1} << 40}};
  std::uint64_t resets = 0;
  bool is_active = true;  ///< a reset clears it, until the context is retained again

  std::vector<int> retained;  ///< the ordinals of the contexts
  std::vector<std::string> calls;
  std::vector<FakeLaunch> launches;
  std::vector<FakeMap> maps;
  std::vector<void*> contexts;  ///< the thread's stack
  int live_objects = 0;
  std::string cubin_start;
};
