module;
#include <bit>
#include <compare>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import :views;

namespace cubist {
namespace {

struct Key {
  std::string name;
  std::vector<i64> settings;
  std::vector<TensorForm> forms;
  std::string function;  ///< the code of a user's

  friend auto operator<=>(const Key&, const Key&) = default;
};

void check_field(const char* field, int value, int least, int most, bool power_of_two = true) {
  const bool fits = value >= least && value <= most &&
                    (!power_of_two || std::has_single_bit(static_cast<u32>(value)));
  if (value != 0 && !fits) {
    memory::reject("a tiling's ", field, " must be ", power_of_two ? "a power of two " : "",
                   "from ", least, " to ", most, ", not ", value);
  }
}

void check_tiling(const Target& target, const MemoryTiling& tiling) {
  check_field("threads", tiling.threads, warp_size, Target::max_block_size);
  check_field("row_threads", tiling.row_threads, 1,
              tiling.threads != 0 ? tiling.threads : Target::max_block_size);
  check_field("vectors", tiling.vectors, 1, 32, false);
  check_field("batches", tiling.batches, 1, 32, false);
  check_field("cluster", tiling.cluster, 1,
              target.has(Feature::clusters) ? Target::max_cluster_size : 1);
}

}  // namespace

MemoryJob::MemoryJob(std::string name, std::vector<i64> settings,
                     std::vector<KernelArgument> arguments, Expand expand)
    : name_(std::move(name)),
      settings_(std::move(settings)),
      arguments_(std::move(arguments)),
      expand_(std::move(expand)) {}

MemoryJob MemoryJob::following(Expand sample) && {
  sample_ = std::move(sample);
  return std::move(*this);
}

MemoryJob MemoryJob::never_captured(const char* reason) && {
  against_capture_ = reason;
  return std::move(*this);
}

Program MemoryJob::program(const Target& target, const MemoryTiling& tiling) const {
  check_tiling(target, tiling);
  const ExpandOptions options{.target = target, .name = name_};
  return expand_ ? expand_(options, tiling)
                 : expand(options, [](Scope& s) { s.grid(0, warp_size); });
}

void MemoryJob::run(const Device& device, Stream stream) const {
  if (!expand_) {
    return;
  }
  if (against_capture_ != nullptr && device.is_capturing(stream)) {
    throw InputError(against_capture_);
  }
  Key key{.name = name_, .settings = settings_};
  if (sample_) {
    key.function = describe(sample_({.target = device.target(), .name = name_}, {}));
  }
  for (const KernelArgument& argument : arguments_) {
    if (argument.is_tensor) {
      key.forms.push_back(TensorForm::of(argument.tensor));
    }
  }
  static KernelCache<Key> kernels;
  kernels.get(device, key, [&] { return program(device.target()); })
      .launch({.stream = stream}, std::span{arguments_});
}

}  // namespace cubist
