// The sample of an int4 GEMM.
module;
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module mutation;

import cubist.reference;
import samples.int4_gemm;

namespace mutation {
namespace {

using namespace samples::quantised;
using reference::random_integers;

Subject subject_for(const Target& target) {
  constexpr i64 m = 13;
  constexpr i64 n = 120;
  constexpr i64 k = 14 * group;
  const Tensor weights = random_integers(DType::i8, {n, k}, 0, 7);
  std::vector<u32> words(n * k / 8);
  for (i64 row = 0; row < n; ++row) {
    pack_row(reference::values_of(weights.select(0, row)), &words[row * k / 8]);
  }

  // The kernel gets all but the first tensor, which is the weights before packing.
  Subject subject{.sm_count = 2};
  subject.arguments = [](Subject::Views views) { return Subject::in_order(views.subspan(1)); };
  subject.is_right = [](Subject::Views views) {
    const Tensor scaled = dequantised(views[0], views[3], 1, group);
    return reference::check_matmul(views[1], scaled.transposed(), views[4]).passed();
  };
  std::vector<Tensor>& x = subject.tensors;
  x.push_back(Device::simulator().upload(weights));
  x.push_back(random_integers(DType::bf16, {m, k}, 1));
  x.push_back(Device::simulator().upload(words, {n, k / 8}));
  x.push_back(reference::random_normal(DType::bf16, {n, k / group}, 2));
  x.push_back(Device::simulator().allocate(DType::bf16, {m, n}));
  subject.program = expand(target, int4_gemm, x[1], x[2], x[3], x[4]);
  return subject;
}

}  // namespace

void enrol_int4_gemm(Enrol enrol) {
  enrol("sample-int4", [] { return subject_for(sm_90a); });
  enrol("sample-int4-sm80", [] { return subject_for(sm_80); });
}

}  // namespace mutation
