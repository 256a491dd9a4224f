// The tool itself: that it can fail, and that its mutants are what they claim to be.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

import cubist.ir;
import cubist.testing;
import mutation;

namespace {

using namespace mutation;
using Catch::Matchers::ContainsSubstring;

/// Its block barrier is needed, and its warp barrier is not.
void reverse(Scope& s, Out<i32> out) {
  s.grid(1, 64);
  const auto numbers = s.shared<i32>("numbers", 64);
  numbers(s.thread_index()) = s.thread_index();
  s.sync_block();
  const Value<i32> opposite = numbers(63 - s.thread_index());
  s.sync_warp();
  out(s.thread_index()) = opposite;
}

std::vector<Subject> reversal(i32 expected_first = 63) {
  std::vector<Subject> subjects;
  subjects.push_back({.name = "reverse",
                      .program = expand(sm_90a, reverse, shape(64)),
                      .sm_count = 1,
                      .is_right = [=](Subject::Views views) {
                        return *static_cast<const i32*>(views[0].data()) == expected_first;
                      }});
  subjects.front().tensors.push_back(Device::simulator().upload(std::vector<i32>(64)));
  return subjects;
}

const std::vector<Reason> excuse{{"rev*", "load [warp_sync: deleted] *", "Nothing is shared."}};

}  // namespace

TEST_CASE("a survivor fails the run unless a reason covers it") {
  const Survey unexplained = survey(reversal(), {}, {.seeds = 2, .sample = 2});
  REQUIRE(unexplained.failures.size() == 1);
  CHECK_THAT(unexplained.failures[0], ContainsSubstring("warp_sync 1: deleted: it survived"));

  const Survey explained = survey(reversal(), excuse, {.seeds = 2, .sample = 2});
  CHECK(explained.failures.empty());
  CHECK_THAT(explained.summary,
             ContainsSubstring("1 of 2 mutants were reported. 2 of 2 unmutated"));
}

TEST_CASE("no reason excuses a wrong output") {
  const Survey result = survey(reversal(0), excuse, {.seeds = 1, .sample = 2});
  REQUIRE(result.failures.size() == 2);
  for (const std::string& failure : result.failures) {
    CHECK_THAT(failure, ContainsSubstring("the output is wrong"));
  }
}

TEST_CASE("a full run fails below the bar, and on a reason that nothing needs") {
  const std::vector<Reason> reasons{excuse[0], {"reverse", "* [barrier_sync: *", "Untrue."}};
  const Survey result = survey(reversal(), reasons, {.seeds = 1});
  REQUIRE(result.failures.size() == 2);
  CHECK_THAT(result.failures[0], ContainsSubstring("the bar is 95% of at least 200"));
  CHECK_THAT(result.failures[1], ContainsSubstring("no survivor needs"));
}

TEST_CASE("a row without a reason is refused") {
  const testing::ScratchFolder folder;
  const std::string path = folder.file("harmless.md");
  std::ofstream{path} << "| Kernels | Mutants | Why |\n|---|---|---|\n| `*` | `*` | |\n";
  CHECK_THROWS_WITH(read_reasons(path), ContainsSubstring("harmless.md:3"));
}

TEST_CASE("a kernel's mutants are valid programs that all differ") {
  const std::vector<Subject> subjects = catalogue("sample-pair");
  const Program& original = subjects.front().program;
  const std::vector<Mutant> mutants = mutants_of(original);
  std::set<std::string> texts{ir::print(original)};
  for (const Mutant& mutant : mutants) {
    INFO(mutant.name);
    CHECK(texts.insert(ir::print(mutant.apply(original))).second);
  }
  CHECK(mutants.size() > 50);
}
