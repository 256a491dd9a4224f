#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;

TEST_CASE(
    "a schedule gives each tile of each batch to one block, for shapes known only at launch") {
  const auto kernel = [](Scope& s, InOut<i32, 3> visits) {
    const TileSchedule schedule{s,
                                {.rows = visits.extent(1) * 16,
                                 .columns = visits.extent(2) * 8,
                                 .tile_rows = 16,
                                 .tile_columns = 8,
                                 .batches = visits.extent(0),
                                 .cluster_rows = 2,
                                 .band = 3}};
    s.set_block_size(1);
    for (const auto tile : schedule.tiles()) {
      s.if_(tile.row / 16 < visits.extent(1),
            [&] { atomic_add(visits.pointer(tile.batch, tile.row / 16, tile.column / 8), 1); });
    }
  };
  const Device device = testing::test_device();
  const Program program = expand(sm_90a, kernel);
  for (const Extents& extents : {Extents{2, 15, 7}, Extents{1, 1, 1}, Extents{3, 0, 2}}) {
    const Tensor visits = testing::zeros_on(device, DType::i32, extents);
    testing::run(device, program, visits);
    CHECK(device.download<i32>(visits) == std::vector<i32>(visits.size(), 1));
  }
}

TEST_CASE("each layer of a cluster gets each tile, in a persistent grid or not") {
  const auto kernel = [](Scope& s, bool persistent, InOut<i32, 3> visits) {
    const TileSchedule schedule{s,
                                {.rows = visits.extent(1),
                                 .columns = visits.extent(2),
                                 .tile_rows = 1,
                                 .tile_columns = 1,
                                 .cluster_columns = 2,
                                 .cluster_layers = 2,
                                 .persistent = persistent}};
    s.set_block_size(1);
    for (const auto tile : schedule.tiles()) {
      atomic_add(visits.pointer(tile.layer, tile.row, tile.column), s.cluster_rank() + 1);
    }
  };
  const Device device = testing::test_device({.sm_count = 8});
  const Tensor visits = testing::zeros_on(device, DType::i32, {2, 5, 6});
  testing::run(device, expand(sm_90a, kernel, GENERATE(true, false), visits), visits);

  std::vector<i32> expected(2 * 5 * 6);
  for (int i = 0; i < 2 * 5 * 6; ++i) {
    expected[i] = i / 30 * 2 + i % 2 + 1;
  }
  CHECK(device.download<i32>(visits) == expected);
}

TEST_CASE("a role's teams take a block's tiles in turn") {
  const auto kernel = [](Scope& s, Out<i32> turns, InOut<i32> teams) {
    const TileSchedule schedule{
        s, {.rows = turns.extent(0), .columns = 1, .tile_rows = 1, .tile_columns = 1}};
    const auto count = [&] {
      Var<i32> turn = 0;
      for (const auto tile : schedule.tiles()) {
        in_leader([&] { turns(tile.row) = turn % 3 + 1; });
        turn += 1;
      }
    };
    const auto take = [&](const Value<i32>& team) {
      for (const auto tile : schedule.tiles_in_turn()) {
        in_leader([&] { atomic_add(teams.pointer(tile.row), team + 1); });
      }
    };
    roles(s, producer(count), consumers(3, take));
  };
  const Device device = testing::test_device();
  const int tiles = GENERATE(1, 7 * testing::test_device().target().sm_count + 1);
  const Tensor turns = device.allocate(DType::i32, {tiles});
  const Tensor teams = testing::zeros_on(device, DType::i32, {tiles});
  testing::run(device, expand(sm_90a, kernel), turns, teams);
  CHECK(device.download<i32>(teams) == device.download<i32>(turns));
  CHECK(device.download<i32>(teams).back() == (tiles == 1 ? 1 : 2));
}

TEST_CASE("a triangular schedule deals each tile once, a long one with a short one", "[handover]") {
  const auto kernel = [](Scope& s, InOut<i32, 2> visits, InOut<i32> work) {
    const TileSchedule schedule{s,
                                {.rows = visits.extent(1),
                                 .columns = 1,
                                 .tile_rows = 1,
                                 .tile_columns = 1,
                                 .batches = visits.extent(0),
                                 .triangular = true}};
    s.set_block_size(1);
    for (const auto tile : schedule.tiles()) {
      atomic_add(visits.pointer(tile.batch, tile.row), 1);
      work(s.block_index()) += tile.row + 1;
    }
  };
  const Device device = testing::test_device({.sm_count = 4});
  const int blocks = device.target().sm_count;
  const Program program = expand(device.target(), kernel);
  for (const Extents& extents : {Extents{1, 1}, Extents{3, 0}, Extents{3, 7}, Extents{blocks, 8}}) {
    const Tensor visits = testing::zeros_on(device, DType::i32, extents);
    const Tensor work = testing::zeros_on(device, DType::i32, {blocks});
    testing::run(device, program, visits, work);
    CHECK(device.download<i32>(visits) == std::vector<i32>(visits.size(), 1));
    if (extents[1] == 8) {
      CHECK(device.download<i32>(work) == std::vector(blocks, 36));
    }
  }
}
