module;
#include <functional>
#include <iostream>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.command;

import cubist.command.spellings;
import cubist.reference;
import :commands;
import :inputs;
import :option;
import :outputs;
import :selection;
import :simulation;
import :source;

namespace cubist::cli {
namespace {

void print_problem(const Device& device, const op::AnyCall& call, const std::string& config) {
  const std::string& reason = device.fallback_reason();
  std::cout << "device:  " << device.name() << (reason.empty() ? "" : " (" + reason + ")") << '\n'
            << "problem: " << call.formula() << '\n'
            << "tensors: " << describe_tensors(call) << '\n'
            << "config:  " << config << '\n'
            << std::flush;
}

/// The tensors that the call writes: those of `storage`, or else their layouts.
NamedTensors outputs_of(const op::AnyCall& call, const Storage* storage = nullptr) {
  NamedTensors outputs;
  for (const auto& [name, access, view] : call.operands()) {
    if (access != Access::in) {
      outputs[name] = storage == nullptr ? view : TensorView(storage->at(name));
    }
  }
  return outputs;
}

/// Copies of the tensors that the call will read and then overwrite.
Storage old_values(const op::AnyCall& call, const Storage& storage) {
  Storage copies;
  for (const op::Operand& operand : call.operands()) {
    if (operand.access == Access::in_out) {
      copies[operand.name] = copy_to(Device::simulator(), storage.at(operand.name));
    }
  }
  return copies;
}

/// Runs on copies of the host's tensors, and copies the outputs back.
void launch(const Device& device, const Executable& executable, const Inputs& inputs,
            const Storage& host) {
  Storage storage;
  for (const auto& [name, tensor] : host) {
    storage[name] = copy_to(device, tensor);
  }
  executable.launch({}, std::span<const KernelArgument>(inputs.arguments(storage)));
  for (const auto& [name, output] : outputs_of(inputs.call(), &host)) {
    device.download(storage.at(name), output);
  }
}

bool is_right(const op::AnyCall& call, const Storage& storage, const Storage& before) {
  constexpr f64 budget = 0x1p31;
  const op::Comparisons comparisons = call.compare(views_of(storage), budget, views_of(before));
  bool passed = true;
  for (const auto& [name, comparison] : comparisons) {
    std::cout << "check:   " << comparison.describe()
              << (comparisons.size() > 1 ? " (" + name + ")" : "") << '\n';
    passed = passed && comparison.passed();
  }
  return passed;
}

class Run final : public Command {
 public:
  [[nodiscard]] std::string name() const override { return "run"; }
  [[nodiscard]] std::string summary() const override {
    return "Run a kernel on a file's tensors, or on random ones";
  }

  Options options() override {
    Options options{
        path("--output", "A safetensors file to hold the outputs", output_),
        flag("--check", "Check the result against f64, as is always done for random inputs",
             check_),
        device_choice("Default: a suitable GPU, else the simulator", device_),
        integer("--seed", "Of random inputs and of the simulator's schedule (default: 0)", 0,
                std::numeric_limits<i64>::max(), seed_),
        wait_timeout(wait_timeout_ms_)};
    const Options simulator = simulation_.options();
    options.insert(options.end(), simulator.begin(), simulator.end());
    return selection_.options_after(options);
  }

  [[nodiscard]] ExitStatus execute(const Source& source) const override {
    check_options(source);
    const Inputs inputs(source);
    const op::AnyCall& call = inputs.call();
    if (output_) {
      check_result_path(*output_, source.files, outputs_of(call));
    }
    const Device device = choose_device();
    const op::Pick pick = selection_.pick(call, device);
    const Program program = pick.expand();
    std::optional<SimulatorOptions> settings;
    if (device.is_simulator()) {
      settings = simulation_.settings(seed_.value_or(0), call.work(device.target()));
    }
    const Storage storage = inputs.load(seed_.value_or(0));
    const bool checks = check_ || source.files.empty();
    const Storage before = checks ? old_values(call, storage) : Storage{};
    print_problem(device, call, selection_.describe(pick));

    if (settings) {
      const Verdict verdict =
          simulate(program, *settings, std::span<const KernelArgument>(inputs.arguments(storage)));
      simulation_.check_clusters(verdict);
      simulation_.print(verdict);
      if (verdict.outcome != Outcome::clean) {
        return ExitStatus::wrong;
      }
    } else {
      launch(device, device.load(program, {.wait_timeout_ms = wait_timeout_ms_}), inputs, storage);
    }
    if (checks && !simulation_.is_partial() && !is_right(call, storage, before)) {
      return ExitStatus::wrong;
    }
    if (output_) {
      write_result(*output_, source.files, outputs_of(call, &storage));
      std::cout << "wrote:   " << *output_ << '\n';
    }
    return ExitStatus::done;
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

  std::optional<std::string> output_;
  bool check_ = false;
  std::optional<DeviceChoice> device_;
  std::optional<u64> seed_;
  int wait_timeout_ms_ = 0;
  Simulation simulation_;
  Selection selection_;
};

}  // namespace

std::unique_ptr<Command> run_command() {
  return std::make_unique<Run>();
}

}  // namespace cubist::cli
