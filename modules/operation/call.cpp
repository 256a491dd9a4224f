module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.operation.core;

namespace cubist::op {
namespace {

using detail::concat;

/// Null for a tensor, and for a number that is not set.
const KernelArgument* number_in(const detail::Slot& slot) {
  const auto* const number = std::get_if<std::optional<KernelArgument>*>(&slot.member);
  return number != nullptr && **number ? &(*number)->value() : nullptr;
}

Pick pick_of(const detail::Choice& choice, const Target& target) {
  return {.config = choice.config.name,
          .is_tuned = choice.is_tuned,
          .is_exact = choice.problem->is_exact(),
          .expand = [=] { return choice.problem->program(target, choice.config); }};
}

}  // namespace

std::string detail::option_lines(std::span<const FixedOption> options, bool of_program) {
  std::string lines;
  for (const FixedOption& option : options) {
    if (of_program && !option.binds) {
      break;
    }
    lines += concat(option.name, " = ", option.value, "\n");
  }
  return lines;
}

AnyCall::AnyCall(detail::ProblemPointer problem,
                 std::shared_ptr<const detail::AnyInvocation> invocation, detail::Slots given,
                 detail::Slots checked)
    : problem_(std::move(problem)),
      invocation_(std::move(invocation)),
      operands_(detail::operands_in(given)) {
  arguments_.reserve(checked.size());
  for (std::size_t place = 0; const detail::Slot& slot : checked) {
    const KernelArgument* const number = number_in(slot);
    if (const KernelArgument* const own = number_in(given[place++]);
        own != nullptr && (number == nullptr || number->scalar_bits != own->scalar_bits)) {
      throw InputError(
          concat(operation().name, " sets the number '", slot.name,
                 "' itself; leave it out of the operands, and give it in the settings"));
    }
    if (number != nullptr) {
      arguments_.push_back(*number);
      sources_.push_back(-1);
    }
    detail::for_each_view(slot, [&](const TensorView& view, Access /*access*/, int position) {
      const std::string name = position < 0 ? slot.name : concat(slot.name, position);
      auto source = std::ranges::find(operands_, name, &Operand::name);
      // Where the check has dropped a tensor of a list, those after it have moved up.
      for (int later = position + 1;
           position >= 0 && source != operands_.end() && source->view.data() != view.data();
           ++later) {
        source = std::ranges::find(operands_, concat(slot.name, later), &Operand::name);
      }
      if (source == operands_.end() || source->view.data() != view.data()) {
        throw InputError(concat("the check of ", operation().name, " gave '", name,
                                "' another address; it may only reshape a view, or drop it"));
      }
      arguments_.emplace_back(view);
      sources_.push_back(static_cast<int>(source - operands_.begin()));
    });
  }
}

std::vector<KernelArgument> AnyCall::arguments() const {
  std::vector<KernelArgument> all = arguments_;
  if (!all.empty()) {
    all.front().options =
        std::make_shared<const std::string>(detail::option_lines(problem_->options(), false));
  }
  return all;
}

Pick AnyCall::pick(const Device& device, const RunOptions& options) const {
  return pick_of(detail::choose(problem_, device, options), target_of(device, options));
}

Pick AnyCall::pick(const Target& target) const {
  return pick_of(detail::choose(problem_, target), target);
}

AnyCall AnyCall::dynamic(Range range) const {
  if (!problem_->is_exact()) {
    return *this;
  }
  AnyCall call = *this;
  call.problem_ = problem_->is_empty() ? nullptr : problem_->dynamic(range);
  if (call.problem_ == nullptr) {
    throw InputError(concat("this call of ", operation().name, " has no dynamic form, since ",
                            problem_->is_empty() ? "it is empty; give it typical extents"
                                                 : "its description has no dynamic()"));
  }
  if (range == Range::any && call.problem_->is_exact()) {
    throw InputError(concat("no extent of this call of ", operation().name,
                            " can be dynamic; give the one that varies a typical value of at "
                            "least 2, to tell it from an axis that is broadcast"));
  }
  return call;
}

std::vector<Candidate> AnyCall::candidates(const Target& target) const {
  std::vector<Candidate> all;
  if (problem_->is_empty()) {
    return all;
  }
  for (const detail::AnyConfig& config : problem_->candidates(target)) {
    // A name stands for the first config that has it, here as in a pick.
    if (std::ranges::count(all, config.name, &Candidate::name) == 0) {
      all.push_back({config.name, [problem = problem_, target, config] {
                       return problem->program(target, config);
                     }});
    }
  }
  return all;
}

}  // namespace cubist::op
