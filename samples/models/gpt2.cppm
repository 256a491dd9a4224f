// GPT-2 as a graph, with the parameter names of Hugging Face's checkpoints.
module;
#include <string>
#include <variant>
#include <vector>

export module samples.gpt2;

import cubist.graph;

using namespace cubist;

export namespace samples {

/// As constructed, GPT-2 small.
struct Gpt2 {
  DType dtype = DType::f16;
  i64 tokens = 1024;  ///< in each sequence
  i64 positions = 1024;
  i64 vocabulary = 50257;
  i64 width = 768;
  i64 heads = 12;
  int blocks = 12;
  std::string prefix;  ///< of every parameter's name
};

}  // namespace samples

namespace {

/// A linear layer whose weight is stored [in, out].
NodeId conv1d(Graph& graph, const std::string& name, NodeId x, i64 features) {
  const TensorType type = graph[x].type;
  const NodeId weight =
      graph.parameter(name + ".weight", type.dtype, {type.shape.back(), features});
  const NodeId bias = graph.parameter(name + ".bias", type.dtype, {features});
  return graph.apply(ops::add, {graph.apply(ops::Matmul{}, {x, weight}, name), bias});
}

/// Its slices, reshapes and transposes all become views.
NodeId self_attention(Graph& graph, const std::string& name, NodeId x, const samples::Gpt2& model) {
  const NodeId qkv = conv1d(graph, name + ".c_attn", x, 3 * model.width);
  const ops::Transpose swap_tokens_and_heads{{0, 2, 1, 3}};
  std::vector<NodeId> by_head;
  for (int part = 0; part < 3; ++part) {
    NodeId y = graph.apply(ops::Slice{-1, part * model.width, model.width}, {qkv});
    y = graph.apply(ops::Reshape{{open_batch, model.tokens, model.heads, -1}}, {y});
    by_head.push_back(graph.apply(swap_tokens_and_heads, {y}));
  }
  NodeId y = graph.apply(ops::Attention{.causal = true}, by_head, name);
  y = graph.apply(swap_tokens_and_heads, {y});
  y = graph.apply(ops::Reshape{{open_batch, model.tokens, model.width}}, {y});
  return conv1d(graph, name + ".c_proj", y, model.width);
}

NodeId block(Graph& graph, const std::string& name, NodeId x, const samples::Gpt2& model) {
  NodeId y = layers::layer_norm(graph, name + ".ln_1", x);
  x = graph.apply(ops::add, {x, self_attention(graph, name + ".attn", y, model)});
  y = layers::layer_norm(graph, name + ".ln_2", x);
  y = graph.apply(ops::gelu_tanh, {conv1d(graph, name + ".mlp.c_fc", y, 4 * model.width)});
  return graph.apply(ops::add, {x, conv1d(graph, name + ".mlp.c_proj", y, model.width)});
}

}  // namespace

export namespace samples {

/// From "tokens" i64 [batch, tokens] to "logits" [batch, tokens, vocabulary].
Graph gpt2(const Gpt2& model) {
  Graph graph;
  const NodeId tokens = graph.input("tokens", DType::i64, {open_batch, model.tokens});
  const NodeId words =
      graph.parameter(model.prefix + "wte.weight", model.dtype, {model.vocabulary, model.width});
  const NodeId positions =
      graph.parameter(model.prefix + "wpe.weight", model.dtype, {model.positions, model.width});
  NodeId x =
      graph.apply(ops::add, {graph.apply(ops::Embedding{}, {words, tokens}, "wte"),
                             graph.apply(ops::Slice{0, 0, model.tokens}, {positions}, "wpe")});
  for (int number = 0; number < model.blocks; ++number) {
    x = block(graph, model.prefix + "h." + std::to_string(number), x, model);
  }
  x = layers::layer_norm(graph, model.prefix + "ln_f", x);
  graph.output("logits", graph.apply(ops::Linear{}, {x, words}, "lm_head"));
  return graph;
}

}  // namespace samples
