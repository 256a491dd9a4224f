// A stand-in for libcuda.so.1 that writes down what it is asked. It is built from cuda.h, so it
// reads the generated library's hand-declared structures as the real driver would.
#pragma once

#include <functional>
#include <string>
#include <vector>

struct FakeLaunch {
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes;
  void* const* parameters;  ///< word 0 of a map is its address, and word 2 its outermost extent
};

struct FakeDriver {
  int version = 13000;
  int capability = 90;
  int device = 0;
  bool has_context = true;
  std::string failing;  ///< the name of a function that runs out of memory
  std::vector<std::string> calls;
  std::function<void(const FakeLaunch&)> on_launch;
};

/// This thread's.
FakeDriver& fake_driver();

/// For Python: the calls since this was last called, one on each line.
extern "C" const char* fake_driver_take_calls();
