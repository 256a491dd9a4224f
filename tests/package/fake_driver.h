// A stand-in for libcuda.so.1 that writes down what it is asked. It is built from cuda.h, so it
// reads the generated library's hand-declared structures as the real driver would.
#pragma once

#include <string>
#include <vector>

struct FakeDriver {
  int version = 13000;
  int capability = 90;
  int device = 0;
  bool has_context = true;
  std::string failing;  ///< the name of a function that runs out of memory
  std::vector<std::string> calls;
};

FakeDriver& fake_driver();
