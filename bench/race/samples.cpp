// Expands each sample's kernel as the sample's own launch does, for exactly the given tensors.
module;
#include <string>
#include <vector>

module bench.race;

import cubist;

// Samples without products.
import samples.softmax;

// Samples with a ring.

// Samples with many products.

namespace bench {

using namespace cubist;

Program expand_sample(const std::string& name, const Request& request) {
  const ExpandOptions& options = request.options;
  const auto t = [&](int index) { return request.tensors.at(index); };

  // Without products.
  if (name == "softmax") {
    return expand(options, samples::softmax_kernel, t(0), t(1));
  }

  // With a ring.

  // With many products.

  throw InputError("there is no sample " + name);
}

}  // namespace bench
