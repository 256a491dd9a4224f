// What tuning asks of a GPU, seen by the fake driver. It runs no kernel, so the candidates work in
// place: the judge then finds that they agree.
#include <dlfcn.h>
#include <sys/stat.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "../runtime/fake_driver.hpp"
#include "process.hpp"

import cubist;
import cubist.dispatch;
import cubist.testing;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using detail::concat;

void add_one(Scope& s, InOut<f32> x, int threads) {
  s.grid(ceil_div(x.extent(0), threads), threads);
  const auto i = s.global_index();
  s.if_(i < x.extent(0), [&] { x(i) = x(i) + 1.0F; });
}

struct EmptyCache {
  testing::ScratchFolder folder;
  testing::ScopedVariable variable{"CUBIST_CACHE_DIR", folder.path().c_str()};

  /// Compiling replaces a cubin's file, and so gives it another inode.
  [[nodiscard]] std::map<std::string, ino_t> cubins() const {
    std::map<std::string, ino_t> inodes;
    for (const auto& file : std::filesystem::directory_iterator(folder.file("cubins"))) {
      struct stat status{};
      REQUIRE(stat(file.path().c_str(), &status) == 0);
      inodes[file.path()] = status.st_ino;
    }
    return inodes;
  }
};

/// A fake GPU, with a kernel of two candidates and a tensor for it. Each process makes one.
struct Rig {
  testing::ScopedVariable choice{"CUBIST_CUDA_DRIVER", CUBIST_FAKE_DRIVER};
  FakeDriver& driver = *reinterpret_cast<FakeDriver* (*)()>(
      dlsym(dlopen(CUBIST_FAKE_DRIVER, RTLD_NOW), "fake_driver"))();
  Device device = Device::cuda();
  Tensor x = device.upload(std::vector<f32>(256));
  TunedKernel kernel{device,
                     "add one",
                     {Candidate{"32", [] { return expand(sm_90a, add_one, 32); }},
                      Candidate{"64", [] { return expand(sm_90a, add_one, 64); }}}};

  [[nodiscard]] auto calls_of(const char* function) const {
    return std::ranges::count(driver.calls, function);
  }
};

/// The candidate "32" faults, as a kernel with a bad address does.
TableEntry tune_with_a_fault(const TuningOptions& given) {
  const Rig rig;
  TuningOptions options = given;
  options.progress = [&](const TuningProgress& progress) {
    constexpr int illegal_address = 700;
    if (progress.running == "32") {
      rig.driver.failures["cuStreamSynchronize"] = illegal_address;
    }
    if (given.progress) {
      given.progress(progress);
    }
  };
  return rig.kernel.tune(options, rig.x);
}

}  // namespace

TEST_CASE("on a GPU, a candidate's time is that of a graph's replay over its launches") {
  const EmptyCache cache;
  const std::string said = in_new_process([] {
    const Rig rig;
    std::vector<std::string> turns;
    const auto note = [&](const TuningProgress& progress) {
      if (progress.stage == "timing" && !progress.running.empty()) {
        turns.push_back(progress.running);
      }
    };
    const TableEntry entry = rig.kernel.tune({.progress = note}, rig.x);
    turns.resize(6);
    // Every interval of the fake driver is 250 us: so three passes, over 128 copies of the tensor.
    const auto launches = [&](int place) {
      return static_cast<int>(250.001 / entry.scores[place].us);
    };
    return concat(detail::join(turns), "; ", launches(0), " and ", launches(1), " launches");
  });
  CHECK(said == "32, 64, 64, 32, 32, 64; 384 and 384 launches");
}

TEST_CASE("a capture records a cold call's one launch, and refuses tuning") {
  const EmptyCache cache;
  const std::string said = in_new_process([] {
    const Rig rig;
    const OwnedStream stream = rig.device.create_stream();
    std::string refusal;
    const auto graph = rig.device.capture(stream, [&] {
      rig.kernel.launch({.stream = stream}, rig.x);
      try {
        rig.kernel.tune({.stream = stream}, rig.x);
      } catch (const InputError& error) {
        refusal = error.what();
      }
    });
    return concat(rig.driver.launches.size(), " launch, ", rig.calls_of("cuEventRecord"),
                  " events; ", refusal);
  });
  CHECK_THAT(said, ContainsSubstring("1 launch, 0 events; cannot tune while the stream is being"));
}

TEST_CASE("a fault names its candidate, and isolated tuning goes on without it") {
  const EmptyCache cache;
  CHECK_THAT(in_new_process([] { return describe(tune_with_a_fault({})); }),
             ContainsSubstring("threw: the candidate '32'"));
  const TableEntry entry = tune_isolated(tune_with_a_fault);
  REQUIRE(entry.scores.size() == 2);
  CHECK(entry.winner()->name == "64");
  CHECK(entry.scores[1].standing == Standing::faulted);
  CHECK_THAT(entry.scores[1].reason, ContainsSubstring("CUDA_ERROR_ILLEGAL_ADDRESS"));
}

TEST_CASE("a warm start compiles nothing, times nothing, and loads only the winner") {
  const EmptyCache cache;
  tune_isolated(tune_with_a_fault);
  const auto compiled = cache.cubins();
  CHECK(compiled.size() == 2);
  const std::string said = in_new_process([] {
    const Rig rig;
    rig.kernel.tune({}, rig.x);
    rig.kernel(rig.x);
    rig.kernel(rig.x);
    return concat(rig.calls_of("cuModuleLoadData"), " module, ", rig.calls_of("cuEventRecord"),
                  " events, ", rig.driver.launches.size(), " launches of ",
                  rig.driver.launches.back().threads, " threads");
  });
  CHECK(said == "1 module, 0 events, 2 launches of 64 threads");
  CHECK((cache.cubins() == compiled));
}
