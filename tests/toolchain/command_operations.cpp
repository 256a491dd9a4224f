// What the command derives from a description, and which of its programs it takes.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <map>
#include <string>
#include <vector>

#include "shell.hpp"

import cubist.dispatch;
import cubist.reference;

using namespace cubist;
using namespace cubist::command;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::StartsWith;

namespace {

using Numbers = std::vector<f64>;
using Names = std::vector<std::string>;

Tensor pair_of(f32 first, f32 second) {
  return Device::simulator().upload(std::vector{first, second});
}

Numbers read(const Shell& shell, const std::string& file, const std::string& name) {
  return reference::values_of(SafetensorsFile(shell.file(file)).read(name));
}

}  // namespace

TEST_CASE("a user's command reads a list, and checks and writes each output") {
  const Shell shell{"own-command"};
  write_safetensors(shell.file("in"),
                    {{"x0", pair_of(1, -8)}, {"x1", pair_of(3, 2)}, {"total", pair_of(10, 20)}});
  CHECK_THAT(shell.succeed("run blend --inputs @in --output @out --check --with negated"),
             ContainsSubstring("all 2 elements (out)") &&
                 ContainsSubstring("all 2 elements (negated)") &&
                 ContainsSubstring("all 2 elements (total)"));
  CHECK(read(shell, "out", "out") == Numbers{2, -3});
  CHECK(read(shell, "out", "negated") == Numbers{-2, 3});
  CHECK(read(shell, "out", "total") == Numbers{12, 17});

  shell.succeed("run blend --inputs @in --output @out --no-take-mean --op-seed -1 --clamp ReLU");
  CHECK(SafetensorsFile(shell.file("out")).names() == Names{"out", "total"});
  CHECK(read(shell, "out", "out") == Numbers{3, 0});

  // The file's own total would be lost.
  const std::string before = contents_of(shell.file("in"));
  CHECK(shell.cubist("run blend --inputs @in --output @in").status == 2);
  CHECK(contents_of(shell.file("in")) == before);

  CHECK_THAT(shell.succeed("run blend --length 100 --count 3 --total --clamp identity"),
             ContainsSubstring("x2 f32[100]") && ContainsSubstring("all 100 elements (total)"));
}

TEST_CASE("a result joins its input file with all of its outputs, and again") {
  const Shell shell{"own-command"};
  write_safetensors(shell.file("in"), {{"x0", pair_of(1, 2)}});
  write_safetensors(shell.file("other"), {{"any", pair_of(3, 4)}});
  shell.succeed("run blend --inputs @in --output @in --with negated");
  shell.succeed("run blend --output @in --with negated --inputs @in x1=" + shell.file("other"));
  CHECK(SafetensorsFile(shell.file("in")).names() == Names{"negated", "out", "x0"});
  CHECK(read(shell, "in", "negated") == Numbers{-2, -3});
}

TEST_CASE("a user's command refuses what is missing, and what would have no effect") {
  const Shell shell{"own-command"};
  write_safetensors(shell.file("gap"), {{"x0", pair_of(1, 2)}, {"x2", pair_of(1, 2)}});
  const std::string run = "run blend --length 4 ";
  const std::map<std::string, std::string> causes{
      {"run matmul", "expected an operation (blend)"},
      {"run blend", "blend needs --inputs FILE, or --length"},
      {"run blend --check --inputs @gap", "no tensor \"x1\""},
      {run + "--count 1 --no-take-mean", "--no-take-mean has no effect on x0 f32[4]"},
      {run + "--dtype f16", "--dtype has no effect"},
      {run + "--op-seed 10", "--op-seed: expected a whole number from -9 to 9"},
      {run + "--with out", "negated"},
      {run + "--extents any", "no dynamic form"},
      {run + "--config fast", "such as 'threads 64'"},
      {run + "--config threads~0", "--config: 'threads 0' gives no kernel"},
      {"emit blend --length 8 --config threads~0", "--config: 'threads 0' gives no kernel"},
      {"run blend --length 0 --config fast", "the result is empty"}};
  for (const auto& [line, cause] : causes) {
    const Result result = shell.cubist(line);
    CAPTURE(line);
    CHECK(result.status == 2);
    CHECK_THAT(result.error, StartsWith("own-command: ") && ContainsSubstring(cause));
  }
}

TEST_CASE("help lists the operations, and an operation's operands and defaults") {
  const Shell shell{"own-command"};
  CHECK_THAT(shell.succeed("--help"), ContainsSubstring("blend: out = clamp("));
  CHECK_THAT(shell.succeed("emit blend --help"),
             ContainsSubstring("Inputs: x0, x1..., [total]") &&
                 ContainsSubstring("Outputs: out, [negated], [total]") &&
                 ContainsSubstring("Of the x (default: 2)") && ContainsSubstring("none|relu"));
}

TEST_CASE("the option --config takes a config that is no candidate") {
  const Shell shell{"own-command"};
  CHECK_THAT(shell.succeed("run blend --length 200 --config threads~96"),
             ContainsSubstring("config:  threads 96 (from --config)"));
  CHECK_THAT(shell.succeed("emit blend --length 200 --config threads~96"),
             ContainsSubstring("__launch_bounds__(96"));
}

TEST_CASE("each operation can be tuned, and its winner reaches run, emit and inspect") {
  const std::string problem =
      GENERATE("matmul --m 24 --n 64 --k 64", "conv2d --hw 6 --c 64 --k 16",
               "attention --sq 24 --sk 64 --d 64", "rms_norm --rows 6 --cols 2048");
  const Shell shell;
  const testing::ScopedVariable own_cache{"CUBIST_CACHE_DIR", shell.file("tuned").c_str()};
  const std::string untuned = shell.succeed("emit " + problem);
  CHECK_THAT(untuned, StartsWith("// config: ") && ContainsSubstring("(untuned)"));
  REQUIRE(shell.cubist("tune " + problem + " --device sim --shortlist 2 --table @all").status == 0);

  // The simulator's times may fall either way, so the model's first choice is made to lose.
  TableEntry entry = DispatchTable::load(shell.file("all")).entries().front();
  std::erase_if(entry.scores, [&](const Score& score) {
    return untuned.starts_with("// config: " + score.name + " (");
  });
  REQUIRE(!entry.scores.empty());
  entry.scores.resize(1);
  DispatchTable table;
  table.add(entry);
  table.merge_into(shell.file("second"));
  const testing::ScopedVariable cache{"CUBIST_CACHE_DIR", shell.file("cache").c_str()};
  const testing::ScopedVariable tables{"CUBIST_TABLES", shell.file("second").c_str()};

  const std::string winner = entry.scores.front().name + " (tuned)\n";
  const std::string tuned = shell.succeed("emit " + problem);
  CHECK_THAT(tuned, StartsWith("// config: " + winner));
  CHECK((tuned.substr(tuned.find('\n')) != untuned.substr(untuned.find('\n'))));
  CHECK_THAT(shell.succeed("run " + problem), ContainsSubstring("config:  " + winner));
  CHECK_THAT(shell.succeed("inspect " + problem + " --no-counts"), ContainsSubstring(winner));
}

TEST_CASE("the option --extents gives the program of a size class, or of any size") {
  const Shell shell;
  const auto emitted = [&](int rows, const std::string& extents) {
    return shell.succeed("emit rms_norm --cols 512 --extents " + extents + " --rows " +
                         std::to_string(rows));
  };
  CHECK((emitted(1000, "exact") != emitted(1001, "exact")));
  CHECK((emitted(1000, "class") == emitted(1001, "class")));
  CHECK_THAT(shell.succeed("run rms_norm --rows 5 --cols 512 --extents any"),
             ContainsSubstring("with dynamic extents") && ContainsSubstring("check:   passed"));
}
