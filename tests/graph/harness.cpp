module;
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module graph.harness;

import cubist.reference;

namespace cubist::testing {

f64 worst_error(const Numbers& found, const Numbers& exact) {
  f64 worst = 0;
  f64 largest = std::numeric_limits<f64>::min();
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const f64 difference = std::abs(found.at(i) - exact[i]);
    if (std::isnan(difference)) {
      return std::numeric_limits<f64>::infinity();
    }
    worst = std::max(worst, difference);
    largest = std::max(largest, std::abs(exact[i]));
  }
  return worst / largest;
}

Numbers download(const Device& device, const TensorView& view) {
  const Tensor host = Device::simulator().allocate(view.dtype(), view.extents());
  device.download(view, host);
  return reference::values_of(host);
}

Sources::Sources(const Graph& graph) {
  for (int index = 0; index < graph.size(); ++index) {
    const GraphNode& node = graph[{index}];
    if (!node.as<ops::Input>() && !node.as<ops::Parameter>()) {
      continue;
    }
    const DType dtype = node.type.dtype;
    const Tensor& tensor =
        memory.emplace_back(Device::simulator().allocate(dtype, node.type.extents()));
    const bool is_weight = node.as<ops::Parameter>() && tensor.rank() > 1;
    const f64 scale = is_weight ? std::sqrt(f64(tensor.extent(0)) / f64(tensor.size())) : 1;
    auto* place = static_cast<std::byte*>(tensor.data());
    for (f64 number : normal_values<f64>(tensor.size(), index)) {
      if (!is_float(dtype)) {
        number = std::min(std::abs(4 * number), 9.0);
      } else if (node.name.ends_with("running_var")) {
        number = std::abs(number) + 0.5;
      }
      const u64 bits = encode(dtype, number * scale);
      std::memcpy(place, &bits, size_of(dtype));
      place += size_of(dtype);
    }
    views.emplace(node.name, tensor);
  }
}

Trial::Trial(const Device& device, const Graph& graph, const Lowering& lowering, LoweringMode mode)
    : device_(device),
      graph_(graph),
      sources_(graph),
      lowered_(lowering.lower_with_mapping(graph, mode)),
      executor_(device, lowered_.dag, sources_.views),
      exact_(interpret(graph, sources_.views, mode)) {
  NamedTensors inputs;
  for (const auto& [name, host] : sources_.views) {
    if (graph[*graph.find(name)].as<ops::Input>()) {
      inputs.emplace(name, inputs_.emplace_back(device.upload(host)));
    }
  }
  for (const DagBuffer& buffer : lowered_.dag.buffers()) {
    if (buffer.kind == DagBuffer::Kind::temporary && buffer.is_kept) {
      device.fill_bytes(executor_.resolve(buffer.view), 0xFF);
    }
  }
  executor_.run(inputs);
}

f64 Trial::error() const {
  f64 worst = 0;
  for (const auto& [name, node] : graph_.outputs()) {
    const Numbers found = download(device_, executor_.output(name));
    worst = std::max(worst, worst_error(found, exact_[node.index]));
  }
  return worst;
}

f64 Trial::error(NodeId node) const {
  const TensorView value = executor_.resolve(lowered_.values.at(node.index).value());
  return worst_error(download(device_, value), exact_[node.index]);
}

Kinds kinds_in(const Dag& dag) {
  Kinds kinds;
  for (int node = 0; node < dag.size(); ++node) {
    if (!dag[node].is_input) {
      kinds.push_back(dag[node].kind);
    }
  }
  return kinds;
}

}  // namespace cubist::testing
