// The staging check refuses this file, so the checkout does not compile it.
#include <vector>

import cubist;
using namespace cubist;

void evens(Scope& s, In<i32> x, Out<i32> y) {
  int offset = 0;
  for (const auto k : s.range(y.extent(0))) {
    y(k) = x(offset);
    offset += 2;
  }
}
