// ResNet-18 as a graph, with the parameter names of timm and torchvision.
module;
#include <string>
#include <variant>
#include <vector>

export module samples.resnet;

import cubist.graph;

using namespace cubist;

namespace {

NodeId convolve(Graph& graph, const std::string& name, NodeId x, i64 filters, int size,
                int stride) {
  return layers::conv2d(
      graph, name, x,
      {.filters = filters, .size = size, .stride = stride, .padding = size / 2, .bias = false});
}

NodeId basic_block(Graph& graph, const std::string& name, NodeId x, i64 filters, int stride) {
  NodeId y = convolve(graph, name + ".conv1", x, filters, 3, stride);
  y = graph.apply(ops::relu, {layers::batch_norm(graph, name + ".bn1", y)});
  y = convolve(graph, name + ".conv2", y, filters, 3, 1);
  y = layers::batch_norm(graph, name + ".bn2", y);
  if (stride != 1) {
    x = convolve(graph, name + ".downsample.0", x, filters, 1, stride);
    x = layers::batch_norm(graph, name + ".downsample.1", x);
  }
  return graph.apply(ops::relu, {graph.apply(ops::add, {y, x})});
}

}  // namespace

export namespace samples {

struct ResNet {
  DType dtype = DType::f16;
  i64 height = 224;
  i64 width = 224;
  i64 filters = 64;  ///< of the first stage; each later one doubles them
  int stages = 4;
  i64 classes = 1000;
};

/// From "images" [batch, height, width, 3] to "logits" [batch, classes].
Graph resnet(const ResNet& model) {
  Graph graph;
  NodeId x = graph.input("images", model.dtype, {open_batch, model.height, model.width, 3});
  x = graph.apply(ops::Transpose{{0, 3, 1, 2}}, {x});
  x = convolve(graph, "conv1", x, model.filters, 7, 2);
  x = graph.apply(ops::relu, {layers::batch_norm(graph, "bn1", x)});
  x = graph.apply(ops::Pool{.window = {3, 3}, .stride = {{2, 2}}, .padding = {1, 1}}, {x},
                  "maxpool");
  for (int stage = 0; stage < model.stages; ++stage) {
    const std::string name = "layer" + std::to_string(stage + 1);
    x = basic_block(graph, name + ".0", x, model.filters << stage, stage == 0 ? 1 : 2);
    x = basic_block(graph, name + ".1", x, model.filters << stage, 1);
  }
  x = graph.apply(ops::Reduce{.kind = ops::Reduce::Kind::mean, .axes = {2, 3}}, {x}, "global_pool");
  graph.output("logits", layers::linear(graph, "fc", x, model.classes));
  return graph;
}

}  // namespace samples
