#include <catch2/catch_test_macros.hpp>

import cubist.refusals;

using namespace cubist;
using namespace cubist::refusals;

namespace {

using Matrix = InOut<f32, 2>;

}  // namespace

TEST_CASE("an instruction that the target lacks names one that has it") {
  const auto kernel = [](Scope&, Matrix) {
    blame_next_line();
    wgmma_fence();
  };
  refusal(kernel, sm_80).says({"wgmma", "sm_80 lacks", "sm_90a"});
}

TEST_CASE("clusters need a target that has them") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    s.set_cluster_size(2);
  };
  refusal(kernel, sm_89).says({"sm_89 has no clusters", "s.target().has(Feature::clusters)"});
}

TEST_CASE("a grid divides into its clusters") {
  const auto kernel = [](Scope& s) {
    blame_next_line();
    s.grid(5, 32);
    s.set_cluster_size(2);
    s.sync_cluster();
  };
  const auto expansion = [&] { expand(sm_90a, kernel); };
  Refusal{expansion}.says({"5 blocks", "clusters of 2", "round"});
}

TEST_CASE("named barriers run out") {
  const auto kernel = [](Scope& s, Matrix) {
    s.named_barriers(12, 64);
    blame_next_line();
    s.named_barriers(4, 64);
  };
  refusal(kernel).says({"15 named barriers", "12 are taken", "asks for 4", "mbarriers"});
}

TEST_CASE("a reduction's group is a power of two") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    warp_sum(s.lane(), 12);
  };
  refusal(kernel).says({"16 or 32 wide, not 12"});
}

TEST_CASE("floats have no bitwise atomics") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    atomic(AtomicOp::bit_or, x.pointer(0, 0), 1);
  };
  refusal(kernel).says({"atomics on f32 are add, min and max", "integer's bits"});
}

TEST_CASE("cp.async has three sizes") {
  const auto kernel = [](Scope& s, Matrix x) {
    const auto stage = s.shared<f32>("stage", 8);
    blame_next_line();
    copy_async(stage.pointer(0), x.pointer(0, 0), 32);
  };
  refusal(kernel).says({"4, 8 or 16 bytes, not 32"});
}

TEST_CASE("cp.async goes from global to shared memory") {
  const auto kernel = [](Scope& s, Matrix x) {
    const auto stage = s.shared<f32>("stage", 8);
    blame_next_line();
    copy_async(x.pointer(0, 0), stage.pointer(0), 16);
  };
  refusal(kernel).says({"destination of copy_async()", "shared memory, but is in global memory"});
}

TEST_CASE("TMA needs a contiguous last axis") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    const TensorMap map{x.transposed(), {8, 8}};
  };
  refusal(kernel).says({"last axis of x", "stride of 1"});
}

TEST_CASE("TMA names an unaligned pitch") {
  const auto kernel = [](Scope& s, Matrix) {
    const auto rows = s.workspace<f32>("rows", 128, 1733);
    blame_next_line();
    const TensorMap map{rows, {8, 8}};
  };
  refusal(kernel).says({"multiples of 16 bytes", "axis 0 of rows", "6932 bytes", "pad the tensor"});
}

TEST_CASE("a TMA box has at most 256 elements along an axis") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    TensorMap{x, {300, 8}}.prefetch({0, 0});
  };
  refusal(kernel).says({"1 to 256", "300 x 8", "smaller boxes"});
}

TEST_CASE("a swizzled TMA box is no wider than its swizzle") {
  const auto kernel = [](Scope&, Matrix x) {
    blame_next_line();
    TensorMap{x, {8, 64}, {.swizzle = SwizzleWidth::b128}}.prefetch({0, 0});
  };
  refusal(kernel).says({"256 bytes", "swizzle's 128", "narrower boxes"});
}

TEST_CASE("a TMA store cannot stop at a ragged edge") {
  const auto kernel = [](Scope& s, Matrix x) {
    const TensorMap map{x.slice(1, 0, 5), {8, 8}};
    const auto stage = s.shared<f32>("stage", 64);
    blame_next_line();
    map.store({0, 0}, stage.pointer(0));
  };
  refusal(kernel).says({"16 bytes at a time", "20 bytes", "copy()"});
}

TEST_CASE("wgmma reads 8-bit operands only along K") {
  const auto kernel = [](Scope& s, Matrix) {
    const auto operand = matrix_descriptor(s.shared<u8>("operand", 4096).pointer(0), {});
    Var sums = Line<f32, 8>{0};
    blame_next_line();
    wgmma<e4m3>(sums, operand, operand, {.b_major = Major::mn});
  };
  refusal(kernel).says({"e4m3 only K-major", "f16 and bf16"});
}

TEST_CASE("a register budget is a multiple of 8") {
  const auto kernel = [](Scope& s, Matrix) {
    blame_next_line();
    s.shrink_registers(30);
  };
  refusal(kernel).says({"multiple of 8 from 24 to 256, not 30"});
}

TEST_CASE("inline PTX takes no bytes") {
  const auto kernel = [](Scope& s, Matrix) {
    const InlinePtx<u32(u8)> widen{"cvt.u32.u8 %0, %1;"};
    blame_next_line();
    widen(cast<u8>(s.lane()));
  };
  refusal(kernel).says({"16 bits or more, not u8", "widen it"});
}
