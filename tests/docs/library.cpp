// The examples of the pages on the library's kernels, with what they take for granted.
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.kernels;

using namespace cubist;

// Names that only `cubist.dispatch` and `cubist.reference` take stay free for a program's own use.
struct Candidate {};
constexpr Candidate reference{};
[[maybe_unused]] constexpr Candidate own_names = reference;

namespace examples {

using View = const TensorView&;
constexpr f32 infinity = std::numeric_limits<f32>::infinity();

void matmuls(const Device& device, View a, View b, View weight, View out,
             const MatmulOptions& options) {
  matmul(device, a, weight.transposed(), out);
  matmul(device, a, b, out, {.alpha = 0.25F, .beta = 1, .c = out, .activation = Activation::relu});

  const auto problem = MatmulProblem::of(a, b, out, options);
  const Program program = matmul_program(sm_90a, problem, PipelineConfig{.tile_columns = 192});
  device.load(program).launch({}, matmul_arguments(a, b, out, options));
}

void own_epilogues(const Device& device, View a, View b, View bias, View mask, View out,
                   View half_as_wide) {
  const Epilogue<> soft_cap{[](auto z) { return tanh(z * (1 / 30.0F)) * 30; }};
  matmul(device, a, b, out, {.bias = bias, .epilogue = soft_cap});

  const Epilogue<> masked{[](auto z, auto kept) { return select(kept > 0, z, 0); }, mask};
  matmul(device, a, b, out, {.epilogue = soft_cap.then(masked)});

  const auto reglu = Epilogue<>::gated([](auto gate, auto up) { return max(gate, 0) * up; });
  matmul(device, a, b, half_as_wide, {.epilogue = reglu});
}

using MP = Precision<bf16>;

void masked_gemm(Scope& s, TmaIn<bf16> a, TmaIn<bf16> b, In<u8, 2> keep, TmaOut<bf16> out) {
  constexpr auto config = checked<MP>(PipelineConfig{.cluster_rows = 2}, sm_90a);
  const Epilogue<> mask{[](auto x, auto kept) { return select(kept > 0, x, 0); }, keep};
  pipelined_matmul<MP>(s, config, a, b, out, epilogues::gelu().then(mask));
}

void attentions(const Device& device, View q, View k, View v, View bias, View out) {
  attention(device, q, k, v, out, {.causal = true});

  const Program any_length =
      attention_call(q, k, v, out, {.causal = true}).dynamic().program(sm_90a);

  const auto capped_window = [](const Value<f32>& score, const ScorePosition& at) {
    const auto biased = 30 * tanh(score / 30) + at.data({at.head, at.query, at.key});
    return select(at.position - at.key < 1024, biased, -infinity);
  };
  attention(device, q, k, v, out, {.causal = true, .score_data = bias, .score = capped_window});

  const AttentionOptions options{.causal = true, .score_data = bias};
  const auto problem = AttentionProblem::of(q, k, v, out, options);
  const Executable kernel = device.load(attention_program(device.target(), problem, capped_window));
  kernel.launch({}, attention_arguments(q, k, v, out, options));
}

void convolutions(const Device& device, View x, View weight, View bias, View shifts, View out,
                  const Conv2dOptions& options) {
  conv2d(device, x, weight, out, {.stride = {2, 2}, .padding = {1, 1}});
  conv2d(device, x, weight, out, {.groups = 32, .bias = bias, .activation = Activation::relu});

  const Program any_batch = conv2d_call(x, weight, out, options).dynamic().program(sm_90a);

  const auto leaky = [](auto z, auto shift) { return max(z + shift, (z + shift) * 0.1F); };
  conv2d(device, x, weight, out, {.padding = {1, 1}, .epilogue = Epilogue<>{leaky, shifts}});

  const auto problem = Conv2dProblem::of(x, weight, out, options);
  const Program program = conv2d_program(sm_90a, problem, PipelineConfig{.tile_columns = 128});
  device.load(program).launch({}, conv2d_arguments(x, weight, out, options));
}

void memory_kernels(const Device& device, View x, View gain, View logits, View tokens, View counts,
                    View offsets, View matrix, View row, View out) {
  softmax(device, x, out);
  rms_norm(device, x, x, {.weight = gain, .eps = 1e-6F});
  reduce(device, Reduction::argmax, logits, tokens);
  scan(device, Reduction::sum, counts, offsets, {.axis = 0, .exclusive = true});
  transpose(device, x, out);

  const Elementwise axpy{[](Value<f32> x, Value<f32> y) { return fma(x, 2, y); }};
  map(device, axpy, {matrix, row}, out);

  const Operator product{1.0F, [](Value<f32> a, Value<f32> b) { return a * b; }};
  reduce(device, product, x, out, 0);

  const Tensor offset = device.upload(std::vector<u64>{0});
  fill_random(device, Distribution::normal, {.seed = 7, .offset = offset}, out);

  const MemoryJob job = softmax_job(x, out);
  const Program program = job.program(sm_90a, {.threads = 256, .cluster = 8});
  device.load(program).launch({}, job.arguments());

  job.tune(device);  // softmax(device, x, out) then runs the winner
  const Program any_rows = job.dynamic().program(sm_90a);  // to ship
}

}  // namespace examples
