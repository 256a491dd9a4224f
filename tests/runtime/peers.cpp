// The benchmark's conversation with peers.py, against a stand-in for Python.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

import cubist.bench.harness;
import cubist.testing;

namespace {

using namespace cubist;
using namespace cubist::bench;
using Catch::Matchers::ContainsSubstring;

/// It is handed the script, and knows one row, on which each replay of two calls takes 50 us.
constexpr const char* stand_in = R"(#!/bin/sh
case $2 in *scaled_dot_product_attention*) ;; *) exit 1 ;; esac
while read -r request; do
  case $request in
    '{"calls":2,"row":{"name":"toy","rows":7},"sets":2}')
      echo '{"notes": ["old: no kernel"], "peers": [{"name": "good", "error": 0.001, "worst": 0.1},
             {"name": "bad", "error": 0.5, "worst": 9}]}' | tr -d '\n'; echo ;;
    '{"time":"good"}') echo '{"us": 50}' ;;
    *) exit 1 ;;
  esac
done
)";

Result measure_toy(const Rig& rig, i64 rows, f64 our_error) {
  const Tensor outputs = rig.device.allocate(DType::f64, {2});
  return measure(rig, {.name = "toy", .numbers = {{"rows", rows}}, .words = {{"name", "toy"}}},
                 {.outputs = {outputs.slice(0, 0, 1), outputs.slice(0, 1, 1)},
                  .candidates = {{"cubist", Side::ours, [](int /*set*/) {}}},
                  .judge = [=](const TensorView& /*output*/) { return Accuracy{our_error, 0}; },
                  .has_pytorch_peers = true});
}

}  // namespace

TEST_CASE("peers in another process are timed, and set the standard of accuracy") {
  const testing::ScratchFolder folder;
  const std::string python = folder.file("python");
  std::ofstream(python) << stand_in;
  std::filesystem::permissions(python, std::filesystem::perms::owner_all);
  const Rig rig{.device = Device::simulator(), .seconds = 0, .pytorch = PyTorch{python}};

  const Result result = measure_toy(rig, 7, 0.0014);
  CHECK(result.fastest(Side::peer)->name == "good");
  CHECK(result.fastest(Side::peer)->us == 25);
  CHECK(result.notes == std::vector<std::string>{"old: no kernel", "bad gave a wrong result"});
  CHECK(result.is_accurate());

  // A child that dies costs only its own row.
  CHECK_THROWS_WITH(measure_toy(rig, 8, 0), ContainsSubstring("need PyTorch"));
  CHECK_FALSE(measure_toy(rig, 7, 0.0016).is_accurate());
}

TEST_CASE("a missing Python is named") {
  const testing::ScratchFolder folder;
  const Rig rig{.device = Device::simulator(), .pytorch = PyTorch{folder.file("absent")}};
  CHECK_THROWS_WITH(measure_toy(rig, 7, 0),
                    ContainsSubstring("cannot start " + folder.file("absent")));
}
