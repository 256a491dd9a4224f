// What becomes of a graph: fusion, the two modes, names, middleware and tiles.
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

import cubist.kernels.lowering;
import graph.harness;

namespace {

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;
using Names = std::vector<DagName>;

/// The kernels that an f32 graph with this output becomes, once its result has been checked.
Kinds kernels_for(Graph graph, NodeId output) {
  graph.output("y", output);
  const Device device = test_device();
  const Trial trial{device, graph, LibraryLowering{device}};
  CHECK(trial.error() < 1e-5);
  return kinds_in(trial.lowered().dag);
}

/// Gives a custom op's operand back.
class Passing : public Lowering {
 public:
  Passing(std::string kind, const Lowering* base) : kind_(std::move(kind)), base_(base) {}

  [[nodiscard]] const Lowering* base_lowering() const override { return base_; }
  [[nodiscard]] bool handles(const Graph& graph, NodeId node) const override {
    return kind_of(graph[node].op) == kind_;
  }
  TensorView lower_node(LoweringContext& context, NodeId node) const override {
    return context.operand(node, 0);
  }

 private:
  std::string kind_;
  const Lowering* base_;
};

void negate_in_place(Scope& s, InOut<f32> x) {
  s.require(x.extent(0) == 32, "it takes 32 elements, not {}", x.extent(0));
  s.grid(1, 32);
  x(s.thread_index()) = x(s.thread_index()) * -1.0F;
}

class NegatingInPlace : public Passing {
 public:
  explicit NegatingInPlace(const Lowering* base) : Passing("negate", base) {}

  TensorView lower_node(LoweringContext& context, NodeId node) const override {
    const TensorView x = context.operand(node, 0);
    context.dag().add({.kind = "negate_in_place",
                       .program = expand(sm_80, negate_in_place, x),
                       .arguments = {x},
                       .output = x});
    return x;
  }
};

std::string tile_of(const Lowering& lowering, i64 batch, i64 side, i64 channels) {
  Graph graph;
  const NodeId input = graph.input("x", DType::f16, {batch, side, side, channels});
  const NodeId x = graph.apply(ops::Transpose{{0, 3, 1, 2}}, {input});
  graph.output("y", layers::conv2d(graph, "c", x, {.filters = channels, .size = 3, .padding = 1}));
  return lowering.lower(graph)[1].config;
}

}  // namespace

TEST_CASE("a convolution takes its batch norm, bias, residual and activation") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {2, 8, 5, 4});
  const NodeId conv = layers::conv2d(graph, "conv", x, {.filters = 8, .size = 3, .padding = 1});
  const NodeId norm = layers::batch_norm(graph, "norm", conv, 0.1F);
  const NodeId before = graph.apply(ops::gelu, {graph.apply(ops::add, {x, norm})});
  const NodeId after = graph.apply(ops::add, {graph.apply(ops::silu, {norm}), x});
  const NodeId tanh_form = graph.apply(ops::gelu_tanh, {norm});
  const NodeId plain = layers::conv2d(graph, "plain", x, {.filters = 4, .bias = false});
  const NodeId by_filter =
      graph.apply(ops::add, {plain, graph.parameter("b", DType::f32, {4, 1, 1})});
  const NodeId by_column = graph.apply(ops::add, {plain, graph.parameter("c", DType::f32, {4})});

  // The input's channels are not last, and an epilogue needs them so.
  CHECK(kernels_for(graph, before) == Kinds{"copy", "conv2d + batch_norm + add + gelu"});
  CHECK(kernels_for(graph, after) == Kinds{"copy", "conv2d + batch_norm + silu + add"});
  CHECK(kernels_for(graph, tanh_form) == Kinds{"conv2d + batch_norm + gelu_tanh"});
  CHECK(kernels_for(graph, by_filter) == Kinds{"conv2d + add"});
  CHECK(kernels_for(graph, by_column) == Kinds{"conv2d", "add"});
}

TEST_CASE("a matmul takes what fits its epilogue, and a chain takes the rest") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {6, 8});
  const NodeId linear = layers::linear(graph, "fc", x, 8);
  const NodeId norm = layers::batch_norm(graph, "norm", linear);
  const NodeId sum = graph.apply(ops::add, {norm, x});
  const NodeId whole = graph.apply(ops::add, {x, graph.apply(ops::relu, {sum})});
  const NodeId more = graph.apply(ops::tanh, {graph.apply(ops::add, {whole, x})});
  const NodeId late_norm = layers::batch_norm(graph, "late", graph.apply(ops::relu, {linear}));
  const NodeId gated = graph.apply(ops::multiply, {linear, graph.apply(ops::silu, {linear})});
  const NodeId tanh_form = graph.apply(ops::gelu_tanh, {linear});
  CHECK(kernels_for(graph, more) == Kinds{"linear + batch_norm + add + relu + add", "add + tanh"});
  CHECK(kernels_for(graph, late_norm) == Kinds{"linear + relu", "batch_norm"});
  CHECK(kernels_for(graph, gated) == Kinds{"linear", "silu + multiply"});
  CHECK(kernels_for(graph, tanh_form) == Kinds{"linear + gelu_tanh"});
  const NodeId around = graph.apply(ops::add, {graph.apply(ops::gelu_tanh, {sum}), x});
  CHECK(kernels_for(graph, around) == Kinds{"linear + batch_norm + add + gelu_tanh + add"});

  graph.output("kept", linear);
  CHECK(kernels_for(graph, sum) == Kinds{"linear", "batch_norm + add"});
}

TEST_CASE("GELU's tanh form is fused over many tiles, and over a depth that blocks share") {
  const auto check = [](DType dtype, i64 rows, i64 depth, i64 features, f64 tolerance) {
    Graph graph;
    const NodeId x = graph.input("x", dtype, {rows, depth});
    graph.output("y", graph.apply(ops::gelu_tanh, {layers::linear(graph, "fc", x, features)}));
    const Trial trial{test_device(), graph, LibraryLowering{sm_90a}.with_sm_count(4)};
    CAPTURE(trial.lowered().dag[1].config);
    CHECK(kinds_in(trial.lowered().dag) == Kinds{"linear + gelu_tanh"});
    CHECK(trial.error() < tolerance);
  };
  check(DType::f16, 376, 128, 376, 0x1p-10);
  check(DType::bf16, 8, 4096, 64, 0x1p-7);
}

TEST_CASE("a chain is one kernel even where it forks, and a cast in it still rounds") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {5, 9});
  const NodeId scaled = graph.apply(ops::multiply, {x, graph.constant(DType::f32, 0.25)});
  const NodeId rounded =
      graph.apply(ops::Cast{DType::f32}, {graph.apply(ops::Cast{DType::bf16}, {scaled})});
  const NodeId lost = graph.apply(ops::subtract, {scaled, rounded});
  CHECK(kernels_for(graph, lost) == Kinds{"multiply + cast + cast + subtract"});
}

TEST_CASE("a long chain is cut into few kernels") {
  Graph graph;
  NodeId x = graph.input("x", DType::f32, {8});
  for (int i = 0; i < 20; ++i) {
    x = graph.apply(ops::add, {x, graph.parameter(std::to_string(i), DType::f32, {8})});
  }
  CHECK(kernels_for(graph, x).size() == 2);
}

TEST_CASE("x + x keeps both operands") {
  Graph graph;
  const NodeId x = layers::linear(graph, "fc", graph.input("x", DType::f32, {4, 8}), 8);
  const NodeId twice = graph.apply(ops::add, {x, x});
  CHECK(kernels_for(graph, twice) == Kinds{"linear", "add"});
  graph.output("y", twice);
  for (const LoweringMode mode : {LoweringMode::inference, LoweringMode::training}) {
    CHECK(LibraryLowering{sm_90a}.lower(graph, mode).parents(2) == std::vector{1, 1});
  }
}

TEST_CASE("training splits a convolution from its bias, and only then are there extra names") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {2, 8, 4, 4});
  const NodeId conv = layers::conv2d(graph, "c1", x, {.filters = 8});
  const NodeId relu = graph.apply(ops::relu, {conv});
  graph.output("y", relu);
  const LibraryLowering lowering{sm_90a};
  const auto places = [&](const LoweredGraph& lowered) {
    CHECK_FALSE(lowered.mapping[graph.find("c1.bias")->index]);
    return std::vector{lowered.mapping[x.index].value(), lowered.mapping[conv.index].value(),
                       lowered.mapping[relu.index].value()};
  };

  const LoweredGraph training = lowering.lower_with_mapping(graph, LoweringMode::training);
  CHECK(kinds_in(training.dag) == Kinds{"conv2d", "add", "relu"});
  CHECK(places(training) == std::vector{0, 2, 3});
  CHECK(lowering.extra_dag_names(graph, LoweringMode::training) == Names{{1, "c1"}});
  CHECK(Kinds{training.dag[1].name, training.dag[2].name, training.dag[3].name} ==
        Kinds{"c1", "c1", ""});

  const LoweredGraph inference = lowering.lower_with_mapping(graph);
  CHECK(places(inference) == std::vector{0, 1, 1});
  CHECK(lowering.extra_dag_names(graph).empty());
  CHECK(Kinds{inference.dag[0].name, inference.dag[1].name} == Kinds{"x", "c1"});
}

TEST_CASE("a view takes no node, and leaves its name on none") {
  Graph graph;
  const NodeId exp = graph.apply(ops::exp, {graph.input("x", DType::f32, {4, 6})});
  const NodeId turned = graph.apply(ops::Transpose{{1, 0}}, {exp}, "turned");
  const NodeId flat = graph.apply(ops::Reshape{{-1}}, {turned}, "flat");
  graph.output("y", flat);
  const LoweredGraph lowered = LibraryLowering{sm_90a}.lower_with_mapping(graph);
  CHECK(kinds_in(lowered.dag) == Kinds{"exp", "copy"});
  CHECK_FALSE(lowered.mapping[turned.index]);
  CHECK(Kinds{lowered.dag[1].name, lowered.dag[2].name} == Kinds{"", "flat"});
}

TEST_CASE("training keeps every value, where inference reuses two buffers") {
  Graph graph;
  NodeId x = graph.input("x", DType::f32, {8, 8});
  std::vector<NodeId> values;
  for (int layer = 0; layer < 3; ++layer) {
    const std::string name = std::to_string(layer);
    x = values.emplace_back(layers::linear(graph, "fc" + name, x, 8));
    x = values.emplace_back(layers::batch_norm(graph, "norm" + name, x));
    x = values.emplace_back(graph.apply(ops::relu, {x}));
  }
  graph.output("y", x);
  values.push_back(graph.apply(ops::exp, {x}, "reaches no output"));
  const Device device = test_device();

  const Trial training{device, graph, LibraryLowering{device}, LoweringMode::training};
  for (const NodeId node : values) {
    CAPTURE(node.index);
    CHECK(training.error(node) < 1e-5);
  }
  CHECK(training.lowered().dag.parameters().size() == 3 * 4);  // no running statistics

  const Trial inference{device, graph, LibraryLowering{device}};
  CHECK(inference.error() < 1e-5);
  CHECK(inference.executor().temporary_bytes() == 2 * 8 * 8 * 4);
  CHECK_FALSE(inference.lowered().mapping[values.back().index]);
  CHECK_THROWS_WITH(inference.error(values[2]), ContainsSubstring("is reused"));
}

TEST_CASE("what cannot be lowered is refused by name") {
  const LibraryLowering library{sm_90a};
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {open_batch, 1, 4, 8});
  CHECK_THROWS_WITH(library.lower(graph), ContainsSubstring("has no output"));
  graph.output("y", graph.apply(ops::Attention{}, {x, x, x}, "attend"));
  CHECK_THROWS_WITH(library.lower(graph), ContainsSubstring("Graph::with_batch"));
  CHECK_THROWS_WITH(graph.with_batch(0), ContainsSubstring("not 0"));
  CHECK_THROWS_WITH(library.lower(graph.with_batch(1)),
                    ContainsSubstring("cannot lower attention 'attend': attention's inputs are"));
  graph.output("z", graph.apply(ops::Custom{"lstm", graph[x].type}, {x}, "memory"));
  CHECK_THROWS_WITH(library.lower(graph.with_batch(1)), "no lowering handles lstm 'memory'");
}

TEST_CASE("middlewares stack, and the base fuses none of their nodes") {
  const LibraryLowering library{sm_90a};
  const Passing inner{"relu", &library};
  const Passing outer{"dropout", &inner};
  CHECK(library.base_lowering() == nullptr);

  Graph graph;
  NodeId x = layers::linear(graph, "fc", graph.input("x", DType::f16, {4, 8}), 8);
  x = graph.apply(ops::Custom{"dropout", graph[x].type}, {graph.apply(ops::relu, {x})});
  graph.output("y", graph.apply(ops::exp, {graph.apply(ops::abs, {x})}));
  CHECK(kinds_in(outer.lower(graph)) == Kinds{"linear", "abs + exp"});

  graph.output("z", graph.apply(ops::Custom{"dropout", {DType::f16, {32}}}, {x}, "flat"));
  CHECK_THROWS_WITH(outer.lower(graph),
                    "cannot lower dropout 'flat': its lowering gave f16[4, 8], not f16[32]");
}

TEST_CASE("a kernel may work in place only on a value that nothing else needs") {
  const Device device = test_device();
  const LibraryLowering library{device};
  const NegatingInPlace lowering{&library};
  Graph graph;
  const NodeId exp = graph.apply(ops::exp, {graph.input("x", DType::f32, {32})}, "before");
  const NodeId negated = graph.apply(ops::negate, {exp}, "it");
  graph.output("y", negated);
  CHECK(Trial(device, graph, lowering).error() < 1e-5);

  const auto is_refused = ContainsSubstring("negate 'it': it writes to the buffer of exp 'before'");
  CHECK_THROWS_WITH(lowering.lower(graph, LoweringMode::training), is_refused);
  Graph read_later = graph;
  read_later.output("z", read_later.apply(ops::multiply, {exp, negated}));
  CHECK_THROWS_WITH(lowering.lower(read_later), is_refused);
  graph.output("z", exp);
  CHECK_THROWS_WITH(lowering.lower(graph), is_refused);
}

TEST_CASE("a kernel that does not expand is refused under its node's name") {
  Graph graph;
  graph.output("y", graph.apply(ops::negate, {graph.input("x", DType::f32, {5})}, "it"));
  CHECK_THROWS_WITH(NegatingInPlace{nullptr}.lower(graph),
                    ContainsSubstring("cannot lower negate 'it'") && ContainsSubstring("not 5"));
}

TEST_CASE("pick_adaptive_block_n takes the widest tile that gives enough blocks") {
  constexpr std::array tiled{16, 8, 4};
  CHECK(pick_adaptive_block_n(256, 400, 512, tiled) == 16);
  CHECK(pick_adaptive_block_n(256, 10, 512, tiled) == 4);
  CHECK(pick_adaptive_block_n(16, 1, 1000000, tiled) == 4);
  CHECK(pick_adaptive_block_n(128, 40, 4 * 132, tiled) == 8);
  CHECK(pick_adaptive_block_n(256, 40, 4 * 132, tiled) == 16);
  CHECK(pick_adaptive_block_n(256, 33, 4 * 132, tiled) == 16);
  CHECK(pick_adaptive_block_n(256, 32, 4 * 132, tiled) == 8);
  constexpr std::array gemm{128, 16, 8};
  CHECK(pick_adaptive_block_n(256, 50, 4 * 132, gemm) == 16);
  CHECK(pick_adaptive_block_n(256, 4, 4 * 132, gemm) == 8);
  CHECK_THROWS_AS(pick_adaptive_block_n(256, 4, 528, {}), InputError);
}

TEST_CASE("an SM count narrows the tiles of a small convolution, and not of a large one") {
  const LibraryLowering fixed{sm_90a};
  const LibraryLowering adaptive = fixed.with_sm_count(132);
  CHECK(tile_of(fixed, 1, 7, 512).starts_with("128x128"));
  CHECK(tile_of(fixed, 64, 56, 64).starts_with("128x64"));
  CHECK_THAT(tile_of(adaptive, 1, 7, 512), ContainsSubstring("x16 "));
  CHECK_THAT(tile_of(fixed.with_sm_count(16), 1, 7, 512), ContainsSubstring("x32"));
  CHECK_THAT(tile_of(adaptive, 64, 28, 128), ContainsSubstring("128"));
  CHECK_THROWS_AS(fixed.with_sm_count(0), InputError);

  Graph graph;
  const NodeId x = graph.input("x", DType::f16, {1, 64, 5, 5});
  const NodeId conv = layers::conv2d(graph, "c", x, {.filters = 64, .size = 3, .padding = 1});
  graph.output("y", graph.apply(ops::relu, {graph.apply(ops::add, {conv, x})}));
  CHECK(Trial(test_device(), graph, fixed).error() < 0x1p-10);
  CHECK(Trial(test_device(), graph, adaptive).error() < 0x1p-10);
}
