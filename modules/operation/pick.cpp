// Which problem a call compiles, and in which config: a table's winner, else the first candidate.
module;
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.operation.core;

namespace cubist::op {
namespace {

using cubist::detail::operation_table;
using detail::AnyConfig;
using detail::AnyProblem;
using detail::concat;

std::atomic<bool> uses_tuned_shapes = true;
std::atomic<u64> switches = 0;

std::function<void(const detail::Choice&)>& observer() {
  static std::function<void(const detail::Choice&)> hear;
  return hear;
}

TableKey key_of(const AnyProblem& problem, const Target& target, std::string card) {
  TableKey key = problem.key(target);
  key.card = std::move(card);
  key.kernel = problem.operation().name;
  key.candidate_set = cubist::detail::any_candidates;
  return key;
}

/// One problem's candidates, and which of a table's winners it may take.
class Picker {
 public:
  Picker(detail::ProblemPointer problem, const Target& target)
      : problem_(std::move(problem)), target_(target), candidates_(problem_->candidates(target)) {
    if (candidates_.empty()) {
      throw InputError(concat(problem_->operation().name,
                              " has no candidate for these operands on ", name_of(target)));
    }
  }

  /// Without a card, only the problem's own entry counts.
  [[nodiscard]] detail::Choice choose(const DispatchTable& table, const std::string& card) const {
    if (table.entries().empty()) {
      return {problem_, candidates_.front()};
    }
    const TableKey key = key_of(*problem_, target_, card);
    std::optional<AnyConfig> winner;
    const auto applies = [&](const TablePick& pick) {
      if (pick.match == TableMatch::exact) {
        winner = uses_tuned_shapes ? valid_config(pick.candidate) : std::nullopt;
      } else if (!card.empty()) {
        winner = carried_over(pick);
      }
      return winner.has_value();
    };
    if (const auto pick = table.pick_nearest(key, {.applies = applies}); pick && winner) {
      return {problem_, *winner, pick->match == TableMatch::exact};
    }
    for (const AnyConfig& candidate : candidates_) {
      if (!table.has_failed(key, candidate.name)) {
        return {problem_, candidate};
      }
    }
    cubist::detail::warn_once(concat("every candidate of ", key.kernel, " (", key.variant,
                                     ") failed when it was tuned; running '",
                                     candidates_.front().name, "' all the same"));
    return {problem_, candidates_.front()};
  }

 private:
  [[nodiscard]] auto find(const std::string& name) const {
    return std::ranges::find(candidates_, name, &AnyConfig::name);
  }

  /// A winner need not be a candidate any more, if the problem is the one that it was timed on.
  [[nodiscard]] std::optional<AnyConfig> valid_config(const std::string& name) const {
    if (const auto listed = find(name); listed != candidates_.end()) {
      return *listed;
    }
    try {
      std::optional<AnyConfig> config =
          problem_->is_exact() ? problem_->parse(target_, name) : std::nullopt;
      if (config) {
        static_cast<void>(problem_->program(target_, *config));
      }
      return config;
    } catch (const InputError&) {
      return std::nullopt;
    } catch (const ExpansionError&) {
      return std::nullopt;
    }
  }

  /// Another shape's winner may fill this one's last wave badly, which a cost model sees. So it
  /// only breaks the model's near ties; or, with no model, reorders the first few within a size
  /// class.
  [[nodiscard]] std::optional<AnyConfig> carried_over(const TablePick& pick) const {
    constexpr f64 most_slowdown = 1.02;
    constexpr int farthest_class = 2;
    constexpr int promising = 4;
    const auto listed = pick.distance <= farthest_class ? find(pick.candidate) : candidates_.end();
    if (listed == candidates_.end()) {
      return std::nullopt;
    }
    const std::optional<f64> cost = problem_->cost(target_, *listed);
    const bool carries =
        cost ? cost <= most_slowdown * problem_->cost(target_, candidates_.front()).value_or(0)
             : pick.distance == 0 && listed - candidates_.begin() < promising;
    return carries ? std::optional{*listed} : std::nullopt;
  }

  detail::ProblemPointer problem_;
  Target target_;
  std::vector<AnyConfig> candidates_;
};

bool is_tuned(const AnyProblem& problem, const Device& device, const Target& target) {
  const auto table = operation_table(problem.operation().name, device);
  if (!uses_tuned_shapes || table->entries().empty()) {
    return false;
  }
  const TableEntry* const entry = table->find(key_of(problem, target, card_of(device)));
  return entry != nullptr && entry->winner() != nullptr;
}

}  // namespace

void use_tuned_shapes(bool enabled) {
  uses_tuned_shapes = enabled;
  ++switches;
}

u64 pick_generation() {
  return cubist::detail::table_generation() + switches;
}

Target target_of(const Device& device, const RunOptions& options) {
  Target target = options.features.value_or(device.target());
  target.sm_count = device.target().sm_count;
  target.memory_bandwidth = device.target().memory_bandwidth;
  return target;
}

detail::ProblemPointer problem_to_run(const detail::ProblemPointer& problem, const Device& device,
                                      const RunOptions& options) {
  if (options.exact || problem->is_empty() || !problem->is_exact() ||
      is_tuned(*problem, device, target_of(device, options))) {
    return problem;
  }
  const detail::ProblemPointer size_class = problem->dynamic(Range::size_class);
  return size_class != nullptr ? size_class : problem;
}

detail::Choice choose_config(const detail::ProblemPointer& problem, const Device& device,
                             const Target& target) {
  if (problem->is_empty()) {
    return {problem};
  }
  return Picker{problem, target}.choose(*operation_table(problem->operation().name, device),
                                        card_of(device));
}

detail::Choice detail::choose(const ProblemPointer& problem, const Device& device,
                              const RunOptions& options) {
  return choose_config(problem_to_run(problem, device, options), device,
                       target_of(device, options));
}

detail::Choice detail::choose(const ProblemPointer& problem, const Target& target) {
  if (problem->is_empty()) {
    return {problem};
  }
  const Choice choice =
      Picker{problem, target}.choose(*operation_table(problem->operation().name, target), "");
  if (observer()) {
    observer()(choice);
  }
  return choice;
}

void detail::observe_choices(std::function<void(const Choice&)> hear) {
  observer() = std::move(hear);
}

TableKey AnyCall::key(const Device& device, const RunOptions& options) const {
  return key_of(*problem_, target_of(device, options), card_of(device));
}

}  // namespace cubist::op
