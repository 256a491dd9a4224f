module;
#include <poll.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <deque>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

module concurrent.campaign;

import concurrent;
import concurrent.worker;
import cubist.clang_cuda;
import cubist.cuda;
import cubist.files;

namespace concurrent {
namespace {

namespace fs = std::filesystem;
using detail::concat;
using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;

/// How long one program may take before its process is ended.
constexpr unsigned gpu_seconds = 30;
constexpr unsigned cpu_seconds = 600;

constexpr i64 largest_cubin = 64 << 20;

/// The checksum keeps a folder that another build wrote from passing for this one's.
std::string clang_file(const std::string& folder, u64 seed, const std::string& source) {
  return concat(folder, '/', seed, '-', detail::checksum(source), ".cubin");
}

std::deque<u64> seeds_in(const std::string& folder) {
  std::set<u64> seeds;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    if (file.path().extension() == ".cubin") {
      seeds.insert(std::strtoull(file.path().filename().c_str(), nullptr, 10));
    }
  }
  return {seeds.begin(), seeds.end()};
}

/// Returns the cubin's path.
std::string compile(const CampaignOptions& options, const std::string& scratch, u64 seed,
                    const Program& program) {
  if (options.write_clang.empty() && options.run_clang.empty()) {
    const std::vector<std::byte> cubin = compile_to_cubin(program).cubin;
    std::string path = concat(scratch, '/', seed, ".cubin");
    detail::replace_file(path, {reinterpret_cast<const char*>(cubin.data()), cubin.size()});
    return path;
  }
  const std::string source = cuda::emit_cuda(program).text;
  std::string path = clang_file(options.write_clang + options.run_clang, seed, source);
  if (!options.write_clang.empty()) {
    detail::replace_file(path, cuda::compile_with_clang(source, program.target).cubin);
  } else if (!fs::exists(path)) {
    throw InputError(concat("there is no ", path, ": write the folder again with this build"));
  }
  return path;
}

/// Fills in a program's record, as far as it can be without a GPU.
void prepare(const CampaignOptions& options, const std::string& scratch, Json& record) {
  const Specimen specimen = generate(record["seed"]);
  record["features"] = specimen.features;
  record["weakenings"] = specimen.weakenings;
  const Judgement judgement = judge(specimen);
  if (judgement.standing == Standing::counts) {
    record["cubin"] = compile(options, scratch, record["seed"], specimen.program);
    record["bits"] = judgement.bits;
  } else if (judgement.standing == Standing::undetermined) {
    record["undetermined"] = true;
  } else {
    record["report"] = judgement.verdict;
  }
}

/// It opens the device at its first program, in the child.
class Runner {
 public:
  explicit Runner(const CampaignOptions& options) : options_(&options) {}

  void operator()(Json& record) {
    if (!device_) {
      device_ = options_->simulates ? Device::simulator() : Device::cuda();
      rig_ = std::make_shared<Rig>(*device_, options_->runs);
    }
    record["card"] = device_->name();
    record["driver"] = device_->driver_version();
    Specimen specimen = generate(record["seed"]);
    specimen.groups_on_gpu = options_->simulates ? 2 : specimen.groups_on_gpu;
    const std::string cubin = detail::read_file(record["cubin"], largest_cubin);
    const auto bytes = std::as_bytes(std::span(cubin));
    const Executable executable =
        device_->load(specimen.program, {.cubin = {bytes.begin(), bytes.end()}});
    record["differing_runs"] = rig_->differing_runs(specimen, executable, record["bits"]);
  }

 private:
  const CampaignOptions* options_;
  std::optional<Device> device_;
  std::shared_ptr<Rig> rig_;
};

/// A worker that adds to records. Whatever goes wrong becomes the record's "error".
class Station {
 public:
  Station(unsigned patience_seconds, std::function<void(Json&)> work)
      : worker_(
            [work = std::move(work)](const std::string& request) {
              Json record = Json::parse(request);
              try {
                work(record);
              } catch (const std::exception& error) {
                record["error"] = error.what();
              }
              return record.dump(-1, ' ', false, Json::error_handler_t::replace);
            },
            patience_seconds) {}

  [[nodiscard]] bool is_busy() const { return !record_.is_null(); }
  [[nodiscard]] int descriptor() const { return is_busy() ? worker_.descriptor() : -1; }

  void start(Json record) {
    record_ = std::move(record);
    worker_.ask(record_.dump());
  }

  Json finish() {
    Json record = std::exchange(record_, nullptr);
    if (const std::optional<std::string> answer = worker_.answer()) {
      record = Json::parse(*answer);
    } else {
      record["error"] = "its process ended with " + worker_.stop();
    }
    if (record.contains("error")) {
      worker_.stop();  // A fault leaves the context unusable.
    }
    return record;
  }

 private:
  Worker worker_;
  Json record_;
};

class Tally {
 public:
  void add(Json record) {
    record.erase("bits");
    record.erase("cubin");
    ++generated_;
    const bool is_weakened = !record.value("weakenings", Json::array()).empty();
    if (record.contains("error")) {
      failed_.push_back(std::move(record));
    } else if (record.contains("report")) {
      ++reported_;
      count_names(record, "reported");
      if (!is_weakened) {
        reported_unweakened_.push_back(std::move(record));
      }
    } else if (record.contains("undetermined")) {
      undetermined_.push_back(record["seed"]);
    } else {
      ++counted_;
      weakened_ += is_weakened ? 1 : 0;
      add_run(std::move(record));
    }
  }

  [[nodiscard]] int failures() const { return static_cast<int>(failed_.size()); }

  [[nodiscard]] Findings findings(const CampaignOptions& options, double seconds) const {
    const bool by_nvrtc = options.write_clang.empty() && options.run_clang.empty();
    const nlohmann::ordered_json report{{"card", card_},
                                        {"driver", driver_},
                                        {"compiler", by_nvrtc ? "NVRTC" : "Clang"},
                                        {"first_seed", options.first_seed},
                                        {"runs_of_each", options.runs},
                                        {"seconds", seconds},
                                        {"generated", generated_},
                                        {"reported", reported_},
                                        {"undetermined", undetermined_.size()},
                                        {"counted", counted_},
                                        {"counted_though_weakened", weakened_},
                                        {"run", run_},
                                        {"different", different_.size()},
                                        {"failed", failed_.size()},
                                        {"features", counts_.value("features", Json::object())},
                                        {"weakenings", counts_.value("weakenings", Json::object())},
                                        {"different_programs", different_},
                                        {"failed_programs", failed_},
                                        {"undetermined_seeds", undetermined_},
                                        {"reported_though_unweakened", reported_unweakened_}};
    std::string summary =
        concat(generated_, " generated, ", reported_, " reported (", reported_unweakened_.size(),
               " unweakened), ", undetermined_.size(), " undetermined, ", counted_, " counted (",
               weakened_, " weakened), ", run_, " run", card_.empty() ? "" : " on " + card_, ", ",
               different_.size(), " different, ", failed_.size(), " failed, in ",
               static_cast<int>(seconds), " s\n");
    constexpr std::size_t most_listed = 5;
    for (const std::vector<Json>* records : {&different_, &failed_}) {
      for (const Json& record : std::span(*records).first(std::min(most_listed, records->size()))) {
        summary += record.dump() + '\n';
      }
    }
    return {.json = report.dump(1) + '\n',
            .summary = summary,
            .passed = counted_ >= options.count && different_.empty() && failed_.empty()};
  }

 private:
  void add_run(Json record) {
    count_names(record, "counted");
    if (!record.contains("differing_runs")) {
      return;
    }
    ++run_;
    card_ = record["card"];
    driver_ = record["driver"];
    record.erase("card");
    record.erase("driver");
    if (record["differing_runs"] != 0) {
      count_names(record, "different");
      different_.push_back(std::move(record));
    }
  }

  void count_names(const Json& record, const char* column) {
    for (const char* const kind : {"features", "weakenings"}) {
      for (const Json& name : record[kind]) {
        Json& row = counts_[kind][name.get<std::string>()];
        if (row.is_null()) {
          row = {{"reported", 0}, {"counted", 0}, {"different", 0}};
        }
        row[column] = row[column].get<int>() + 1;
      }
    }
  }

  int generated_ = 0;
  int reported_ = 0;
  int counted_ = 0;
  int weakened_ = 0;
  int run_ = 0;
  std::string card_;
  std::string driver_;
  Json counts_ = Json::object();
  std::vector<Json> different_;
  std::vector<Json> failed_;
  std::vector<Json> undetermined_;
  std::vector<Json> reported_unweakened_;
};

/// Holds NVRTC's cubins on their way to the runner, and a cache that keeps nothing.
class Scratch {
 public:
  Scratch() : path_(fs::temp_directory_path() / "cubist-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) {
      throw InputError(concat("cannot create ", path_, "; check TMPDIR"));
    }
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

class Campaign {
 public:
  explicit Campaign(const CampaignOptions& options) : options_(options) {
    stations_.emplace_back(options.simulates ? cpu_seconds : gpu_seconds, Runner{options});
    for (int job = 0; job < options.jobs; ++job) {
      stations_.emplace_back(cpu_seconds, [this](Json& record) {
        setenv("CUBIST_CACHE_DIR", scratch_.path().c_str(), 1);
        setenv("CUBIST_CACHE_BYTES", "0", 1);
        prepare(options_, scratch_.path(), record);
      });
    }
    if (!options.run_clang.empty()) {
      given_seeds_ = seeds_in(options.run_clang);
    }
  }

  Findings run() {
    while (start_work()) {
      collect();
    }
    return tally_.findings(options_, seconds());
  }

 private:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

  std::optional<u64> next_seed() {
    if (options_.run_clang.empty()) {
      return options_.first_seed + started_++;
    }
    return started_ < given_seeds_.size() ? std::optional(given_seeds_[started_++]) : std::nullopt;
  }

  /// Returns whether any station is busy. No more programs are under way than could still be
  /// needed, so the same seeds are tried whatever the number of jobs.
  bool start_work() {
    constexpr int most_failures = 20;
    const bool goes_on = seconds() < options_.seconds && tally_.failures() < most_failures;
    if (goes_on && !stations_.front().is_busy() && !ready_.empty()) {
      stations_.front().start(std::move(ready_.front()));
      ready_.pop_front();
    }
    for (std::size_t i = 1; goes_on && i < stations_.size() && hopeful_ < options_.count; ++i) {
      if (const auto seed = stations_[i].is_busy() ? std::nullopt : next_seed()) {
        stations_[i].start({{"seed", *seed}});
        ++hopeful_;
      }
    }
    return std::ranges::any_of(stations_, &Station::is_busy);
  }

  void collect() {
    std::vector<pollfd> polled;
    for (const Station& station : stations_) {
      polled.push_back({.fd = station.descriptor(), .events = POLLIN});
    }
    poll(polled.data(), polled.size(), -1);
    for (std::size_t i = 0; i < stations_.size(); ++i) {
      if (polled[i].revents == 0) {
        continue;
      }
      Json record = stations_[i].finish();
      const bool counts = record.contains("bits");
      if (i == 0 && record.contains("error") && !record.contains("card") && !has_run_) {
        throw DeviceError(record["error"].get<std::string>());
      }
      has_run_ = has_run_ || i == 0;
      hopeful_ -= counts ? 0 : 1;
      if (i != 0 && counts && options_.write_clang.empty()) {
        ready_.push_back(std::move(record));
      } else {
        tally_.add(std::move(record));
      }
    }
  }

  const CampaignOptions& options_;
  Clock::time_point start_ = Clock::now();
  Scratch scratch_;
  std::deque<Station> stations_;  ///< the runner, then those that prepare
  std::deque<u64> given_seeds_;
  std::deque<Json> ready_;
  u64 started_ = 0;
  int hopeful_ = 0;  ///< programs that count, or still may
  bool has_run_ = false;
  Tally tally_;
};

}  // namespace

Findings run_campaign(const CampaignOptions& options) {
  if (!options.write_clang.empty()) {
    fs::create_directories(options.write_clang);
  }
  return Campaign{options}.run();
}

}  // namespace concurrent
