// The simulator's events, and their JSON.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

import cubist;
import cubist.inspect;
import samples.gemm;

using namespace cubist;

namespace {

constexpr int steps = 6;

/// One tile of the short GEMM; on Hopper, with an idle block beside it.
Verdict run_gemm(const Target& target, const SimulatorOptions& options) {
  const Device device = Device::simulator();
  const Tensor a = device.upload(std::vector<bf16>(128 * 64 * steps), {128, 64 * steps});
  const Tensor weight = device.upload(std::vector<bf16>(256 * 64 * steps), {256, 64 * steps});
  const Tensor d = device.allocate(DType::bf16, {128, 256});
  const TensorView b = weight.transposed();
  const Program program = expand(target, samples::gemm, a, b, d);
  Verdict verdict = simulate(program, options, a, b, d);
  REQUIRE(verdict.outcome == Outcome::clean);
  return verdict;
}

std::vector<Event> of_warp(const Verdict& verdict, int warp, const std::string& operation) {
  std::vector<Event> events;
  for (const Event& event : verdict.events) {
    if (event.site.block == 0 && event.site.thread / warp_size == warp &&
        event.site.operation == operation) {
      events.push_back(event);
    }
  }
  return events;
}

}  // namespace

TEST_CASE("a trace shows each slot filled, multiplied and released, in that order") {
  const u64 seed = GENERATE(0, 1);
  const Verdict verdict =
      run_gemm(sm_90a, {.seed = seed, .trace = true, .synchronisation_only = true});
  CHECK(std::ranges::is_sorted(verdict.events, {}, &Event::first_step));

  const auto loads = of_warp(verdict, 0, "tma_load");
  const auto waits = of_warp(verdict, 4, "mbarrier_wait");
  const auto products = of_warp(verdict, 4, "wgmma");
  const auto releases = of_warp(verdict, 4, "mbarrier_arrive");
  REQUIRE(loads.size() == 2 * steps);
  REQUIRE(waits.size() == steps);
  REQUIRE(products.size() == steps);
  REQUIRE(releases.size() == steps);
  for (std::size_t step = 0; step < steps; ++step) {
    CAPTURE(step);
    const Event& load = loads[2 * step];
    CHECK(load.asynchronous);
    CHECK(load.object == waits[step].object);
    CHECK(load.object.ends_with("full[" + std::to_string(step % 4) + "]"));
    CHECK(load.last_step <= waits[step].last_step);
    CHECK(waits[step].last_step <= products[step].first_step);
    CHECK(products[step].last_step <= releases[step].first_step);
    CHECK((step < 4 || releases[step - 4].last_step <= load.first_step));
    CHECK((step == 0 || products[step].first_step < products[step - 1].last_step));
  }
  CHECK(products.front().site.lines.front().file.ends_with("gemm_kernel.cppm"));
}

TEST_CASE("tracing does not change a run") {
  const Target target = GENERATE(sm_90a, sm_80);
  const Verdict plain = run_gemm(target, {.synchronisation_only = true});
  const Verdict traced = run_gemm(target, {.trace = true, .synchronisation_only = true});
  CHECK(plain.events.empty());
  CHECK(plain.coverage.steps == traced.coverage.steps);
  CHECK(describe(plain.lines) == describe(traced.lines));
  for (const Event& event : traced.events) {
    REQUIRE(event.first_step < event.last_step);
    REQUIRE(event.last_step <= traced.coverage.steps);
  }
}

TEST_CASE("a trace's JSON has every event, and no overlap on a track") {
  const Target target = GENERATE(sm_90a, sm_80);
  Verdict verdict = run_gemm(target, {.trace = true, .synchronisation_only = true});
  verdict.events.front().object = "\"}\n\xff";
  const auto trace = nlohmann::json::parse(to_trace_json(verdict.events));

  std::map<int, std::string> names;
  std::map<int, u64> busy_until;
  std::vector<std::string> slices;
  for (const auto& record : trace.at("traceEvents")) {
    const int track = record.at("tid");
    if (record.at("ph") == "M") {
      names[track] = record.at("args").at("name");
      continue;
    }
    REQUIRE(names.at(track).starts_with("warp "));
    REQUIRE(record.at("ts").get<u64>() >= busy_until[track]);
    busy_until[track] = record.at("ts").get<u64>() + record.at("dur").get<u64>();
    slices.push_back(record.at("name"));
  }
  CHECK(slices.size() == verdict.events.size());
  CHECK(std::ranges::count(slices, verdict.events.front().site.operation + " \"}\n\uFFFD") == 1);
  CHECK(nlohmann::json::parse(to_trace_json({})).at("traceEvents").empty());
}

TEST_CASE("a group of copies is one event, which lasts until its wait") {
  const auto kernel = [](Scope& s, In<f32> x) {
    s.grid(1, 32);
    const auto buffer = s.shared<f32>("buffer", 4, 128);
    for (int i = 0; i < 4; ++i) {
      copy_async(buffer.pointer(i, s.lane() * 4), x.pointer(s.lane() * 4), 16);
      if (i % 2 == 1) {
        copy_async_commit();
      }
    }
    copy_async_wait(1);
    copy_async_wait(0);
  };
  const Tensor x = Device::simulator().upload(std::vector<f32>(128));
  const std::vector<Event> events = simulate(expand(sm_80, kernel, x), {.trace = true}, x).events;
  REQUIRE(events.size() == 4);
  CHECK(events[0].object == "buffer");
  CHECK(events[0].last_step == events[2].last_step);
  CHECK(events[1].last_step == events[3].last_step);
}

TEST_CASE("the wait of a deadlock lasts to the end of its trace") {
  const auto kernel = [](Scope& s) {
    s.grid(1, 64);
    const MBarrier never = s.mbarrier("never", 64);
    s.if_(s.warp() == 0, [&] { never.wait(0); }, [&] { never.arrive(); });
  };
  const Verdict verdict = simulate(expand(sm_90a, kernel), {.trace = true});
  REQUIRE(verdict.outcome == Outcome::hazard);
  const Event wait = of_warp(verdict, 0, "mbarrier_wait").at(0);
  CHECK(wait.object == "never[0]");
  CHECK(wait.last_step == verdict.coverage.steps + 1);
}

TEST_CASE("a long trace stops at its limit, and says so") {
  const auto kernel = [](Scope& s) {
    s.grid(1, 32);
    for ([[maybe_unused]] const auto turn : s.range(120'000)) {
      s.sync_block();
    }
  };
  const Verdict verdict = simulate(expand(sm_90a, kernel), {.checks = false, .trace = true});
  CHECK(verdict.outcome == Outcome::clean);
  REQUIRE(verdict.events.size() == 100'001);
  CHECK(verdict.events.back().site.operation == "trace_limit");
}
