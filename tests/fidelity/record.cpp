// Runs every probe on the GPU, and writes their outputs to one file.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <exception>
#include <map>
#include <new>
#include <span>
#include <string>
#include <thread>
#include <vector>

import cubist.safetensors;
import fidelity.probes;

namespace {

using namespace fidelity;

/// Memory that forked workers share. It lasts as long as the process.
template <class T>
std::span<T> shared_array(std::size_t count) {
  void* const memory =
      mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw std::bad_alloc();
  }
  return {new (memory) T[count]{}, count};
}

/// A fault ends a process's use of the GPU, so probes run in workers that can be replaced.
class Recorder {
 public:
  explicit Recorder(bool simulates) : simulates_(simulates) {
    for (const Probe& probe : probes_) {
      outputs_.push_back(shared_array<std::byte>(probe.output.bytes.size()));
    }
  }

  void run() {
    const unsigned workers = std::clamp(std::thread::hardware_concurrency(), 1U, 8U);
    while (progress_.next < probes_.size()) {
      const std::size_t before = progress_.next;
      for (unsigned worker = 0; worker < workers; ++worker) {
        if (fork() == 0) {
          work();
          _exit(0);
        }
      }
      while (wait(nullptr) > 0) {
      }
      if (progress_.next == before) {
        throw Error("no probe could run");
      }
    }
  }

  /// Returns whether every probe is in the file.
  [[nodiscard]] bool write(const std::string& path) const {
    std::map<std::string, TensorView> tensors;
    std::map<std::string, std::string> metadata{{"version", std::string(format_version)},
                                                {"card", progress_.card.data()},
                                                {"driver", progress_.driver.data()}};
    for (std::size_t i = 0; i < probes_.size(); ++i) {
      if (finished_[i]) {
        const Probe& probe = probes_[i];
        tensors[probe.name()] = {outputs_[i].data(), probe.output.type, probe.output.extents};
        metadata[probe.name()] = probe.fingerprint();
      }
    }
    write_safetensors(path, tensors, metadata);
    std::printf("recorded %zu of %zu probes on %s\n", tensors.size(), probes_.size(),
                progress_.card.data());
    return tensors.size() == probes_.size();
  }

 private:
  using Text = std::array<char, 128>;

  struct Progress {
    std::atomic<std::size_t> next;
    Text card;
    Text driver;
  };

  /// Takes probes until one fails.
  void work() {
    std::string doing = "opening the device";
    try {
      const Device device = simulates_ ? Device::simulator({.exact_mma = true}) : Device::cuda();
      for (std::size_t i = progress_.next++; i < probes_.size(); i = progress_.next++) {
        if (i == 0) {
          device.name().copy(progress_.card.data(), sizeof(Text) - 1);
          device.driver_version().copy(progress_.driver.data(), sizeof(Text) - 1);
        }
        doing = probes_[i].name();
        std::ranges::copy(probes_[i].run(device), outputs_[i].begin());
        finished_[i] = true;
      }
    } catch (const std::exception& error) {
      std::fprintf(stderr, "record-fidelity: %s: %s\n", doing.c_str(), error.what());
    }
  }

  bool simulates_;
  std::vector<Probe> probes_ = all_probes();
  std::vector<std::span<std::byte>> outputs_;
  std::span<bool> finished_ = shared_array<bool>(probes_.size());
  Progress& progress_ = shared_array<Progress>(1).front();
};

}  // namespace

int main(int count, char** values) {
  const std::vector<std::string> arguments(values + 1, values + count);
  const bool simulates = !arguments.empty() && arguments.front() == "--simulator";
  if (arguments.size() != (simulates ? 2 : 1) || arguments.back().starts_with('-')) {
    std::fputs("Usage: record-fidelity [--simulator] OUT.safetensors\n", stderr);
    return 2;
  }
  try {
    Recorder recorder{simulates};
    recorder.run();
    return recorder.write(arguments.back()) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "record-fidelity: %s\n", error.what());
    return 2;
  }
}
