// With time-outs, a hang on the GPU becomes a message, and a sound kernel still gives its result.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

import cubist.testing.sketch;

namespace {

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;
using ir::MemoryAccess;
using ir::Opcode;
using ir::Space;

constexpr int block_size = 384;
constexpr int blocks = 2;

/// Two blocks, whose one argument is a u32 for each thread.
struct Probe : Sketch {
  explicit Probe(const Target& target) : Sketch(target, block_size) {
    ir::Plan& plan = program.plan;
    plan.arguments.push_back({.name = "out", .type = DType::u32, .rank = 1, .access = Access::out});
    plan.expressions = {{.constant = blocks}, {.kind = ir::ExpressionKind::address}};
    plan.launches[0].parameters = {ir::ExpressionId{1}};
    thread = make(Opcode::thread_index, DType::i32);
  }

  void at_line(int line) { location = program.locations.add({.file = "probe.cpp", .line = line}); }

  void split_at(int first_of_rest, const Block& leaders, const Block& rest = [] {}) {
    branch(make(Opcode::less, DType::boolean, {thread, index(first_of_rest)}), leaders, rest);
  }

  /// The address of a u32 in an array.
  Value element(Value base, Value number) {
    const DType type = type_of(base);
    const Value offset =
        compute(Opcode::multiply, {make(Opcode::convert, type, {number}), integer(type, 4)});
    return compute(Opcode::add, {base, offset});
  }

  void spin() {
    loop([&] { add(Opcode::fence, {}, MemoryAccess{.order = MemoryOrder::acq_rel}); });
  }

  Value thread{};
};

struct Hang {
  std::vector<std::string> messages;
  Feature feature = Feature::baseline;
  std::function<void(Probe&)> write;
};

const std::vector<Hang> hangs{
    {{"probe.cpp:11: a wait on an mbarrier timed out after 50 ms, in kernel 'sketch' (block "},
     Feature::baseline,
     [](Probe& p) {
       const Value barrier = p.shared("barrier", 8);
       p.split_at(1, [&] { p.add(Opcode::mbarrier_init, {barrier, p.word(1)}); });
       p.add(Opcode::barrier_sync, {p.index(0)});
       p.at_line(11);
       p.add(Opcode::mbarrier_wait, {barrier, p.word(0)}, MemoryAccess{});
     }},
    {{"probe.cpp:21: a wait at the block's barrier", "probe.cpp:22: a wait at a named barrier"},
     Feature::baseline,
     [](Probe& p) {
       p.at_line(21);
       p.split_at(
           128, [&] { p.add(Opcode::barrier_sync, {p.index(0)}); },
           [&] {
             p.at_line(22);
             p.add(Opcode::barrier_sync, {p.index(1), p.index(block_size)});
           });
     }},
    {{"probe.cpp:31: a wait at the cluster's barrier", "probe.cpp:32: a loop timed out"},
     Feature::clusters,
     [](Probe& p) {
       p.kernel().cluster_size = 2;
       const Value rank = p.make(Opcode::cluster_rank, DType::i32);
       p.at_line(32);
       p.branch(p.make(Opcode::equal, DType::boolean, {rank, p.index(1)}), [&] { p.spin(); });
       p.at_line(31);
       p.add(Opcode::cluster_arrive, {}, MemoryAccess{.order = MemoryOrder::release});
       p.add(Opcode::cluster_wait);
     }},
    {{"probe.cpp:41: a wait for 240 registers a thread timed out"},
     Feature::register_budgets,
     [](Probe& p) {
       p.at_line(41);
       p.split_at(
           128, [&] { p.add(Opcode::set_registers, {}, ir::RegisterBudget{40, false}); },
           [&] { p.add(Opcode::set_registers, {}, ir::RegisterBudget{240, true}); });
     }},
    {{"probe.cpp:51: an index is out of range for axis 0 of x", ", thread 383)"},
     Feature::baseline,
     [](Probe& p) {
       p.at_line(51);
       p.make(Opcode::checked_index, DType::i32, {p.thread, p.index(383)}, ir::Text{"axis 0 of x"});
     }},
    {{"probe.cpp:61: an assertion failed: \"100%\""}, Feature::baseline, [](Probe& p) {
       p.at_line(61);
       p.add(Opcode::assertion, {p.make(Opcode::less, DType::boolean, {p.thread, p.index(7)})},
             ir::Text{"\"100%\""});
     }}};

/// The last warp exits at once. Each other thread counts 100 rounds, in which it takes its count
/// from a thread 128 on, of the other block where there are clusters.
void write_relay(Probe& p) {
  constexpr int relayers = block_size - warp_size;
  const bool has_clusters = p.program.target.has(Feature::clusters);
  const Value counts = p.shared("counts", 4 * block_size);
  const Value block = p.make(Opcode::block_index, DType::i32);
  if (p.program.target.has(Feature::register_budgets)) {
    p.split_at(
        128, [&] { p.add(Opcode::set_registers, {}, ir::RegisterBudget{40, false}); },
        [&] { p.add(Opcode::set_registers, {}, ir::RegisterBudget{232, true}); });
  }
  p.split_at(relayers, [] {}, [&] { p.add(Opcode::exit); });
  Value source =
      p.element(counts, p.compute(Opcode::remainder, {p.plus(p.thread, 128), p.index(relayers)}));
  if (has_clusters) {
    p.kernel().cluster_size = 2;
    source = p.make(Opcode::peer_address, DType::u32,
                    {source, p.compute(Opcode::bit_xor, {block, p.index(1)})});
  }
  const auto meet = [&](const Values& barrier) {
    p.add(Opcode::barrier_sync, barrier);
    if (has_clusters) {
      p.add(Opcode::cluster_arrive, {}, MemoryAccess{.order = MemoryOrder::release});
      p.add(Opcode::cluster_wait);
    }
  };
  const auto count = p.variable("count", DType::u32);
  p.write(count, p.word(0));
  p.for_loop({p.index(0), p.index(100), p.index(1)}, [&](Value) {
    p.add(Opcode::store, {p.element(counts, p.thread), p.plus(p.read(count), 1)}, MemoryAccess{});
    p.split_at(
        128, [&] { p.add(Opcode::barrier_arrive, {p.index(2), p.index(relayers)}); },
        [&] { p.add(Opcode::barrier_sync, {p.index(2), p.index(relayers)}); });
    meet({p.index(0)});
    p.write(count, p.make(Opcode::load, DType::u32, {source},
                          MemoryAccess{.space = has_clusters ? Space::cluster : Space::shared}));
    meet({p.index(1), p.index(relayers)});
  });
  const Value first = p.compute(Opcode::multiply, {block, p.index(relayers)});
  p.add(Opcode::store, {p.element(p.out, p.compute(Opcode::add, {first, p.thread})), p.read(count)},
        MemoryAccess{.space = Space::global});
}

}  // namespace

TEST_CASE("barriers and register budgets with time-outs give the result of those without",
          "[gpu]") {
  const Device device = gpu_or_skip();
  for (const Target& target : {sm_80, device.target()}) {
    for (const int timeout : {0, 2000}) {
      INFO(name_of(target) << " with a time-out of " << timeout);
      Probe probe(target);
      write_relay(probe);
      const Tensor out = device.upload(std::vector<u32>(blocks * (block_size - warp_size)));
      device.load(probe.program, {.wait_timeout_ms = timeout})(out);
      CHECK(device.download<u32>(out) == std::vector<u32>(out.size(), 100));
    }
  }
}

// A trap leaves its process unable to use the GPU, so each gets a process of its own.
TEST_CASE("a hang or a failed check names its source line", "[gpu]") {
  const Device device = gpu_or_skip();
  const std::size_t number = GENERATE(Catch::Generators::range<std::size_t>(0, hangs.size()));
  INFO(hangs[number].messages.front());
  if (!device.target().has(hangs[number].feature)) {
    SKIP("this GPU lacks " << name_of(hangs[number].feature));
  }
  const ScopedVariable chosen("CUBIST_TEST_HANG", std::to_string(number).c_str());
  std::string program = "/proc/self/exe";
  std::string filter = "[child]";
  const std::array<char*, 3> arguments{program.data(), filter.data(), nullptr};
  pid_t child = 0;
  int status = 0;
  REQUIRE(posix_spawn(&child, program.c_str(), nullptr, nullptr, arguments.data(), environ) == 0);
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
}

TEST_CASE("one hang, in a child process", "[.][child]") {
  const char* number = std::getenv("CUBIST_TEST_HANG");
  REQUIRE(number != nullptr);
  alarm(60);
  const Hang& hang = hangs.at(std::stoul(number));
  const Device device = Device::cuda();
  Probe probe(device.target());
  hang.write(probe);
  const Tensor out = device.allocate(DType::u32, {1});
  const Executable kernel = device.load(probe.program, {.wait_timeout_ms = 50});
  kernel(out);
  try {
    device.synchronize();
    FAIL("the kernel ended");
  } catch (const DeviceFault& fault) {
    for (const std::string& message : hang.messages) {
      CHECK_THAT(fault.what(), ContainsSubstring(message));
    }
  }
}

TEST_CASE("a marked site is described by its line, its block and its thread") {
  Probe probe(sm_90a);
  hangs[1].write(probe);
  const cuda::DeviceSource source = cuda::emit_cuda(probe.program, {.wait_timeout_ms = 5});
  std::vector<u64> record(source.fault_sites.size());
  CHECK(cuda::describe_faults(source, record).empty());
  record.back() = u64{3} << 32 | 1;
  CHECK(cuda::describe_faults(source, record) ==
        "probe.cpp:22: a wait at a named barrier timed out after 5 ms, in kernel 'sketch' "
        "(block 3, thread 0)");
  CHECK(source.shared_bytes == std::vector{96});
  CHECK(cuda::emit_cuda(probe.program).fault_sites.empty());
}

TEST_CASE("each kind of hang compiles with time-outs") {
  Probe probe(sm_90a);
  for (const Hang& hang : hangs) {
    probe.branch(probe.unknown(DType::boolean), [&] { hang.write(probe); });
  }
  const CompiledProgram compiled =
      compile_to_cubin(probe.program, {.wait_timeout_ms = 50, .ptx = true});
  CHECK(compiled.warnings.empty());
  CHECK(occurrences(compiled.ptx, "bar.sync") == 0);
}

TEST_CASE("time-outs refuse a kernel that leaves no shared memory for their counters") {
  Probe probe(sm_90a);
  probe.shared("all", sm_90a.shared_bytes - 95);
  probe.add(Opcode::barrier_sync, {probe.index(0)});
  CHECK_THROWS_WITH(cuda::emit_cuda(probe.program, {.wait_timeout_ms = 1}),
                    ContainsSubstring("need 96 bytes") && ContainsSubstring("232353 of 232448"));
}
