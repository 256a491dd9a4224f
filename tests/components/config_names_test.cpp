// Dispatch tables keep their winners by name.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <optional>
#include <string>

import cubist.kernels.components;

using namespace cubist;

TEST_CASE("a pipeline config and its name give each other") {
  const auto [name, config] = GENERATE(table<std::string, PipelineConfig>({
      {"128x256", {}},
      {"128x256 cluster 2x1 band 2 deferred",
       {.cluster_rows = 2, .defers_stores = true, .band = 2}},
      {"64x8 swapped solo splits 11 per-sm 2",
       {.tile_rows = 64,
        .tile_columns = 8,
        .consumers = 1,
        .splits = 11,
        .swapped = true,
        .blocks_per_sm = 2}},
      {"192x256 trio layers 4", {.tile_rows = 192, .consumers = 3, .cluster_layers = 4}},
      {"128x256 cluster 1x2 step 2 stages 3",
       {.step_bytes = 256, .stages = 3, .cluster_columns = 2}},
      {"128x208 ping-pong cluster 2x1 cta-group 2 stream-k",
       {.tile_columns = 208,
        .ping_pong = true,
        .cluster_rows = 2,
        .stream_k = true,
        .cta_group = 2}},
  }));
  CHECK(describe(config) == name);
  CHECK(parse_pipeline_config(name) == config);
}

TEST_CASE("a convolution's stored name for a cluster is read as one that shares the filters") {
  CHECK(parse_pipeline_config("128x256 multicast 2") == PipelineConfig{.cluster_rows = 2});
  CHECK(parse_pipeline_config("128x256 swapped multicast 2") ==
        PipelineConfig{.cluster_columns = 2, .swapped = true});
}

TEST_CASE("what is not a pipeline config's name is not parsed") {
  const std::string name =
      GENERATE("", "128", "128x", "128x64x", "-128x64", "128x64 gathered",
               "128x256 buffered tma warps 2x4", "halo rows 4 per-sm 4", "128x64 splits",
               "128x64 splits 0", "128x64 step 99999999999", "128x64 cluster 2");
  CHECK_FALSE(parse_pipeline_config(name).has_value());
}
