// The runs of one program. Each seed starts with short axes, which show a missing guard. It then
// lengthens each axis alone, and all together, for as long as a run stays cheap.
module;
#include <algorithm>
#include <bit>
#include <cstddef>
#include <iostream>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

module cubist.checker;

namespace cubist::checker {
namespace {

// An axis grows until a run is this large, or four times as large as the first.
constexpr u64 enough_steps = 20'000;
constexpr i64 enough_bytes = i64{1} << 20;
constexpr i64 enough_length = i64{1} << 16;

constexpr i64 slow_bytes = i64{1} << 26;
constexpr i64 most_bytes = i64{1} << 33;

struct Cost {
  u64 steps = 0;
  i64 bytes = 0;
};

class SeedTrials {
 public:
  SeedTrials(const Program& program, const Uses& uses, const Given& given,
             const SimulatorOptions& options, Result& result, u64& most_steps)
      : program_(program),
        uses_(uses),
        given_(given),
        options_(options),
        result_(result),
        most_steps_(most_steps),
        sizer_(program, uses, given, options),
        tails_(program, uses, given, options, sizer_),
        random_(~options.seed) {}

  void run_all() {
    const std::vector<i64> lengths = short_lengths();
    first_ = run(lengths);
    std::vector<int> all(lengths.size());
    std::iota(all.begin(), all.end(), 0);
    for (const int axis : all) {
      lengthen(lengths, {axis}, 4);
    }
    if (all.size() > 1) {
      lengthen(lengths, all, 2);
    }
  }

 private:
  /// They differ from each other where they can.
  std::vector<i64> short_lengths() {
    constexpr int attempts = 8;
    std::vector<i64> lengths(sizer_.lengths());
    std::vector<i64> choices = lengths.size() < 3 ? std::vector<i64>{3, 5, 6, 7, 9, 10, 11, 13}
                                                  : std::vector<i64>{2, 3, 4, 5};
    std::optional<std::string> refusal;
    for (int attempt = 0; attempt < attempts; ++attempt) {
      std::ranges::shuffle(choices, random_);
      for (std::size_t i = 0; i < lengths.size(); ++i) {
        lengths[i] = choices[i % choices.size()];
      }
      refusal = sizer_.constraints.refusal(sizer_.sizes(lengths));
      if (!refusal) {
        return lengths;
      }
    }
    throw InputError(concat("no arguments were found that it accepts: ", *refusal,
                            ". Give some that it does, with --shape NAME=N,N... for a tensor and ",
                            "--values NAME=N for a scalar; its arguments are ", argument_names()));
  }

  [[nodiscard]] std::string argument_names() const {
    std::vector<std::string> names;
    names.reserve(program_.plan.arguments.size());
    for (const ir::Argument& argument : program_.plan.arguments) {
      names.push_back(argument.name);
    }
    return join(names);
  }

  void lengthen(std::vector<i64> lengths, const std::vector<int>& axes, int factor) {
    Cost cost = first_;
    while (!result_.failure && cost.steps < std::max(enough_steps, 4 * first_.steps) &&
           cost.bytes < std::max(enough_bytes, 4 * first_.bytes) &&
           lengths[axes.front()] < enough_length) {
      for (const int axis : axes) {
        // Most lengths are odd, and those of every fourth seed fill their blocks exactly.
        const auto length = static_cast<u64>(lengths[axis]);
        lengths[axis] = static_cast<i64>(options_.seed % 4 == 3
                                             ? std::bit_floor(factor * length)
                                             : (factor * length + random_() % (length / 2)) | 1);
      }
      const Sizes sizes = sizer_.sizes(lengths);
      if (sizer_.constraints.refusal(sizes) ||
          bytes_of(sizes) > std::max(4 * enough_bytes, 16 * first_.bytes)) {
        return;
      }
      if (!seen_.contains(sizes)) {
        cost = run(lengths);
      }
    }
  }

  [[nodiscard]] i64 bytes_of(const Sizes& sizes) const {
    i64 bytes = 0;
    for (const ir::ArgumentValue& argument : sizer_.constraints.arguments(sizes)) {
      bytes += argument.is_tensor ? std::min(argument.span_bytes(), most_bytes + 1) : 0;
    }
    return bytes;
  }

  [[nodiscard]] Call call_for(const Sizes& sizes, const Given& given) const {
    return make_call(program_, uses_, given, sizes, sizer_.constraints.arguments(sizes),
                     options_.seed);
  }

  Cost run(const std::vector<i64>& lengths) {
    while (true) {
      const Sizes sizes = sizer_.sizes(lengths);
      const i64 bytes = bytes_of(sizes);
      if (bytes > most_bytes) {
        throw InputError("its tensors take over 8 GiB; check it with a smaller shape");
      }
      if (bytes > slow_bytes && result_.runs == 0 && options_.clusters.empty()) {
        std::cerr << program_.name << ": simulating " << (bytes >> 20)
                  << " MiB of tensors is slow; "
                  << "--sync-only --sm-count 132 --clusters 0,1 checks a part\n";
      }
      Call call = call_for(sizes, given_);
      tails_.before_run(call);
      Verdict verdict = simulate(program_, options_, call.arguments);
      if (verdict.report && sizer_.grow_for(*verdict.report)) {
        continue;
      }
      seen_.insert(sizes);
      const u64 steps = verdict.coverage.steps;
      result_.runs += steps > 0 || verdict.outcome != Outcome::clean ? 1 : 0;
      if (steps > most_steps_) {
        most_steps_ = steps;
        result_.largest = call.descriptions;
      }
      if (verdict.outcome != Outcome::clean) {
        std::vector<std::string> hints =
            verdict.report ? hints_for(*verdict.report, lengths) : std::vector<std::string>{};
        result_.failure = {std::move(verdict), options_.seed, call.descriptions, std::move(hints)};
      } else if (const std::optional<Tail> tail = tails_.after_run(call, lengths)) {
        result_.failure = {
            std::move(verdict), options_.seed, call.descriptions, {hint_for(tail->whole)}, tail};
      }
      return {steps, bytes};
    }
  }

  [[nodiscard]] bool is_clean(const Sizes& sizes, const Given& given) const {
    if (sizer_.constraints.refusal(sizes) || bytes_of(sizes) > slow_bytes) {
      return false;
    }
    const Verdict verdict = simulate(program_, options_, call_for(sizes, given).arguments);
    return verdict.outcome == Outcome::clean && verdict.coverage.steps > 0;
  }

  /// A hazard may come of a wrong guess. Each hint names options with which this run was clean.
  [[nodiscard]] std::vector<std::string> hints_for(const Report& report,
                                                   const std::vector<i64>& lengths) const {
    const Sizes sizes = sizer_.sizes(lengths);
    std::vector<std::string> hints;
    for (int number = 0; number < std::ssize(program_.plan.arguments); ++number) {
      const std::string& name = program_.plan.arguments[number].name;
      if (const std::optional<std::string> values = curing_values(number, report, sizes)) {
        // A range of indices suits only these extents.
        const bool needs_sizes = uses_.arguments[number].limits.any() && values->starts_with("0:");
        hints.push_back(concat("it is clean with --values ", name, '=', *values,
                               needs_sizes ? options_for(sizes) : "",
                               "; if callers promise that, add it to the command"));
      }
    }
    if (!hints.empty() ||
        (report.hazard != Hazard::out_of_bounds && report.hazard != Hazard::misaligned &&
         report.hazard != Hazard::failed_assertion)) {
      return hints;
    }
    std::optional<Sizes> cured = with_longer_extent(report, sizes);
    cured = cured ? cured : with_round_extents(lengths);
    if (cured) {
      return {hint_for(*cured)};
    }
    if (!sizer_.open_groups().empty()) {
      return {
          "if callers never pass such arguments, give others with --shape NAME=N,N..., "
          "--values NAME=LOWEST:HIGHEST or --inputs FILE"};
    }
    return {};
  }

  [[nodiscard]] std::optional<std::string> curing_values(int number, const Report& report,
                                                         const Sizes& sizes) const {
    const ir::Argument& argument = program_.plan.arguments[number];
    const ElementUse& use = uses_.arguments[number];
    if (given_.tensors.contains(argument.name) || given_.values.contains(argument.name)) {
      return std::nullopt;
    }
    if (!argument.is_tensor) {
      return report.hazard == Hazard::out_of_bounds ? curing_scalar(number, sizes) : std::nullopt;
    }
    const auto cures = [&](const Values& values) {
      Given given = given_;
      given.values[argument.name] = values;
      return is_clean(sizes, given);
    };
    if (use.steers && is_integer(argument.type)) {
      if (cures({.order = Values::Order::distinct})) {
        return "distinct";
      }
      if (cures({.order = Values::Order::sorted})) {
        return "sorted";
      }
    }
    if (report.hazard != Hazard::out_of_bounds && report.hazard != Hazard::failed_assertion &&
        report.hazard != Hazard::step_limit) {
      return std::nullopt;
    }
    std::vector<std::pair<std::string, std::string>> ranges;
    if (is_integer(argument.type) && argument.access != Access::out) {
      const i64 highest = guess_range(argument, use, sizes).second;
      ranges.emplace_back("1", concat(std::max<i64>(highest, 1)));
      for (i64 half = highest / 2; half > 0 && report.hazard != Hazard::step_limit; half /= 2) {
        ranges.emplace_back("0", concat(half));
      }
    } else if (is_float(argument.type) && argument.access != Access::out) {
      ranges.emplace_back("0.01", "0.99");
    }
    const auto found =
        std::ranges::find_if(ranges, [&](const auto& range) { return cures({.range = range}); });
    return found != ranges.end() ? std::optional{concat(found->first, ':', found->second)}
                                 : std::nullopt;
  }

  /// For an offset or a step. A smaller count would cure anything, and say nothing.
  [[nodiscard]] std::optional<std::string> curing_scalar(int number, Sizes sizes) const {
    const int unknown = uses_.first_unknown[number];
    const Unknown& use = uses_.unknowns[unknown];
    if (!is_integer(program_.plan.arguments[number].type) || use.sizes_work || use.is_compared) {
      return std::nullopt;
    }
    for (const i64 value : {1, 0}) {
      sizes[unknown] = value;
      if (is_clean(sizes, given_)) {
        return concat(value);
      }
    }
    return std::nullopt;
  }

  /// With the least extent that makes the run clean.
  [[nodiscard]] std::optional<Sizes> with_longer_extent(const Report& report, Sizes sizes) const {
    const std::optional<int> unknown = sizer_.guess_behind(report);
    if (!unknown || report.element.front() > slow_bytes) {
      return std::nullopt;
    }
    const auto cures = [&](i64 extent) {
      sizes[*unknown] = extent;
      return is_clean(sizes, given_);
    };
    i64 too_short = sizes[*unknown];
    i64 enough = 32 * std::max(too_short, report.element.front());
    if (!cures(enough)) {
      return std::nullopt;
    }
    while (too_short + 1 < enough) {
      const i64 middle = std::midpoint(too_short, enough);
      (cures(middle) ? enough : too_short) = middle;
    }
    sizes[*unknown] = enough;
    return sizes;
  }

  /// With a power of two for one group of extents, or for all of them.
  [[nodiscard]] std::optional<Sizes> with_round_extents(const std::vector<i64>& lengths) const {
    const std::vector<int> groups = sizer_.open_groups();
    std::vector<std::vector<int>> choices;
    choices.reserve(groups.size() + 1);
    for (const int group : groups) {
      choices.push_back({group});
    }
    choices.push_back(groups);
    for (const std::vector<int>& choice : choices) {
      for (i64 size = 16; size <= 4096; size *= 2) {
        std::map<int, i64> chosen;
        for (const int group : choice) {
          chosen[group] = size;
        }
        Sizes sizes = sizer_.sizes(lengths, chosen);
        if (!sizer_.constraints.refusal(sizes) && bytes_of(sizes) <= enough_bytes &&
            is_clean(sizes, given_)) {
          return sizes;
        }
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] std::string hint_for(const Sizes& clean) const {
    return concat("it is clean with", options_for(clean), "; if callers promise such sizes, say ",
                  "so with s.require or in the specs, or add the options");
  }

  [[nodiscard]] std::string options_for(const Sizes& sizes) const {
    std::string text;
    for (int number = 0; number < std::ssize(program_.plan.arguments); ++number) {
      const ir::Argument& argument = program_.plan.arguments[number];
      const auto first = sizes.begin() + uses_.first_unknown[number];
      if (argument.rank > 0) {
        text += concat(" --shape ", argument.name, '=',
                       join(std::vector(first, first + argument.rank), ","));
      } else if (!argument.is_tensor && is_integer(argument.type)) {
        text += concat(" --values ", argument.name, '=', *first);
      }
    }
    return text;
  }

  const Program& program_;
  const Uses& uses_;
  const Given& given_;
  const SimulatorOptions& options_;
  Result& result_;
  u64& most_steps_;
  Sizer sizer_;
  TailFinder tails_;
  Random random_;
  Cost first_;
  std::set<Sizes> seen_;
};

}  // namespace

Result check(const Subject& subject, const Options& options) {
  const Program& program = subject.program;
  Result result{.name = subject.name,
                .shape = subject.shape,
                .target = subject.target,
                .error = subject.error};
  if (result.error) {
    return result;
  }
  try {
    const Uses uses = find_uses(program);
    SimulatorOptions simulator = options.simulator;
    u64 most_steps = 0;
    for (int i = 0; i < options.seeds && !result.failure; ++i, ++simulator.seed) {
      SeedTrials(program, uses, options.given, simulator, result, most_steps).run_all();
    }
    if (result.runs == 0) {
      throw InputError(
          "no block ran. Give arguments for which its grid is not empty, with --shape NAME=N,N... "
          "or --values NAME=N");
    }
    if (options.inspects && !result.failure) {
      result.inspection = inspect(program);
    }
  } catch (const CompileError& error) {
    result.error =
        concat(error.what(), "\nThe simulation was clean. --no-resources leaves out this compile");
  } catch (const Error& error) {
    result.error = error.what();
  }
  return result;
}

}  // namespace cubist::checker
