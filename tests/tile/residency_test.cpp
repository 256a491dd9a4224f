// Grids whose blocks all wait for each other.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

struct Launch {
  int cluster_size = 1;
  int blocks_per_sm = 1;
  int shared_bytes = 160'000;
  bool is_by_sm_count = false;
  int polls = 0;  ///< after which a block gives up; 0 for never
};

/// Adds up, in `counts`, the blocks and those of them that saw all arrive.
Program meeting(const Launch& launch) {
  return expand(sm_90a, [=](Scope& s, InOut<i32> counts) {
    s.set_cluster_size(launch.cluster_size);
    s.set_blocks_per_sm(launch.blocks_per_sm);
    s.set_block_size(32);
    if (launch.is_by_sm_count) {
      s.grid(s.sm_count() / launch.cluster_size * launch.cluster_size);
    } else {
      persistent_grid(s);
    }
    const auto ballast = s.shared<i32>("ballast", launch.shared_bytes / 4);
    s.if_(s.thread_index() == 0, [&] {
      ballast(s.block_index()) = 1;
      atomic_add(counts.pointer(0), ballast(s.block_index()));
      const auto all_arrived = [&] { return atomic_load(counts.pointer(0)) == s.block_count(); };
      if (launch.polls == 0) {
        s.while_([&] { return !all_arrived(); }, [] {});
      } else {
        for ([[maybe_unused]] const auto poll : s.range(launch.polls)) {
          s.if_(all_arrived(), [&] { s.break_(); });
        }
      }
      s.if_(all_arrived(), [&] { atomic_add(counts.pointer(1), 1); });
    });
  });
}

/// The clusters of a launch, all of whose blocks must have met.
int clusters_that_meet(const Device& device, const Launch& launch) {
  const Tensor counts = testing::zeros_on(device, DType::i32, {2});
  device.load(meeting(launch))(counts);
  const std::vector<i32> found = device.download<i32>(counts);
  CHECK(found[1] == found[0]);
  return found[0] / launch.cluster_size;
}

Device simulated(int sm_count) {
  return Device::simulator({.sm_count = sm_count});
}

}  // namespace

TEST_CASE("a persistent grid has only the clusters that fit in the GPCs") {
  const auto [size, clusters] =
      GENERATE(table<int, int>({{1, 132}, {2, 66}, {3, 39}, {4, 29}, {8, 14}}));
  CHECK(clusters_that_meet(simulated(132), {.cluster_size = size}) == clusters);
}

TEST_CASE("a persistent grid has the blocks on an SM that were asked for, if they fit") {
  CHECK(clusters_that_meet(simulated(4), {.blocks_per_sm = 2, .shared_bytes = 1024}) == 8);
  CHECK(clusters_that_meet(simulated(4), {.blocks_per_sm = 3, .shared_bytes = 100'000}) == 8);
  CHECK(clusters_that_meet(simulated(4), {.cluster_size = 8}) == 1);
}

TEST_CASE("large clusters on every SM are reported to wait for ever") {
  CHECK(clusters_that_meet(simulated(132), {.cluster_size = 2, .is_by_sm_count = true}) == 66);
  CHECK_THROWS_WITH(
      clusters_that_meet(simulated(132), {.cluster_size = 4, .is_by_sm_count = true}),
      ContainsSubstring("16 blocks cannot start") && ContainsSubstring("s.resident_clusters()"));
}

TEST_CASE("a GPU runs all of a persistent grid at once, and no less than the simulator", "[gpu]") {
  const Device gpu = testing::gpu_or_skip();
  if (!gpu.target().has(Feature::clusters)) {
    SKIP("the GPU has no clusters");
  }
  const int sm_count = gpu.target().sm_count;
  const auto [blocks_per_sm, shared_bytes] =
      GENERATE(table<int, int>({{1, 160'000}, {2, 160'000}, {2, 100'000}, {4, 10'000}}));
  std::string capacities;
  for (int size = 1; size <= Target::max_cluster_size; ++size) {
    CAPTURE(size, blocks_per_sm, shared_bytes);
    Launch launch{size, blocks_per_sm, shared_bytes};
    const int modelled = clusters_that_meet(simulated(sm_count), launch);
    launch.polls = 1'000'000;
    const int real = clusters_that_meet(gpu, launch);
    CHECK((size <= 2 && blocks_per_sm <= 2 ? real == modelled : real >= modelled));
    capacities += " " + std::to_string(real) + " (" + std::to_string(modelled) + ")";
  }
  WARN("clusters of 1 to 8 on " << gpu.name() << " (and the simulator), with " << blocks_per_sm
                                << " blocks of " << shared_bytes << " bytes:" << capacities);
}
