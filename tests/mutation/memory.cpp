// The memory-bound kernels, in each way that they combine the results of threads and of blocks.
module;
#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module mutation;

import cubist.kernels.memory;
import cubist.reference.memory;

namespace mutation {
namespace {

using View = const TensorView&;
using reference::values_of;

struct Kind {
  MemoryJob (*job)(View x, View out);
  bool (*is_right)(View x, View out);
};

const Kind softmax_rows{
    softmax_job, [](View x, View out) { return compare(out, reference::softmax(x)).passed(); }};

const Kind norm_rows{
    [](View x, View out) { return layer_norm_job(x, out); },
    [](View x, View out) { return compare(out, reference::layer_norm(x)).passed(); }};

const Kind sum_rows{[](View x, View out) { return reduce_job(Reduction::sum, x, out); },
                    [](View x, View out) {
                      const MemoryJob job = reduce_job(Reduction::sum, x, out);
                      return job.compare({{"x", x}, {"out", out}}).front().second.passed();
                    }};

const Kind scan_row{[](View x, View out) { return scan_job(Reduction::sum, x, out); },
                    [](View x, View out) {
                      std::vector<f64> sums = values_of(x);
                      std::partial_sum(sums.begin(), sums.end(), sums.begin());
                      return values_of(out) == sums;
                    }};

const Kind transposition{
    [](View x, View out) { return convert_job(x.transposed(), out); },
    [](View x, View out) { return values_of(out) == values_of(x.transposed()); }};

const Kind largest_of_four{
    [](View x, View out) { return pool_job(Pooling::max, x, out); },
    [](View x, View out) { return values_of(out).front() == std::ranges::max(values_of(x)); }};

const Kind uniform{[](View /*x*/, View out) { return random_job(Distribution::uniform, {}, out); },
                   [](View /*x*/, View out) {
                     return std::ranges::all_of(values_of(out),
                                                [](f64 value) { return value >= 0 && value < 1; });
                   }};

Subject memory_subject(const Kind& kind, const Extents& input, const Extents& output,
                       const MemoryTiling& tiling) {
  Subject subject{
      .sm_count = 4,
      .arguments = [=](Subject::Views views) { return kind.job(views[0], views[1]).arguments(); },
      .is_right = [=](Subject::Views views) { return kind.is_right(views[0], views[1]); }};
  subject.tensors.push_back(reference::random_integers(DType::f32, input, 0));
  subject.tensors.push_back(reference::random_integers(DType::f32, output, 1));
  Target target = sm_90a;
  target.sm_count = subject.sm_count;
  const MemoryJob job = kind.job(subject.tensors[0], subject.tensors[1]);
  subject.program = job.dynamic(op::Range::size_class).program(target, tiling);
  return subject;
}

}  // namespace

void enrol_memory(Enrol enrol) {
  const auto add = [&](const std::string& name, const Kind& kind, const Extents& input,
                       const Extents& output, const MemoryTiling& tiling = {}) {
    enrol(name, [&] { return memory_subject(kind, input, output, tiling); });
  };
  const MemoryTiling small{.threads = 64, .row_threads = 64, .vectors = 1, .cluster = 1};
  add("softmax-block", softmax_rows, {6, 4096}, {6, 4096});
  add("softmax-long-rows", softmax_rows, {5, 2048}, {5, 2048}, small);
  add("norm-cluster", norm_rows, {6, 4096}, {6, 4096}, {.cluster = 2});
  add("sum-split", sum_rows, {2, 8192}, {2}, small);
  add("scan-look-back", scan_row, {1, 20000}, {1, 20000}, small);
  // Over 32 groups of 32 tiles, so that a block reads the prefix of a whole set of groups.
  add("scan-sets", scan_row, {132'000}, {132'000}, {.threads = 32, .vectors = 1});
  add("transpose", transposition, {96, 160}, {160, 96});
  add("transpose-unaligned", transposition, {151, 67}, {67, 151});
  add("pool", largest_of_four, {1, 2, 2, 1}, {1, 1, 1, 1});
  add("random", uniform, {1}, {1000});
}

}  // namespace mutation
