// The types of a described operation's outputs, from its own check.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.graph;

namespace cubist::graphs {
namespace {

using Outputs = std::vector<ops::Call::Output>;
using Types = std::span<const TensorType>;

bool is_open(const TensorType& type) {
  return std::ranges::any_of(type.shape, &GraphExtent::per_batch);
}

TensorView layout_of(TensorType type, i64 batch) {
  settle(type.shape, batch);
  check_type(type);
  return {nullptr, type.dtype, type.extents()};
}

/// What the check infers from dense operands with this batch.
Outputs outputs_for(const ops::Call& call, Types operands, i64 batch) {
  op::Request request{.settings = call.settings,
                      .out_dtype = call.options.out_dtype,
                      .wanted = call.options.wanted};
  const auto give = [&](const std::string& name, const TensorType& type) {
    if (!request.tensors.emplace(name, layout_of(type, batch)).second) {
      reject("'", name, "' is given twice");
    }
  };
  for (std::size_t i = 0; i < operands.size(); ++i) {
    give(call.inputs[i], operands[i]);
  }
  for (const auto& [name, type] : call.options.types) {
    give(name, type);
  }
  const op::AnyCall checked = call.operation->check(request);
  Outputs outputs;
  for (const auto& [name, access, view] : checked.operands()) {
    const bool is_given = std::ranges::count(call.inputs, name) != 0;
    if (access == Access::out && is_given) {
      reject("'", name, "' is an output, which the call gives back; leave it out of the inputs");
    }
    if (access != Access::out && !is_given) {
      reject("'", name, "' is an input, so it needs a node, not a type");
    }
    if (access != Access::in) {
      outputs.push_back(
          {name, {view.dtype(), GraphShape(view.extents().begin(), view.extents().end())}});
      check_type(outputs.back().type);
    }
  }
  if (outputs.empty()) {
    reject("it has no output; name an optional one in CallOptions::wanted");
  }
  return outputs;
}

struct Sample {
  i64 batch = 0;
  Outputs outputs;
};

/// A check takes numbers, so an open batch is sampled. These include multiples of each usual tile,
/// for an operation that takes no others; and not 1, which broadcasts.
std::vector<Sample> sample_batches(const ops::Call& call, Types operands) {
  std::vector<Sample> samples;
  std::optional<std::string> refusal;
  for (const i64 batch : std::array{2, 3, 32, 64, 1024, 3072}) {
    try {
      samples.push_back({batch, outputs_for(call, operands, batch)});
    } catch (const InputError& error) {
      if (!refusal) {
        refusal = detail::concat(error.what(), " (with a batch of ", batch, ")");
      }
    }
  }
  // One alone passes where the batch happens to equal a fixed extent.
  if (samples.size() < 2) {
    reject(refusal.value_or(""));
  }
  return samples;
}

/// Each extent must be the same in all samples, or one multiple of their batches.
Outputs generalised(const std::vector<Sample>& samples) {
  const Sample& first = samples.front();
  const Sample& last = samples.back();
  Outputs open = first.outputs;
  for (std::size_t i = 0; i < std::min(open.size(), last.outputs.size()); ++i) {
    GraphShape& shape = open[i].type.shape;
    const GraphShape& later = last.outputs[i].type.shape;
    for (std::size_t axis = 0; axis < std::min(shape.size(), later.size()); ++axis) {
      if (shape[axis] != later[axis]) {
        shape[axis] = {shape[axis].count / first.batch, true};
      }
    }
  }
  for (const Sample& sample : samples) {
    Outputs expected = open;
    for (ops::Call::Output& output : expected) {
      settle(output.type.shape, sample.batch);
    }
    if (expected != sample.outputs) {
      reject(
          "an extent of its outputs is neither fixed nor a multiple of the open batch; "
          "give the graph's inputs a fixed batch");
    }
  }
  return open;
}

}  // namespace

Outputs call_outputs(const ops::Call& call, Types operands) {
  if (call.operation == nullptr || call.inputs.size() != operands.size()) {
    reject("it needs an operation, and a name for each operand; record it with Graph::call");
  }
  const auto is_stated_open = [](const auto& stated) { return is_open(stated.second); };
  if (std::ranges::none_of(operands, is_open) &&
      std::ranges::none_of(call.options.types, is_stated_open)) {
    return outputs_for(call, operands, 1);
  }
  return generalised(sample_batches(call, operands));
}

}  // namespace cubist::graphs
