// The simulator as a device: its memory is the host's, and its work is done at once.
module;
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.runtime;

import cubist.ir;
import cubist.sim;
import :backend;

namespace cubist::detail {
namespace {

/// Smaller tensors come from the heap, since a process may have only so many mappings.
constexpr i64 least_mapped_bytes = i64{1} << 20;

/// Null on failure. A page takes memory only once it is written.
std::shared_ptr<void> reserve(i64 bytes) {
  if (bytes < least_mapped_bytes) {
    constexpr std::align_val_t alignment{256};
    void* memory = ::operator new(bytes, alignment, std::nothrow);
    if (memory != nullptr) {
      std::memset(memory, 0, bytes);  // as a mapping is, so that a seed replays
    }
    return {memory, [](void* held) { ::operator delete(held, alignment); }};
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    return nullptr;
  }
  return {memory, [bytes](void* held) { munmap(held, bytes); }};
}

class SimulatedProgram final : public LoadedProgram {
 public:
  SimulatedProgram(Program loaded, SimulatorOptions options)
      : LoadedProgram(std::move(loaded), options.sm_count), options_(std::move(options)) {}

  void launch(const LaunchOptions& options,
              std::span<const ir::ArgumentValue> arguments) const override {
    // The simulator brings its own workspace, but refuses what a GPU would.
    if (options.workspace.data() != nullptr) {
      ir::Binding binding;
      binding.bind(program().plan, arguments, capacity());
      check_workspace(options.workspace, binding.workspace_bytes());
    }
    // The user's host functions for inline PTX may launch too, and reuse the arguments' storage.
    Verdict verdict =
        sim::run(program(), std::vector(arguments.begin(), arguments.end()), options_);
    std::fwrite(verdict.printed.data(), 1, verdict.printed.size(), stdout);
    if (verdict.outcome == Outcome::hazard) {
      throw HazardError(std::move(verdict));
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
    std::shared_ptr<void> memory = reserve(bytes);
    if (memory == nullptr) {
      throw OutOfMemory(concat("out of memory on the simulator: ", purpose, " needs ", bytes,
                               " bytes, which the host refused"));
    }
    return memory;
  }

  void copy_in(void* to, const void* host, i64 bytes) const override {
    std::memcpy(to, host, bytes);
  }

  void copy_out(void* host, const void* from, i64 bytes, Stream /*stream*/) const override {
    std::memcpy(host, from, bytes);
  }

  void fill(const Rows& rows, u8 byte, Stream /*stream*/) const override {
    for (i64 row = 0; row < rows.count; ++row) {
      std::memset(rows.first + (row * rows.pitch), byte, rows.width);
    }
  }

  [[nodiscard]] Executable load(Program program, const CompileOptions& /*options*/) const override {
    return Executable(std::make_shared<SimulatedProgram>(std::move(program), options_));
  }

  void synchronize(Stream /*stream*/) const override {}

  [[nodiscard]] OwnedStream create_stream() const override { return OwnedStream(nullptr); }

  [[nodiscard]] std::function<void(Stream)> capture(
      Stream /*stream*/, const std::function<void()>& /*work*/) const override {
    throw DeviceError("the simulator cannot capture a CUDA graph; call the work directly");
  }

  [[nodiscard]] bool is_capturing(Stream /*stream*/) const override { return false; }

  [[nodiscard]] std::vector<f64> time_each(
      Stream /*stream*/, std::span<const std::function<void()>> works) const override {
    std::vector<f64> times;
    for (const auto& work : works) {
      const auto start = std::chrono::steady_clock::now();
      work();
      const std::chrono::duration<f64, std::micro> taken = std::chrono::steady_clock::now() - start;
      times.push_back(taken.count());
    }
    return times;
  }

 private:
  SimulatorOptions options_;
};

}  // namespace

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
