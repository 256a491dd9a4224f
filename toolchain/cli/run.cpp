module;
#include <iostream>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.cli;

import cubist.reference;

namespace cubist::cli {
namespace {

void print_problem(const Device& device, const Operation& operation, const Tensors& tensors) {
  std::vector<std::string> shapes;
  for (const auto& [name, tensor] : tensors) {
    shapes.push_back(name + " " + tensor.describe());
  }
  const std::string& reason = device.fallback_reason();
  std::cout << "device:  " << device.name() << (reason.empty() ? "" : " (" + reason + ")") << '\n'
            << "problem: " << operation.formula(tensors) << '\n'
            << "tensors: " << detail::join(shapes) << '\n'
            << std::flush;
}

/// Runs on copies of `host`'s tensors, with the same layouts, and copies "out" back.
void launch(const Device& device, const Executable& executable, const Operation& operation,
            const Tensors& host) {
  Storage storage;
  for (const auto& [name, view] : host) {
    const TensorView elements(view.data(), view.dtype(), {view.size()});
    storage[name] = arranged_as(view, device.upload(elements));
  }
  executable.launch({}, std::span<const KernelArgument>(operation.arguments(views_of(storage))));
  device.download(storage.at("out"), host.at("out"));
}

class Run final : public Command {
 public:
  [[nodiscard]] std::string name() const override { return "run"; }
  [[nodiscard]] std::string summary() const override {
    return "Run a kernel on a file's tensors, or on random ones";
  }

  Options options() override {
    Options options{
        path("--output", "A safetensors file to hold the tensor 'out'", output_),
        flag("--check", "Check the result against f64, as is always done for random inputs",
             check_),
        device_choice("Default: a suitable GPU, else the simulator", device_),
        integer("--seed", "Of random inputs and of the simulator's schedule (default: 0)", 0,
                std::numeric_limits<i64>::max(), seed_),
        wait_timeout(wait_timeout_ms_)};
    const Options simulator = simulation_.options();
    options.insert(options.end(), simulator.begin(), simulator.end());
    return options;
  }

  [[nodiscard]] ExitStatus execute(const Operation& operation,
                                   const Source& source) const override {
    check_options(source);
    const Inputs inputs(operation, source);
    const Device device = choose_device();
    const Program program = operation.program(device.target(), inputs.layouts());
    std::optional<SimulatorOptions> settings;
    if (device.is_simulator()) {
      settings = simulation_.settings(seed_.value_or(0), operation.multiply_adds(inputs.layouts()));
    }
    const Storage storage = inputs.load(seed_.value_or(0));
    const Tensors tensors = views_of(storage);
    print_problem(device, operation, tensors);

    if (settings) {
      const Verdict verdict = simulate(
          program, *settings, std::span<const KernelArgument>(operation.arguments(tensors)));
      simulation_.check_clusters(verdict);
      simulation_.print(verdict);
      if (verdict.outcome != Outcome::clean) {
        return ExitStatus::wrong;
      }
    } else {
      launch(device, device.load(program, {.wait_timeout_ms = wait_timeout_ms_}), operation,
             tensors);
    }
    return simulation_.is_partial() ? ExitStatus::done : deliver(operation, tensors, source);
  }

 private:
  void check_options(const Source& source) const {
    const bool wants_gpu = device_ && !device_->is_simulator;
    if (wants_gpu && !simulation_.requested_by().empty()) {
      throw InputError(simulation_.requested_by() + " is for the simulator, not --device cuda");
    }
    if (wants_gpu && seed_ && !source.files.empty()) {
      throw InputError("--seed is for random inputs and the simulator, not --inputs on a GPU");
    }
    if (wants_simulator() && wait_timeout_ms_ != 0) {
      throw InputError("--wait-timeout is for a GPU; the simulator finds a deadlock by itself");
    }
    if (simulation_.is_partial() && (output_ || check_)) {
      throw InputError("--sync-only and --clusters leave no result for --output or --check");
    }
    if (!source.files.empty() && !output_ && !check_ && !simulation_.is_partial()) {
      throw InputError("--inputs needs --output FILE, or --check");
    }
    if (output_) {
      check_result_path(*output_, source.files);
    }
  }

  [[nodiscard]] bool wants_simulator() const {
    return (device_ && device_->is_simulator) || !simulation_.requested_by().empty();
  }

  [[nodiscard]] Device choose_device() const {
    if (wants_simulator()) {
      return simulation_.device();
    }
    return device_ ? Device::cuda(device_->ordinal) : Device::best(sm_90a);
  }

  [[nodiscard]] ExitStatus deliver(const Operation& operation, const Tensors& tensors,
                                   const Source& source) const {
    const TensorView& out = tensors.at("out");
    if (check_ || source.files.empty()) {
      // An empty result may still have very many rows.
      const reference::Comparison comparison =
          out.size() == 0 ? reference::Comparison(out.dtype(), 0) : operation.check(tensors);
      std::cout << "check:   " << comparison.describe() << '\n';
      if (!comparison.passed()) {
        return ExitStatus::wrong;
      }
    }
    if (output_) {
      write_result(*output_, source.files, out);
      std::cout << "wrote:   " << *output_ << '\n';
    }
    return ExitStatus::done;
  }

  std::optional<std::string> output_;
  bool check_ = false;
  std::optional<DeviceChoice> device_;
  std::optional<u64> seed_;
  int wait_timeout_ms_ = 0;
  Simulation simulation_;
};

}  // namespace

std::unique_ptr<Command> run_command() {
  return std::make_unique<Run>();
}

}  // namespace cubist::cli
