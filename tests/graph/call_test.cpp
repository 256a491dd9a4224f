// The nodes of described operations: their types, their outputs, and their lowering.
#include <algorithm>
#include <boost/hana/define_struct.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <compare>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

import cubist.kernels;
import cubist.dispatch;
import cubist.kernels.lowering;
import cubist.operation;
import cubist.reference;
import graph.harness;

namespace {

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

struct Threads {
  int threads = 32;
  static constexpr auto list = op::settings(op::setting("threads", &Threads::threads));
};

/// Takes only dense rows, and has an optional input, two outputs and an optional third.
struct Scale {
  static constexpr auto name = "scale";
  static constexpr auto summary = "out = factor * x + bias, with its rows' sums";

  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (op::Input<As>, x), (std::optional<op::Input<As>>, bias),
                             (op::Output<As>, out), (op::Output<As>, sums),
                             (std::optional<op::Output<As>>, flat), (op::Number<As>, factor));
  };
  struct Settings {
    f32 factor = 1;
    static constexpr auto list = op::settings(op::setting("factor", &Settings::factor));
  };
  using Problem = Operands<op::Forms>;
  using Config = Threads;

  static Problem check(Operands<op::Views>& v, const Settings& settings) {
    if (v.x.rank() != 2 || !v.x.is_dense() || (v.bias && v.bias->extents() != v.x.extents())) {
      throw InputError("x must be a dense matrix, and the bias like it");
    }
    v.out.infer(DType::f32, v.x.extents());
    v.sums.infer(DType::f32, {v.x.extent(0)});
    if (v.flat) {
      v.flat->infer(DType::f32, {v.x.size()});
    }
    v.factor = settings.factor;
    return op::forms_of(v);
  }

  static std::vector<Config> candidates(const Target& /*target*/, const Problem& /*problem*/) {
    return {{32}, {64}};
  }

  static void kernel(Scope& s, const Problem& problem, const Config& config,
                     const Operands<op::Staged>& v) {
    const i64 rows = problem.x.extents[0];
    const int columns = static_cast<int>(problem.x.extents[1]);
    s.grid(ceil_div(rows, config.threads), config.threads);
    const Value<i32> row = s.global_index();
    s.if_(row < rows, [&] {
      Var<f32> sum = 0.0F;
      for (int column = 0; column < columns; ++column) {
        const Value<f32> bias = v.bias ? v.bias->as<f32, 2>().load_or({row, column}, 0) : 0.0F;
        const Value<f32> y = fma(v.x.as<f32, 2>()(row, column), v.factor.as<f32>(), bias);
        v.out.as<f32, 2>()(row, column) = y;
        if (v.flat) {
          v.flat->as<f32, 1>()(row * columns + column) = y;
        }
        sum += y;
      }
      v.sums.as<f32, 1>()(row) = sum;
    });
  }

  static op::Reference reference(const Operands<op::Views>& v, const Settings& settings) {
    return {.row = [x = v.x, settings](std::string_view output, const Extents& at) {
      std::vector<op::Exact> row;
      for (i64 i = 0; i < x.extent(0); ++i) {
        f64 sum = 0;
        for (const f64 value : reference::values_of(x.select(0, i))) {
          sum += settings.factor * value;
          if (output == "out" && i == at[0]) {
            row.push_back({settings.factor * value});
          }
        }
        if (output == "sums") {
          row.push_back({sum, 1e-5});
        }
      }
      return row;
    }};
  }
};

/// Has a list, and an operand that it reads and writes.
struct Accumulate {
  static constexpr auto name = "accumulate";
  static constexpr auto summary = "total += x0 + x1 + ...";

  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (op::InputOutput<As>, total),
                             (std::vector<op::Input<As>>, x));
  };
  using Settings = op::NoSettings;
  using Problem = Operands<op::Forms>;
  using Config = Threads;

  static Problem check(Operands<op::Views>& v, const Settings& /*settings*/) {
    return op::forms_of(v);
  }

  static std::vector<Config> candidates(const Target& /*target*/, const Problem& /*problem*/) {
    return {{32}};
  }

  static void kernel(Scope& s, const Problem& /*problem*/, const Config& config,
                     const Operands<op::Staged>& v) {
    s.grid(1, config.threads);
    const InOut<f32, 1> total = v.total.as<f32, 1>();
    for (const auto& x : v.x) {
      total(s.thread_index()) = total(s.thread_index()) + x.as<f32, 1>()(s.thread_index());
    }
  }

  static op::Reference reference(const Operands<op::Views>& /*v*/, const Settings& /*settings*/) {
    return {};
  }
};

const op::Operation& scale() {
  return op::operation<Scale>();
}

/// `scale` of those rows of x that `rows` picks from their number.
template <i64 (*rows)(i64)>
const op::Operation& scale_of_first_rows() {
  static const op::Operation changed = [] {
    op::Operation operation = scale();
    operation.check = [](const op::Request& given) {
      op::Request request = given;
      TensorView& x = request.tensors.at("x");
      x = x.slice(0, 0, rows(x.extent(0)));
      return scale().check(request);
    };
    return operation;
  }();
  return changed;
}

i64 half_rounded_up(i64 rows) {
  return (rows + 1) / 2;
}

i64 at_most_5000(i64 rows) {
  return std::min<i64>(rows, 5000);
}

/// What `scale` gives, by the graph's own ops.
std::map<std::string, NodeId> spelt_out(Graph& graph, NodeId x, f64 factor) {
  const NodeId out = graph.apply(ops::multiply, {x, graph.constant(DType::f32, factor)});
  return {{"out", out},
          {"sums", graph.apply(ops::Reduce{}, {out})},
          {"flat", graph.apply(ops::Reshape{{-1}}, {out})}};
}

/// Runs `graph`, and holds its outputs to those that the interpreter finds for `twin`.
Executor run_like(const Graph& graph, const Graph& twin, const Dag& dag) {
  const Device device = test_device();
  const Sources sources{twin};
  const std::vector<Numbers> exact = interpret(twin, sources.views, LoweringMode::inference);
  Executor executor{device, dag};
  const Tensor x = device.upload(sources.views.at("x"));
  executor.run({{"x", x}});
  for (const auto& [name, node] : graph.outputs()) {
    CAPTURE(name);
    CHECK(worst_error(download(device, executor.output(name)),
                      exact[twin.outputs().at(name).index]) < 1e-5);
  }
  return executor;
}

Kinds kernels_like(const Graph& graph, const Graph& twin) {
  return kinds_in(run_like(graph, twin, LibraryLowering{test_device()}.lower(graph)).dag());
}

/// Gives each node its first operand, and a call none of its further outputs.
class Forgetful : public Lowering {
 public:
  [[nodiscard]] bool handles(const Graph& /*graph*/, NodeId /*node*/) const override {
    return true;
  }
  TensorView lower_node(LoweringContext& context, NodeId node) const override {
    return context.operand(node, 0);
  }
};

}  // namespace

TEST_CASE("a call's outputs get their types from the operation's check", "[call]") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {open_batch, 5});
  const auto outputs = graph.call(scale(), {{"x", x}}, {}, "it", {.wanted = {"flat"}});
  REQUIRE(outputs.size() == 3);
  CHECK(graph[outputs.at("out")].type.describe() == "f32[batch, 5]");
  CHECK(graph[outputs.at("sums")].type.describe() == "f32[batch]");
  CHECK(graph[outputs.at("flat")].type.describe() == "f32[5 x batch]");
  CHECK(graph.find("it") == outputs.at("out"));
  CHECK(graph.find("it.sums") == outputs.at("sums"));
  CHECK(graph.with_batch(7)[outputs.at("flat")].type.describe() == "f32[35]");
  CHECK(graph.call(scale(), {{"x", x}}).size() == 2);

  const auto narrow =
      graph.call(scale(), {{"x", x}}, {}, {},
                 {.out_dtype = DType::f16, .types = {{"sums", {DType::f64, {open_batch}}}}});
  CHECK(graph[narrow.at("out")].type.describe() == "f16[batch, 5]");
  CHECK(graph.with_batch(7)[narrow.at("sums")].type.describe() == "f64[7]");
}

TEST_CASE("a call that is refused names its node, and leaves the graph as it was", "[call]") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {open_batch, 5});
  const NodeId two = graph.input("taken.sums", DType::f32, {2, 5});
  CHECK_THROWS_WITH(graph.call(scale(), {{"x", x}, {"bias", two}}, {}, "it"),
                    "scale 'it' of bias = f32[2, 5], x = f32[batch, 5]: x must be a dense matrix, "
                    "and the bias like it (with a batch of 3)");
  CHECK_THROWS_WITH(graph.call(scale(), {{"x", two}, {"out", two}}),
                    ContainsSubstring("scale (node 2)") && ContainsSubstring("'out' is an output"));
  CHECK_THROWS_WITH(graph.call(scale(), {{"x", two}, {"y", two}}), ContainsSubstring("'y'"));
  CHECK_THROWS_WITH(graph.call(scale(), {{"x", two}}, {{"eps", 1.0}}), ContainsSubstring("eps"));
  CHECK_THROWS_WITH(graph.call(scale(), {{"x", NodeId{}}}), ContainsSubstring("has no node -1"));
  CHECK_THROWS_WITH(graph.call(scale(), {{"x", two}}, {}, "taken"),
                    "result 'taken.sums': another node has that name");
  CHECK_THROWS_WITH(graph.call(scale_of_first_rows<half_rounded_up>(), {{"x", x}}),
                    ContainsSubstring("neither fixed nor a multiple of the open batch"));
  CHECK_THROWS_WITH(graph.apply(ops::Call{}, {x}), ContainsSubstring("Graph::call"));
  CHECK_THROWS_WITH(graph.apply(ops::Result{"sums"}, {x}), ContainsSubstring("which is a call"));
  CHECK(graph.size() == 2);
  CHECK(!graph.find("taken"));

  graph.call(scale_of_first_rows<at_most_5000>(), {{"x", x}}, {}, "capped");
  CHECK_NOTHROW(graph.with_batch(5000));
  CHECK_THROWS_WITH(graph.with_batch(5001),
                    ContainsSubstring("scale 'capped': with a batch of 5001 its 'out' is"));
}

TEST_CASE("each output of a call lives until its last reader, and an unused one is reused",
          "[call]") {
  const auto record = [](const auto& call) {
    Graph graph;
    NodeId x = graph.input("x", DType::f32, {open_batch, 64});
    const NodeId first_sums = call(graph, x).at("sums");
    for (int layer = 0; layer < 6; ++layer) {
      x = call(graph, x).at("out");
    }
    const auto last = call(graph, x);
    graph.output("sums", graph.apply(ops::add, {first_sums, last.at("sums")}));
    graph.output("flat", last.at("flat"));
    return graph.with_batch(64);
  };
  const Graph graph = record([](Graph& to, NodeId x) {
    return to.call(scale(), {{"x", x}}, {{"factor", 1.25}}, {}, {.wanted = {"flat"}});
  });
  const Graph twin = record([](Graph& to, NodeId x) { return spelt_out(to, x, 1.25); });
  const Executor executor = run_like(graph, twin, LibraryLowering{test_device()}.lower(graph));
  CHECK(kinds_in(executor.dag()).size() == 9);
  CHECK(executor.temporary_bytes() < 5 * 64 * 64 * 4);
}

TEST_CASE("training keeps every output of a call, and Graphviz shows them", "[call]") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {3, 4});
  const auto outputs = graph.call(op::operation<Scale>(), {{"x", x}}, {{"factor", 2}}, "it");
  graph.output("y", graph.apply(ops::relu, {outputs.at("out")}));
  Graph twin;
  const auto exact = spelt_out(twin, twin.input("x", DType::f32, {3, 4}), 2);
  twin.output("y", twin.apply(ops::relu, {exact.at("out")}));

  const LibraryLowering lowering{test_device()};
  const LoweredGraph lowered = lowering.lower_with_mapping(graph, LoweringMode::training);
  const Executor executor = run_like(graph, twin, lowered.dag);
  const int sums = outputs.at("sums").index;
  CHECK(worst_error(download(test_device(), executor.resolve(lowered.values[sums].value())),
                    interpret(twin, Sources{twin}.views, {})[exact.at("sums").index]) < 1e-5);
  CHECK(lowered.mapping[sums] == 1);
  CHECK(!lowering.lower_with_mapping(graph).values[sums]);
  CHECK_THAT(to_graphviz(lowered.dag),
             ContainsSubstring(R"("it\nscale\nthreads 32\nf32[3, 4]\nf32[3]")"));
}

TEST_CASE("an operation that refuses its operand's strides gets a copy", "[call]") {
  Graph graph;
  Graph twin;
  const auto transposed = [](Graph& to) {
    return to.apply(ops::Transpose{{1, 0}}, {to.input("x", DType::f32, {3, 4})});
  };
  graph.output("sums", graph.call(scale(), {{"x", transposed(graph)}}).at("sums"));
  twin.output("sums", spelt_out(twin, transposed(twin), 1).at("sums"));
  CHECK(kernels_like(graph, twin) == Kinds{"copy", "scale"});
}

TEST_CASE("an operand that is read and written keeps its old value for other nodes", "[call]") {
  const auto record = [](const auto& accumulate) {
    Graph graph;
    const NodeId x = graph.input("x", DType::f32, {32});
    const NodeId start = graph.apply(ops::abs, {x});
    graph.output("total", accumulate(graph, start, x));
    graph.output("start", start);
    return graph;
  };
  const Graph graph = record([](Graph& to, NodeId start, NodeId x) {
    return to.call(op::operation<Accumulate>(), {{"total", start}, {"x0", x}, {"x1", start}})
        .at("total");
  });
  const Graph twin = record([](Graph& to, NodeId start, NodeId x) {
    return to.apply(ops::add, {to.apply(ops::add, {start, x}), start});
  });
  CHECK(kernels_like(graph, twin) == Kinds{"abs", "copy", "accumulate"});
}

TEST_CASE("a call can be rewired, and its further outputs cannot", "[call]") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {3, 4});
  const auto outputs = graph.call(scale(), {{"x", x}}, {}, "it");
  const NodeId negated = graph.apply(ops::negate, {x});
  const NodeId column = graph.apply(ops::Reshape{{3, 1}}, {outputs.at("sums")});
  CHECK_THROWS_WITH(graph.rewire(outputs.at("out"), 0, graph.apply(ops::add, {x, column})),
                    ContainsSubstring("cycle"));
  CHECK_THROWS_WITH(graph.rewire(outputs.at("sums"), 0, negated),
                    "result 'it.sums' is an output of scale 'it'; rewire its users");
  graph.rewire(outputs.at("out"), 0, negated);
  graph.output("sums", outputs.at("sums"));
  Graph twin;
  twin.output("sums", spelt_out(twin, twin.input("x", DType::f32, {3, 4}), -1).at("sums"));
  CHECK(kernels_like(graph, twin) == Kinds{"negate", "scale"});
  CHECK_THROWS_WITH(Forgetful{}.lower(graph),
                    ContainsSubstring("cannot lower scale 'it': its lowering gave no 'sums'"));
}

TEST_CASE("a tuned winner reaches a graph", "[call]") {
  const Device device = test_device();
  const TensorView x{nullptr, DType::f32, {400, 30}};
  DispatchTable table;
  table.add(
      {scale().check({.tensors = {{"x", x}}}).key(device), {{.name = "threads 64", .us = 1}}});
  use_table(table);
  Graph graph;
  graph.output("y",
               graph.call(scale(), {{"x", graph.input("x", DType::f32, {400, 30})}}).at("out"));
  CHECK(LibraryLowering{device}.lower(graph)[1].config == "threads 64");
  CHECK(LibraryLowering{device.target()}.lower(graph)[1].config == "threads 32");
}

TEST_CASE("a tuned winner of a norm reaches the graph's own op", "[call]") {
  const Device device = test_device();
  const TensorView x{nullptr, DType::f16, {24, 2000}};
  const op::AnyCall call = op::operation<library::RmsNorm>().check({.tensors = {{"x", x}}});
  const std::vector<Candidate> candidates = call.candidates(device.target());
  REQUIRE(candidates.size() > 1);
  DispatchTable table;
  table.add({call.key(device), {{.name = candidates.back().name, .us = 1}}});
  use_table(table);
  Graph graph;
  graph.output("y", graph.apply(ops::RmsNorm{}, {graph.input("x", DType::f16, {24, 2000})}));
  const Trial trial{device, graph, LibraryLowering{device}};
  CHECK(trial.lowered().dag[1].config == candidates.back().name);
  CHECK(trial.error() < 0x1p-10);
}

TEST_CASE("a library operation with two outputs is one kernel", "[call]") {
  const auto record = [](const auto& add_and_normalise) {
    Graph graph;
    const NodeId x = graph.input("x", DType::f32, {open_batch, 3, 40});
    const auto [out, sum] = add_and_normalise(graph, x, graph.apply(ops::abs, {x}));
    graph.output("out", out);
    graph.output("sum", sum);
    return graph.with_batch(5);
  };
  const Graph graph = record([](Graph& to, NodeId x, NodeId residual) {
    const auto outputs = to.call(op::operation<library::AddRmsNorm>(),
                                 {{"x", x}, {"residual", residual}}, {{"eps", 0.5}});
    return std::pair{outputs.at("out"), outputs.at("sum")};
  });
  const Graph twin = record([](Graph& to, NodeId x, NodeId residual) {
    const NodeId sum = to.apply(ops::add, {x, residual});
    return std::pair{to.apply(ops::RmsNorm{0.5F}, {sum}), sum};
  });
  CHECK(kernels_like(graph, twin) == Kinds{"abs", "add_rms_norm"});
}

TEST_CASE("the graph's own ops infer the shapes that their operations' checks do", "[call]") {
  Graph graph;
  const auto input = [&](GraphShape shape) {
    return graph.input(std::to_string(graph.size()), DType::f16, std::move(shape));
  };
  const auto type_of = [&](const std::map<std::string, NodeId>& outputs) {
    return graph[outputs.at("out")].type.describe();
  };
  const NodeId a = input({open_batch, 1, 7, 16});
  const NodeId b = input({3, 16, 24});
  CHECK(type_of(graph.call(op::operation<library::Matmul>(), {{"a", a}, {"b", b}})) ==
        graph[graph.apply(ops::Matmul{}, {a, b})].type.describe());

  const NodeId q = input({open_batch, 4, 9, 64});
  const NodeId k = input({open_batch, 2, 30, 64});
  CHECK(type_of(graph.call(op::operation<library::Attention>(), {{"q", q}, {"k", k}, {"v", k}})) ==
        graph[graph.apply(ops::Attention{}, {q, k, k})].type.describe());

  const auto channels_first = [&](NodeId x) {
    return graph.apply(ops::Transpose{{0, 3, 1, 2}}, {x});
  };
  const auto as_nhwc = [&](NodeId x) {
    return graph[graph.apply(ops::Transpose{{0, 2, 3, 1}}, {x})].type.describe();
  };
  const NodeId x = input({open_batch, 17, 12, 8});
  const NodeId weight = input({16, 3, 2, 4});
  const ops::Conv2d conv{.stride = {2, 3}, .padding = {1, 1}, .dilation = {2, 2}, .groups = 2};
  CHECK(
      type_of(graph.call(
          op::operation<library::Conv2d>(), {{"x", x}, {"weight", weight}},
          {{"stride", std::vector<i64>{2, 3}}, {"padding", 1}, {"dilation", 2}, {"groups", 2}})) ==
      as_nhwc(graph.apply(conv, {channels_first(x), channels_first(weight)})));
  const ops::Pool pool{.window = {3, 3}, .stride = {{2, 2}}, .padding = {1, 1}};
  CHECK(type_of(graph.call(op::operation<library::Pool>(), {{"x", x}},
                           {{"window", 3}, {"stride", 2}, {"padding", 1}})) ==
        as_nhwc(graph.apply(pool, {channels_first(x)})));
}
