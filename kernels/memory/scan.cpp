// One pass. A crew holds a part of a strip in registers, and hears the totals of the parts before
// it. Which totals those are never depends on timing, so neither does the rounding.
module;
#include <algorithm>
#include <functional>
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
  int depth = 1;   ///< the vectors that a thread holds
  i64 blocks = 0;  ///< that it takes to hold one part of every strip
  i64 parts = 1;   ///< of a strip
  bool exclusive = false;

  [[nodiscard]] bool across() const { return vectors.lie == Vectors::Lie::across; }
};

Plan make_plan(const Views& views, bool exclusive, const MemoryTiling& tiling) {
  Plan plan{.vectors = Vectors::along_or_across(views, Vectors::Lie::shifted),
            .exclusive = exclusive};
  const TensorView& x = views.front();
  const int most_depth =
      given_or(tiling.vectors, plan.across() ? 8 : std::min(64 / plan.vectors.width, 8));
  // Blocks that look back spend time waiting, so they are small enough for several to share an SM.
  const int threads = plan.vectors.per_strip(x.extent(-1)) * plan.vectors.width > 8192 ? 128 : 256;
  plan.crew = plan.vectors.crews(x, tiling, given_or(tiling.vectors, 4), threads);
  plan.blocks = ceil_div(plan.vectors.strips(x), plan.crew.crews());
  const i64 steps = ceil_div(plan.vectors.per_strip(x.extent(-1)), plan.crew.members);
  plan.parts = ceil_div(steps, most_depth);
  plan.depth = static_cast<int>(ceil_div(steps, plan.parts));
  return plan;
}

/// The total of all parts before this one. Parts form groups as large as a crew. The last of a
/// group posts the total from the strip's start, and the others only their own.
State look_back(Scope& s, const Plan& plan, const Crew& crew, const Value<i64>& strip,
                const Value<i64>& part, const State& own, const State& identity,
                const Combine& combine) {
  const Mailbox totals{s, plan.blocks * plan.crew.crews() * plan.parts, own.size()};
  const auto slot = [&](const Value<i64>& of) {
    return of * (plan.blocks * plan.crew.crews()) + strip;
  };
  const Value<i64> place = part % plan.crew.members;
  const Value<bool> ends_group = place == plan.crew.members - 1;
  const Value<bool> speaks = crew.member() == 0;
  s.if_(speaks & (!ends_group), [&] { totals.post(slot(part), own); });

  const Value<i64> source = part - place - 1 + cast<i64>(crew.member());
  const State heard = s.if_((source >= 0) & (source < part),
                            [&] { return totals.wait(slot(source)); }, [&] { return identity; });
  State before = crew.scan(heard, identity, combine).total;
  s.if_(speaks & ends_group, [&] { totals.post(slot(part), combine(before, own)); });
  return before;
}

/// Elements that follow each other in one thread, each combined with those before it.
using Run = std::vector<State>;

void extend(Run& run, const State& element, const Combine& combine) {
  run.push_back(run.empty() ? element : combine(run.back(), element));
}

void scan_strips(Scope& s, const Fold& fold, const Plan& plan, const UntypedTensor& x,
                 const UntypedTensor& out) {
  begin_kernel(s, plan.blocks * plan.parts, plan.crew.threads);
  const Crew crew{s, plan.crew};
  const Value<i64> part = cast<i64>(s.block_index() / plan.blocks);
  const Value<i64> number =
      cast<i64>(s.block_index() % plan.blocks) * plan.crew.crews() + cast<i64>(crew.index());
  const Strip strip{x, plan.vectors, number};
  const int rows = plan.vectors.rows();
  const Combine combine = side_by_side(fold.combine, rows);
  const State identity = fold.identities(rows);

  // Along a row, members take vectors in turn, and each is a run. Across, a thread's are one run.
  const auto vector = [&](int step) {
    const Value<i32> within = plan.across() ? crew.member() * plan.depth + step
                                            : crew.member() + step * plan.crew.members;
    return part * (plan.depth * plan.crew.members) + cast<i64>(within);
  };
  std::vector<UntypedLine> lines;
  lines.reserve(plan.depth);
  for (int step = 0; step < plan.depth; ++step) {
    lines.push_back(strip.load(x, vector(step), 0));
  }
  const int run_count = plan.across() ? 1 : plan.depth;
  std::vector<Run> runs(run_count);
  for (int step = 0; step < plan.depth; ++step) {
    const State elements = State::joined(fold.lift(strip, vector(step), lines[step]));
    for (const State& element : elements.split(plan.vectors.positions())) {
      extend(runs[step % run_count], element, combine);
    }
  }

  std::vector<State> ends(run_count);
  std::ranges::transform(runs, ends.begin(), [](const Run& run) { return run.back(); });
  const Crew::Scanned scanned = crew.scan(State::joined(ends), fold.identities(rows * run_count),
                                          side_by_side(combine, run_count));
  const std::vector<State> before = scanned.before.split(run_count);
  const std::vector<State> totals = scanned.total.split(run_count);
  State carry = plan.parts == 1 ? identity
                                : look_back(s, plan, crew, number, part,
                                            combine_all(totals, combine), identity, combine);

  std::vector<State> results;
  for (int i = 0; i < run_count; ++i) {
    const State start = combine(carry, before[i]);
    if (plan.exclusive) {
      results.push_back(start);
      runs[i].pop_back();
    }
    for (const State& through : runs[i]) {
      results.push_back(combine(start, through));
    }
    carry = combine(carry, totals[i]);
  }
  const std::vector<State> vectors = State::joined(results).split(plan.depth);
  for (int step = 0; step < plan.depth; ++step) {
    const auto stored = [&](int element) { return strip.holds(vector(step), element); };
    strip.store(out, vector(step), fold.results(vectors[step].split(plan.vectors.width), stored));
  }
}

}  // namespace
}  // namespace cubist::memory

namespace cubist {

MemoryJob scan_job(const AnyOperator& op, const TensorView& x, const TensorView& out,
                   const ScanOptions& options) {
  using namespace memory;
  const int axis = axis_of(x, options.axis);
  check_same_extents("scan", x, out);
  const Fold fold = Fold::of("scan", op, x, out, x.extent(axis));
  if (const auto* reduction = std::get_if<Reduction>(&op);
      reduction && *reduction == Reduction::mean) {
    reject("scan takes no mean; scan the sum, and divide");
  }
  if (fold.position_type && options.exclusive) {
    reject("an exclusive scan has no position to give its first element; make it inclusive");
  }
  if (x.size() == 0) {
    return {};
  }
  const Views rows = as_rows({x, out}, axis);
  const bool in_place = is_in_place(x, out);
  const auto program = [=](const ExpandOptions& request, const MemoryTiling& tiling) {
    const Plan plan = make_plan(rows, options.exclusive, tiling);
    const auto kernel = [&](Scope& s, UntypedIn from, UntypedOut to) {
      scan_strips(s, fold, plan, from, to);
    };
    return expand(request, kernel, spec_of(rows[0], "x"),
                  spec_of(rows[1], "out", in_place ? "x" : ""));
  };
  std::vector<i64> settings = fold.settings;
  settings.insert(settings.end(), {options.exclusive, in_place});
  return MemoryJob{"scan", settings, {rows[0], rows[1]}, program}.following(fold.sample);
}

}  // namespace cubist
