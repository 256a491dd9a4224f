#include <catch2/catch_test_macros.hpp>

import cubist.refusals;

using namespace cubist;
using namespace cubist::refusals;

namespace {

using Matrix = InOut<f32, 2>;

void fill(Scope& s, Out<f32, 2> y) {
  s.grid(1, 1);
  y(0, 0) = 1;
}

}  // namespace

TEST_CASE("an axis must exist") {
  const auto kernel = [](Scope& s, Matrix x) {
    blame_next_line();
    s.print("{}", Value<i64>{x.extent(2)});
  };
  refusal(kernel).says({"x has rank 2", "no axis 2"});
}

TEST_CASE("a constant index must lie within a static extent") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    x(8, 0) = 1;
  };
  refusal(kernel).says({"index 8", "axis 0 of x", "extent is 8"});
}

TEST_CASE("a tensor of any rank counts its indices") {
  const auto kernel = [](Scope&, Matrix x) {
    const InOut<f32, any_rank> any = x;
    blame_next_line();
    any(0, 0, 0) = 1;
  };
  refusal(kernel).says({"x has rank 2", "3 indices"});
}

TEST_CASE("a slice must fit its axis") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    x.slice(1, 60, 8)(0, 0) = 1;
  };
  refusal(kernel).says({"slice of 8 from 60", "axis 1 of x", "extent is 64"});
}

TEST_CASE("a permutation names each axis once") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    x.permuted({1, 1})(0, 0) = 1;
  };
  refusal(kernel).says({"(1, 1) is not an order of the 2 axes of x"});
}

TEST_CASE("a local array has no address") {
  const auto kernel = [](Scope& s, Matrix) {
    const auto local = s.local<i32>("counts", 4);
    blame_next_line();
    atomic_add(local.pointer(0), 1);
  };
  refusal(kernel).says({"counts has no address", "global and shared"});
}

TEST_CASE("a local array has a limit") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    s.local<f64>("table", 100, 100);
  };
  refusal(kernel).says({"table is too large", "16384 bytes"});
}

TEST_CASE("a pointer into an In cannot be written through") {
  const auto kernel = [](Scope&, Matrix x) {
    const In<f32, 2> input = x;
    blame_next_line();
    atomic_add(input.pointer(0, 0), 1);
  };
  refusal(kernel).says({"In tensor", "Out or InOut"});
}

TEST_CASE("too much shared memory is refused with a table of the buffers") {
  const auto kernel = [](Scope& s, Matrix) {
    s.shared<f32>("scores", 128, 128);
    s.mbarriers("full", 4, 1);
    blame_next_line();
    s.shared<bf16>("keys", 256, 128);
  };
  refusal(kernel, sm_89)
      .says({"needs 131104 bytes", "sm_89 has 101376", "smaller tiles or fewer stages",
             "\n     65536  scores\n     65536  keys\n        32  full"});
}

TEST_CASE("a requirement that fails at expansion fills in its numbers") {
  const auto kernel = [](Scope& s, Matrix x) {
    blame_next_line();
    s.require(x.extent(0) % 3 == 0, "{} rows do not divide by {}", x.extent(0), 3);
  };
  refusal(kernel).says({"8 rows do not divide by 3"});
}

TEST_CASE("a spec has the rank of its parameter") {
  const auto expansion = [] {
    blame_next_line();
    expand(sm_90a, fill, shape(4, 5, 6).named("y"));
  };
  Refusal{expansion}.says({"y has rank 2", "3 extents"});
}

TEST_CASE("an unknown extent is not written -1") {
  const auto expansion = [] {
    blame_next_line();
    expand(sm_90a, fill, shape(-1, 5).named("y"));
  };
  Refusal{expansion}.says({"extent 0 of y cannot be -1", "write dynamic"});
}

TEST_CASE("every spec needs a parameter") {
  const auto expansion = [] {
    blame_next_line();
    expand(sm_90a, fill, shape(4, 5), shape(4, 5));
  };
  Refusal{expansion}.says({"spec 2 of 2 fits no parameter", "order"});
}

TEST_CASE("a host parameter needs its value") {
  const auto kernel = [](Scope& s, int threads) { s.grid(1, threads); };
  const auto expansion = [&] {
    blame_next_line();
    expand(sm_90a, kernel);
  };
  Refusal{expansion}.says({"host parameter", "Value<T> or a Size"});
}

TEST_CASE("an in-place partner must exist") {
  const auto expansion = [] {
    blame_next_line();
    expand(sm_90a, fill, shape(4, 5).named("y").in_place_with("z"));
  };
  Refusal{expansion}.says({"y is in place with z", "no argument has that name"});
}

TEST_CASE("a block has at most 1024 threads") {
  const auto kernel = [](Scope& s) {
    blame_next_line();
    s.grid(1, 2048);
  };
  const auto expansion = [&] { expand(sm_90a, kernel); };
  Refusal{expansion}.says({"1 to 1024 threads, not 2048"});
}
