module;
#include <cmath>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module attention_tests.trial;

import cubist.reference;
import cubist.testing;

namespace attention_tests {
namespace {

/// Copies of host views on a device, with the same strides and alignment.
class Mirror {
 public:
  explicit Mirror(const Device& device) : device_(device) {}

  TensorView operator()(const TensorView& host) {
    const int lead = TensorForm::of(host).alignment % 16;
    auto* const start = static_cast<std::byte*>(host.data()) - lead;
    memory_.push_back(device_.upload(TensorView{start, DType::u8, {host.span_bytes() + lead}}));
    return {static_cast<std::byte*>(memory_.back().data()) + lead, host.dtype(), host.extents(),
            host.strides()};
  }

  std::optional<TensorView> operator()(const std::optional<TensorView>& host) {
    return host ? std::optional{(*this)(*host)} : std::nullopt;
  }

 private:
  Device device_;
  std::vector<Tensor> memory_;
};

}  // namespace

void fill(const TensorView& view, f64 value) {
  u64 bits = encode(view.dtype(), value);
  copy_on_host(view, TensorView{&bits, view.dtype(), {1}}.broadcast_to(view.extents()));
}

Trial::Trial(const Shape& shape) {
  const Extents queries{shape.batch, shape.heads, shape.queries, shape.head_dim};
  const Extents keys{shape.batch, shape.key_heads, shape.keys, shape.head_dim};
  problem.q = normal(shape.dtype, queries);
  problem.k = normal(shape.dtype, keys);
  problem.v = normal(shape.dtype, keys);
  out = normal(shape.dtype, queries);
}

TensorView Trial::normal(DType dtype, const Extents& extents) {
  return memory_.emplace_back(reference::random_normal(dtype, extents, memory_.size())).view();
}

TensorView Trial::integers(const std::vector<i32>& values, const Extents& extents) {
  return memory_.emplace_back(Device::simulator().upload(values, extents)).view();
}

Findings Trial::run(const Target& target) const {
  Device device = testing::test_device();
  if (device.is_simulator()) {
    device = Device::simulator({.counts = false}, target);
  }
  bool is_clean = true;
  Findings findings =
      run(device, [&](const Device&, const TensorView& q, const TensorView& k, const TensorView& v,
                      const TensorView& result, AttentionOptions options) {
        options.score = {};
        const auto form = AttentionProblem::of(q, k, v, result, options);
        AttentionTiling tiling = AttentionTiling::choose(target, form);
        if (retile) {
          retile(tiling);
        }
        const Executable kernel = device.load(attention_program(target, form, score, tiling));
        kernel.launch({}, attention_arguments(q, k, v, result, options));
        is_clean = !device.is_simulator() || kernel.warnings().empty();
      });
  findings.is_clean = is_clean;
  return findings;
}

Findings Trial::run(const Device& device, const Launch& launch) const {
  const Tensor logs =
      Device::simulator().allocate(DType::f32, {out.extent(0), out.extent(1), out.extent(2)});
  fill(logs, std::nan(""));
  fill(out, std::nan(""));

  Mirror mirror{device};
  const TensorView q = mirror(problem.q);
  const TensorView k = mirror(problem.k);
  const TensorView v = mirror(problem.v);
  const TensorView result = mirror(out);
  const TensorView device_logs = mirror(logs.view());
  const AttentionOptions options{.causal = problem.causal,
                                 .scale = std::optional<f32>{problem.scale},
                                 .log_sum_exp = device_logs,
                                 .lengths = mirror(problem.lengths),
                                 .page_table = mirror(problem.page_table),
                                 .score_data = mirror(score_data),
                                 .score = score};
  launch(device, q, k, v, result, options);
  device.download(result, out);
  device.download(device_logs, logs);
  return {.out = reference::check_attention(problem, out),
          .log_sum_exp = reference::check_log_sum_exp(problem, logs),
          .values = reference::values_of(out)};
}

}  // namespace attention_tests
