#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

import cubist.refusals;

using namespace cubist;
using namespace cubist::refusals;

namespace {

using Matrix = InOut<f32, 2>;

}  // namespace

TEST_CASE("a register tile gives a thread at most 1024 elements") {
  const auto kernel = [](Scope&, Matrix) {
    blame_next_line();
    accumulator(480, 640);
  };
  refusal(kernel).says({"480 x 640", "more than 1024", "more warps"});
}

TEST_CASE("a tile's extents are known at expansion") {
  const auto kernel = [](Scope& s, Matrix x) {
    blame_next_line();
    static_cast<void>(to_registers(x.at(0, 0), 1, s.sm_count()));
  };
  refusal(kernel).says({"needed at expansion", "shape(dynamic, 1024)"});
}

TEST_CASE("a tensor of one axis holds no matrix") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    static_cast<void>(to_registers(x.select(0, 0).at(0), 4, 16));
  };
  refusal(kernel).says({"has one axis", "not 4 x 16", "broadcasts"});
}

TEST_CASE("only a tile of 1 x 1 is a value") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    static_cast<void>(row_sum(to_registers(x.at(0, 0), 4, 16)).value());
  };
  refusal(kernel).says({"this one is 4 x 1", "team_sum()"});
}

TEST_CASE("a part of a register tile must fit, and a reshape keeps its elements") {
  const bool reshapes = GENERATE(true, false);
  const auto kernel = [&](Scope&, Matrix x) {
    const auto tile = to_registers(x.at(0, 0), 4, 16);
    blame_next_line();
    static_cast<void>(reshapes ? tile.reshaped(3, 20) : tile.columns(10, 8));
  };
  refusal(kernel).says({reshapes ? "4 x 16 cannot be reshaped to 3 x 20" : "8 columns from 10"});
}

TEST_CASE("register tiles of different shapes do not combine") {
  const auto kernel = [](Scope&, Matrix x) {
    const auto tile = to_registers(x.at(0, 0), 64, 32);
    blame_next_line();
    copy(x.at(0, 0), tile + tile.columns(0, 16));
  };
  refusal(kernel).says({"64 x 32 and 64 x 16", "axis of length 1"});
}

TEST_CASE("a shared tile's swizzle divides its rows") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    const SharedTile tile{s, "keys", TileSpec<bf16>{64, 24}.swizzled(SwizzleWidth::b32)};
  };
  refusal(kernel).says({"keys is 64 x 24 of bf16", "swizzle must divide"});
}

TEST_CASE("a part of a shared tile must fit") {
  const auto kernel = [](Scope& s, Matrix x) {
    const SharedTile<f32> tile{s, "tile", {64, 32}};
    blame_next_line();
    copy(x.at(0, 0), tile.rows(48, 32));
  };
  refusal(kernel).says({"32 from 48", "axis of 64"});
}

TEST_CASE("a product's shapes must agree") {
  const auto kernel = [](Scope& s, Matrix) {
    const SharedTile<bf16> a{s, "a", {64, 32}};
    const SharedTile<bf16> b{s, "b", {128, 32}};
    auto sum = accumulator(64, 128);
    blame_next_line();
    mma(sum, a, b);
  };
  refusal(kernel).says({"64 x 32", "one of 128 x 32", "transposed()"});
}

TEST_CASE("a product must fit what it is added to") {
  const auto into_accumulator = [](Scope& s, Matrix) {
    const SharedTile<bf16> a{s, "a", {64, 8}};
    auto sum = accumulator(64, 32);
    blame_next_line();
    mma(sum, a, a.transposed());
  };
  refusal(into_accumulator).says({"64 x 8 by 8 x 64", "accumulator of 64 x 32"});
  const auto onto_tile = [](Scope& s, Matrix) {
    const SharedTile<bf16> a{s, "a", {64, 8}};
    blame_next_line();
    static_cast<void>(dot(a, a.transposed(), RegisterTile<f32>::filled(2, 64, 0)));
  };
  refusal(onto_tile).says({"2 x 64", "product of 64 x 64"});
}

TEST_CASE("a product's operands are of one kind") {
  const auto kernel = [](Scope& s, Matrix) {
    const SharedTile<bf16> b{s, "b", {64, 64}};
    blame_next_line();
    static_cast<void>(dot(dot(b, b), b));
  };
  refusal(kernel).says({"f32 by bf16", "cast<T>()"});
}

TEST_CASE("a ring that is too deep is refused with a table of the buffers") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    const Ring ring{s, {.depth = 8, .name = "stages"}, TileSpec<f32>{128, 64}};
  };
  refusal(kernel).says({"sm_90a has 232448", "fewer stages", "262144  stages"});
}

TEST_CASE("roles must agree with the block's size") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    roles(s, producer([] {}), consumers(2, [] {}));
  };
  refusal(kernel).says({"128 threads already", "needs 384", "leave the thread count out"});
}

TEST_CASE("a step of consume runs to its end") {
  const bool breaks = GENERATE(true, false);
  const auto kernel = [&](Scope& s, Matrix) {
    const Ring ring{s, 2, TileSpec<f32>{8, 8}};
    ring.consume(4, [&](auto step, auto /*tile*/) {
      blame_next_line();
      s.if_(step > 1, [&] { breaks ? s.break_() : s.continue_(); });
    });
  };
  refusal(kernel).says({breaks ? "break_" : "continue_", "never be released", "s.if_()"});
}

TEST_CASE("no thread returns before the wait at a kernel's end") {
  const auto kernel = [](Scope& s, Matrix x) {
    s.set_cluster_size(2);
    const Ring ring{s, 2, tile_of(x, 64, 64).multicast()};
    blame_next_line();
    s.if_(s.warp() == 0, [&] { s.return_(); });
  };
  refusal(kernel).says({"s.return_()", "multicast ring", "s.if_()"});
}

TEST_CASE("a shared tile is reused only as one that fits") {
  const auto kernel = [](Scope& s, Matrix) {
    const SharedTile<bf16> tile{s, "tile", {64, 64}};
    blame_next_line();
    static_cast<void>(tile.reused_as(TileSpec<f32>{64, 64}));
  };
  refusal(kernel).says({"8192 bytes", "cannot hold one of 16384"});
}

TEST_CASE("only TMA rounds to tf32") {
  const auto kernel = [](Scope& s, Matrix x) {
    const SharedTile<tf32> tile{s, "tile", {8, 64}};
    blame_next_line();
    copy(tile, x.at(0, 0).rounded_to_tf32());
  };
  refusal(kernel, sm_80).says({"only a load by TMA", "cast<tf32>()"});
}

TEST_CASE("several teams do not each fill a whole slot") {
  const bool loads = GENERATE(true, false);
  const auto kernel = [&](Scope& s, Matrix x) {
    const Ring ring{s, 2, tile_of(x, 64, 32)};
    const auto fill = [&] {
      blame_next_line();
      loads ? ring.load(x.at(0, 0)) : ring.store(accumulator(64, 32));
    };
    roles(s, consumers(2, fill).with_warps(2));
  };
  refusal(kernel).says({"2 teams would fill a whole tile", "share", "teams_fill_in_turn"});
}

TEST_CASE("teams that fill a ring in turn each keep their own slots") {
  const auto kernel = [](Scope& s, Matrix x) {
    const Ring ring{s, {.depth = 3, .teams_fill_in_turn = true}, tile_of(x, 64, 32)};
    blame_next_line();
    roles(s, consumers(2, [&] { ring.load(x.at(0, 0)); }).with_warps(2));
  };
  refusal(kernel).says({"2 teams fill ring in turn", "not 3"});
}

TEST_CASE("a ring that the block has loaded is not loaded by a role too") {
  const auto kernel = [](Scope& s, Matrix x) {
    const Ring ring{s, 2, tile_of(x, 64, 32)};
    ring.load(x.at(0, 0));
    blame_next_line();
    roles(s, consumers(1, [&] { ring.load(x.at(0, 0)); }));
  };
  refusal(kernel).says({"more than one role", "its own ring"});
}
