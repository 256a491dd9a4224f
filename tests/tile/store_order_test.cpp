// A kernel that is right when threads do its copies is right when TMA does them.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <vector>

import cubist.inspect;
import cubist.tile_harness;

using namespace cubist;

namespace {

constexpr int side = 96;
constexpr int tile_rows = 64;
constexpr int tile_columns = 32;

RegisterTile<f32> in_fragments(const RegisterTile<f32>& tile) {
  return tile.with_layout(TileLayout::fragment(tile.rows(), tile.columns(), 4));
}

RegisterTile<f32> fragments_of(f32 value) {
  return in_fragments(RegisterTile<f32>::filled(tile_rows, tile_columns, value));
}

enum class Read : u8 { nothing, registers, shared, ring };
enum class Write : u8 { fragments, shared, threads, add_fragments, add_shared, lent };
enum class Actors : u8 { block, teams, roles, cluster, grid };

struct Corner {
  int row = 0;
  int column = 0;
};

/// One actor reads a tile of `y`, adds a number to it, and writes it to another place in `y`.
struct Step {
  int actor = 0;
  Read read = Read::nothing;
  Write write = Write::fragments;
  Corner from;
  Corner to;
};

/// The steps run in turn, with a barrier after each, and all of them `trips` times.
struct Script {
  Actors actors = Actors::block;
  bool uses_mbarrier = false;
  int trips = 1;
  std::vector<Step> steps;
};

Script script_of(int seed) {
  std::mt19937 random(seed);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto corner = [&] { return Corner{.row = 16 * below(4), .column = 16 * below(3)}; };
  Script script{.actors = static_cast<Actors>(seed % 5),
                .uses_mbarrier = below(2) == 0,
                .trips = 1 + below(2)};
  const bool only_writes = below(3) == 0;
  for (int left = 2 + below(3); left > 0; --left) {
    script.steps.push_back({.actor = script.actors == Actors::block ? 0 : below(2),
                            .read = static_cast<Read>(only_writes ? 0 : below(4)),
                            .write = static_cast<Write>(below(2) == 0 ? 0 : below(6)),
                            .from = corner(),
                            .to = corner()});
  }
  return script;
}

std::vector<f64> outcome_of(const Script& script, std::vector<f64> y) {
  for (int number = 0; number < script.trips * std::ssize(script.steps); ++number) {
    const int index = number % static_cast<int>(script.steps.size());
    const Step& step = script.steps[index];
    const std::vector<f64> before = y;
    const bool adds = step.write == Write::add_fragments || step.write == Write::add_shared;
    for (int i = 0; i < tile_rows * tile_columns; ++i) {
      const auto place = [&](Corner at) {
        return (at.row + i / tile_columns) * side + at.column + i % tile_columns;
      };
      const bool reads = step.read != Read::nothing && place(step.from) < side * side;
      if (place(step.to) < side * side) {
        y[place(step.to)] = (adds ? before[place(step.to)] : 0) + index + 1 +
                            (reads ? before[place(step.from)] : 0);
      }
    }
  }
  return y;
}

RegisterTile<f32> read_tile(Scope& s, Read how, const TensorTile<f32>& from,
                            const SharedTile<f32>& room) {
  if (how == Read::registers) {
    return to_registers(from, tile_rows, tile_columns);
  }
  if (how == Read::shared) {
    copy(room, from);
    return to_registers(room);
  }
  if (how == Read::ring && current_team().count == 1) {
    const Ring ring{s, 1, TileSpec<f32>{tile_rows, tile_columns}};
    ring.load(from);
    const auto slot = ring.acquire();
    const RegisterTile<f32> tile = to_registers(slot.tile());
    slot.release();
    return tile;
  }
  return how == Read::ring ? read_tile(s, Read::shared, from, room) : fragments_of(0);
}

void write_tile(Write how, const TensorTile<f32>& to, const RegisterTile<f32>& tile,
                const SharedTile<f32>& room) {
  switch (how) {
    case Write::fragments:
      return copy(to, tile);
    case Write::shared:
      copy(room, tile);
      return copy(to, room);
    case Write::threads:
      return copy(to, tile, {.staging = no_staging});
    case Write::add_fragments:
      return copy(to, tile, AtomicOp::add);
    case Write::add_shared:
      copy(room, tile);
      return copy(to, room, AtomicOp::add);
    case Write::lent:
      return copy(to, tile, {.staging = room});
  }
}

/// A barrier among all the actors.
std::function<void()> meeting_of(Scope& s, const Script& script) {
  if (script.actors == Actors::cluster) {
    return [&s] { s.sync_cluster(); };
  }
  const int threads = script.actors == Actors::teams || script.actors == Actors::roles ? 256 : 128;
  if (script.actors != Actors::grid && !script.uses_mbarrier) {
    if (threads == 128) {
      return [&s] { s.sync_block(); };
    }
    return [barrier = s.named_barrier(threads)] { barrier.sync(); };
  }
  if (script.actors != Actors::grid) {
    return [barrier = s.mbarriers("meeting", 1, threads)[0]] {
      barrier.wait(barrier.arrive_with_token());
    };
  }
  return [&s, count = s.zeroed_workspace<i32>("count", 1)] {
    s.sync_block();
    s.if_(s.thread_index() == 0, [&] {
      fence();
      const Value<i32> goal = (atomic_add(count.pointer(0), 1) / 2 + 1) * 2;
      s.while_([&] { return atomic_load(count.pointer(0)) < goal; }, [] {});
      fence();
    });
    s.sync_block();
  };
}

void play(Scope& s, InOut<f32, 2> y, const Script& script) {
  const bool has_blocks = script.actors >= Actors::cluster;
  s.grid(has_blocks ? 2 : 1);
  if (script.actors == Actors::cluster) {
    s.set_cluster_size(2);
  }
  s.set_block_size(has_blocks || script.actors == Actors::block ? 128 : 256);
  const std::function<void()> meet = meeting_of(s, script);
  const auto act = [&](const Value<i32>& actor) {
    const SharedTile room{s, "room", TileSpec<f32>{tile_rows, tile_columns}};
    for ([[maybe_unused]] const auto trip : s.range(script.trips).unrolled(script.trips == 1)) {
      for (int number = 0; const Step& step : script.steps) {
        ++number;
        s.if_(actor == step.actor, [&] {
          const auto tile =
              in_fragments(read_tile(s, step.read, y.at(step.from.row, step.from.column), room));
          if (step.read == Read::registers) {
            sync_team();
          }
          write_tile(step.write, y.at(step.to.row, step.to.column), tile + number, room);
        });
        meet();
      }
    }
  };
  if (script.actors == Actors::teams) {
    roles(s, consumers(2, act));
  } else if (script.actors == Actors::roles) {
    roles(s, consumers(1, [&] { act(0); }), consumers(1, [&] { act(1); }));
  } else {
    act(s.block_index());
  }
}

int count_of(const Program& program, const std::string& text) {
  const std::string source = cuda_source(program);
  int count = 0;
  for (auto at = source.find(text); at != std::string::npos; at = source.find(text, at + 1)) {
    ++count;
  }
  return count;
}

/// Runs a kernel of `y` under no spec and under exact ones, and checks what it leaves there.
template <class Kernel>
void check_all_ways(const Kernel& kernel, const std::function<f64(int, int, f64)>& expected) {
  const Device device = testing::test_device();
  for (const bool exact : {false, true}) {
    CAPTURE(exact);
    const Tensor y = testing::integers_on(device, DType::f32, {side, side}, 1);
    std::vector<f64> values = testing::values_on(device, y);
    testing::run(device, exact ? expand(sm_90a, kernel, y) : expand(sm_90a, kernel), y);
    for (int i = 0; i < side * side; ++i) {
      values[i] = expected(i / side, i % side, values[i]);
    }
    CHECK((testing::values_on(device, y) == values));
  }
}

}  // namespace

TEST_CASE("steps that barriers order give one result, whatever the spec and the target",
          "[order]") {
  const int seed = GENERATE(range(0, 100));
  CAPTURE(seed);
  const Script script = script_of(seed);
  const Device device = testing::test_device();
  const auto check = [&](const Target& target, const TensorSpec& spec) {
    CAPTURE(name_of(target));
    const Tensor y = testing::integers_on(device, DType::f32, {side, side}, seed);
    const std::vector<f64> expected = outcome_of(script, testing::values_on(device, y));
    device.load(expand(target, play, spec, script))(y);
    CHECK((testing::values_on(device, y) == expected));
  };
  check(sm_90a, shape(side, side));
  if (seed % 2 == 0) {
    check(sm_90a, TensorSpec{});
  } else if (!script.uses_mbarrier && script.actors != Actors::cluster) {
    check(sm_80, shape(side, side));
  }
}

TEST_CASE("a thread finds what it stored with no barrier, in a loop too", "[order]") {
  check_all_ways(
      [](Scope& s, InOut<f32, 2> y) {
        s.grid(1, 128);
        for ([[maybe_unused]] const auto i : s.range(3)) {
          copy(y.at(0, 0), to_registers(y.at(0, 0), tile_rows, tile_columns) + fragments_of(1));
        }
      },
      [](int row, int column, f64 old) { return old + (row < 64 && column < 32 ? 3 : 0); });
}

TEST_CASE("of two stores to an output that overlap, the later one stays", "[order]") {
  check_all_ways(
      [](Scope& s, Out<f32, 2> y) {
        s.grid(1, 128);
        copy(y.at(0, 0), fragments_of(1));
        copy(y.at(0, 24), fragments_of(2));
      },
      [](int row, int column, f64 old) {
        return row < 64 && column < 56 ? 1 + static_cast<int>(column >= 24) : old;
      });
}

TEST_CASE("a ring's producer loads what its consumer stored before it freed the slot", "[order]") {
  check_all_ways(
      [](Scope& s, InOut<f32, 2> y) {
        s.grid(1);
        const Ring ring{s, 1, TileSpec<f32>{tile_rows, tile_columns}};
        const auto load = [&] {
          for ([[maybe_unused]] const auto i : s.range(3)) {
            ring.load(y.at(0, 0));
          }
        };
        const auto add = [&] {
          ring.consume(3, [&](auto old) { copy(y.at(0, 0), to_registers(old) + fragments_of(1)); });
        };
        roles(s, producer(load), consumers(1, add));
      },
      [](int row, int column, f64 old) { return old + (row < 64 && column < 32 ? 3 : 0); });
}

TEST_CASE("threads may return while their store is in flight", "[order]") {
  check_all_ways(
      [](Scope& s, Out<f32, 2> y) {
        s.grid(2, 128);
        copy(y.at(0, s.block_index() * 32), fragments_of(1));
        s.if_(s.block_index() == 0, [&] { s.return_(); });
        copy(y.at(0, 64), fragments_of(1));
      },
      [](int row, int /*column*/, f64 old) { return row < 64 ? 1 : old; });
}

TEST_CASE("an output in place is ordered with its input", "[order]") {
  const auto kernel = [](Scope& s, In<f32, 2> x, Out<f32, 2> y) {
    s.grid(1, 128);
    copy(y.at(0, 0), fragments_of(5));
    s.sync_block();
    s.if_(s.thread_index() == 0, [&] { y(64, 0) = x(63, 0); });
  };
  const Device device = testing::test_device();
  const Tensor y = testing::zeros_on(device, DType::f32, {side, side});
  testing::run(
      device,
      expand(sm_90a, kernel, shape(side, side).named("x"), shape(side, side).in_place_with("x")), y,
      y);
  CHECK(testing::values_on(device, y)[64 * side] == 5);
}

TEST_CASE("stores that nothing can observe get no wait and no fence", "[order]") {
  constexpr const char* wait = "bulk_wait<";
  const auto waits_in = [&](const auto& kernel) {
    const Program program = expand(sm_90a, kernel, shape(side, side));
    CHECK(count_of(program, "fence.proxy.async.global") == 0);
    CHECK(count_of(program, "cp.async.bulk.tensor") > 0);
    return count_of(program, wait);
  };
  const auto side_by_side = [](Scope& s, InOut<f32, 2> y) {
    s.grid(1, 128);
    for (int column = 0; column < side; column += tile_columns) {
      copy(y.at(s.block_index() * 64, s.block_index() * 96 + column), fragments_of(1));
    }
    s.sync_block();
  };
  CHECK(waits_in(side_by_side) == 0);

  for (const bool is_final : {false, true}) {
    const auto in_a_loop = [&](Scope& s, Out<f32, 2> y) {
      s.grid(1, 128);
      for (const auto i : s.range(3)) {
        s.sync_block();
        copy(y.at(0, i * tile_columns), fragments_of(1), {.is_final = is_final});
      }
    };
    CHECK(waits_in(in_a_loop) == (is_final ? 0 : 1));
  }
}
