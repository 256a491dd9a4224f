// A user's function of the scores outside the kernels: its identity, and its place in the
// reference.
module;
#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :plan;
import cubist.reference.attention;

namespace cubist {
namespace {

/// The code of one call. Printing keeps the result and each index of `data` in it.
std::string code_of(const ScoreFunction& score) {
  return describe(expand(sm_90a, [&](Scope& s) {
    s.grid(1, warp_size);
    const In<i32> positions = s.shared<i32>("positions", 5);
    const In<f32> values = s.shared<f32>("values", 2);
    const auto data = [&](const Coordinates<any_rank>& at) {
      for (const Index& index : at.indices) {
        s.print("{}", Value<i64>{index.as(DType::i64)});
      }
      s.sync_warp();
      return values(1);
    };
    const ScorePosition at{positions(0), positions(1), positions(2),
                           positions(3), positions(4), data};
    s.print("{}", score(values(0), at));
  }));
}

/// Staged code has no f64 twin, so the simulator runs it on each row's exact scores.
class SimulatedScores {
 public:
  SimulatedScores(const ScoreFunction& score, const std::optional<TensorView>& on_host) {
    if (on_host) {
      data_ = device_.upload(*on_host);
    }
    const auto kernel = [&](Scope& s, InOut<f32> scores, Value<i32> batch, Value<i32> head,
                            Value<i32> query, Value<i32> position, std::optional<UntypedIn> data) {
      s.grid(ceil_div(scores.extent(0), warp_size), warp_size);
      const Value<i32> key = s.global_index();
      const auto read = [&](const Coordinates<any_rank>& at) {
        return data ? attend::read_score_data(*data, at, false) : Value<f32>{0};
      };
      scores.store_if({key},
                      score(scores.load_or({key}, 0), {batch, head, query, key, position, read}));
    };
    const std::optional<TypedSpec> spec =
        data_ ? std::optional{TypedSpec{data_->dtype(), like(*data_)}} : std::nullopt;
    kernel_ = device_.load(expand(device_.target(), kernel, spec));
  }

  void operator()(std::span<f64> scores, const reference::AttentionRow& row) const {
    const Tensor values = device_.upload(std::vector<f32>(scores.begin(), scores.end()));
    std::vector<KernelArgument> arguments{values.view()};
    for (const i64 index : {row.batch, row.head, row.query, row.position}) {
      arguments.emplace_back(static_cast<i32>(index));
    }
    if (data_) {
      arguments.emplace_back(data_->view());
    }
    kernel_->launch({}, arguments);
    std::ranges::copy(device_.download<f32>(values), scores.begin());
  }

 private:
  Device device_ = Device::simulator({.counts = false});
  std::optional<Tensor> data_;
  std::optional<Executable> kernel_;
};

}  // namespace

void attend::set_score_function(AttentionProblem& problem, const ScoreFunction& score) {
  problem.score = {.function = score, .code = code_of(score)};
  problem.defers_scale = false;
}

Value<f32> attend::read_score_data(const UntypedTensor& data, const Coordinates<any_rank>& at,
                                   bool any_size) {
  Indices within;
  for (const Index& index : at.indices) {
    const auto axis = static_cast<int>(within.size());
    const Size extent = axis < data.rank() ? data.extent(axis) : 0;
    if (any_size && !extent.known()) {
      within.emplace_back(Value<i64>{index.as(DType::i64)} * (extent != 1).bit());
    } else {
      within.push_back(extent.is(1) ? Index{0} : index);
    }
  }
  return data.load_or(within, UntypedLine::repeated(data.dtype(), 1, 0), at.here).value<f32>();
}

op::Reference library::Attention::reference(const attend::Views& on_host,
                                            const Settings& settings) {
  reference::RowScores scores;
  if (settings.score) {
    scores = [simulated = std::make_shared<SimulatedScores>(settings.score, on_host.score_data)](
                 std::span<f64> row, const reference::AttentionRow& at) { (*simulated)(row, at); };
  }
  return reference::exact_attention({.q = on_host.q,
                                     .k = on_host.k,
                                     .v = on_host.v,
                                     .causal = settings.causal,
                                     .scale = settings.scale,
                                     .lengths = on_host.lengths,
                                     .page_table = on_host.page_table},
                                    scores);
}

}  // namespace cubist
