// The `cubist` program, from outside: what each command computes and prints.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "shell.hpp"

import cubist.reference;

using namespace cubist;
using namespace cubist::command;
using Catch::Matchers::ContainsSubstring;
using reference::random_integers;
using reference::values_of;

namespace {

const std::string fused = " --alpha 2 --beta -1 --epilogue relu";

}  // namespace

TEST_CASE("run matmul gives NumPy's result on a file from the Python package") {
  const Shell shell;
  CHECK_THAT(shell.succeed("run matmul --device sim --output @out --inputs " + fixture + fused),
             ContainsSubstring("out = relu(2 * a @ b + -1 * c + bias)") &&
                 ContainsSubstring("verdict: clean"));
  CHECK(SafetensorsFile(shell.file("out")).names() == std::vector<std::string>{"out"});
  CHECK(shell.result("out").describe() == "bf16[2, 5, 8]");
  const std::vector<f64> expected = values_of(SafetensorsFile(fixture).read("expected"));
  CHECK(values_of(shell.result("out")) == expected);
  shell.succeed("run matmul --out-dtype f32 --output @out --inputs " + fixture + fused);
  CHECK(shell.result("out").describe() == "f32[2, 5, 8]");
  CHECK(values_of(shell.result("out")) == expected);
}

TEST_CASE("run matmul adds c unless --beta is 0, and may add its result to its input") {
  const Shell shell;
  const Tensor a = random_integers(DType::f16, {3, 8}, 1);
  const Tensor b = random_integers(DType::f16, {8, 16}, 2);
  const Tensor c = random_integers(DType::f16, {3, 16}, 3);
  write_safetensors(shell.file("in"), {{"a", a}, {"b", b}, {"c", c}});
  shell.succeed("run matmul --inputs @in --output @in");
  CHECK(values_of(shell.result("in")) == values_of(reference::matmul(a, b, {.beta = 1, .c = c})));
  shell.succeed("run matmul --inputs @in --output @./in --beta 0");
  CHECK(values_of(shell.result("in")) == values_of(reference::matmul(a, b)));
  CHECK(values_of(SafetensorsFile(shell.file("in")).read("c")) == values_of(c));

  Device::simulator().fill_bytes(c, 0xFF);
  write_safetensors(shell.file("in"), {{"a", a}, {"b", b}, {"c", c}});
  shell.succeed("run matmul --inputs @in --output @out --beta 0 --check");
  CHECK(values_of(shell.result("out")) == values_of(reference::matmul(a, b)));
}

TEST_CASE("run matmul checks random inputs against f64") {
  const std::string options =
      GENERATE("--m 130 --n 72 --k 200 --dtype bf16",
               "--m 1 --n 8 --k 8 --dtype f16 --b-major n --beta 0.5 --epilogue silu",
               "--m 9 --n 16 --k 24 --bias --epilogue gelu --out-dtype f32 --exact-mma",
               "--m 0 --n 8 --k 8", "--m 8 --n 8 --k 0 --bias");
  CHECK_THAT(Shell().succeed("run matmul " + options), ContainsSubstring("check:   passed"));
}

TEST_CASE("a wrong result gets status 1 and no file") {
  // The two products overflow f32, where their exact sum is 0.
  std::vector<bf16> a(8, bf16(1e30));
  std::vector<bf16> b(64, bf16(1e30));
  std::ranges::fill_n(b.begin(), 32, bf16(-1e30));
  const Shell shell;
  write_safetensors(shell.file("in"), {{"a", {a.data(), DType::bf16, {1, 8}}},
                                       {"b", {b.data(), DType::bf16, {8, 8}}}});
  const Result result = shell.cubist("run matmul --inputs @in --output @out --check");
  CHECK(result.status == 1);
  CHECK_THAT(result.out, ContainsSubstring("FAILED") && ContainsSubstring("should be 0"));
  CHECK(count_files(shell.path()) == 1);
}

TEST_CASE("a hazard gets status 1, its report and no file") {
  const Shell shell;
  const Result result =
      shell.cubist("run matmul --m 128 --n 128 --k 512 --step-limit 100 --output @out");
  CHECK(result.status == 1);
  CHECK_THAT(result.out, ContainsSubstring("verdict: step limit") && ContainsSubstring("remedy:"));
  CHECK(count_files(shell.path()) == 0);
}

TEST_CASE("a driver that is too old is refused with both versions, or passed over") {
  if (!std::filesystem::exists(CUBIST_OLD_DRIVER)) {
    SKIP("needs the build folder");
  }
  const testing::ScopedVariable driver{"CUBIST_CUDA_DRIVER", CUBIST_OLD_DRIVER};
  const Shell shell;
  const std::string run = "run matmul --m 8 --n 8 --k 8 --output @out";
  const Result result = shell.cubist(run + " --device cuda");
  CHECK(result.status == 2);
  CHECK_THAT(result.error, ContainsSubstring("CUDA 12.4") && ContainsSubstring("needs CUDA 13.0"));
  CHECK(count_files(shell.path()) == 0);
  const Result fallback = shell.cubist(run);
  CHECK(fallback.status == 0);
  CHECK_THAT(fallback.out, ContainsSubstring("simulator (the driver supports CUDA 12.4"));
  CHECK_THAT(fallback.error, ContainsSubstring("chose the simulator"));
}

TEST_CASE("the seed decides the random inputs") {
  const Shell shell;
  const auto output = [&](const std::string& seed) {
    shell.succeed("run matmul --m 8 --n 8 --k 8 --output @out --seed " + seed);
    return contents_of(shell.file("out"));
  };
  CHECK(output("1") == output("1"));
  CHECK(output("1") != output("2"));
}

TEST_CASE("the simulator's options reach it") {
  const Shell shell;
  const std::string out =
      shell.succeed("run matmul --m 1024 --n 512 --k 64 --sync-only --clusters 1 --counts");
  CHECK_THAT(out, ContainsSubstring("1 of") && ContainsSubstring("conflicts"));
  CHECK_THAT(out, !ContainsSubstring("check:"));
}

TEST_CASE("emit matmul prints the kernel in each form") {
  const Shell shell;
  const std::string emit = "emit matmul --m 4096 --n 4096 --k 4096";
  const std::string cuda = shell.succeed(emit);
  CHECK_THAT(cuda, ContainsSubstring("__global__") && ContainsSubstring("wgmma.mma_async"));
  CHECK(cuda == shell.succeed(emit + " --as cuda --arch sm_90a"));
  CHECK((cuda != shell.succeed(emit + " --wait-timeout 100")));
  CHECK_THAT(shell.succeed(emit + " --as ir"),
             ContainsSubstring("tma_load") && !ContainsSubstring("__global__"));
  CHECK_THAT(shell.succeed("emit matmul --as ptx --inputs " + fixture),
             ContainsSubstring(".target sm_90a") && ContainsSubstring("wgmma.mma_async"));
}

TEST_CASE("inspect reports a kernel's resources and counts, and writes its pictures and trace") {
  const Shell shell;
  const std::string report =
      shell.succeed("inspect matmul --m 256 --n 256 --k 512 --svg @m.svg --trace @m.json");
  CHECK_THAT(report, ContainsSubstring("spills:    none") && ContainsSubstring("ring full") &&
                         ContainsSubstring("on an SM") && ContainsSubstring("main_loop.cppm:") &&
                         ContainsSubstring("verdict: clean: ran 1 of"));
  CHECK_THAT(contents_of(shell.file("m.svg")), ContainsSubstring("a TMA box of a"));
  CHECK_THAT(contents_of(shell.file("m.json")), ContainsSubstring("tma_load ring full[0]"));

  const std::string softmax = "inspect softmax --rows 4 --cols 64 ";
  shell.succeed(softmax + "--svg @m.svg --trace @m.json");
  CHECK_THAT(shell.succeed(softmax + "--no-counts --arch sm_80"),
             ContainsSubstring("for sm_80") && !ContainsSubstring("verdict"));
  const std::map<std::string, std::string> mistakes{
      {softmax + "--cluster 99", "has a cluster 99"},
      {softmax + "--no-counts --trace @t.json", "--trace needs"},
      {softmax + "--no-counts --cluster 0", "--cluster needs"},
      {softmax + "--trace @m.svg", "is not a trace"},
      {softmax + "--svg @absent/m.svg", "cannot write"},
      {softmax + "--svg @same --trace @./same", "different files"},
      {"inspect softmax --inputs @m.json --svg @m.json", "is not a drawing"},
      {"inspect matmul --m 32768 --n 32768 --k 32768", "pass --no-counts"}};
  for (const auto& [line, words] : mistakes) {
    const Result result = shell.cubist(line);
    CHECK(result.status == 2);
    CHECK_THAT(result.error, ContainsSubstring(words));
  }
}

TEST_CASE("inspect counts a kernel that branches on its data") {
  CHECK_THAT(Shell().succeed("inspect attention --hq 4 --hkv 1 --sq 1 --sk 64 --d 64"),
             ContainsSubstring("verdict: clean"));
}

TEST_CASE("tune judges a problem once, and adds it to a table that can be shipped") {
  const Shell shell;
  const std::string options = " --device sim --shortlist 2 --table @table";
  const std::string matmul = "tune matmul --inputs " + fixture + fused + options;
  const Result first = shell.cubist(matmul);
  CHECK(first.status == 0);
  CHECK(first.error == "compiling: 2 of 2\nchecking: 2 of 2\n");
  CHECK_THAT(first.out, ContainsSubstring("winner:  "));
  CHECK(shell.succeed(matmul) == first.out);
  CHECK(shell.cubist(matmul + " --again").error == first.error);
  CHECK(shell.cubist("tune conv2d --hw 6 --c 16 --k 16 --criterion balanced" + options).status ==
        0);
  CHECK_THAT(contents_of(shell.file("table")), ContainsSubstring(R"("kernel": "matmul")") &&
                                                   ContainsSubstring(R"("kernel": "conv2d")"));
}

TEST_CASE("size-class prints a key in decimal") {
  const Shell shell;
  CHECK(shell.succeed("size-class elements 1000") == "9\n");
  CHECK(shell.succeed("size-class elements 0") == "0\n");
  CHECK(shell.succeed("size-class matmul 1 4096 1024") == "786442\n");
  CHECK(shell.succeed("size-class matmul 4096 4096 4096") == "1575948\n");
  CHECK(shell.succeed("size-class attention 32 2048 128") == "1510151\n");
}

TEST_CASE("a sum of integers is an i64") {
  const Shell shell;
  const Device host = Device::simulator();
  const auto sum_of = [&](const Tensor& x) {
    write_safetensors(shell.file("in"), {{"x", x}});
    shell.succeed("run sum --inputs @in --output @out --check");
    const Tensor out = shell.result("out");
    CHECK(out.dtype() == DType::i64);
    return values_of(out).front();
  };
  CHECK(sum_of(host.upload(std::vector<i16>(1000, -100))) == -100'000);
  CHECK(sum_of(host.upload(std::vector<u16>(1000, 100))) == 100'000);
  CHECK(sum_of(host.upload(std::vector<i32>(5, (1 << 30) + 1))) == 5'368'709'125);
}

TEST_CASE("nothing that would change a result is dropped or rounded without a word") {
  const Shell shell;
  const auto check_refused = [&](const std::string& line, const std::string& cause) {
    const Result result = shell.cubist(line);
    CHECK(result.status == 2);
    CHECK_THAT(result.error, ContainsSubstring(cause));
  };
  const Device host = Device::simulator();
  const Tensor code = host.upload(std::vector<i8>{1}, {1, 1});
  const Tensor real = host.upload(std::vector{3e9F});
  for (const std::string name : {"scale", "weight_scale"}) {
    write_safetensors(shell.file(name), {{"a", code}, {"b", code}, {name, real}});
    check_refused("run matmul --check --inputs @" + name, "does not apply \"" + name + "\"");
  }
  const Tensor three = host.upload(std::vector{3.0F});
  write_safetensors(shell.file("scaled"),
                    {{"a", code}, {"b", code}, {"row_scales", three}, {"column_scales", three}});
  shell.succeed("run matmul --inputs @scaled --output @out --out-dtype f32 --check");
  CHECK(values_of(shell.result("out")) == std::vector{9.0});

  std::filesystem::create_directory(shell.file("in"));
  write_safetensors(shell.file("in/p.safetensors"), {{"a", code}, {"b", code}, {"x", real}});
  check_refused("run matmul --inputs @in --alpha 16777217 --check", "whole numbers that f32 holds");
  check_refused("run sum --inputs @in --out-dtype i32 --check", "need not be a whole number");
  check_refused("run matmul --inputs @in --output @R.NPY", "writes a safetensors file");
  check_refused("run matmul --inputs @in --output @in/p.safetensors", "not one of a folder");
  shell.succeed("run matmul --inputs @in --alpha 16777218 --output @out");
  CHECK(values_of(shell.result("out")) == std::vector{16777218.0});
}

TEST_CASE("an empty result is checked at once, however many rows it has") {
  for (const std::string operation : {"softmax", "layer_norm", "rms_norm"}) {
    CHECK_THAT(Shell().succeed("run " + operation + " --rows 2147483647 --cols 0"),
               ContainsSubstring("over all 0 elements"));
  }
}

TEST_CASE("a simulation that is incomplete gets status 1") {
  const Result result = Shell().cubist("run attention --sq 128 --sk 256 --d 64 --sync-only");
  CHECK(result.status == 1);
  CHECK_THAT(result.out, ContainsSubstring("verdict: incomplete") &&
                             ContainsSubstring("leave out --sync-only"));
}

TEST_CASE("the check allows fp8 terms of one sign what the tensor cores lose, and no more") {
  const i64 k = GENERATE(200, 1024, 4096);
  const DType dtype = GENERATE(DType::e4m3, DType::e5m2);
  const auto positive = [&](const Extents& extents, u64 seed) {
    Tensor tensor = reference::random_normal(dtype, extents, seed);
    for (u8& code : std::span(static_cast<u8*>(tensor.data()), tensor.size())) {
      code &= 0x7FU;
    }
    return tensor;
  };
  const Tensor a = positive({64, k}, 1);
  const Tensor b = positive({k, 32}, 2);
  const Shell shell;
  write_safetensors(shell.file("in"), {{"a", a}, {"b", b}});
  shell.succeed("run matmul --exact-mma --inputs @in --output @out --out-dtype f32 --check");

  const Tensor out = shell.result("out");
  static_cast<f32*>(out.data())[40] *= 0.998F;
  CHECK(reference::check_matmul(a, b, out).wrong() == 1);
}

TEST_CASE("help lists the options of a command and its operation") {
  const Shell shell;
  CHECK_THAT(shell.succeed("--help"), ContainsSubstring("emit"));
  CHECK_THAT(shell.succeed("run matmul --help"),
             ContainsSubstring("--epilogue") && ContainsSubstring("--device"));
}

TEST_CASE("run matmul works on a GPU", "[gpu]") {
  if (!testing::gpu_or_skip().target().has(Feature::wgmma)) {
    SKIP("needs a Hopper GPU");
  }
  const Shell shell;
  const std::string run = "run matmul --device cuda ";
  shell.succeed(run + "--output @out --inputs " + fixture + fused, true);
  CHECK(values_of(shell.result("out")) == values_of(SafetensorsFile(fixture).read("expected")));
  for (const std::string options :
       {"--m 4096 --n 4096 --k 4096", "--m 8 --n 64 --k 65536 --out-dtype f32",
        "--m 1000 --n 520 --k 328 --dtype f16 --b-major n --beta 2 --wait-timeout 2000",
        "--m 512 --n 512 --k 8 --bias --epilogue gelu",
        "--m 512 --n 512 --k 8 --epilogue silu --out-dtype f32", "--m 0 --n 8 --k 8"}) {
    CHECK_THAT(shell.succeed(run + options, true), ContainsSubstring("check:   passed"));
  }
}

TEST_CASE("run works over the last axis of a file's x, with its weight and bias") {
  const Shell shell;
  const Device host = Device::simulator();
  const Tensor x = host.upload(std::vector<f32>{3, 3, -1, 7}, {1, 2, 2});
  const Tensor weight = host.upload(std::vector<f32>{5, 10});
  const Tensor bias = host.upload(std::vector<f32>{1, 2});
  write_safetensors(shell.file("in"), {{"x", x}, {"weight", weight}, {"bias", bias}});
  const auto result = [&](const std::string& operation) {
    shell.succeed("run " + operation + " --inputs @in --output @out --check --out-dtype f16");
    return values_of(shell.result("out"));
  };
  CHECK(result("sum") == std::vector<f64>{6, 6});
  CHECK(shell.result("out").describe() == "f16[1, 2]");
  CHECK(result("softmax").front() == 0.5);
  CHECK(result("layer_norm --eps 9") == std::vector<f64>{1, 2, -3, 10});
  CHECK(result("rms_norm --eps 0") == std::vector<f64>{6, 12, 0, 16});

  write_safetensors(shell.file("in"), {{"x", x}, {"weight", x}});
  const Result refused = shell.cubist("run rms_norm --inputs @in --output @out");
  CHECK(refused.status == 2);
  CHECK_THAT(refused.error, ContainsSubstring("x is f32[1, 2, 2] and weight is f32[1, 2, 2]"));
}

TEST_CASE("run conv2d convolves a file's x with its weight") {
  const Shell shell;
  const Device host = Device::simulator();
  const Tensor x = host.upload(std::vector<f32>{1, 2, 3, 4, 5, 6}, {1, 2, 3, 1});
  const Tensor weight = host.upload(std::vector<f32>{1, 10}, {1, 1, 2, 1});
  const Tensor bias = host.upload(std::vector<f32>{100});
  write_safetensors(shell.file("in"), {{"x", x}, {"weight", weight}, {"bias", bias}});
  shell.succeed("run conv2d --inputs @in --output @out --padding 0,1 --stride 1,2 --dilation 2");
  CHECK(shell.result("out").describe() == "f32[1, 2, 2, 1]");
  CHECK(values_of(shell.result("out")) == std::vector<f64>{120, 102, 150, 105});

  const Result refused = shell.cubist("run conv2d --inputs @in --output @out --groups 2");
  CHECK(refused.status == 2);
  CHECK_THAT(refused.error,
             ContainsSubstring("x is f32[1, 2, 3, 1] and weight is f32[1, 1, 2, 1]"));
}

TEST_CASE("run checks convolutions and row operations on random inputs, and emit prints them") {
  const std::string operation =
      GENERATE("conv2d --hw 9,12 --c 64 --k 32 --padding 1 --stride 2,1 --bias",
               "conv2d --hw 9 --c 32 --k 10 --groups 2 --dtype f32 --tf32",
               "layer_norm --rows 3 --cols 1001 --weight --bias", "softmax --rows 0 --cols 5",
               "sum --rows 4 --cols 0", "add_rms_norm --rows 3 --cols 64",
               "attention --causal --sq 1 --sk 64 --d 64");
  const Shell shell;
  CHECK_THAT(shell.succeed("run " + operation), ContainsSubstring("check:   passed"));
  CHECK_THAT(shell.succeed("emit " + operation + " --arch sm_80"), ContainsSubstring("_kernel("));
}
