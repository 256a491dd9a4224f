// The sample of a grouped fp8 GEMM.
module;
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

module mutation;

import cubist.reference;
import samples.grouped_fp8;

namespace mutation {
namespace {

using namespace samples::grouped;
using reference::random_integers;

/// A team stores by TMA twice running, then by threads, and then by TMA again.
Subject subject_for(const Target& target) {
  const std::vector<i32> sizes{400, 0, 1, 200};
  const i64 groups = std::ssize(sizes);
  const i64 m = std::reduce(sizes.begin(), sizes.end());
  constexpr i64 n = (2 * block) - 8;
  constexpr i64 k = (3 * block) - 16;

  Subject subject{.sm_count = 2};
  subject.is_right = [=](Subject::Views views) {
    const Tensor a = dequantised(views[0], views[1], 1, block);
    for (i64 group = 0, start = 0; group < groups; start += sizes[group++]) {
      const Tensor weights =
          dequantised(views[2].select(0, group), views[3].select(0, group), block, block);
      const auto rows_of = [&](const TensorView& all) { return all.slice(0, start, sizes[group]); };
      if (!reference::check_matmul(rows_of(a), weights.transposed(), rows_of(views[5])).passed()) {
        return false;
      }
    }
    return true;
  };
  std::vector<Tensor>& x = subject.tensors;
  x.push_back(random_integers(DType::e4m3, {m, k}, 0));
  x.push_back(reference::random_normal(DType::f32, {m, ceil_div(k, block)}, 1));
  x.push_back(random_integers(DType::e4m3, {groups, n, k}, 2));
  x.push_back(
      reference::random_normal(DType::f32, {groups, ceil_div(n, block), ceil_div(k, block)}, 3));
  x.push_back(Device::simulator().upload(sizes));
  x.push_back(Device::simulator().allocate(DType::bf16, {m, n}));
  subject.program = expand(target, grouped_gemm, x[0], x[1], x[2], x[3], x[4], x[5]);
  return subject;
}

}  // namespace

void enrol_grouped_fp8(Enrol enrol) {
  enrol("sample-grouped-fp8", [] { return subject_for(sm_90a); });
  enrol("sample-grouped-fp8-sm80", [] { return subject_for(sm_80); });
}

}  // namespace mutation
