#include <unistd.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>
#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

import concurrent;
import concurrent.worker;
import cubist.cuda;
import cubist.testing;
import cubist.testing.wgmma_scan;

using namespace concurrent;
using Catch::Matchers::StartsWith;

namespace {

using Names = std::set<std::string>;

std::string source_of(const Specimen& specimen) {
  return cuda::emit_cuda(specimen.program).text;
}

/// The first specimens that count, among those that `is_wanted`.
std::vector<Specimen> first_clean(int count, FunctionRef<bool(const Specimen&)> is_wanted) {
  std::vector<Specimen> found;
  for (u64 seed = 0; std::ssize(found) < count; ++seed) {
    REQUIRE(seed < 2000);
    Specimen specimen = generate(seed);
    if (is_wanted(specimen) && judge(specimen).standing == Standing::counts) {
      found.push_back(std::move(specimen));
    }
  }
  return found;
}

}  // namespace

TEST_CASE("a seed gives one program, and another seed another") {
  std::set<std::string> sources;
  for (u64 seed = 0; seed < 20; ++seed) {
    const Specimen first = generate(seed);
    const Specimen again = generate(seed);
    CHECK(source_of(first) == source_of(again));
    CHECK(first.input == again.input);
    sources.insert(source_of(first));
  }
  CHECK(sources.size() >= 19);
}

TEST_CASE("only weakened programs are reported, and clean ones give what the host computes") {
  Names features;
  Names reported_alone;
  int weakened = 0;
  int reported = 0;
  for (u64 seed = 0; seed < 700; ++seed) {
    const Specimen specimen = generate(seed);
    const Judgement judgement = judge(specimen, 2);
    CAPTURE(seed, specimen.features, specimen.weakenings, judgement.verdict);
    weakened += specimen.weakenings.empty() ? 0 : 1;
    if (judgement.standing == Standing::reported) {
      CHECK_FALSE(specimen.weakenings.empty());
      ++reported;
      if (specimen.weakenings.size() == 1) {
        reported_alone.insert(*specimen.weakenings.begin());
      }
    } else {
      CHECK(judgement.standing == Standing::counts);
      CHECK(std::ranges::equal(judgement.bits, specimen.computed_on_host()));
      features.insert(specimen.features.begin(), specimen.features.end());
    }
  }
  // Some weakenings must be harmless, or the GPU would never see one.
  CHECK(reported > weakened / 2);
  CHECK(reported < weakened * 9 / 10);
  for (const char* const weakening :
       {"sync_warp to shuffle", "sync_warp to ballot", "cluster arrival relaxed",
        "peer arrival of block scope", "barrier narrowed", "scope narrowed", "release relaxed",
        "acquire relaxed", "proxy fence dropped", "wgmma wait count raised"}) {
    CAPTURE(weakening);
    CHECK(reported_alone.contains(weakening));
  }
  CHECK(features == Names{"TMA load",
                          "TMA multicast",
                          "TMA reduction",
                          "TMA reduction of subnormals",
                          "TMA store",
                          "accesses on divergent paths",
                          "atomic arithmetic",
                          "atomic load, store or exchange",
                          "atomic on a peer",
                          "ballot and elect",
                          "bulk load",
                          "bulk store",
                          "cluster barrier",
                          "compare-exchange loop",
                          "cp.async groups",
                          "cp.async on an mbarrier",
                          "exchange",
                          "fence before a relaxed cluster arrival",
                          "fences round relaxed atomics",
                          "global memory",
                          "global proxy fence",
                          "ldmatrix",
                          "load from a peer",
                          "lock",
                          "many slow loads",
                          "mbarrier",
                          "mbarrier token",
                          "mma.sync",
                          "named barrier",
                          "named barrier arrival",
                          "nested divergence",
                          "peer mbarrier",
                          "proxy fence",
                          "release and acquire",
                          "shared memory",
                          "shuffle",
                          "slow warps",
                          "stmatrix",
                          "store to a peer",
                          "subnormal atomic add in global memory",
                          "subnormal atomic add in shared memory",
                          "subnormal atomic add on a peer",
                          "sync_block",
                          "sync_warp",
                          "use in a later loop",
                          "wgmma",
                          "wgmma groups in flight",
                          "wgmma with registers in flight"});
}

TEST_CASE("clean programs compile, and write no register that a wgmma is using") {
  if (!testing::test_device().is_simulator()) {
    SKIP("it needs the toolchain, not a GPU");
  }
  const auto has_operands_in_flight = [](const Specimen& specimen) {
    return specimen.features.contains("wgmma with registers in flight");
  };
  for (const Specimen& specimen : first_clean(8, has_operands_in_flight)) {
    INFO(source_of(specimen));
    const testing::WgmmaScan scan =
        testing::scan_wgmmas(testing::disassemble(compile_to_cubin(specimen.program).cubin));
    CHECK(scan.register_operands > 0);
    CAPTURE(scan.hazards);
    CHECK(scan.hazards.empty());
  }
}

TEST_CASE("every group of every run gives the bits of one group, and other bits are noticed") {
  const Device device = testing::test_device();
  const int runs = device.is_simulator() ? 2 : 20;
  const Rig rig{device, runs};
  const auto any = [](const Specimen&) { return true; };
  for (Specimen& specimen : first_clean(device.is_simulator() ? 10 : 200, any)) {
    INFO(source_of(specimen));
    specimen.groups_on_gpu = device.is_simulator() ? 2 : specimen.groups_on_gpu;
    const Executable executable = device.load(specimen.program);
    Words bits = specimen.computed_on_host();
    CHECK(rig.differing_runs(specimen, executable, bits) == 0);
    bits.back() ^= 1U;
    CHECK(rig.differing_runs(specimen, executable, bits) == runs);
  }
}

TEST_CASE("a worker that dies or hangs costs one answer") {
  Worker worker(
      [](const std::string& request) {
        if (request == "die") {
          std::raise(SIGKILL);
        } else if (request == "hang") {
          pause();
        }
        return request + "!";
      },
      1);
  for (const char* const request : {"die", "hang"}) {
    worker.ask(request);
    CHECK(worker.answer() == std::nullopt);
    CHECK_THAT(worker.stop(), StartsWith("signal"));
    worker.ask("again");
    CHECK(worker.answer() == "again!");
  }
}
