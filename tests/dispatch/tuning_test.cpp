// The judge, tuned kernels, and what later processes find of their tuning.
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <csignal>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <future>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "../toolchain/files.hpp"
#include "process.hpp"

import cubist;
import cubist.dispatch;
import cubist.testing;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::EndsWith;
using detail::concat;
namespace fs = std::filesystem;

constexpr int tile = 32;

enum class Flaw : u8 { none, imprecise, wrong, skips_last_tile, out_of_bounds, endless, refuses };

/// y = 2x, but for the flaw.
void twice(Scope& s, In<f32> x, Flaw flaw, Out<f32> y) {
  const Size count = y.extent(0);
  s.require(count > (flaw == Flaw::refuses ? 1000 : 0), "{} elements are too few", count);
  s.grid(ceil_div(count, tile) - (flaw == Flaw::skips_last_tile ? 1 : 0), tile);
  const f32 factor = flaw == Flaw::imprecise ? 2.00002F : (flaw == Flaw::wrong ? 2.01F : 2.0F);
  const auto i = s.global_index();
  if (flaw == Flaw::endless) {
    s.while_([&] { return i < count; }, [&] { y(i) = x(i); });
  }
  s.if_(i < count + (flaw == Flaw::out_of_bounds ? 1 : 0), [&] { y(i) = x(i) * factor; });
}

Candidate candidate(const std::string& name, Flaw flaw = Flaw::none) {
  return {name, [flaw] { return expand(sm_90a, twice, flaw); }};
}

void add_one(Scope& s, InOut<f32> x, int threads) {
  s.grid(ceil_div(x.extent(0), threads), threads);
  const auto i = s.global_index();
  s.if_(i < x.extent(0), [&] { x(i) = x(i) + 1.0F; });
}

void minus_ones(Scope& s, Out<i32> y) {
  s.grid(1, tile);
  y(s.thread_index()) = -1;
}

std::vector<ExactValue> exactly_twice(std::span<const KernelArgument> on_host) {
  const TensorView& x = on_host[0].tensor;
  std::vector<ExactValue> values(x.size());
  for (i64 i = 0; i < x.size(); ++i) {
    values[i] = {.argument = 1, .element = i, .value = 2.0 * static_cast<const f32*>(x.data())[i]};
  }
  return values;
}

std::string standings(const std::vector<Score>& scores) {
  std::vector<std::string> all(scores.size());
  std::ranges::transform(scores, all.begin(), [](const Score& score) {
    return concat(score.name, " ", name_of(score.standing));
  });
  std::ranges::sort(all);
  return detail::join(all);
}

/// An empty cache, and the arguments of `twice`.
struct Rig {
  explicit Rig(u64 step_limit = 100'000) : device(Device::simulator({.step_limit = step_limit})) {}

  testing::ScratchFolder cache;
  testing::ScopedVariable variable{"CUBIST_CACHE_DIR", cache.path().c_str()};
  Device device;
  std::vector<f32> values = testing::normal_values<f32>(100, 1);
  Tensor x = device.upload(values);
  Tensor y = device.upload(std::vector<f32>(100, 7));

  [[nodiscard]] std::vector<Score> judged(const std::vector<Candidate>& candidates,
                                          const TuningOptions& options = {}) const {
    return judge(device, candidates, std::array<KernelArgument, 2>{x, y}, options);
  }

  /// Untuned, it runs "rough". Tuned by `tune_for_accuracy`, it runs "exact", whatever the times.
  [[nodiscard]] TunedKernel kernel(const std::string& name = "twice") const {
    return {device, name, {candidate("rough", Flaw::imprecise), candidate("exact")}};
  }

  /// Gives the pick afterwards.
  [[nodiscard]] std::string tune_for_accuracy(const std::string& name = "twice") const {
    kernel(name).tune({.criterion = Criterion::most_accurate, .reference = exactly_twice}, x, y);
    return kernel(name).pick(x, y);
  }

  [[nodiscard]] std::string tune_in_new_process() const {
    return in_new_process([&] { return tune_for_accuracy(); });
  }

  [[nodiscard]] std::string pick_in_new_process() const {
    return in_new_process([&] { return kernel().pick(x, y); });
  }
};

}  // namespace

TEST_CASE("the judge ranks only right candidates, and says what is wrong with each other") {
  const Rig rig;
  const std::vector<Score> scores = rig.judged(
      {candidate("a", Flaw::wrong), candidate("b"), candidate("c", Flaw::skips_last_tile),
       candidate("d", Flaw::out_of_bounds), candidate("e", Flaw::endless),
       candidate("f", Flaw::refuses), candidate("g", Flaw::imprecise),
       Candidate{"h", [] { return expand(sm_90a, add_one, 32); }},
       Candidate{"i", [] { return expand(sm_90a, add_one, 4096); }}});
  CHECK(standings(scores) ==
        "a wrong, b ranked, c wrong, d faulted, e hung, f refused, g ranked, h refused, i refused");
  CHECK(std::ranges::is_sorted(scores, {}, &Score::standing));
  const auto reason = [&](const char* name) {
    return std::ranges::find(scores, name, &Score::name)->reason;
  };
  CHECK_THAT(reason("a"), ContainsSubstring("and 'b' gives"));
  CHECK_THAT(reason("c"), ContainsSubstring("never writes element 96"));
  CHECK_THAT(reason("f"), ContainsSubstring("100 elements are too few"));
  CHECK_THAT(reason("h"), ContainsSubstring("takes 1 arguments, not 2"));
  CHECK(rig.device.download<f32>(rig.y) == std::vector<f32>(100, 7));
}

TEST_CASE("a reference overrules a wrong majority, and gives each candidate its error") {
  const std::vector<Score> scores =
      Rig().judged({candidate("a", Flaw::wrong), candidate("b", Flaw::wrong),
                    candidate("c", Flaw::wrong), candidate("d", Flaw::imprecise), candidate("e")},
                   {.criterion = Criterion::most_accurate, .reference = exactly_twice});
  CHECK(standings(scores) == "a wrong, b wrong, c wrong, d ranked, e ranked");
  CHECK(scores[0].name == "e");
  CHECK(scores[0].error == 0);
  CHECK(std::abs(scores[1].error - 1e-5) < 1e-7);
}

TEST_CASE("a tolerance decides how far off a candidate may be") {
  const Rig rig;
  const std::vector<Candidate> candidates{candidate("a"), candidate("b", Flaw::imprecise),
                                          candidate("c", Flaw::wrong)};
  CHECK(standings(rig.judged(candidates, {.tolerance = 0})) == "a ranked, b wrong, c wrong");
  CHECK(standings(rig.judged(candidates, {.tolerance = 0.1})) == "a ranked, b ranked, c ranked");
  CHECK(standings(rig.judged(candidates, {.shortlist = 1})) == "a ranked");
}

TEST_CASE("a true result that looks like the poison is not taken for a missing write") {
  const std::array candidates{Candidate{"a", [] { return expand(sm_90a, minus_ones); }}};
  const auto judged = [&](i64 count) {
    const std::array<KernelArgument, 1> y{TensorView(nullptr, DType::i32, {count})};
    return standings(judge(Device::simulator(), candidates, y));
  };
  CHECK(judged(tile) == "a ranked");
  CHECK(judged(tile + 1) == "a wrong");
}

TEST_CASE("a candidate that reads an output does not hide another's missing writes") {
  const Rig rig;
  const auto updating = [](Scope& s, In<f32> x, InOut<f32> y) {
    s.grid(1, 100);
    y(s.thread_index()) = x(s.thread_index()) * 2.0F;
  };
  rig.device.load(candidate("earlier").expand())(rig.x, rig.y);
  CHECK(standings(rig.judged({candidate("a", Flaw::skips_last_tile), candidate("b"),
                              Candidate{"c", [&] { return expand(sm_90a, updating); }}})) ==
        "a wrong, b ranked, c ranked");
}

TEST_CASE("the judge refuses what it cannot use") {
  const Rig rig;
  const std::vector<Candidate> one{candidate("a")};
  const auto of_an_input = [](std::span<const KernelArgument>) {
    return std::vector<ExactValue>{{.argument = 0}};
  };
  CHECK_THROWS_WITH(rig.judged({}), ContainsSubstring("no candidates"));
  CHECK_THROWS_WITH(rig.judged({one[0], one[0]}), ContainsSubstring("are called 'a'"));
  CHECK_THROWS_WITH(rig.judged(one, {.shortlist = 0}), ContainsSubstring("shortlist"));
  CHECK_THROWS_WITH(rig.judged(one, {.tolerance = -1}), ContainsSubstring("tolerance"));
  CHECK_THROWS_WITH(rig.judged(one, {.reference = of_an_input}),
                    ContainsSubstring("no candidate writes"));
}

TEST_CASE("a kernel that works in place is applied exactly once, tuned or not") {
  const Rig rig;
  const Device device = testing::test_device();
  std::vector<Candidate> candidates;
  for (const int threads : {32, 64, 128}) {
    candidates.push_back(
        {concat(threads), [&, threads] { return expand(device.target(), add_one, threads); }});
  }
  const TunedKernel kernel(device, "add one", candidates);
  const Tensor x = device.upload(std::vector<f32>(100));
  kernel(x);
  CHECK(table_for(device)->find(kernel.key(x)) == nullptr);
  CHECK(standings(kernel.tune({}, x).scores) == "128 ranked, 32 ranked, 64 ranked");
  CHECK(device.download<f32>(x) == std::vector<f32>(100, 1));
  kernel(x);
  CHECK(device.download<f32>(x) == std::vector<f32>(100, 2));
}

TEST_CASE("a call runs the winner from the moment it is tuned, but only where it applies") {
  const Rig rig;
  const auto aligned = [] {
    return expand(sm_90a, twice, shape(dynamic).aligned(16), Flaw::none, shape(dynamic));
  };
  const TunedKernel kernel(rig.device, "twice",
                           {candidate("rough", Flaw::imprecise), Candidate{"aligned", aligned}});
  const auto factor_from = [&](i64 first) {
    kernel(rig.x.slice(0, first, 96), rig.y.slice(0, 0, 96));
    return rig.device.download<f32>(rig.y).front() / rig.values[first];
  };
  const auto is_rough = [](f32 factor) { return factor > 2.00001F && factor < 2.00003F; };
  CHECK(is_rough(factor_from(0)));
  kernel.tune({.criterion = Criterion::most_accurate, .reference = exactly_twice},
              rig.x.slice(0, 0, 96), rig.y.slice(0, 0, 96));
  for (int repeat = 0; repeat < 2; ++repeat) {
    CHECK(factor_from(0) == 2);
    CHECK(is_rough(factor_from(1)));
    CHECK(factor_from(4) == 2);
  }
}

TEST_CASE("threads launch a kernel while it is being tuned") {
  const Rig rig;
  const TunedKernel kernel = rig.kernel();
  std::promise<void> tuned;
  const std::shared_future<void> once_tuned = tuned.get_future();
  const auto launch_before_and_after = [&] {
    const Tensor y = rig.device.allocate(DType::f32, {100});
    for (int i = 0; i < 20; ++i) {
      kernel(rig.x, y);
    }
    once_tuned.wait();
    kernel(rig.x, y);
    return rig.device.download<f32>(y).front();
  };
  std::array results{std::async(std::launch::async, launch_before_and_after),
                     std::async(std::launch::async, launch_before_and_after)};
  CHECK_NOTHROW(rig.tune_for_accuracy());
  tuned.set_value();
  for (std::future<f32>& result : results) {
    CHECK(result.get() == 2 * rig.values.front());
  }
}

TEST_CASE("a candidate that failed is never a fallback") {
  const Rig rig;
  const TunedKernel kernel(rig.device, "twice", {candidate("a", Flaw::skips_last_tile)});
  CHECK(kernel.tune({}, rig.x, rig.y).winner() == nullptr);
  CHECK_THROWS_WITH(kernel(rig.x, rig.y), ContainsSubstring("'a' failed when it was tuned"));
}

TEST_CASE("a tuned problem is judged again only if a candidate's code has changed, or on request") {
  const Rig rig;
  const auto is_judged = [&](Flaw flaw, bool again) {
    bool has_reported = false;
    const TunedKernel kernel(rig.device, "twice", {candidate("a", flaw)});
    kernel.tune({.again = again, .progress = [&](const TuningProgress&) { has_reported = true; }},
                rig.x, rig.y);
    return has_reported;
  };
  CHECK(is_judged(Flaw::none, false));
  CHECK_FALSE(is_judged(Flaw::none, false));
  CHECK(is_judged(Flaw::none, true));
  CHECK(is_judged(Flaw::imprecise, false));
}

TEST_CASE("a tuned problem is judged again under a new reference or tolerance") {
  const Rig rig;
  const TunedKernel kernel(rig.device, "twice", {candidate("a", Flaw::wrong), candidate("b")});
  const auto tuned = [&](const TuningOptions& options) {
    return standings(kernel.tune(options, rig.x, rig.y).scores);
  };
  CHECK(tuned({}) == "a ranked, b wrong");
  CHECK(tuned({.reference = exactly_twice}) == "a wrong, b ranked");
  CHECK(tuned({.reference = exactly_twice, .tolerance = 0.1}) == "a ranked, b ranked");
}

TEST_CASE("a shorter list does not forget who failed") {
  const Rig rig;
  const TunedKernel kernel(rig.device, "twice", {candidate("a"), candidate("b", Flaw::wrong)});
  kernel.tune({}, rig.x, rig.y);
  kernel.tune({.shortlist = 1, .again = true}, rig.x, rig.y);
  CHECK(table_for(rig.device)->has_failed(kernel.key(rig.x, rig.y), "b"));
}

TEST_CASE("a cubin's key covers helpers, captures, flags and the target, and not the order") {
  const Rig rig;
  const auto is_cached = [](const Program& program, const CompileOptions& options = {}) {
    return compile_to_cubin(program, options).from_cache;
  };
  const auto capturing = [](int threads, const Target& target = sm_90a) {
    return expand(target, [threads](Scope& s, InOut<f32> x) { add_one(s, x, threads); });
  };
  CHECK_FALSE(is_cached(capturing(128)));
  CHECK_FALSE(is_cached(capturing(256)));
  CHECK_FALSE(is_cached(candidate("a").expand()));
  CHECK_FALSE(is_cached(candidate("a", Flaw::imprecise).expand()));
  CHECK_FALSE(is_cached(capturing(128, sm_80)));
  CHECK_FALSE(is_cached(capturing(128), {.line_info = true}));
  CHECK(is_cached(candidate("a").expand()));
  CHECK(is_cached(capturing(256)));
  CHECK(is_cached(capturing(128)));
}

TEST_CASE("isolated tuning outlives a crash and a hang, and records both") {
  const Rig rig(std::numeric_limits<u64>::max());
  const TunedKernel kernel(rig.device, "twice",
                           {candidate("a"), candidate("b", Flaw::endless), candidate("c")});
  const auto crash_in_a = [](const TuningProgress& progress) {
    if (progress.running == "a") {
      std::raise(SIGKILL);
    }
  };
  const auto work = [&](const TuningOptions& options) {
    return kernel.tune(options, rig.x, rig.y);
  };
  const TableEntry entry = tune_isolated(work, {.progress = crash_in_a}, 2);
  CHECK(standings(entry.scores) == "a faulted, b hung, c ranked");
  CHECK(kernel.pick(rig.x, rig.y) == "c");
  CHECK(DispatchTable::load(table_path(rig.device)).entries().front() == entry);
  CHECK_THROWS_AS(tune_isolated(work, {.shortlist = 0}), InputError);
}

TEST_CASE("sixteen processes that tune into one empty cache all keep their results") {
  const Rig rig;
  std::vector<Process> tuners;
  tuners.reserve(16);
  for (int i = 0; i < 16; ++i) {
    tuners.emplace_back([&] { return rig.tune_for_accuracy(concat("kernel ", i)); });
  }
  for (Process& tuner : tuners) {
    CHECK(tuner.finish() == "exact");
  }
  for (int i = 0; i < 16; ++i) {
    CHECK(rig.kernel(concat("kernel ", i)).pick(rig.x, rig.y) == "exact");
  }
}

TEST_CASE("a damaged table costs a warning, and is set aside by the next tuning") {
  const Rig rig;
  const std::string path = table_path(rig.device);
  CHECK(rig.pick_in_new_process() == "rough");
  CHECK(rig.tune_in_new_process() == "exact");
  CHECK(rig.pick_in_new_process() == "exact");
  fs::resize_file(path, fs::file_size(path) / 2);
  const std::string damaged = contents_of(path);
  CHECK_THAT(rig.pick_in_new_process(),
             ContainsSubstring("warning: cannot read " + path) && EndsWith("rough"));
  CHECK_THAT(rig.tune_in_new_process(), ContainsSubstring(".damaged") && EndsWith("exact"));
  CHECK(rig.pick_in_new_process() == "exact");

  for (const std::string again : {"2", "3"}) {
    write_file(path, "slip " + again);
    CHECK_THAT(rig.tune_in_new_process(), ContainsSubstring("line 1") && EndsWith("exact"));
    CHECK(contents_of(path + ".damaged." + again) == "slip " + again);
  }
  CHECK(contents_of(path + ".damaged") == damaged);
}

TEST_CASE("a table of a newer version is left untouched") {
  const Rig rig;
  const std::string path = table_path(rig.device);
  const std::string newer = R"({"version": 2, "shelves": []})";
  fs::create_directories(fs::path(path).parent_path());
  write_file(path, newer);
  CHECK_THAT(rig.tune_in_new_process(), ContainsSubstring("version 2") && EndsWith("exact"));
  CHECK(contents_of(path) == newer);
  CHECK_FALSE(fs::exists(path + ".damaged"));
}

TEST_CASE("on a full or read-only disk, tuning lasts for the process and the table stays whole") {
  const Rig rig;
  const std::string path = table_path(rig.device);
  const fs::path folder = fs::path(path).parent_path();
  REQUIRE(rig.tune_in_new_process() == "exact");
  const std::string before = contents_of(path);
  const auto files_before = count_files(folder);
  const auto check_tuning_after = [&](const std::function<void()>& hindrance, const char* cause) {
    const std::string said = in_new_process([&] {
      hindrance();
      return rig.tune_for_accuracy("another");
    });
    CHECK_THAT(said, ContainsSubstring(cause) && ContainsSubstring("only as long as the process") &&
                         EndsWith("exact"));
    CHECK(contents_of(path) == before);
    CHECK(count_files(folder) == files_before);
  };

  check_tuning_after(
      [] {
        const rlimit limit{.rlim_cur = 100, .rlim_max = 100};
        std::signal(SIGXFSZ, SIG_IGN);
        setrlimit(RLIMIT_FSIZE, &limit);
      },
      "File too large");

  chmod(rig.cache.path().c_str(), 0755);
  chmod(folder.c_str(), 0555);
  check_tuning_after(
      [] {
        constexpr uid_t nobody = 65534;  // permissions do not bind root
        if (geteuid() == 0 && setuid(nobody) != 0) {
          throw Error("cannot stop being root");
        }
      },
      "Permission denied");
  chmod(folder.c_str(), 0755);
}

TEST_CASE("a shipped table answers in an empty cache, and local tuning overrides it") {
  const Rig rig;
  DispatchTable table;
  table.add({rig.kernel().key(rig.x, rig.y), {{.name = "exact", .us = 1}}});
  table.merge_into(rig.cache.file("shipped.json"));
  const std::string paths = rig.cache.file("absent.json") + ":" + rig.cache.file("shipped.json");
  const testing::ScopedVariable tables("CUBIST_TABLES", paths.c_str());
  CHECK_THAT(rig.pick_in_new_process(), ContainsSubstring("absent.json") && EndsWith("exact"));
  rig.kernel().tune({.shortlist = 1}, rig.x, rig.y);
  CHECK(rig.kernel().pick(rig.x, rig.y) == "rough");
}
