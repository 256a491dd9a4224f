// A crew reduces a strip. Where strips are too few to fill the device, each is cut into parts, and
// a second kernel combines those.
module;
#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.memory;

import :crew;
import :fold;
import :strip;
import :views;

namespace cubist::memory {
namespace {

struct Plan {
  Vectors vectors;
  CrewShape crew;
  int depth = 1;  ///< the vectors that a thread loads in one trip
  i64 strips = 0;
  i64 parts = 1;  ///< of a strip
  i64 trips = 0;  ///< over a part

  [[nodiscard]] i64 blocks() const { return ceil_div(strips, crew.crews()); }
};

Plan make_plan(const Target& target, const TensorView& x, const MemoryTiling& tiling) {
  Plan plan{.vectors = Vectors::along_or_across({x}, Vectors::Lie::trimmed)};
  const int most_depth = given_or(tiling.vectors, 8);
  const i64 count = std::max<i64>(plan.vectors.per_strip(x.extent(-1)), 1);
  plan.crew = plan.vectors.crews(x, tiling, most_depth, 256);
  plan.strips = plan.vectors.strips(x);
  const i64 steps = ceil_div(count, plan.crew.members);
  const i64 trips = ceil_div(steps, most_depth);
  plan.depth = static_cast<int>(ceil_div(steps, trips));
  if (plan.blocks() <= target.sm_count && trips >= 8) {
    plan.parts = std::min(trips / 2, 2 * target.sm_count / plan.blocks());
  }
  plan.trips = ceil_div(trips, plan.parts);
  plan.parts = ceil_div(trips, plan.trips);
  return plan;
}

class Reducer {
 public:
  Reducer(const Fold& fold, const Plan& plan, const UntypedTensor& x, const UntypedTensor& out)
      : fold_(fold), plan_(plan), x_(x), out_(out) {}

  void expand(Scope& s) const {
    if (plan_.parts == 1) {
      reduce_parts(s, [&](const auto& strip, const auto& /*part*/, const State& total) {
        store(strip, total);
      });
      return;
    }
    const int words = fold_.identities(rows()).size();
    const auto partials = s.workspace<u32>("partials", plan_.strips, plan_.parts, words);
    s.kernel("reduce_parts", [&] {
      reduce_parts(s, [&](const auto& strip, const auto& part, const State& total) {
        for (int word = 0; word < words; ++word) {
          partials.store_if({strip, part, word}, total.words[word]);
        }
      });
    });
    s.kernel("combine_parts", [&] { combine_parts(s, partials); });
  }

 private:
  using Deliver = FunctionRef<void(const Value<i64>&, const Value<i64>&, const State&)>;

  [[nodiscard]] int rows() const { return plan_.vectors.rows(); }
  [[nodiscard]] Combine combine() const { return side_by_side(fold_.combine, rows()); }

  /// Vectors that a thread has asked for.
  struct Trip {
    Strip strip;
    Value<i64> first;
    std::vector<UntypedLine> lines;
  };

  /// The crew's trips over a strip take `depth` vectors for each member.
  [[nodiscard]] Trip load(const Strip& strip, const Crew& crew, const Value<i64>& number,
                          i64 depth) const {
    Trip trip{strip, number * (depth * plan_.crew.members) + cast<i64>(crew.member()), {}};
    for (int step = 0; step < depth; ++step) {
      trip.lines.push_back(strip.load(x_, trip.first + step * plan_.crew.members, 0));
    }
    return trip;
  }

  [[nodiscard]] State total_of(const Trip& trip) const {
    std::vector<State> states;
    for (int step = 0; step < std::ssize(trip.lines); ++step) {
      const Value<i64> vector = trip.first + step * plan_.crew.members;
      states.push_back(rows() > 1 ? State::joined(fold_.lift(trip.strip, vector, trip.lines[step]))
                                  : fold_.total(trip.strip, vector, trip.lines[step]));
    }
    return combine_all(states, combine());
  }

  void reduce_parts(Scope& s, Deliver deliver) const {
    begin_kernel(s, plan_.blocks() * plan_.parts, plan_.crew.threads);
    const Crew crew{s, plan_.crew};
    const Value<i64> part = cast<i64>(s.block_index() / plan_.blocks());
    const Value<i64> number =
        cast<i64>(s.block_index() % plan_.blocks()) * plan_.crew.crews() + cast<i64>(crew.index());
    const Strip strip{x_, plan_.vectors, number};
    std::optional<Trip> of_ends;  // used last, so that nothing waits for it alone
    if (const std::optional<Strip> ends = strip.ends()) {
      of_ends.emplace(load(*ends, crew, part, ceil_div(ends->count(), plan_.crew.members)));
    }
    Var<State> own{fold_.identities(rows())};
    for (const auto trip : s.range(plan_.trips).unrolled(plan_.trips == 1)) {
      const State more =
          total_of(load(strip, crew, part * plan_.trips + cast<i64>(trip), plan_.depth));
      own = combine()(own.read(), more);
    }
    if (of_ends) {
      own = combine()(own.read(), total_of(*of_ends));
    }
    const State total = crew.reduce(own.read(), combine());
    s.if_(crew.member() == 0, [&] { deliver(number, part, total); });
  }

  void combine_parts(Scope& s, const In<u32, 3>& partials) const {
    const CrewShape shape{.members = power_of_two(plan_.parts, 1, 256)};
    begin_kernel(s, ceil_div(plan_.strips, shape.crews()), shape.threads);
    const Crew crew{s, shape};
    const Value<i32> number = s.block_index() * shape.crews() + crew.index();
    Var<State> own{fold_.identities(rows())};
    for (const auto part : s.range(crew.member(), plan_.parts, shape.members)) {
      State more;
      for (int word = 0; word < *partials.extent(2).known(); ++word) {
        more.words.push_back(partials.load_or({number, part, word}, 0));
      }
      own = combine()(own.read(), more);
    }
    const State total = crew.reduce(own.read(), combine());
    s.if_(crew.member() == 0, [&] { store(cast<i64>(number), total); });
  }

  void store(const Value<i64>& strip, const State& total) const {
    const Indices at = unravel(strip, extents_of(out_), {rows()});
    out_.store_if(at, fold_.results(total.split(rows()), [&](int) { return out_.contains(at); }));
  }

  const Fold& fold_;
  const Plan& plan_;
  UntypedTensor x_;
  UntypedTensor out_;
};

/// `out` without the reduced axis.
TensorView results_of(const TensorView& x, const TensorView& out, int axis) {
  const bool keeps_axis = out.rank() == x.rank() && out.extent(axis) == 1;
  const TensorView results = keeps_axis ? without_axis(out, axis) : out;
  if (results.extents() != without_axis(x, axis).extents()) {
    reject("reducing axis ", axis, " of ", x.describe(), " gives [",
           detail::join(without_axis(x, axis).extents()), "], but out is ", out.describe());
  }
  return results;
}

}  // namespace
}  // namespace cubist::memory

namespace cubist {

MemoryJob reduce_job(const AnyOperator& op, const TensorView& x, const TensorView& out, int axis) {
  using namespace memory;
  axis = axis_of(x, axis);
  const TensorView results = results_of(x, out, axis);
  const Fold fold = Fold::of("reduce", op, x, out, x.extent(axis));
  const auto* reduction = std::get_if<Reduction>(&op);
  if (x.extent(axis) == 0 && reduction != nullptr && *reduction != Reduction::sum &&
      *reduction != Reduction::mean) {
    reject("axis ", axis, " of ", x.describe(),
           " is empty, so it has no least or greatest element");
  }
  if (out.size() == 0) {
    return {};
  }
  const Views outer = sorted_and_merged({without_axis(x, axis), results});
  const TensorView from = with_axis_of(outer[0], x, axis);
  const TensorView& to = outer[1];
  const auto program = [fold, from, to](const ExpandOptions& request, const MemoryTiling& tiling) {
    const Plan plan = make_plan(request.target, from, tiling);
    const auto kernel = [&](Scope& s, UntypedIn source, UntypedOut target) {
      Reducer{fold, plan, source, target}.expand(s);
    };
    return expand(request, kernel, spec_of(from, "x"), spec_of(to, "out"));
  };
  return MemoryJob{"reduce", fold.settings, {from, to}, program}.following(fold.sample);
}

}  // namespace cubist
