// Tuned convolutions, in dispatch tables of version 1 too.
#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

import conv.harness;
import cubist.dispatch;

using namespace cubist;
using namespace cubist::testing;

namespace {

struct Tuned {
  Extents image;
  Extents filter;
  Conv2dOptions options;
  bool has_bias;
  std::string winner;
};

}  // namespace

TEST_CASE("the winners of a table that version 1 wrote are found and run") {
  if (!device().is_simulator()) {
    SKIP("the table is the simulator's");
  }
  const DispatchTable table = DispatchTable::load("tests/conv/version_1.json");
  REQUIRE(table.entries().size() == 5);
  use_table(table);
  const Device simulator = Device::simulator();
  const std::vector<Tuned> all{
      {{2, 6, 6, 128}, {32, 3, 3, 128}, {.padding = {1, 1}}, false, "64x32 swapped solo"},
      {{2, 6, 6, 16}, {24, 2, 2, 8}, {.stride = {2, 1}, .groups = 2}, true, "64x16 gathered"},
      {{2, 9, 9, 3}, {16, 3, 3, 3}, {}, false, "halo rows 2 per-sm 4"},
      {{2, 9, 9, 16}, {16, 3, 3, 1}, {.dilation = {2, 2}, .groups = 16}, false, "direct pixels 4"},
      {{2, 12, 12, 64}, {40, 1, 1, 64}, {}, false, "64x96 swapped ping-pong"}};
  for (const Tuned& tuned : all) {
    CAPTURE(tuned.winner);
    const Placed x = Placed::integers(DType::f16, {tuned.image});
    const Placed weight = Placed::integers(DType::f16, {tuned.filter}, 2);
    const Placed bias = Placed::integers(DType::f16, {{tuned.filter[0]}}, 3);
    Conv2dOptions options = tuned.options;
    options.bias = tuned.has_bias ? std::optional<TensorView>{bias} : std::nullopt;
    const Placed out{DType::f16, {conv2d_extents(x, weight, options)}};

    const op::Pick pick = conv2d_call(x, weight, out, options).pick(simulator);
    CHECK(pick.config == tuned.winner);
    CHECK(pick.is_tuned);
    CHECK(pick.is_exact);
    check_result(x, weight, out, options, true,
                 [&] { conv2d(simulator, x, weight, out, options); });

    // Ping-pong is no candidate where each block has one tile.
    const std::vector<Conv2dConfig> configs =
        conv2d_candidates(simulator.target(), Conv2dProblem::of(x, weight, out, options));
    CHECK((std::ranges::count(configs, tuned.winner, describe_conv2d) == 0) ==
          (&tuned == &all.back()));
  }
}

TEST_CASE("each config is read back from its name") {
  for (const Layer& layer : layers) {
    const TensorView x{nullptr, DType::f16, layer.image};
    const TensorView weight{nullptr, DType::f16, layer.filter};
    const Conv2dOptions options{.groups = layer.groups};
    const TensorView out{nullptr, DType::f16, conv2d_extents(x, weight, options)};
    const auto problem = Conv2dProblem::of(x, weight, out, options);
    const auto read = [&](const std::string& name) {
      const std::optional<Conv2dConfig> config = library::Conv2d::parse(sm_90a, problem, name);
      return config ? describe_conv2d(*config) : "nothing";
    };
    for (const Conv2dConfig& config : conv2d_candidates(sm_90a, problem)) {
      REQUIRE(read(describe_conv2d(config)) == describe_conv2d(config));
    }
    CHECK(read("halo rows 7 per-sm 2") == "halo rows 7 per-sm 2");
    CHECK(read("128x96 swapped multicast 2") == "128x96 swapped cluster 1x2");
    for (const char* name : {"", "halo rows 2", "direct pixels 4 more", "8x8 gathered"}) {
      CHECK(read(name) == "nothing");
    }
  }
}
