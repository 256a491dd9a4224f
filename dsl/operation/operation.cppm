// Operations: one description gives the call, its cache and size classes, tuning, the command, the
// graph node and the C export. See docs/how-to/operations.md.
module;
#include <any>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

export module cubist.operation;

export import cubist;
export import cubist.operation.core;
export import cubist.untyped;
export import :description;
export import :forms;
export import :operands;
export import :settings;
import cubist.dispatch;
import cubist.dispatch.calls;

export namespace cubist::op {

/// An `AnyCall` that also takes configs of its operation.
template <class Config>
class Call : public AnyCall {
 public:
  explicit Call(AnyCall call) : AnyCall(std::move(call)) {}

  using AnyCall::program;

  [[nodiscard]] Program program(const Target& target, const Config& config) const {
    return problem()->program(target, {.value = config});
  }

  [[nodiscard]] Call dynamic(Range range = Range::any) const {
    return Call{AnyCall::dynamic(range)};
  }
};

/// Checks a call, to run, tune, inspect or ship it.
template <Description Op>
Call<typename Op::Config> call(ViewsOf<Op> operands, const typename Op::Settings& settings = {}) {
  return Call<typename Op::Config>{detail::checked_call<Op>(std::move(operands), settings)};
}

namespace detail {

template <class Op, class Result>
Result invoke(Result (*action)(const Invoked&), const Device& device, ViewsOf<Op>& operands,
              const typename Op::Settings& settings, const RunOptions& options) {
  CallForm form = begin_form(operation<Op>(), device);
  note_settings(form, settings);
  const auto check = [&] { return checked_call<Op>(operands, settings); };
  return action({device, options, members_of<Slot>(operands), form, has_opaque(settings), check});
}

template <class Op>
ProblemPointer erased_problem(const typename Op::Problem& problem) {
  return std::make_shared<const ProblemOf<Op>>(problem);
}

}  // namespace detail

/// Queues the work. A call like one that this thread has made before skips the check.
template <Description Op>
void run(const Device& device, ViewsOf<Op> operands, const typename Op::Settings& settings = {},
         const RunOptions& options = {}) {
  detail::invoke<Op>(detail::run, device, operands, settings, options);
}

/// What that call needs as a workspace; often 0.
template <Description Op>
i64 workspace_bytes(const Device& device, ViewsOf<Op> operands,
                    const typename Op::Settings& settings = {}, const RunOptions& options = {}) {
  return detail::invoke<Op>(detail::workspace_bytes, device, operands, settings, options);
}

/// The problem that the check makes of a call.
template <Description Op>
Op::Problem problem(ViewsOf<Op> operands, const typename Op::Settings& settings = {}) {
  const AnyCall checked = detail::checked_call<Op>(std::move(operands), settings);
  return static_cast<const detail::ProblemOf<Op>&>(*checked.problem()).get();
}

/// The config that `run` takes for a problem. It compiles and times nothing.
template <Description Op>
Op::Config pick(const Device& device, const typename Op::Problem& problem,
                const RunOptions& options = {}) {
  const detail::Choice choice =
      detail::choose(detail::erased_problem<Op>(problem), device, options);
  return choice.config.value.has_value() ? detail::config_in<typename Op::Config>(choice.config)
                                         : typename Op::Config{};
}

/// The kernels for exactly this problem: in a config of your own, else in its winner on any card of
/// that architecture, else in its first candidate.
template <Description Op>
Program program(const Target& target, const typename Op::Problem& problem,
                const std::optional<typename Op::Config>& config = {}) {
  const detail::ProblemPointer erased = detail::erased_problem<Op>(problem);
  return erased->program(
      target, config ? detail::AnyConfig{.value = *config} : detail::choose(erased, target).config);
}

}  // namespace cubist::op
