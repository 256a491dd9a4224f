// Runs a subject, or a mutant of it.
module;
#include <cstddef>
#include <functional>
#include <span>
#include <utility>
#include <vector>

module mutation;

namespace mutation {
namespace {

/// The subject's tensors on a device, with an output of NaNs unless the kernel reads it.
std::vector<Tensor> upload(const Device& device, const Subject& subject) {
  std::vector<Tensor> tensors;
  for (const Tensor& tensor : subject.tensors) {
    tensors.push_back(device.upload(tensor));
  }
  if (!subject.is_in_place) {
    device.fill_bytes(tensors.back(), 0xFF);
  }
  return tensors;
}

}  // namespace

std::vector<TensorView> views_of(const std::vector<Tensor>& tensors) {
  return {tensors.begin(), tensors.end()};
}

Trial try_on_simulator(const Subject& subject, const Program& program, u64 seed) {
  const std::vector<Tensor> tensors = upload(Device::simulator(), subject);
  const std::vector<TensorView> views = views_of(tensors);
  const SimulatorOptions options{.sm_count = subject.sm_count, .seed = seed, .counts = false};
  Trial trial{.verdict = simulate(program, options, subject.arguments(views))};
  trial.is_right = trial.verdict.outcome != Outcome::hazard && subject.is_right(views);
  return trial;
}

bool try_on_gpu(const Subject& subject, Program program, int wait_timeout_ms) {
  // With all of a GPU's SMs, each block would get a single tile.
  for (ir::Expression& expression : program.plan.expressions) {
    if (expression.kind == ir::ExpressionKind::sm_count) {
      expression = {.constant = subject.sm_count};
    } else if (expression.kind == ir::ExpressionKind::resident_clusters) {
      const ir::Capacity capacity = ir::modelled_capacity(program, subject.sm_count);
      expression = {.constant = capacity.resident_clusters.at(expression.argument)};
    }
  }
  const Device gpu = Device::cuda();
  const std::vector<Tensor> tensors = upload(gpu, subject);
  const Executable kernel = gpu.load(std::move(program), {.wait_timeout_ms = wait_timeout_ms});
  kernel.launch({}, subject.arguments(views_of(tensors)));
  gpu.synchronize();

  const std::vector<Tensor> results = upload(Device::simulator(), subject);
  gpu.download(tensors.back(), results.back());
  return subject.is_right(views_of(results));
}

}  // namespace mutation
