// The simulator as a device: its memory is the host's, and its work is done at once.
module;
#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.runtime;

import cubist.ir;
import cubist.sim;
import :allocations;
import :backend;
import :streams;

namespace cubist::detail {
namespace {

/// A tensor's memory, known to the process for as long as it lives.
struct SimulatedMemory {
  explicit SimulatedMemory(u64 size) : bytes(size), allocation(size) {}
  SimulatedMemory(const SimulatedMemory&) = delete;
  SimulatedMemory& operator=(const SimulatedMemory&) = delete;
  ~SimulatedMemory() {
    const u64 first = address_of(allocation.data());
    remove_allocation(nullptr, first);
    forget_accesses({first, first + bytes});
  }

  u64 bytes;
  sim::Allocation allocation;
};

/// Null unless the address lies in a simulator's tensor.
std::shared_ptr<sim::Allocation> allocation_at(u64 address) {
  const auto known = find_allocation(address);
  const std::shared_ptr<void> memory = known ? known->memory.lock() : nullptr;
  return {memory, memory != nullptr ? known->simulated : nullptr};
}

/// Why the host cannot use the range; empty if it can, as far as is known.
std::string host_objection(u64 first, u64 bytes) {
  const auto known = find_allocation(first);
  if (bytes == 0 || !known) {
    return {};
  }
  return known->gpu != nullptr
             ? "lies on a GPU, which the simulator cannot reach; copy it with device.download"
             : known->overrun(first, bytes);
}

/// As a device, the simulator reaches only what a GPU in its place would.
std::string device_objection(u64 first, u64 bytes) {
  if (bytes != 0 && !find_allocation(first)) {
    return "is not memory that a GPU could reach: it is the host's, or was freed; copy host memory "
           "with device.upload";
  }
  return host_objection(first, bytes);
}

/// `footprints` is empty, or gets what the run does to each argument.
Verdict run(const Program& program, std::span<const ir::ArgumentValue> given,
            const SimulatorOptions& options, std::span<sim::Footprint> footprints) {
  // The user's host functions for inline PTX may launch too, and reuse the arguments' storage.
  const std::vector arguments(given.begin(), given.end());
  std::vector<std::shared_ptr<sim::Allocation>> held;
  std::vector<sim::ArgumentMemory> memories(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].is_tensor) {
      memories[i] = {.allocation = held.emplace_back(allocation_at(arguments[i].bits)).get(),
                     .footprint = footprints.empty() ? nullptr : &footprints[i]};
    }
  }
  return sim::run(program, arguments, options, memories);
}

std::vector<sim::ByteRange> ranges_of(const Rows& rows) {
  std::vector<sim::ByteRange> ranges(rows.count);
  for (i64 row = 0; row < rows.count; ++row) {
    const u64 first = address_of(rows.first + (row * rows.pitch));
    ranges[row] = {first, first + rows.width};
  }
  return ranges;
}

class SimulatedProgram final : public LoadedProgram {
 public:
  SimulatedProgram(Program loaded, SimulatorOptions options)
      : LoadedProgram(std::move(loaded), options.sm_count), options_(std::move(options)) {}

  void launch(const LaunchOptions& options,
              std::span<const ir::ArgumentValue> arguments) const override {
    const ir::Plan& plan = program().plan;
    ir::Binding binding;
    binding.bind(plan, arguments, capacity());
    sim::ByteRange workspace{address_of(options.workspace.data()), 0};
    if (workspace.first != 0) {
      check_workspace(options.workspace, binding.workspace_bytes(), plan, arguments);
      workspace.end = workspace.first + binding.workspace_bytes();
    }
    check_reach(plan, arguments, options.workspace, device_objection);

    std::vector<sim::Footprint> footprints(options_.checks ? arguments.size() : 0);
    Verdict verdict = run(program(), arguments, options_, footprints);
    std::fwrite(verdict.printed.data(), 1, verdict.printed.size(), stdout);
    if (verdict.outcome == Outcome::hazard) {
      throw HazardError(std::move(verdict));
    }
    if (options_.checks) {
      enqueue(options.stream, accesses_of(footprints, workspace), options_.seed);
    }
    // The simulator brings its own workspace, but a GPU would have overwritten the caller's.
    if (workspace.end > workspace.first && !options_.synchronisation_only) {
      allocation_at(workspace.first)->discard(workspace.first, workspace.end - workspace.first);
    }
    if (verdict.outcome == Outcome::incomplete) {
      add_warning(concat(program().name, ": ", describe(verdict)));
    }
  }

  [[nodiscard]] std::vector<std::string> warnings() const override {
    const std::scoped_lock lock(mutex_);
    return warnings_;
  }

 private:
  /// The result refers to both arguments.
  [[nodiscard]] std::vector<StreamAccess> accesses_of(std::span<sim::Footprint> footprints,
                                                      const sim::ByteRange& workspace) const {
    const std::string work = program().name.empty() ? "a launch" : program().name;
    std::vector<StreamAccess> accesses;
    for (std::size_t i = 0; i < footprints.size(); ++i) {
      for (std::size_t usage = 0; usage < footprints[i].size(); ++usage) {
        if (const auto ranges = footprints[i][usage].merged(); !ranges.empty()) {
          accesses.push_back(
              {work, program().plan.arguments[i].name, static_cast<sim::Usage>(usage), ranges});
        }
      }
    }
    if (workspace.end > workspace.first) {
      accesses.push_back({work, "workspace", sim::Usage::write, {&workspace, 1}});
    }
    return accesses;
  }

  void add_warning(const std::string& warning) const {
    warn_once(warning);
    const std::scoped_lock lock(mutex_);
    if (std::ranges::count(warnings_, warning) == 0) {
      warnings_.push_back(warning);
    }
  }

  SimulatorOptions options_;
  mutable std::mutex mutex_;
  mutable std::vector<std::string> warnings_;
};

class Simulator final : public Backend {
 public:
  Simulator(DeviceFacts given, SimulatorOptions options)
      : Backend(std::move(given)), options_(std::move(options)) {}

  [[nodiscard]] std::shared_ptr<void> allocate(i64 bytes,
                                               const std::string& purpose) const override {
    std::shared_ptr<SimulatedMemory> owner;
    try {
      owner = std::make_shared<SimulatedMemory>(bytes);
    } catch (const std::bad_alloc&) {
      throw OutOfMemory(concat("out of memory on the simulator: ", purpose, " needs ", bytes,
                               " bytes, which the host refused"));
    }
    std::shared_ptr<void> memory(owner, owner->allocation.data());
    add_allocation({.first = address_of(memory.get()),
                    .bytes = owner->bytes,
                    .simulated = &owner->allocation,
                    .memory = memory});
    return memory;
  }

  [[nodiscard]] std::string objection_to(const TensorView& view, Stream /*stream*/) const override {
    return device_objection(address_of(view.data()), view.span_bytes());
  }

  void check_download(const Rows& rows, Stream stream) const override {
    if (options_.checks) {
      const std::vector<sim::ByteRange> ranges = ranges_of(rows);
      check_order(stream, std::array{StreamAccess{.work = "download", .ranges = ranges}},
                  options_.seed);
    }
  }

  void copy_in(void* to, const void* host, i64 bytes) const override {
    std::memcpy(to, host, bytes);
    allocation_at(address_of(to))->mark_written(address_of(to), bytes);
  }

  void copy_out(void* host, const void* from, i64 bytes, Stream stream) const override {
    std::memcpy(host, from, bytes);
    finish(stream);
  }

  void fill(const Rows& rows, u8 byte, Stream stream) const override {
    const std::vector<sim::ByteRange> ranges = ranges_of(rows);
    if (options_.checks) {
      const StreamAccess access{.work = "fill_bytes", .usage = sim::Usage::write, .ranges = ranges};
      enqueue(stream, {&access, 1}, options_.seed);
    }
    const auto allocation = allocation_at(address_of(rows.first));
    for (const sim::ByteRange range : ranges) {
      std::memset(reinterpret_cast<void*>(range.first), byte, rows.width);
      allocation->mark_written(range.first, rows.width);
    }
  }

  [[nodiscard]] Executable load(Program program, const CompileOptions& /*options*/) const override {
    return Executable(std::make_shared<SimulatedProgram>(std::move(program), options_));
  }

  void synchronize(Stream stream) const override { finish(stream); }

  [[nodiscard]] OwnedStream create_stream() const override { return create_simulated_stream(); }

  [[nodiscard]] std::function<void(Stream)> capture(
      Stream /*stream*/, const std::function<void()>& /*work*/) const override {
    throw DeviceError("the simulator cannot capture a CUDA graph; call the work directly");
  }

  [[nodiscard]] bool is_capturing(Stream /*stream*/) const override { return false; }

  [[nodiscard]] std::vector<f64> time_each(
      Stream stream, std::span<const std::function<void()>> works) const override {
    std::vector<f64> times;
    for (const auto& work : works) {
      const auto start = std::chrono::steady_clock::now();
      work();
      const std::chrono::duration<f64, std::micro> taken = std::chrono::steady_clock::now() - start;
      times.push_back(taken.count());
    }
    finish(stream);
    return times;
  }

 private:
  SimulatorOptions options_;
};

}  // namespace

Verdict run_on_host(const Program& program, std::span<const ir::ArgumentValue> arguments,
                    const SimulatorOptions& options) {
  ir::Binding().bind(program.plan, arguments,
                     ir::modelled_capacity(program, std::max(options.sm_count, 1)));
  check_reach(program.plan, arguments, {}, host_objection);
  return run(program, arguments, options, {});
}

std::shared_ptr<const Backend> make_simulator(const SimulatorOptions& options, const Target& target,
                                              std::string fallback_reason) {
  if (options.sm_count < 1) {
    throw InputError(concat("the simulator needs at least one SM, but got ", options.sm_count));
  }
  DeviceFacts facts{
      .name = "simulator", .target = target, .fallback_reason = std::move(fallback_reason)};
  facts.target.sm_count = options.sm_count;
  return std::make_shared<Simulator>(std::move(facts), options);
}

}  // namespace cubist::detail
