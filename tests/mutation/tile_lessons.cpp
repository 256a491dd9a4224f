// The lessons of samples/tiles that synchronise. Each lesson holds its kernel to f64, so here an
// output is right if it is the same as the unmutated kernel's.
module;
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module mutation;

import cubist.reference;
import samples.attention;
import samples.cross_entropy;
import samples.gated_delta_rule;
import samples.layer_norm;
import samples.layer_norm_backward;
import samples.matmul;
import samples.softmax;

namespace mutation {
namespace {

constexpr i64 width = 2048;

/// Runs the subject's program to learn its output.
Subject finished(Subject subject) {
  std::vector<f64> output;
  subject.is_right = [&](Subject::Views views) {
    output = reference::values_of(views.back());
    return true;
  };
  try_on_simulator(subject, subject.program, 0);
  subject.is_right = [output](Subject::Views views) {
    return reference::values_of(views.back()) == output;
  };
  return subject;
}

Subject with_tensors(const std::vector<std::pair<DType, Extents>>& tensors) {
  Subject subject{.sm_count = 1};
  for (const auto& [dtype, extents] : tensors) {
    subject.tensors.push_back(reference::random_normal(dtype, extents, subject.tensors.size()));
  }
  return subject;
}

Subject softmax() {
  Subject subject = with_tensors({{DType::bf16, {2, width}}, {DType::bf16, {2, width}}});
  subject.program = expand(sm_90a, samples::softmax_kernel, subject.tensors[0], subject.tensors[1]);
  return finished(std::move(subject));
}

Subject layer_norm() {
  const std::pair<DType, Extents> rows{DType::bf16, {2, width}};
  const std::pair<DType, Extents> row{DType::bf16, {width}};
  Subject subject = with_tensors({rows, row, row, {DType::f32, {2}}, {DType::f32, {2}}, rows});
  subject.arguments = [](Subject::Views t) {
    return std::vector<KernelArgument>{t[0], t[1], t[2], 1e-5F, t[5], t[3], t[4]};
  };
  const std::vector<Tensor>& t = subject.tensors;
  subject.program = expand(sm_90a, samples::layer_norm_kernel, t[0], t[1], t[2], t[5], t[3], t[4]);
  return finished(std::move(subject));
}

Subject layer_norm_backward() {
  const std::pair<DType, Extents> rows{DType::bf16, {12, width}};
  const std::pair<DType, Extents> row{DType::bf16, {width}};
  const std::pair<DType, Extents> column{DType::f32, {12}};
  Subject subject = with_tensors({rows, rows, row, column, column, rows, row, row});
  const std::vector<Tensor>& t = subject.tensors;
  subject.program = expand(sm_90a, samples::layer_norm_backward_kernel, t[0], t[1], t[2], t[3],
                           t[4], t[5], t[6], t[7]);
  return finished(std::move(subject));
}

Subject cross_entropy() {
  Subject subject =
      with_tensors({{DType::i64, {1}}, {DType::f32, {1}}, {DType::bf16, {1, 33'000}}});
  subject.tensors[0] = Device::simulator().upload(std::vector<i64>{77});
  subject.is_in_place = true;
  subject.arguments = [](Subject::Views t) {
    return std::vector<KernelArgument>{t[2], t[0], -100, t[1]};
  };
  const std::vector<Tensor>& t = subject.tensors;
  subject.program = expand(sm_90a, samples::cross_entropy_kernel, t[2], t[0], t[1]);
  return finished(std::move(subject));
}

Subject matmul() {
  Subject subject = with_tensors(
      {{DType::bf16, {120, 184}}, {DType::bf16, {184, 760}}, {DType::bf16, {120, 760}}});
  const std::vector<Tensor>& t = subject.tensors;
  subject.program = expand(sm_90a, samples::matmul_kernel, t[0], t[1], t[2]);
  return finished(std::move(subject));
}

/// With a second head, every wait for a slot meets both parities.
Subject attention() {
  const std::pair<DType, Extents> heads{DType::bf16, {2, 376, 128}};
  Subject subject = with_tensors({heads, heads, heads, heads});
  const std::vector<Tensor>& t = subject.tensors;
  subject.program = expand(sm_90a, samples::attention_kernel, t[0], t[1], t[2], t[3], true);
  return finished(std::move(subject));
}

/// Small rates keep the state finite.
Subject gated_delta_rule() {
  constexpr i64 tokens = 440;
  const std::pair<DType, Extents> head{DType::bf16, {1, 1, tokens, 128}};
  Subject subject = with_tensors({head, head, head, {DType::f32, {1, 1, 128, 128}}});
  std::vector<Tensor>& t = subject.tensors;
  t.push_back(Device::simulator().upload(std::vector(tokens, -0.05F), {1, 1, tokens}));
  t.push_back(Device::simulator().upload(std::vector(tokens, bf16{0.004F}), {1, 1, tokens}));
  t.push_back(Device::simulator().upload(t[0]));
  subject.arguments = [](Subject::Views v) {
    return std::vector<KernelArgument>{v[0], v[1], v[2], v[4], v[5], v[6], v[3]};
  };
  subject.program =
      expand(sm_90a, samples::gated_delta_rule_kernel, t[0], t[1], t[2], t[4], t[5], t[6], t[3]);
  return finished(std::move(subject));
}

}  // namespace

void enrol_tile_lessons(Enrol enrol) {
  enrol("lesson-softmax", [] { return softmax(); });
  enrol("lesson-layer-norm", [] { return layer_norm(); });
  enrol("lesson-layer-norm-backward", [] { return layer_norm_backward(); });
  enrol("lesson-cross-entropy", [] { return cross_entropy(); });
  enrol("lesson-matmul", [] { return matmul(); });
  enrol("lesson-attention", [] { return attention(); });
  enrol("lesson-gated-delta-rule", [] { return gated_delta_rule(); });
}

}  // namespace mutation
