module;
#include <algorithm>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <cstddef>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

module cubist.matmul_harness;

import cubist.reference;

namespace cubist::testing {
namespace {

constexpr u8 guard_byte = 0xFF;

bool is_turned(Storage storage) {
  return storage == Storage::columns || storage == Storage::unaligned_columns;
}

bool is_aligned(Storage storage) {
  return storage == Storage::rows || storage == Storage::columns;
}

Extents stored_extents(Extents extents, Storage storage) {
  if (is_turned(storage)) {
    std::swap(extents[extents.size() - 2], extents[extents.size() - 1]);
  }
  return extents;
}

Tensor all_guard(DType dtype, const Extents& extents) {
  Tensor tensor = Device::simulator().allocate(dtype, extents);
  Device::simulator().fill_bytes(tensor, guard_byte);
  return tensor;
}

/// A trial's tensors.
struct Setting {
  Device device = small_device();
  Guarded a;
  Guarded b;
  Guarded out;
  MatmulProblem problem;
  std::vector<f64> exact = exact_product(a, b);

  explicit Setting(const Trial& trial)
      : a(guarded_integers(device, trial.dtype, trial.a, 1, trial.a_storage)),
        b(guarded_integers(device, trial.dtype, trial.b, 2, trial.b_storage)),
        out(Guarded::poisoned(device, trial.result.value_or(matmul_result_type(trial.dtype)),
                              matmul_extents(a.on_host(), b.on_host()), trial.out_storage)),
        problem(MatmulProblem::of(a.on_device(), b.on_device(), out.on_device(),
                                  {.tf32 = trial.tf32})) {}

  void check(const Executable& kernel) const {
    device.fill_bytes(out.on_device(), guard_byte);
    kernel.launch({}, matmul_arguments(a.on_device(), b.on_device(), out.on_device(),
                                       {.tf32 = problem.tf32}));
    check_holds(out, exact);
    CHECK_THAT(kernel.warnings(), Catch::Matchers::IsEmpty());
  }
};

}  // namespace

Guarded::Guarded(const Device& device, const TensorView& values, Storage storage)
    : device_(device), extents_(values.extents()), storage_(storage) {
  Extents whole = stored_extents(extents_, storage);
  const int last = whole.size() - 1;
  const i64 row = whole[last] * (storage == Storage::scattered ? 2 : 1);
  whole[last - 1] += 2;
  whole[last] = ceil_div(row, 16) * 16 + (is_aligned(storage) ? 32 : 33);
  on_host_ = all_guard(values.dtype(), whole);
  copy_on_host(inner(on_host_), values);
  on_device_ = device.upload(on_host_);
}

Guarded Guarded::poisoned(const Device& device, DType dtype, const Extents& extents,
                          Storage storage) {
  return {device, all_guard(dtype, extents), storage};
}

std::vector<f64> Guarded::values() const {
  const Device host = Device::simulator();
  const Tensor copy = host.allocate(on_host_.dtype(), on_host_.extents());
  device_.download(on_device_, copy);
  std::vector<f64> elements = reference::values_of(inner(copy));
  host.fill_bytes(inner(copy), guard_byte);
  const std::vector<std::byte> bytes = host.download_bytes(copy);
  const bool guards_are_intact = bytes == std::vector(bytes.size(), std::byte{guard_byte});
  CHECK(guards_are_intact);
  return elements;
}

TensorView Guarded::inner(const TensorView& whole) const {
  const Extents stored = stored_extents(extents_, storage_);
  const int last = stored.size() - 1;
  const TensorView first = whole.slice(-2, 1, stored[last - 1]).slice(-1, 16, stored[last]);
  Extents strides = first.strides();
  strides[last] = storage_ == Storage::scattered ? 2 : 1;
  const TensorView view{first.data(), first.dtype(), stored, strides};
  return is_turned(storage_) ? view.transposed() : view;
}

Guarded guarded_integers(const Device& device, DType dtype, const Extents& extents, u64 seed,
                         Storage storage) {
  return {device, reference::random_integers(dtype, extents, seed), storage};
}

std::vector<f64> exact_product(const Guarded& a, const Guarded& b) {
  return reference::values_of(reference::matmul(a.on_host(), b.on_host()));
}

void check_holds(const Guarded& out, const std::vector<f64>& exact) {
  const DType type = out.on_host().dtype();
  const std::vector<f64> found = out.values();
  REQUIRE(found.size() == exact.size());
  const auto is_right = [&](f64 value, f64 wanted) {
    return value == (is_float(type) ? decode(type, encode(type, wanted)) : wanted);
  };
  const auto [value, wanted] = std::ranges::mismatch(found, exact, is_right);
  if (value != found.end()) {
    FAIL_CHECK("element " << value - found.begin() << " is " << *value << ", not " << *wanted);
  }
}

Device small_device() {
  return test_device({.sm_count = 4});
}

void check_exact(const Trial& trial) {
  const Setting setting{trial};
  const MatmulConfig config =
      trial.config.value_or(matmul_candidates(trial.target, setting.problem).front());
  INFO(describe(config));
  setting.check(setting.device.load(matmul_program(trial.target, setting.problem, config)));
}

void check_candidates(const Trial& trial, const std::function<bool(const MatmulConfig&)>& wanted) {
  const Setting setting{trial};
  std::vector<MatmulConfig> configs = matmul_candidates(trial.target, setting.problem);
  std::erase_if(configs, std::not_fn(wanted));

  // A GPU's kernels take far longer to compile than to run.
  std::vector<std::optional<Executable>> kernels(configs.size());
  std::atomic<std::size_t> next = 0;
  const auto load_some = [&] {
    for (std::size_t i = next++; i < configs.size(); i = next++) {
      kernels[i] = setting.device.load(matmul_program(trial.target, setting.problem, configs[i]));
    }
  };
  std::vector<std::future<void>> loaders(
      setting.device.is_simulator() ? 1 : std::max(std::thread::hardware_concurrency(), 1U));
  std::ranges::generate(loaders, [&] { return std::async(std::launch::async, load_some); });
  std::ranges::for_each(loaders, &std::future<void>::get);

  for (std::size_t i = 0; i < configs.size(); ++i) {
    INFO(describe(configs[i]));
    setting.check(*kernels[i]);
  }
}

}  // namespace cubist::testing
