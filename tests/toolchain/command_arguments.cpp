// The `cubist` program's arguments: bad input, spellings, and the files that it reads and replaces.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "shell.hpp"

import cubist.reference;

using namespace cubist;
using namespace cubist::command;
using Catch::Matchers::ContainsSubstring;
using reference::random_integers;
using reference::values_of;

TEST_CASE("bad input gets one message and status 2, and no file is touched") {
  const Shell shell;
  const Tensor square = random_integers(DType::bf16, {8, 8}, 1);
  const Tensor tall = random_integers(DType::bf16, {16, 8}, 1);
  const Tensor codes = random_integers(DType::e4m3, {8, 8}, 1);
  const Tensor doubles = random_integers(DType::f64, {8, 8}, 1);
  const std::map<std::string, std::map<std::string, TensorView>> files{
      {"good", {{"a", square}, {"b", square}}},
      {"no-b", {{"a", square}}},
      {"extents", {{"a", square}, {"b", tall}}},
      {"vector", {{"a", square}, {"b", square.select(0, 0)}}},
      {"f64", {{"a", doubles}, {"b", doubles}}},
      {"mixed", {{"a", square}, {"b", doubles}}},
      {"scaled", {{"a", codes}, {"b", codes}, {"b_scale", square}}},
      {"bad-c", {{"a", square}, {"b", square}, {"c", tall}}},
      {"bad-bias", {{"a", square}, {"b", square}, {"bias", tall.select(1, 0)}}}};
  for (const auto& [name, tensors] : files) {
    write_safetensors(shell.file(name), tensors);
  }
  write_file(shell.file("cut"), contents_of(shell.file("good")).substr(0, 200));
  shell.succeed("run sum --rows 1 --cols 1 --output @out");
  const std::string old = contents_of(shell.file("out"));
  const auto count = count_files(shell.path());

  const std::string run = "run matmul --output @out ";
  const std::string good = run + "--inputs @good ";
  const std::map<std::string, std::string> causes{
      {"", "expected a command (run, emit"},
      {"walk matmul", "not 'walk'"},
      {"size-class", "takes matmul M N K"},
      {"size-class conv2d 1 2 3", "not 'conv2d 1 2 3'"},
      {"size-class matmul 1 2", "not 'matmul 1 2'"},
      {"size-class elements -1", "-1"},
      {"size-class elements 1e-3", "1e-3"},
      {"size-class elements 1 --fast", "--fast"},
      {"run", "expected an operation (matmul"},
      {"emit matmull --m 8", "not 'matmull'"},
      {run + "--inputs @absent", "No such file"},
      {run + "--inputs @cut", "truncated"},
      {run + "--inputs @no-b", "no tensor \"b\""},
      {run + "--inputs @extents", "bf16[16, 8]"},
      {run + "--inputs @vector", "bf16[8]"},
      {run + "--inputs @f64", "f64"},
      {run + "--inputs @mixed", "f64"},
      {run + "--inputs @bad-c", "[16, 8]"},
      {run + "--inputs @bad-bias", "[16]"},
      {run + "--inputs @scaled", "does not apply \"b_scale\""},
      {good + "@no-b", "give the tensor \"a\""},
      {good + "@out", "would be used"},
      {run + "--inputs a=" + fixture, "a file of one tensor"},
      {"run matmul --inputs @good --output @out.npy", "writes a safetensors file"},
      {good + "--device sim --wait-timeout 5", "--wait-timeout is for a GPU"},
      {good + "--device cuda --seed 1", "--seed is for"},
      {good + "--alpha 0,5", "decimal point"},
      {good + "--arch ampere", "sm_80 (A100) or sm_86"},
      {good + "--arch v100", "unknown target 'sm_70'"},
      {good + "--out-dtype fp8", "e4m3 or e5m2"},
      {good + "--epilogue gelu_tanh", "one of linear, relu, gelu, silu"},
      {run + "--m 4.096 --n 8 --k 8", "thousands or a fraction"},
      {"run conv2d --hw 1,024 --c 8 --k 8", "a comma separates numbers"},
      {"run conv2d --hw 8 --c 8 --k 8 --tf32", "--tf32 is for f32"},
      {run + "--m 8 --n 8 --k 8 --tf32", "--tf32"},
      {"run softmax --rows 1 --cols 1 --eps 1", "--eps"},
      {"run sum --rows 2147483647 --cols 0", "limit"},
      {"run matmul --inputs @good --clusters 999", "has a cluster 999"},
      {"run matmul --inputs @good --clusters 0,999", "has a cluster 999"},
      {"run matmul --inputs @good --sync-only --exact-mma", "--exact-mma needs"},
      {"emit matmul --inputs @good --as ir --wait-timeout 5", "not --as ir"},
      {good + "--out-dtype bool", "bool"},
      {good + "--device cuda", "CUDA"},
      {good + "--device tpu", "--device: expected one of sim, cuda, not 'tpu'"},
      {good + "--device cuda --counts", "--counts is for the simulator"},
      {good + "--sync-only", "leave no result"},
      {good + "--beta 1", "the file has none"},
      {good + "--alpha nan", "--alpha: expected a finite number"},
      {good + "--alpha 1e99", "--alpha: expected a finite number"},
      {good + "--m 8", "excludes"},
      {good + "--fast", "--fast"},
      {good + "--seed", "--seed"},
      {"run matmul --inputs @good", "needs --output"},
      {"run matmul --inputs @good --output @absent/out", "there is no folder"},
      {"run matmul --inputs @good --output @", "it is a folder"},
      {"run matmul --inputs @good --clusters 0,", "--clusters: expected a whole number"},
      {run + "--m 8 --n 8", "all of --m, --n and --k"},
      {run + "--m -8 --n 8 --k 8", "--m: expected a whole number from 0 to 2147483647"},
      {run + "--m 8 --n 8 --k 8.5", "--k: expected a whole number"},
      {run + "--m 8 --n 8 --k 8 --dtype bfloat", "--dtype: expected a dtype"},
      {run + "--m 8192 --n 8192 --k 8192", "limit is 2^37 multiply-adds"},
      {"run matmul --m 65536 --n 65536 --k 65536 --clusters 0", "8 GiB"},
      {"emit matmul --inputs @good --arch sm_75", "sm_75"},
      {"tune matmul --inputs @good", "CUDA"},
      {"tune matmul --device sim --inputs @good --table @out", "not a dispatch table"},
      {"tune matmul --device sim --inputs @good --table @absent/out", "there is no folder"},
      {"tune matmul --device sim --inputs @extents", "bf16[16, 8]"},
      {"tune matmul --device sim --m 0 --n 8 --k 8", "nothing to tune"},
      {"tune matmul --device sim --m 4096 --n 4096 --k 4096", "use a GPU"},
      {"tune matmul --m 65536 --n 65536 --k 65536", "8 GiB"},
      {"emit matmul --inputs @good --as sass", "ir, cuda, ptx"},
  };
  for (const auto& [line, cause] : causes) {
    const Result result = shell.cubist(line);
    CAPTURE(line, result.error);
    CHECK(result.status == 2);
    CHECK(result.error.starts_with("cubist: "));
    CHECK(std::ranges::count(result.error, '\n') == 1);
    CHECK_THAT(result.error, ContainsSubstring(cause));
    CHECK(contents_of(shell.file("out")) == old);
    CHECK(count_files(shell.path()) == count);
  }
}

TEST_CASE("no option replaces a file that the command did not write") {
  const Shell shell;
  const Tensor x = random_integers(DType::f32, {2, 2}, 1);
  write_safetensors(shell.file("checkpoint"), {{"weight", x}});
  write_safetensors(shell.file("expected"), {{"out", x}});
  write_safetensors(shell.file("both"), {{"x", x}, {"out", x}});
  write_file(shell.file("x"), contents_of(arrays + "f32.npy"));
  write_file(shell.file("source"), "int main() {}\n");
  write_file(shell.file("drawing"), "<svg>\n</svg>\n");
  std::filesystem::create_symlink("checkpoint", shell.file("link"));
  const auto check_refused = [&](const std::string& line, const std::string& name) {
    const std::string before = contents_of(shell.file(name));
    const Result result = shell.cubist(line + " @" + name);
    CAPTURE(line, name, result.error);
    CHECK(result.status == 2);
    CHECK_THAT(result.error, ContainsSubstring(shell.file(name)));
    CHECK(contents_of(shell.file(name)) == before);
  };
  for (const std::string name : {"checkpoint", "expected", "x", "source", "drawing", "link"}) {
    for (const std::string line :
         {"run sum --rows 1 --cols 1 --output", "inspect sum --rows 1 --cols 1 --svg",
          "inspect sum --rows 1 --cols 1 --trace",
          "tune matmul --device sim --m 1 --n 8 --k 8 --table"}) {
      check_refused(line, name);
    }
  }
  check_refused("run sum --inputs @both --output", "both");
  check_refused("run sum --inputs @x --output", "x");
}

TEST_CASE("an output fills an empty file, and writes through a link to none") {
  const Shell shell;
  write_file(shell.file("empty"), "");
  std::filesystem::create_symlink("target", shell.file("link"));
  for (const std::string name : {"empty", "link", "link"}) {
    shell.succeed("run sum --rows 3 --cols 2 --output @" + name);
    CHECK(shell.result(name).describe() == "bf16[3]");
  }
  CHECK(std::filesystem::is_symlink(shell.file("link")));
}

TEST_CASE("inputs may be .npy files, under their own names or others, or a folder") {
  const Shell shell;
  const std::vector<f64> sums{6, 22, 38, 54, 70, 86};
  shell.succeed("run sum --output @out --inputs " + arrays + "f32.npy");
  CHECK(values_of(shell.result("out")) == sums);

  const Tensor ones = Device::simulator().upload(std::vector<f32>(4, 1), {4, 1});
  std::filesystem::create_directory(shell.file("in"));
  write_safetensors(shell.file("in/rest.safetensors"), {{"b", ones}});
  write_file(shell.file("in/a.npy"), contents_of(arrays + "f32.npy"));
  for (const std::string& inputs :
       std::vector<std::string>{"@in", "@in/a.npy @in/rest.safetensors",
                                "a=" + arrays + "f32.npy --inputs @in/rest.safetensors"}) {
    shell.succeed("run matmul --output @out --inputs " + inputs);
    CHECK(values_of(shell.result("out")) == sums);
  }
}

TEST_CASE("usual spellings mean what Cubist's own do") {
  const Shell shell;
  const auto emitted = [&](const std::string& line) { return shell.succeed("emit " + line); };
  const std::string matmul = "matmul --m 16 --n 16 --k 16 ";
  const std::map<std::string, std::vector<std::string>> spellings{
      {"--dtype f16", {"--dtype float16", "--dtype FP16", "--dtype torch.half"}},
      {"--dtype e4m3", {"--dtype float8_e4m3fn", "--dtype F8_E4M3"}},
      {"--arch sm_90a", {"--arch sm_90", "--arch SM90A", "--arch 9.0", "--arch H100"}},
      {"--arch sm_80", {"--arch compute_80", "--arch a100"}},
      {"--epilogue linear", {"--epilogue None"}},
      {"--epilogue silu", {"--epilogue SiLU", "--epilogue swish"}},
      {"--alpha 1", {"--alpha +1.0f"}}};
  for (const auto& [own, others] : spellings) {
    const std::string expected = emitted(matmul + own);
    for (const std::string& other : others) {
      CAPTURE(other);
      CHECK((emitted(matmul + other) == expected));
    }
  }
  for (const std::string rows : {"4k", "4,096", "4_096", "4.096e3", "2^12", "0x1000", "+4096.0"}) {
    CHECK_THAT(shell.succeed("run LayerNorm --device CPU --cols 0 --rows " + rows),
               ContainsSubstring("x bf16[4096, 0]"));
  }
  CHECK((emitted("conv2d --c 8 --k 8 --hw 9x12") == emitted("conv2d --c 8 --k 8 --hw 9,12")));
}
