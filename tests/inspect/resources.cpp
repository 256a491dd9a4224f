// Registers, spills, shared memory and occupancy; and the pictures.
#include <cuda_occupancy.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <fstream>
#include <random>
#include <sstream>
#include <string>
#include <vector>

import cubist;
import cubist.inspect;
import cubist.testing;
import samples.gemm;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

/// By NVIDIA's own calculator, which needs no GPU.
cudaOccResult vendor_occupancy(const BlockDemand& block, const Target& target) {
  cudaOccDeviceProp device;
  device.computeMajor = target.compute_capability / 10;
  device.computeMinor = target.compute_capability % 10;
  device.maxThreadsPerBlock = Target::max_block_size;
  device.maxThreadsPerMultiprocessor = target.threads_per_sm;
  device.regsPerBlock = device.regsPerMultiprocessor = Target::registers_per_sm;
  device.warpSize = warp_size;
  device.sharedMemPerBlock = 48 * 1024;
  device.sharedMemPerBlockOptin = target.shared_bytes;
  device.reservedSharedMemPerBlock = 1024;
  device.sharedMemPerMultiprocessor = target.shared_bytes + 1024;
  device.numSms = target.sm_count;
  cudaOccFuncAttributes function;
  function.maxThreadsPerBlock = Target::max_block_size;
  function.numRegs = block.registers;
  function.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  function.maxDynamicSharedSizeBytes = target.shared_bytes;
  function.numBlockBarriers = block.barriers;
  const cudaOccDeviceState state;
  cudaOccResult result{};
  REQUIRE(cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &function, &state,
                                                  block.threads,
                                                  block.shared_bytes) == CUDA_OCC_SUCCESS);
  return result;
}

/// The second kernel holds 64 values at once in the 32 registers that it is allowed.
void light_then_crowded(Scope& s, InOut<f32> x) {
  s.kernel("light", [&] {
    s.grid(1, 32);
    x(s.lane()) = 0;
  });
  s.kernel("crowded", [&] {
    s.grid(1, 1024);
    s.set_blocks_per_sm(2);
    std::vector<Value<f32>> held;
    held.reserve(64);
    for (int i = 0; i < 64; ++i) {
      held.push_back(x(s.thread_index() + 1024 * i));
    }
    s.sync_block();
    for (int i = 0; i < 64; ++i) {
      x(s.thread_index() + 1024 * i) = held[63 - i];
    }
  });
}

Program short_gemm(const Target& target) {
  return expand(target, samples::gemm, shape(512, 512).named("a"), shape(512, 512).named("b"),
                shape(512, 512).named("d"));
}

/// The text of each coloured cell, row by row.
std::vector<std::string> cells_of(const std::string& svg) {
  std::vector<std::string> cells;
  const std::string after_a_box = "/><text";
  for (auto at = svg.find(after_a_box); at != std::string::npos; at = svg.find(after_a_box, at)) {
    const std::size_t start = svg.find('>', at + 2) + 1;
    at = svg.find('<', start);
    cells.push_back(svg.substr(start, at - start));
  }
  return cells;
}

}  // namespace

TEST_CASE("occupancy is what NVIDIA's calculator gives") {
  const Target target = GENERATE(sm_80, sm_89, sm_90a, sm_120);
  std::mt19937 random(1);
  const auto up_to = [&](int most) {
    return static_cast<int>(random() % (most + 1) >> random() % 5);
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const BlockDemand block{.threads = 1 + up_to(1023),
                            .registers = 1 + up_to(254),
                            .shared_bytes = up_to(target.shared_bytes) >> random() % 4,
                            .barriers = up_to(16)};
    CAPTURE(name_of(target), block.threads, block.registers, block.shared_bytes, block.barriers);
    const Occupancy ours = occupancy_of(block, target);
    const cudaOccResult theirs = vendor_occupancy(block, target);
    REQUIRE(ours.blocks == theirs.activeBlocksPerMultiprocessor);
    REQUIRE((std::ranges::count(ours.limited_by, SmResource::registers) == 1) ==
            (theirs.blockLimitRegs == ours.blocks));
  }
  CHECK(occupancy_of({.threads = 32, .shared_bytes = 1 << 20}, target).blocks == 0);
  CHECK_THROWS_AS(occupancy_of({}, target), InputError);
}

TEST_CASE("an inspection gives a GEMM's registers, buffers and occupancy") {
  const Program program = short_gemm(sm_90a);
  const Inspection inspection = inspect(program);
  REQUIRE(inspection.kernels.size() == 1);
  const KernelResources& kernel = inspection.kernels.front();
  CHECK(kernel.block.threads == 384);
  CHECK(kernel.block.registers == 168);
  CHECK(kernel.register_budgets == std::vector{40, 232});
  CHECK(kernel.cluster_size == 2);
  CHECK(kernel.spill_store_bytes == 0);
  CHECK(kernel.occupancy.warps == 12);
  CHECK(inspection.warnings.empty());

  const auto& buffers = kernel.shared_buffers;
  CHECK(std::ranges::count(buffers, 4 * 128 * 64 * 2, &SharedBufferUse::bytes) == 1);
  CHECK(std::ranges::count(buffers, 4 * 256 * 64 * 2, &SharedBufferUse::bytes) == 1);
  CHECK(buffers.back().offset + buffers.back().bytes == kernel.block.shared_bytes);
  CHECK_THAT(describe(inspection), ContainsSubstring("limited by registers and shared memory"));
  CHECK_THAT(cuda_source(program), ContainsSubstring("wgmma.mma_async"));
}

TEST_CASE("spills are put down to the kernel that has them") {
  const Inspection inspection = inspect(expand(sm_90a, light_then_crowded, shape(65536)));
  REQUIRE(inspection.kernels.size() == 2);
  CHECK(inspection.kernels[0].stack_bytes == 0);
  CHECK(inspection.kernels[0].block.barriers == 0);
  CHECK(inspection.kernels[1].block.registers == 32);
  CHECK(inspection.kernels[1].block.barriers == 1);
  CHECK(inspection.kernels[1].spill_store_bytes >= 32 * 4);
  CHECK(inspection.kernels[1].spill_load_bytes >= 32 * 4);
  CHECK_THAT(describe(inspection),
             ContainsSubstring("warning: crowded_kernel loses speed: it runs out of registers"));
}

TEST_CASE("a layout's picture holds its offsets") {
  Drawing drawing;
  drawing.add_layout("two by two", tiled(Layout::row_major(2, 2), Layout::row_major(1, 2)));
  CHECK(cells_of(drawing.svg()) ==
        std::vector<std::string>{"0", "1", "4", "5", "2", "3", "6", "7"});

  drawing.add_layout("huge", Layout::row_major(4096, 4096));
  CHECK(cells_of(drawing.svg()).size() == 8 + 32 * 32);
  CHECK_THAT(drawing.svg(), ContainsSubstring("The first 32 x 32 of 4096 x 4096"));
}

TEST_CASE("a picture of banks counts the conflicts that the simulator counts") {
  const auto width =
      GENERATE(SwizzleWidth::none, SwizzleWidth::b32, SwizzleWidth::b64, SwizzleWidth::b128);
  const SwizzledLayout layout = compose(Swizzle::of(width, 2), Layout::row_major(8, 64));
  const auto down_a_column = [&](Scope& s) {
    s.grid(1, 8);
    s.shared<bf16>("tile", 512).store({layout(s.lane(), Value<i32>{0})}, Line<bf16, 8>{bf16{}});
  };
  const i64 conflicts = simulate(expand(sm_90a, down_a_column), {}).lines.at(0).bank_conflicts;
  CHECK(conflicts + 1 == 128 / static_cast<int>(width));

  Drawing drawing;
  drawing.add_banks("rows of 128 bytes", layout, sizeof(bf16));
  CHECK_THAT(drawing.svg(),
             ContainsSubstring(conflicts == 0 ? "no bank conflict"
                                              : std::to_string(conflicts + 1) + " passes"));
  CHECK(cells_of(drawing.svg()).at(8) == (width == SwizzleWidth::none ? "0-3" : "4-7"));
}

TEST_CASE("a fragment's picture names the threads that hold its elements") {
  const auto tell_owners = [](Scope& s, Out<i32, 2> owners) {
    s.grid(1, 64);
    std::vector<Value<i32>> own;
    own.reserve(8);
    for (int element = 0; element < 8; ++element) {
      own.push_back(s.thread_index() * 100 + element);
    }
    copy(owners.at(0, 0), RegisterTile<i32>::from_elements(32, 16, own));
  };
  const Device device = Device::simulator();
  const Tensor owners = device.allocate(DType::i32, {32, 16});
  compile(device, tell_owners)(owners);
  std::vector<std::string> expected;
  for (const i32 owner : device.download<i32>(owners)) {
    expected.push_back(std::to_string(owner / 100) + ':' + std::to_string(owner % 100));
  }
  Drawing drawing;
  drawing.add_fragment("two warps", 32, 16, 2);
  CHECK(cells_of(drawing.svg()) == expected);
}

TEST_CASE("a program's pictures are of what it uses") {
  Drawing hopper;
  hopper.add_program(short_gemm(sm_90a));
  CHECK_THAT(hopper.svg(), ContainsSubstring("a TMA box of a, in bf16") &&
                               ContainsSubstring("swizzle(3, 3, 3)") &&
                               ContainsSubstring("of 64 x 256 elements") &&
                               !ContainsSubstring("passes"));
  Drawing ampere;
  ampere.add_program(short_gemm(sm_80));
  CHECK_THAT(ampere.svg(),
             ContainsSubstring("accumulator of mma.sync") && !ContainsSubstring("TMA"));
}

TEST_CASE("the manual's picture is what the code draws") {
  Drawing drawing;
  drawing.add_layout("A layout", tiled(Layout::row_major(2, 4), Layout::column_major(3, 2)));
  drawing.add_banks("A swizzle and its banks", TileSpec<bf16>{8, 64}.format);
  drawing.add_fragment("A fragment's owners", 16, 16, /*warps=*/1);
  const std::string svg = drawing.svg();

  std::ostringstream manual;
  manual << std::ifstream("docs/pictures/layouts.svg").rdbuf();
  if (manual.str() != svg) {
    std::ofstream("build/layouts.svg") << svg;
  }
  INFO("if build/layouts.svg looks right, copy it to docs/pictures");
  CHECK((manual.str() == svg));
}

TEST_CASE("a title stays text, and what cannot be drawn is refused") {
  Drawing drawing;
  drawing.add_banks("</text>&\x01\xff\uFFFF é", TileSpec<f16>{64, 8}.column_major().format);
  const std::string svg = drawing.svg();
  CHECK_THAT(svg, ContainsSubstring(">&lt;/text&gt;&amp; \uFFFD\uFFFD é (transposed)<"));

  CHECK_THROWS_WITH(drawing.add_banks("", {.layout = Layout::column_major(8, 8)}, 2),
                    ContainsSubstring("not made of aligned runs of 16 bytes"));
  CHECK_THROWS_WITH(drawing.add_banks("", {.layout = Layout::row_major(8, 8)}, 8, 4),
                    ContainsSubstring("in whole elements"));
  CHECK_THROWS_WITH(drawing.add_banks("", TileSpec<f16>{0, 8}.format),
                    ContainsSubstring("1 to 1048576 elements"));
  CHECK_THROWS_WITH(drawing.add_fragment("", 16, 8), ContainsSubstring("16 rows at a time"));
  CHECK_THROWS_WITH(drawing.add_layout("", Layout::row_major(0, 8)),
                    ContainsSubstring("positive extents"));
  CHECK(drawing.svg() == svg);
}
