// Expands each sample's kernel as the sample's own launch does, for exactly the given tensors.
module;
#include <string>
#include <vector>

module bench.race;

import cubist;

// Samples without products.
import samples.cross_entropy;
import samples.dropout_residual;
import samples.layer_norm;
import samples.layer_norm_backward;
import samples.rope;
import samples.router;
import samples.softmax;

// Samples with a ring.
import samples.attention;
import samples.matmul;

// Samples with many products.
import samples.gated_delta_rule;

namespace bench {

using namespace cubist;

Program expand_sample(const std::string& name, const Request& request) {
  const ExpandOptions& options = request.options;
  const auto t = [&](int index) { return request.tensors.at(index); };

  // Without products.
  if (name == "softmax") {
    return expand(options, samples::softmax_kernel, t(0), t(1));
  }
  if (name == "layer_norm") {
    return expand(options, samples::layer_norm_kernel, t(0), t(1), t(2), t(3), t(4), t(5));
  }
  if (name == "layer_norm_backward") {
    return expand(options, samples::layer_norm_backward_kernel, t(0), t(1), t(2), t(3), t(4), t(5),
                  t(6), t(7));
  }
  if (name == "dropout_residual") {
    return expand(options, samples::dropout_residual_kernel, t(0), t(1), t(2));
  }
  if (name == "cross_entropy") {
    return expand(options, samples::cross_entropy_kernel, t(0), t(1), t(2));
  }
  if (name == "rope") {
    return expand(options, samples::rope_kernel, t(0), t(1), t(2), t(3));
  }
  if (name == "router") {
    return expand(options, samples::router_kernel, t(0), t(1), t(2));
  }

  // With a ring.
  if (name == "matmul") {
    return expand(options, samples::matmul_kernel, t(0), t(1), t(2));
  }
  if (name == "attention") {
    return expand(options, samples::attention_kernel, t(0), t(1), t(2), t(3),
                  request.number("causal", 0) != 0);
  }

  // With many products.
  if (name == "gated_delta_rule") {
    return expand(options, samples::gated_delta_rule_kernel, t(0), t(1), t(2), t(3), t(4), t(5),
                  t(6));
  }

  throw InputError("there is no sample " + name);
}

}  // namespace bench
