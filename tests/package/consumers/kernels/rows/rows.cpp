#include <vector>

#include "threads.hpp"

import cubist;
using namespace cubist;

void scale(Scope& s, InOut<f32, 2> x) {
  s.grid(x.extent(0), threads);
  for (const auto column : s.range(s.thread_index(), x.extent(1), threads)) {
    x(s.block_index(), column) *= FACTOR;
  }
}

void cubist_exports(Exports& exports, const std::vector<Dimension>& extents) {
  exports.add("scale", scale, shape(extents[0], extents[1]).named("x"));
}
