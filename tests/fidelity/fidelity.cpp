#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <vector>

import cubist.safetensors;
import cubist.testing;
import fidelity.probes;

namespace {

using namespace fidelity;

constexpr const char* recording_path = "tests/fidelity/recorded.safetensors";

struct Tally {
  int probes = 0;
  i64 outputs = 0;
  i64 matches = 0;
};

u64 element(const void* bytes, int size, i64 index) {
  u64 bits = 0;
  std::memcpy(&bits, static_cast<const std::byte*>(bytes) + index * size, size);
  return bits;
}

void compare(const Probe& probe, const Device& device, const Tensor& recorded, Tally& tally) {
  const std::vector<std::byte> actual = probe.run(device);
  REQUIRE(recorded.size_bytes() == std::ssize(actual));
  const int size = size_of(recorded.dtype());
  i64 mismatches = 0;
  for (i64 index = 0; index < recorded.size(); ++index) {
    const u64 wanted = element(recorded.data(), size, index);
    const u64 got = element(actual.data(), size, index);
    if (got != wanted && ++mismatches <= 3) {
      UNSCOPED_INFO("element " << index << " is " << std::hex << got << ", not " << wanted
                               << std::dec);
    }
  }
  CHECK(mismatches == 0);
  ++tally.probes;
  tally.outputs += recorded.size();
  tally.matches += recorded.size() - mismatches;
}

void hold_to_recording(const Device& device) {
  const SafetensorsFile recording{recording_path};
  const auto& metadata = recording.metadata();
  REQUIRE(metadata.at("version") == std::string(format_version));
  std::map<std::string, Tally> tallies;
  for (const Probe& probe : all_probes()) {
    INFO(probe.name());
    if (recording.contains(probe.name()) && metadata.at(probe.name()) == probe.fingerprint()) {
      compare(probe, device, recording.read(probe.name()), tallies[probe.family]);
    } else {
      FAIL_CHECK("this probe is new or has changed: run record-fidelity on a GPU");
    }
  }
  std::printf("%s against %s, driver for CUDA %s\n\n", device.name().c_str(),
              metadata.at("card").c_str(), metadata.at("driver").c_str());
  std::puts("| Family | Probes | Outputs | Bit for bit |\n|---|---|---|---|");
  for (const auto& [family, tally] : tallies) {
    std::printf("| %s | %d | %ld | %.3f%% |\n", family.c_str(), tally.probes, tally.outputs,
                100.0 * static_cast<f64>(tally.matches) / static_cast<f64>(tally.outputs));
  }
}

}  // namespace

TEST_CASE("the recording comes from a GPU, and holds each probe once") {
  const SafetensorsFile recording{recording_path};
  CHECK_FALSE(recording.metadata().at("driver").empty());
  std::vector<std::string> names;
  for (const Probe& probe : all_probes()) {
    names.push_back(probe.name());
  }
  std::ranges::sort(names);
  CHECK(names == recording.names());
}

TEST_CASE("the simulator's exact mode gives the recorded outputs bit for bit") {
  hold_to_recording(Device::simulator({.exact_mma = true}));
}

TEST_CASE("this GPU gives the recorded outputs bit for bit", "[gpu]") {
  const Device gpu = testing::gpu_or_skip();
  if (!gpu.target().has(Feature::wgmma)) {
    SKIP("the probes need a Hopper GPU");
  }
  hold_to_recording(gpu);
}
