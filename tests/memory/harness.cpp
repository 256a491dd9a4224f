module;
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <cstddef>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module memory.harness;

import cubist.reference;

namespace cubist::testing {
namespace {

constexpr i64 margin = 256;  // elements before and after a tensor

/// Past this, only a tensor's own elements are ever touched.
constexpr i64 most_mirrored_bytes = i64{1} << 28;

TensorView within(const TensorView& memory, i64 offset, const TensorView& layout) {
  return {static_cast<std::byte*>(memory.data()) + offset * size_of(memory.dtype()), memory.dtype(),
          layout.extents(), layout.strides()};
}

Tensor encoded(DType dtype, const Extents& extents, const Numbers& values) {
  Tensor dense = Device::simulator().allocate(dtype, extents);
  REQUIRE(std::ssize(values) == dense.size());
  auto* next = static_cast<std::byte*>(dense.data());
  for (const f64 value : values) {
    const u64 bits = encode(dtype, value);
    std::memcpy(next, &bits, size_of(dtype));
    next += size_of(dtype);
  }
  return dense;
}

}  // namespace

std::string Placement::describe() const {
  return detail::concat("[", detail::join(extents), "]",
                        strides ? " with strides " + detail::join(*strides) : "", " at ", offset);
}

const Device& device() {
  static const Device chosen = test_device({.counts = false});
  return chosen;
}

Placed::Placed(DType dtype, const Placement& placement, const Numbers& values)
    : offset_(margin + placement.offset) {
  const TensorView dense{nullptr, dtype, placement.extents};
  const TensorView layout{nullptr, dtype, dense.extents(),
                          placement.strides.value_or(dense.strides())};
  const Extents room{offset_ + layout.span_bytes() / size_of(dtype) + margin};
  const bool is_mirrored = layout.span_bytes() <= most_mirrored_bytes;
  if (is_mirrored) {
    const Tensor mirror = Device::simulator().allocate(dtype, room);
    std::memset(mirror.data(), 0xff, mirror.size_bytes());
    if (!values.empty()) {
      copy_on_host(within(mirror, offset_, layout), encoded(dtype, layout.extents(), values));
    }
    memory_ = device().upload(mirror);
  } else {
    memory_ = device().allocate(dtype, room);
  }
  TensorView::operator=(within(memory_, offset_, layout));
  if (!is_mirrored && !values.empty()) {
    const Tensor source = encoded(dtype, layout.extents(), values);
    convert(device(), device().upload(source), *this);
    REQUIRE(this->values() == reference::values_of(source));
  }
}

Placed Placed::normal(DType dtype, const Placement& placement, u64 seed) {
  return {dtype, placement,
          reference::values_of(reference::random_normal(dtype, placement.extents, seed))};
}

Placed Placed::integers(DType dtype, const Placement& placement, u64 seed) {
  return {dtype, placement,
          reference::values_of(reference::random_integers(dtype, placement.extents, seed))};
}

Tensor Placed::host() const {
  const Device cpu = Device::simulator();
  Tensor dense = cpu.allocate(dtype(), extents());
  if (span_bytes() > most_mirrored_bytes) {
    device().download(*this, dense);
    return dense;
  }
  const Tensor mirror = cpu.allocate(dtype(), memory_.extents());
  device().download(memory_, mirror);
  copy_on_host(dense, within(mirror, offset_, *this));
  cpu.fill_bytes(within(mirror, offset_, *this), 0xff);
  const std::vector<u8> untouched(mirror.size_bytes(), 0xff);
  CHECK(std::memcmp(mirror.data(), untouched.data(), untouched.size()) == 0);
  return dense;
}

void run(const MemoryJob& job, const MemoryTiling& tiling, std::optional<Target> target) {
  const Device chosen =
      target && device().is_simulator() ? Device::simulator({.seed = 1}, *target) : device();
  const MemoryJob of_class = job.problem()->is_empty() ? job : job.dynamic(op::Range::size_class);
  const Executable kernel = chosen.load(of_class.program(chosen.target(), tiling));
  kernel.launch({}, job.arguments());
  chosen.synchronize();
  CHECK_THAT(kernel.warnings(), Catch::Matchers::IsEmpty());
}

void expect_right(const MemoryJob& job, const NamedTensors& on_host) {
  for (const auto& [name, comparison] : job.compare(on_host)) {
    INFO(job.formula() << ": " << name << " " << comparison.describe());
    CHECK(comparison.passed());
  }
}

void run_and_compare(const MemoryJob& job, const std::function<void()>& launch) {
  NamedTensors on_host;
  const auto download = [&](bool outputs) {
    for (const auto& [name, access, view] : job.operands()) {
      if ((access == Access::out) == outputs) {
        on_host[name] = Device::simulator().allocate(view.dtype(), view.extents());
        device().download(view, on_host[name]);
      }
    }
  };
  // So that no earlier result passes for this one.
  for (const auto& [name, access, view] : job.operands()) {
    const auto shares_it = [&](const op::Operand& other) {
      return other.view.data() == view.data();
    };
    if (access == Access::out && view.is_dense() &&
        std::ranges::count_if(job.operands(), shares_it) == 1) {
      device().fill_bytes(view, 0xff);
    }
  }
  download(false);
  launch ? launch() : job.run(device());
  download(true);
  expect_right(job, on_host);
}

void expect(const Placed& out, const reference::Exact& exact) {
  const reference::Comparison comparison = reference::compare(out.host(), exact);
  INFO(comparison.describe());
  CHECK(comparison.passed());
}

void expect(const Placed& out, const Numbers& values) {
  expect(out, reference::Exact{values, Numbers(values.size())});
}

Placement far_rows(i64 length) {
  return {{3, length}, Extents{(i64{1} << 30) + 16, 1}};
}

}  // namespace cubist::testing
