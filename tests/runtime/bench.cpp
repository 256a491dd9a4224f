// The benchmark's judgement of candidates, and the kernels that it checks them with.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <fstream>
#include <iterator>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

import cubist.bench.toolbox;
import cubist.reference;
import cubist.testing;

namespace {

using namespace cubist;
using namespace cubist::bench;
using Catch::Matchers::ContainsSubstring;

/// Two sets of one f64 each, which should be 1.
struct Toy {
  Rig rig{.device = Device::simulator(), .seconds = 0};
  Tensor outputs = rig.device.allocate(DType::f64, {2});
  Problem problem{.outputs = {outputs.slice(0, 0, 1), outputs.slice(0, 1, 1)},
                  .judge = [](const TensorView& output) {
                    const f64 error = std::abs(*static_cast<f64*>(output.data()) - 1);
                    return Accuracy{error, error};
                  }};

  void add(const std::string& name, Side side, f64 value, int sets_written = 2) {
    problem.candidates.push_back({name, side, [=, this](int set) {
                                    if (set < sets_written) {
                                      static_cast<f64*>(outputs.data())[set] = value;
                                    }
                                  }});
  }

  [[nodiscard]] Result result() const {
    return measure(rig, {.name = "toy", .group = "toys"}, problem);
  }
};

}  // namespace

TEST_CASE("the benchmark allows 1.5 times the peer's error") {
  const f64 ours = GENERATE(1.0014, 1.0016);
  Toy toy;
  toy.add("cubist", Side::ours, ours);
  toy.add("peer", Side::peer, 1.001);
  const Result result = toy.result();
  CHECK(result.is_accurate() == (ours < 1.0015));
  CHECK((table_row(result).find("WRONG") == std::string::npos) == result.is_accurate());
}

TEST_CASE("one candidate's output does not hide another's missing write") {
  Toy toy;
  toy.add("peer", Side::peer, 1.001);
  toy.add("cubist", Side::ours, 1);
  toy.add("built", Side::extra, 1, 1);
  const Result result = toy.result();
  CHECK(result.is_accurate(*result.fastest(Side::ours)));
  CHECK_FALSE(result.is_accurate());
}

TEST_CASE("a wrong peer is left out, and variants of a peer count once") {
  Toy toy;
  toy.add("cubist", Side::ours, 1);
  toy.add("broken", Side::peer, 3);
  toy.add("peer", Side::peer, 1);
  toy.add("peer", Side::peer, 1);
  const Result result = toy.result();
  CHECK(result.timings.size() == 2);
  CHECK(result.notes == std::vector<std::string>{"broken gave a wrong result"});
}

TEST_CASE("a refused row is listed with the reason") {
  Toy toy;
  toy.problem.candidates.push_back({"cubist", Side::ours, [](int) { throw InputError("odd K"); }});
  toy.add("peer", Side::peer, 1);
  const Result result = toy.result();
  CHECK_THAT(table_row(result), ContainsSubstring("not measured: odd K"));

  const testing::ScratchFolder folder;
  write_results(folder.file("out.json"), {result});
  std::ifstream file(folder.file("out.json"));
  CHECK_THAT(std::string(std::istreambuf_iterator<char>(file), {}),
             ContainsSubstring(R"("skipped": "odd K")") && ContainsSubstring(R"("ratio": null)"));
  CHECK_THROWS_AS(write_results(folder.file("absent/out.json"), {result}), InputError);
}

TEST_CASE("a ratio is the fastest peer's time over ours, and a group's is their geometric mean") {
  const auto row = [](f64 us) {
    return Result{
        .name = "row",
        .group = "gemm",
        .timings = {{"cubist", Side::ours, us}, {"a", Side::peer, 9}, {"b", Side::peer, 4}}};
  };
  CHECK_THAT(table_row(row(8)), ContainsSubstring(" 0.500 "));
  CHECK_THAT(table_summary({row(8), row(0.5), {.group = "gemm", .skipped = "no"}}),
             ContainsSubstring("geometric mean 2.000 over 2 of 3 rows"));
}

TEST_CASE("workloads are chosen by name or group, and a bad file is refused") {
  const std::string path = "bench/workloads.json";
  const std::vector<Workload> rows = read_workloads(path, {"ragged", "skinny"});
  REQUIRE(rows.size() == 5);
  CHECK(rows[0].number("k") == 2040);
  CHECK(rows[0].number("batch", 1) == 1);
  CHECK(rows[0].dtype() == DType::bf16);
  CHECK_NOTHROW(rows[0].allow_only({"m", "n", "k"}));
  CHECK_THROWS_WITH(rows[0].allow_only({"m", "n"}), ContainsSubstring("has no 'k'"));
  CHECK_THROWS_WITH(read_workloads(path, {"raged"}), ContainsSubstring("no row or group named"));
  CHECK_THROWS_WITH(read_workloads("bench", {}), ContainsSubstring("cannot read bench"));

  const testing::ScratchFolder folder;
  std::ofstream(folder.file("bad.json"))
      << GENERATE("[", "{}", "[1]", R"([{"name": "a"}])",
                  R"([{"name": "a", "group": "g", "op": "o", "m": -1}])");
  CHECK_THROWS_AS(read_workloads(folder.file("bad.json"), {}), InputError);
}

TEST_CASE("the benchmark's inputs are standard normal, and the same in every set") {
  const Rig rig{testing::test_device()};
  const Tensor sets = normal_sets(rig, DType::f32, 2, 20000, 7);
  const std::vector<f32> values = rig.device.download<f32>(one_set(sets, 0, {20000}));
  CHECK(values == rig.device.download<f32>(one_set(sets, 1, {20000})));
  const auto moment = [&](int power) {
    f64 total = 0;
    for (const f64 value : values) {
      total += std::pow(value, power);
    }
    return total / 20000;
  };
  // Four standard errors each.
  CHECK(std::abs(moment(1)) < 0.03);
  CHECK(std::abs(moment(2) - 1) < 0.04);
  CHECK(std::abs(moment(4) - 3) < 0.28);
}

TEST_CASE("the benchmark's f64 result and its error are the host's") {
  const Rig rig{testing::test_device()};
  const Device& device = rig.device;
  const Tensor a = reference::random_integers(DType::bf16, {2, 67, 9}, 1);
  const Tensor weight = reference::random_integers(DType::bf16, {2, 136, 9}, 2);
  const Tensor bias = reference::random_integers(DType::bf16, {136}, 3);
  const std::vector<f64> expected = reference::values_of(
      reference::matmul(a, weight.transposed(), {.bias = bias, .activation = reference::relu}));

  Tensor exact = exact_product(rig, device.upload(a), device.upload(weight));
  const Tensor on_device = device.upload(bias);
  const TensorView addend = on_device.broadcast_to(exact.extents());
  const auto pass = add_and_rectify(rig, exact, addend, 1);
  pass(exact, addend);
  REQUIRE(device.download<f64>(exact, rig.stream) == expected);

  std::vector<f32> found(expected.begin(), expected.end());
  found.front() += 3;
  found.back() -= 4;
  const auto judge = judge_against(rig, DType::f32, std::move(exact));
  const Accuracy accuracy = judge(device.upload(found));
  const f64 squares = std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
  CHECK(accuracy.error == std::sqrt(25 / squares));
  CHECK(accuracy.worst == 4);
  found[100] = std::nanf("");
  CHECK(std::isnan(judge(device.upload(found)).error));
}
