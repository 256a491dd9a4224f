module;
#include <filesystem>
#include <iostream>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <vector>

module cubist.cli;

import cubist.reference;
import cubist.safetensors;

namespace cubist::cli {
namespace {

/// The write would say so too, but only after all the work.
void check_folder_of(const std::filesystem::path& output) {
  std::error_code ignored;
  if (output.has_parent_path() && !std::filesystem::is_directory(output.parent_path(), ignored)) {
    throw InputError(detail::concat("cannot write ", output.string(), ": there is no folder ",
                                    output.parent_path().string()));
  }
}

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
        choice("--device", "Default: a suitable GPU, else the simulator", {"sim", "cuda"}, device_),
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
      settings = simulation_.settings(seed_, operation.multiply_adds(inputs.layouts()));
    }
    const Storage storage = inputs.load(seed_);
    const Tensors tensors = views_of(storage);
    print_problem(device, operation, tensors);

    if (settings) {
      const Verdict verdict = simulate(
          program, *settings, std::span<const KernelArgument>(operation.arguments(tensors)));
      simulation_.print(verdict);
      if (verdict.outcome == Outcome::hazard) {
        return ExitStatus::wrong;
      }
    } else {
      launch(device, device.load(program, {.wait_timeout_ms = wait_timeout_ms_}), operation,
             tensors);
    }
    return simulation_.is_partial() ? ExitStatus::done
                                    : deliver(operation, tensors, check_ || !source.path);
  }

 private:
  void check_options(const Source& source) const {
    if (device_ == "cuda" && !simulation_.requested_by().empty()) {
      throw InputError(simulation_.requested_by() + " is for the simulator, not --device cuda");
    }
    if (simulation_.is_partial() && (output_ || check_)) {
      throw InputError("--sync-only and --clusters leave no result for --output or --check");
    }
    if (source.path && !output_ && !check_ && !simulation_.is_partial()) {
      throw InputError("--inputs needs --output FILE, or --check");
    }
    if (output_) {
      check_folder_of(*output_);
    }
  }

  [[nodiscard]] Device choose_device() const {
    if (device_ == "sim" || !simulation_.requested_by().empty()) {
      return simulation_.device();
    }
    return device_ == "cuda" ? Device::cuda() : Device::best(sm_90a);
  }

  [[nodiscard]] ExitStatus deliver(const Operation& operation, const Tensors& tensors,
                                   bool check) const {
    if (check) {
      const reference::Comparison comparison = operation.check(tensors);
      std::cout << "check:   " << comparison.describe() << '\n';
      if (!comparison.passed()) {
        return ExitStatus::wrong;
      }
    }
    if (output_) {
      write_safetensors(*output_, {{"out", tensors.at("out")}});
      std::cout << "wrote:   " << *output_ << '\n';
    }
    return ExitStatus::done;
  }

  std::optional<std::string> output_;
  bool check_ = false;
  std::string device_;
  u64 seed_ = 0;
  int wait_timeout_ms_ = 0;
  Simulation simulation_;
};

}  // namespace

std::unique_ptr<Command> run_command() {
  return std::make_unique<Run>();
}

}  // namespace cubist::cli
