#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdlib>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

import cubist.fuzz;
import cubist.testing;

using namespace cubist;
using namespace cubist::fuzz;
using detail::concat;

namespace {

/// Kernels share a program, to spare the compiler's and the driver's start-up.
constexpr u64 batch_size = 8;

u64 setting(const char* name, u64 fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : fallback;
}

u64 first_seed() {
  return setting("CUBIST_FUZZ_SEED", 0);
}

struct Outputs {
  std::vector<u64> expected;
  std::vector<u64> actual;
};

/// The simulator runs the program as it was recorded, and `device` runs it simplified.
Outputs run_both(const Device& device, const Harness& harness) {
  const Program simplified = harness.simplified();
  return {.expected = run(Device::simulator(), harness.program, harness.output_words()),
          .actual = run(device, simplified, harness.output_words())};
}

/// The first operation that both sides ran on the same operands, with different results.
std::string first_differing_operation(const Device& device, u64 seed) {
  Harness harness;
  add_random_kernel(harness, seed, true);
  const auto [expected, actual] = run_both(device, harness);
  for (std::size_t at = 0; at < expected.size(); at += record_words) {
    const auto ours = std::span(expected).subspan(at, record_words);
    const auto theirs = std::span(actual).subspan(at, record_words);
    const Form& form = exact_forms()[ours[0]][ours[1]];
    if (std::ranges::equal(ours.first(record_words - 1), theirs.first(record_words - 1)) &&
        !same_number(form.result, ours.back(), theirs.back())) {
      return concat(form.describe({ours[2], ours[3], ours[4]}), " should be ", hex(ours.back()),
                    ", but is ", hex(theirs.back()));
    }
  }
  return expected == actual ? "nothing differs when every operation is traced"
                            : "no traced operation differs on equal operands";
}

std::vector<std::string> compare_batch(const Device& device, u64 first, u64 count) {
  Harness harness;
  std::vector<i64> starts{0};
  for (u64 seed = first; seed < first + count; ++seed) {
    add_random_kernel(harness, seed);
    starts.push_back(harness.output_words());
  }
  const auto [expected, actual] = run_both(device, harness);

  std::vector<std::string> complaints;
  for (u64 i = 0; i < count; ++i) {
    const auto begin = expected.begin() + starts[i];
    const auto end = expected.begin() + starts[i + 1];
    const auto [ours, theirs] = std::mismatch(begin, end, actual.begin() + starts[i]);
    if (ours != end) {
      complaints.push_back(concat("seed ", first + i, ": output word ", ours - begin, " should be ",
                                  hex(*ours), ", but is ", hex(*theirs), "; ",
                                  first_differing_operation(device, first + i)));
    }
  }
  return complaints;
}

void compare_programs(const Device& device, u64 default_count) {
  const u64 first = first_seed();
  const u64 count = setting("CUBIST_FUZZ_PROGRAMS", default_count);
  const std::string complaints =
      gather_complaints((count + batch_size - 1) / batch_size, [&](std::size_t batch) {
        const u64 done = batch * batch_size;
        try {
          return compare_batch(device, first + done, std::min(batch_size, count - done));
        } catch (const DeviceFault&) {
          return std::vector<std::string>{"other batches could not run after a fault"};
        } catch (const Error& error) {
          return std::vector{concat("the batch from seed ", first + done, ": ", error.what())};
        }
      });
  INFO(complaints);
  CHECK(complaints.empty());
}

}  // namespace

TEST_CASE("random programs use every arithmetic and control operation, even once simplified") {
  Harness harness;
  for (u64 seed = 0; seed < 100; ++seed) {
    add_random_kernel(harness, seed);
  }
  std::set<ir::Opcode> seen;
  const Program program = harness.simplified();
  for (const ir::Kernel& kernel : program.kernels) {
    ir::walk(kernel.body, [&](const ir::Operation& operation) { seen.insert(operation.opcode); });
  }
  for (auto code = ir::index(ir::Opcode::add); code <= ir::index(ir::Opcode::exit); ++code) {
    const auto opcode = static_cast<ir::Opcode>(code);
    INFO(std::string(ir::info(opcode).name));
    CHECK(seen.contains(opcode) ==
          (opcode < ir::Opcode::block_size || opcode > ir::Opcode::cluster_rank));
  }
}

TEST_CASE("simplifying a random program does not change its output") {
  compare_programs(Device::simulator(), 400);
}

TEST_CASE("random programs compile, as recorded and simplified") {
  Harness harness;
  for (u64 i = 0; i < setting("CUBIST_FUZZ_PROGRAMS", 4); ++i) {
    add_random_kernel(harness, first_seed() + i);
  }
  CHECK_FALSE(compile_to_cubin(harness.program).cubin.empty());
  CHECK_FALSE(compile_to_cubin(harness.simplified()).cubin.empty());
}

TEST_CASE("random programs give the simulator's bits on the GPU", "[gpu]") {
  compare_programs(testing::gpu_or_skip(), 2048);
}
