// The kernel of softmax and the norms. A row that fits a block's registers, or the shared memory of
// a block or a cluster, is read once. A longer one is read in parts, and each part a second time
// while L2 still has it.
module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import :crew;
import :norms;
import :strip;
import :views;

namespace cubist::memory {
namespace {

constexpr i64 max_length = i64{1} << 24;  // so that f32 counts a row's elements exactly

struct Plan {
  Vectors vectors;
  CrewShape crew;
  int depth = 1;    ///< the vectors that a thread has in registers
  int batches = 1;  ///< of those, that it keeps in shared memory
  i64 rows = 0;
  i64 parts = 1;  ///< of a row
  i64 lag = 0;    ///< from the block that sums up a part to the one that finishes it, in parts

  [[nodiscard]] i64 batch_vectors() const { return i64{depth} * crew.size(); }
};

/// The shared memory for a row, in each of so many blocks on an SM.
int shared_room(const Target& target, int blocks) {
  constexpr int reserved_and_partials = 1536;
  return target.shared_bytes / blocks - reserved_and_partials;
}

/// Crews that keep a row in shared memory: one block if two such fit on an SM, and else a cluster
/// of blocks that fit three. A few rows are spread further, to occupy more SMs.
CrewShape sharing_crew(const Target& target, i64 rows, i64 row_bytes, const MemoryTiling& tiling) {
  constexpr int least_share = 8192;
  int cluster = 1;
  if (target.has(Feature::clusters)) {
    const i64 to_fit =
        row_bytes <= shared_room(target, 2) ? 1 : ceil_div(row_bytes, shared_room(target, 3));
    const i64 to_occupy = std::min(target.sm_count / rows, row_bytes / least_share);
    cluster = given_or(tiling.cluster,
                       power_of_two(std::max(to_fit, to_occupy), 1, Target::max_cluster_size));
  }
  const int threads = given_or(tiling.threads, row_bytes / cluster > 32768 ? 512 : 256);
  return {.threads = threads, .members = threads, .cluster = cluster};
}

Plan make_plan(const Target& target, const Norm& norm, const TensorView& x, const TensorView& out,
               const MemoryTiling& tiling) {
  Plan plan{.vectors = Vectors::along({x, out}, Vectors::Lie::trimmed)};
  plan.rows = plan.vectors.strips(x);
  const i64 count = plan.vectors.per_strip(x.extent(-1));
  const int vector_bytes = plan.vectors.width * size_of(x.dtype());
  const int depth = given_or(tiling.vectors, vector_bytes >= 8 ? 4 : 16);

  plan.crew = plan.vectors.crews(x, tiling, depth, 256);
  plan.crew.cluster = plan.crew.members >= warp_size ? given_or(tiling.cluster, 1) : 1;
  if (count <= i64{depth} * plan.crew.size()) {
    plan.depth = static_cast<int>(ceil_div(count, plan.crew.size()));
    return plan;
  }

  plan.crew = sharing_crew(target, plan.rows, count * vector_bytes, tiling);
  plan.depth = given_or(tiling.vectors, depth / 2);
  const i64 batches = ceil_div(count, plan.batch_vectors());
  const i64 bytes = batches * plan.depth * plan.crew.threads * vector_bytes;
  const int most_batches = given_or(tiling.batches, tiling.vectors != 0 ? 1 : batches);
  if (vector_bytes >= 4 && bytes <= shared_room(target, 2) && batches <= most_batches) {
    plan.batches = static_cast<int>(batches);
    return plan;
  }

  // With few vectors for each thread, less is in flight, and L2 still has a part when it is read
  // again. A long summary takes more instructions to merge than so few vectors can pay for.
  const bool merges_slowly = norm.of_nothing.size() > 2;
  const int threads = given_or(tiling.threads, merges_slowly ? 256 : 512);
  plan.depth = merges_slowly ? depth : plan.depth;
  plan.crew = {.threads = threads, .members = threads};
  plan.parts = ceil_div(count, plan.batch_vectors());
  const i64 running = i64{target.sm_count} * target.threads_per_sm / threads / 2;
  plan.lag = std::min(plan.parts + running, plan.parts * plan.rows);
  return plan;
}

struct Operands {
  UntypedTensor x;
  std::optional<UntypedIn> weight;
  std::optional<UntypedIn> bias;
  UntypedTensor out;
  Value<f32> eps;
};

/// One thread's work on one row, a batch of vectors at a time.
class RowWork {
 public:
  RowWork(const Norm& norm, const Plan& plan, const Operands& operands, const Crew& crew,
          const Value<i64>& row)
      : norm_(norm),
        plan_(plan),
        operands_(operands),
        member_(crew.member()),
        strip_(operands.x, plan.vectors, row),
        depth_(plan.depth) {}

  /// The work on the ends of a trimmed row, which are all in batch 0.
  [[nodiscard]] std::optional<RowWork> ends() const {
    const std::optional<Strip> ends = strip_.ends();
    if (!ends) {
      return std::nullopt;
    }
    RowWork work = *this;
    work.strip_ = *ends;
    work.depth_ = static_cast<int>(ceil_div(ends->count(), plan_.crew.size()));
    return work;
  }

  [[nodiscard]] Share load(const Value<i64>& batch) const {
    return share_of(batch, [&](int step) {
      return strip_.load(operands_.x, vector(batch, step), norm_.padding);
    });
  }

  /// Copies all of this thread's batches to places in shared memory that only it uses.
  [[nodiscard]] UntypedTensor stash(Scope& s) const {
    const UntypedTensor shared = UntypedTensor::shared(
        s, "row", operands_.x.dtype(),
        {plan_.batches, plan_.depth, plan_.crew.threads, plan_.vectors.width});
    for (int batch = 0; batch < plan_.batches; ++batch) {
      for (int step = 0; step < plan_.depth; ++step) {
        strip_.stash(shared, {batch, step, s.thread_index(), 0}, operands_.x, vector(batch, step),
                     norm_.padding);
      }
    }
    copy_async_commit();
    copy_async_wait();
    return shared;
  }

  [[nodiscard]] Share recall(Scope& s, const UntypedTensor& shared, const Value<i32>& batch) const {
    return share_of(cast<i64>(batch), [&](int step) {
      return shared.load_vector({batch, step, s.thread_index(), 0}, plan_.vectors.width);
    });
  }

  void finish(const Value<i64>& batch, Share share, const State& row) const {
    share.summarised = plan_.batches == 1 && plan_.parts == 1;
    const auto length = static_cast<f32>(*operands_.x.extent(-1).known());
    const Floats normal = norm_.finish(share, row, length);
    const int width = strip_.width();
    for (int step = 0; step < depth_; ++step) {
      const Value<i64> at = vector(batch, step);
      const auto common = [&](const std::optional<UntypedIn>& tensor) {
        return tensor ? strip_.load_common(*tensor, at).values<f32>() : Floats{};
      };
      const Floats weight = common(operands_.weight);
      const Floats bias = common(operands_.bias);
      Floats results;
      for (int i = 0; i < width; ++i) {
        const Value<f32>& x = normal[step * width + i];
        if (weight.empty()) {
          results.push_back(bias.empty() ? x : x + bias[i]);
        } else {
          results.push_back(bias.empty() ? x * weight[i] : fma(x, weight[i], bias[i]));
        }
      }
      strip_.store(operands_.out, at, results);
    }
  }

 private:
  [[nodiscard]] Value<i64> vector(const Value<i64>& batch, int step) const {
    return batch * (depth_ * plan_.crew.size()) + cast<i64>(member_ + step * plan_.crew.size());
  }

  [[nodiscard]] Share share_of(const Value<i64>& batch, FunctionRef<UntypedLine(int)> line) const {
    Share share{.precise = operands_.out.dtype() == DType::f32, .eps = operands_.eps};
    std::vector<UntypedLine> lines;
    for (int step = 0; step < depth_; ++step) {
      lines.push_back(line(step));
      for (int element = 0; element < strip_.width(); ++element) {
        share.inside.push_back(strip_.holds(vector(batch, step), element));
      }
    }
    share.values = UntypedLine::joined(lines).values<f32>();
    return share;
  }

  const Norm& norm_;
  const Plan& plan_;
  const Operands& operands_;
  Value<i32> member_;
  Strip strip_;
  int depth_;
};

State summary_of_nothing(const Norm& norm) {
  return State::of(Floats(norm.of_nothing.begin(), norm.of_nothing.end()));
}

/// What a thread keeps of one batch of a row in registers, from its summary to its results.
class Held {
 public:
  Held(const Norm& norm, const Value<i64>& batch,
       std::initializer_list<std::optional<RowWork>> works)
      : norm_(norm), batch_(batch) {
    for (const std::optional<RowWork>& work : works) {
      if (work) {
        shares_.emplace_back(*work, work->load(batch));
      }
    }
  }

  /// Gives all of a row one unit, so that summaries merge as they are. The crew lies in one warp.
  void agree_on_unit(const Crew& crew, const Value<f32>& eps) {
    const auto greater = [](const State& a, const State& b) {
      return State::of(max(a.as(DType::f32).value<f32>(), b.as(DType::f32).value<f32>()));
    };
    std::vector<State> magnitudes;
    magnitudes.reserve(shares_.size());
    for (const auto& [work, share] : shares_) {
      magnitudes.push_back(State::of(magnitude_of(share)));
    }
    const State greatest = crew.reduce(combine_all(magnitudes, greater), greater);
    for (auto& [work, share] : shares_) {
      share.unit.emplace(unit_for(greatest.as(DType::f32).value<f32>(), eps));
    }
  }

  [[nodiscard]] State summary() const {
    std::vector<State> summaries;
    summaries.reserve(shares_.size());
    for (const auto& [work, share] : shares_) {
      summaries.push_back(norm_.summarise(share));
    }
    return summaries.empty() ? summary_of_nothing(norm_) : combine_all(summaries, norm_.merge);
  }

  void finish(const State& row) const {
    for (const auto& [work, share] : shares_) {
      work.finish(batch_, share, row);
    }
  }

 private:
  const Norm& norm_;
  Value<i64> batch_;
  std::vector<std::pair<RowWork, Share>> shares_;
};

void whole_rows(Scope& s, const Norm& norm, const Plan& plan, const Operands& operands) {
  const int crews = plan.crew.crews();
  begin_kernel(s, ceil_div(plan.rows, crews), plan.crew.threads, plan.crew.cluster);
  const Crew crew{s, plan.crew};
  const RowWork work{norm, plan, operands, crew,
                     cast<i64>(s.cluster_index()) * crews + cast<i64>(crew.index())};
  if (plan.batches == 1) {
    Held held{norm, 0, {work, work.ends()}};
    if (!norm.degrees.empty()) {
      held.agree_on_unit(crew, operands.eps);
    }
    held.finish(crew.reduce(held.summary(), norm.merge));
    return;
  }
  const Held ends{norm, 0, {work.ends()}};
  const UntypedTensor shared = work.stash(s);
  Var<State> own{ends.summary()};
  for (const auto batch : s.range(plan.batches)) {
    const State summary = norm.summarise(work.recall(s, shared, batch));
    own = norm.merge(own.read(), summary);
  }
  const State row = crew.reduce(own.read(), norm.merge);
  for (const auto batch : s.range(plan.batches)) {
    work.finish(cast<i64>(batch), work.recall(s, shared, batch), row);
  }
  ends.finish(row);
}

/// Even blocks sum up a part each. Odd ones finish a part whose row has all been handed out.
void rows_in_parts(Scope& s, const Norm& norm, const Plan& plan, const Operands& operands,
                   bool in_place) {
  const i64 all_parts = plan.rows * plan.parts;
  begin_kernel(s, 2 * (all_parts + plan.lag), plan.crew.threads);
  const Crew crew{s, plan.crew};
  const State nothing = summary_of_nothing(norm);
  const Mailbox summaries{s, all_parts, nothing.size(), in_place};
  const Value<i32> turn = s.block_index() / 2;
  const Value<bool> sums_up = s.block_index() % 2 == 0;

  s.if_(sums_up & (turn < all_parts), [&] {
    const RowWork work{norm, plan, operands, crew, cast<i64>(turn / plan.parts)};
    const Held held{norm, cast<i64>(turn % plan.parts), {work, work.ends()}};
    const State summary = crew.reduce(held.summary(), norm.merge);
    s.if_(crew.member() == 0, [&] { summaries.post(cast<i64>(turn), summary); });
  });
  s.if_((!sums_up) & (turn >= plan.lag), [&] {
    const Value<i32> number = max(turn - plan.lag, 0);
    const Value<i64> row = cast<i64>(number / plan.parts);
    const RowWork work{norm, plan, operands, crew, row};
    const Held held{norm, cast<i64>(number % plan.parts), {work, work.ends()}};
    Var<State> heard{nothing};
    for (const auto other : s.range(crew.member(), plan.parts, plan.crew.size())) {
      const State summary = summaries.wait(row * plan.parts + cast<i64>(other));
      heard = norm.merge(heard.read(), summary);
    }
    held.finish(crew.reduce(heard.read(), norm.merge));
  });
}

void check_common(const Norm& norm, const char* name, const std::optional<TensorView>& common,
                  const TensorView& x) {
  if (!common) {
    return;
  }
  check_float(norm.name, name, *common);
  if (common->extents() != Extents{x.extent(-1)}) {
    reject(norm.name, " needs a ", name, " as long as a row of x, but x is ", x.describe(), " and ",
           name, " is ", common->describe());
  }
}

void check_call(const Norm& norm, const TensorView& x, const TensorView& out,
                const NormOptions& options) {
  check_float(norm.name, "x", x);
  check_float(norm.name, "out", out);
  check_same_extents(norm.name, x, out);
  check_output(out);
  if (x.extent(-1) > max_length) {
    reject(norm.name, " takes rows of up to ", max_length, " elements, but x is ", x.describe());
  }
  check_common(norm, "weight", options.weight, x);
  check_common(norm, "bias", options.bias, x);
  if (!(options.eps >= 0) || std::isinf(options.eps)) {
    reject(norm.name, " needs an eps that is finite and not negative");
  }
}

MemoryJob norm_job(const Norm& norm, const TensorView& x, const TensorView& out,
                   const NormOptions& options) {
  check_call(norm, x, out, options);
  if (x.size() == 0) {
    return {};
  }
  const Views rows = as_rows({x, out}, x.rank() - 1);
  const bool in_place = is_in_place(x, out);
  std::vector<KernelArgument> arguments{rows[0], rows[1], options.eps};
  for (const std::optional<TensorView>& common : {options.weight, options.bias}) {
    if (common) {
      arguments.emplace_back(*common);
    }
  }
  const auto program = [norm, rows, options, in_place](const ExpandOptions& request,
                                                       const MemoryTiling& tiling) {
    const Plan plan = make_plan(request.target, norm, rows[0], rows[1], tiling);
    const bool fits_a_warp = plan.crew.size() <= warp_size && plan.batches * plan.parts == 1;
    const Norm chosen = fits_a_warp ? norm : with_own_units(norm);
    const auto kernel = [&](Scope& s, UntypedIn from, UntypedOut to, Value<f32> eps,
                            std::optional<UntypedIn> weight, std::optional<UntypedIn> bias) {
      const Operands operands{from, weight, bias, to, eps};
      if (plan.parts == 1) {
        whole_rows(s, chosen, plan, operands);
      } else {
        rows_in_parts(s, chosen, plan, operands, in_place);
      }
    };
    const auto optional_spec = [](const std::optional<TensorView>& view, const char* name) {
      return view ? std::optional{spec_of(*view, name)} : std::nullopt;
    };
    return expand(request, kernel, spec_of(rows[0], "x"),
                  spec_of(rows[1], "out", in_place ? "x" : ""), scalar("eps"),
                  optional_spec(options.weight, "weight"), optional_spec(options.bias, "bias"));
  };
  return {norm.name, {in_place, options.weight.has_value()}, arguments, program};
}

}  // namespace
}  // namespace cubist::memory

namespace cubist {

MemoryJob softmax_job(const TensorView& x, const TensorView& out) {
  return memory::norm_job(memory::softmax_norm(), x, out, {});
}

MemoryJob layer_norm_job(const TensorView& x, const TensorView& out, const NormOptions& options) {
  return memory::norm_job(memory::layer_norm(x.dtype()), x, out, options);
}

MemoryJob rms_norm_job(const TensorView& x, const TensorView& out, const NormOptions& options) {
  return memory::norm_job(memory::rms_norm(x.dtype()), x, out, options);
}

}  // namespace cubist
