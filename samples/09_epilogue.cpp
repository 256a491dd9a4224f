// Lesson 9: a fused epilogue of your own.
//
// A step after a matmul, run as a kernel of its own, reads and writes the whole result again. As an
// epilogue it works on the f32 sums while they are still in registers, and only its result is
// rounded.
#include <cmath>
#include <functional>
#include <string>

import cubist.reference;
import cubist;
import cubist.kernels.components;
import samples.lesson;

using namespace cubist;

namespace {

using MP = Precision<bf16>;
constexpr f32 cap = 16;

// out = cap * tanh((x * weight + bias) / cap) + skip
void capped_layer(Scope& s, TmaIn<bf16> x, TmaIn<bf16> weight, In<bf16, 2> bias, In<bf16, 2> skip,
                  TmaOut<bf16> out) {
  // A step is a function of the sums, and of one tile for each tensor that it names. The kernel
  // loads those tiles, and converts them. `bias` has one row, which serves for all.
  const Epilogue<> soft_cap{[](auto sums, auto b) { return tanh((sums + b) * (1 / cap)) * cap; },
                            bias};

  // Your steps chain with the library's. The main loop is the library's too: all of lessons 7
  // and 8.
  constexpr auto config = checked<MP>(PipelineConfig{.tile_columns = 128}, sm_90a);
  pipelined_matmul<MP>(s, config, x, weight, out, soft_cap.then(epilogues::residual(skip)));
}

/// The same in f64, on the first and the last 32 rows.
reference::Comparison check(const TensorView& x, const TensorView& weight, const TensorView& bias,
                            const TensorView& skip, const TensorView& out) {
  constexpr i64 rows = 32;
  constexpr f64 error_of_f32 = 1e-5;
  const auto soft_cap = [](f64 sum) { return cap * std::tanh(sum / cap); };
  reference::Comparison comparison{out.dtype(), out.size()};
  for (const i64 first : {i64{0}, out.extent(0) - rows}) {
    const auto capped = reference::values_of(
        reference::matmul(x.slice(0, first, rows), weight, {.bias = bias, .activation = soft_cap}));
    const auto added = reference::values_of(skip.slice(0, first, rows));
    const auto found = reference::values_of(out.slice(0, first, rows));
    for (i64 i = 0; i < std::ssize(found); ++i) {
      comparison.add(first + i / out.extent(1), i % out.extent(1), found[i], capped[i] + added[i],
                     error_of_f32);
    }
  }
  return comparison;
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 9: a fused epilogue", sm_90a};
  const int m = lesson.size(136, 4096);
  const int n = lesson.size(200, 4096);
  const int k = lesson.size(72, 4096);

  // Products of small whole numbers add up exactly, so what error there is comes from the epilogue.
  const Tensor host_x = reference::random_integers(DType::bf16, {m, k}, 1, 1);
  const Tensor host_weight = reference::random_integers(DType::bf16, {k, n}, 2, 1);
  const Tensor host_bias = reference::random_normal(DType::bf16, {1, n}, 3);
  const Tensor host_skip = reference::random_normal(DType::bf16, {m, n}, 4);

  const Device& device = lesson.device;
  const Tensor x = device.upload(host_x);
  const Tensor weight = device.upload(host_weight);
  const Tensor bias = device.upload(host_bias);
  const Tensor skip = device.upload(host_skip);
  const Tensor out = lesson.output(DType::bf16, {m, n});
  const Executable layer = compile(device, capped_layer, x, weight, bias, skip, out);
  layer(x, weight, bias, skip, out);

  lesson.expect(check(host_x, host_weight, host_bias, host_skip, lesson.on_host(out)), "the layer");
  lesson.time(2.0 * m * n * k, "TFLOP/s",
              [&](Stream stream) { layer.launch({.stream = stream}, x, weight, bias, skip, out); });
  return lesson.status();
}
