// What a description says, and the thin typed layer that hands it to the erased core.
module;
#include <any>
#include <compare>
#include <concepts>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

export module cubist.operation:description;

import cubist.dispatch;
import cubist.operation.core;
import cubist.untyped;
import :forms;
import :operands;
import :settings;

export namespace cubist::op {

template <class Op>
using ViewsOf = Op::template Operands<Views>;
template <class Op>
using FormsOf = Op::template Operands<Forms>;
template <class Op>
using StagedOf = Op::template Operands<Staged>;

/// An operation, said once. docs/how-to/operations.md has the optional members too.
///
/// `check` refuses what the kernel cannot do, infers the outputs, and sets the numbers. It may drop
/// an optional operand or reshape a view, but keeps each view's address. Its `Problem` is the forms
/// of the operands as it leaves them, with whatever else the kernel's code depends on.
template <class Op>
concept Description =
    std::derived_from<typename Op::Problem, FormsOf<Op>> &&
    std::three_way_comparable<typename Op::Problem> &&
    requires(ViewsOf<Op>& views, const Op::Settings& settings, const Op::Problem& problem,
             const Op::Config& config, const Target& target, Scope& s, const StagedOf<Op>& staged) {
      { Op::name } -> std::convertible_to<std::string>;
      { Op::summary } -> std::convertible_to<std::string>;
      { Op::check(views, settings) } -> std::convertible_to<typename Op::Problem>;
      { Op::candidates(target, problem) } -> std::same_as<std::vector<typename Op::Config>>;
      Op::kernel(s, problem, config, staged);
      { Op::reference(std::as_const(views), settings) } -> std::same_as<Reference>;
    };

/// The types that `example` makes its inputs for.
struct ExampleTypes {
  DType input = DType::bf16;
  std::optional<DType> out;
};

template <Description Op>
const Operation& operation();

namespace detail {

template <class Op>
AnyCall checked_call(ViewsOf<Op> given, const typename Op::Settings& settings);

/// GCC 15 can use the `any_cast` that takes a reference only in a file that includes <any>.
template <class Config>
const Config& config_in(const AnyConfig& config) {
  const auto* value = std::any_cast<Config>(&config.value);
  if (value == nullptr) {
    throw std::bad_any_cast();
  }
  return *value;
}

template <class Op>
class ProblemOf final : public AnyProblem {
 public:
  using Problem = Op::Problem;
  using Config = Op::Config;

  explicit ProblemOf(Problem problem) : problem_(std::move(problem)) {}

  [[nodiscard]] const Problem& get() const { return problem_; }
  [[nodiscard]] const Operation& operation() const override { return op::operation<Op>(); }

  [[nodiscard]] bool precedes(const AnyProblem& other) const override {
    return problem_ < static_cast<const ProblemOf&>(other).problem_;
  }

  [[nodiscard]] bool is_empty() const override { return forms().is_empty(); }
  [[nodiscard]] bool is_exact() const override { return forms().is_exact(); }

  [[nodiscard]] ProblemPointer dynamic(Range range) const override {
    if constexpr (requires { Op::dynamic; }) {
      return std::make_shared<const ProblemOf>(Op::dynamic(problem_, range));
    } else {
      return nullptr;
    }
  }

  static AnyConfig erased(const Config& config) {
    if constexpr (requires { Op::describe(config); }) {
      return {Op::describe(config), config};
    } else {
      return {config_name(config_infos(), detail::values_of(config)), config};
    }
  }

  [[nodiscard]] std::vector<AnyConfig> candidates(const Target& target) const override {
    std::vector<AnyConfig> all;
    for (const Config& config : Op::candidates(target, problem_)) {
      all.push_back(erased(config));
    }
    return all;
  }

  [[nodiscard]] std::optional<AnyConfig> parse(const Target& target,
                                               const std::string& name) const override {
    std::optional<Config> config;
    if constexpr (requires { Op::parse; }) {
      config = Op::parse(target, problem_, name);
    } else if constexpr (!requires { Op::describe; }) {
      if (const std::optional<ListedValues> values = parse_config(config_infos(), name)) {
        config = made_from<Config>(*values);
      }
    }
    return config ? std::optional{AnyConfig{name, *config}} : std::nullopt;
  }

  [[nodiscard]] std::optional<f64> cost(const Target& target,
                                        const AnyConfig& config) const override {
    if constexpr (requires { Op::cost; }) {
      return Op::cost(target, problem_, config_in<Config>(config));
    } else {
      return std::nullopt;
    }
  }

  [[nodiscard]] Program program(const Target& target, const AnyConfig& config) const override {
    const auto kernel = [&](std::span<const Declared> declared) {
      Op::kernel(Scope::current(), problem_, config_in<Config>(config),
                 staged_from<StagedOf<Op>>(declared));
    };
    return expand_operation(target, forms(), options(), kernel);
  }

  [[nodiscard]] TableKey key(const Target& target) const override {
    if constexpr (requires { Op::key; }) {
      return Op::key(target, problem_);
    } else {
      return forms().key(target, own_options());
    }
  }

  [[nodiscard]] std::vector<FixedOption> options() const override {
    std::vector<FixedOption> all = forms().presences();
    const std::vector<FixedOption> own = own_options();
    all.insert(all.end(), own.begin(), own.end());
    return all;
  }

  [[nodiscard]] f64 work(const Target& target) const override {
    if constexpr (requires { Op::work; }) {
      return Op::work(target, problem_);
    } else {
      return forms().work();
    }
  }

  [[nodiscard]] const char* objection_to_capture() const override {
    if constexpr (requires { Op::objection_to_capture; }) {
      return Op::objection_to_capture(problem_);
    } else {
      return nullptr;
    }
  }

 private:
  static const std::vector<SettingInfo>& config_infos() {
    static const auto& infos = *new std::vector<SettingInfo>(setting_infos<Config>());
    return infos;
  }

  [[nodiscard]] FormList forms() const {
    const auto slots = members_of<FormSlot>(static_cast<const FormsOf<Op>&>(problem_));
    return {&operation(), {slots.begin(), slots.end()}};
  }

  [[nodiscard]] std::vector<FixedOption> own_options() const {
    if constexpr (requires { Op::options; }) {
      return Op::options(problem_);
    } else {
      return {};
    }
  }

  Problem problem_;
};

template <class Op>
class InvocationOf final : public AnyInvocation {
 public:
  using Settings = Op::Settings;

  InvocationOf(ViewsOf<Op> views, Settings settings)
      : views_(std::move(views)), settings_(std::move(settings)) {}

  [[nodiscard]] Reference reference(const NamedTensors& on_host) const override {
    return Op::reference(views_from({.tensors = on_host}), settings_);
  }

  void fill(const NamedTensors& on_host) const override {
    if constexpr (requires { Op::fill; }) {
      Op::fill(views_from({.tensors = on_host}), settings_);
    }
  }

  [[nodiscard]] bool has_function() const override { return has_opaque(settings_); }

  [[nodiscard]] std::string formula() const override {
    if constexpr (requires { Op::formula; }) {
      return Op::formula(views_, settings_);
    } else {
      return Op::summary;
    }
  }

  [[nodiscard]] AnyCall for_tuning(TuningOptions& options) const override {
    Settings settings = settings_;
    if constexpr (requires { Op::for_tuning; }) {
      Op::for_tuning(views_, settings, options);
    }
    return checked_call<Op>(views_, settings);
  }

  static ViewsOf<Op> views_from(const Request& request) {
    ViewsOf<Op> views{};
    assign(Op::name, members_of<Slot>(views), request);
    return views;
  }

  static Settings settings_from(const Request& request) {
    return made_from<Settings>(listed(Op::name, operation<Op>().settings, request.settings));
  }

  static AnyCall check(const Request& request) {
    return checked_call<Op>(views_from(request), settings_from(request));
  }

  static Request example(Request request, const SettingValues& sizes, DType dtype) {
    ViewsOf<Op> views =
        Op::example(made_from<typename Op::Sizes>(listed(Op::name, operation<Op>().sizes, sizes)),
                    ExampleTypes{dtype, request.out_dtype}, settings_from(request));
    take_inputs(request, members_of<Slot>(views));
    return request;
  }

  static Request for_command(Request request) {
    if constexpr (requires { Op::for_command; }) {
      ViewsOf<Op> views = views_from(request);
      Settings settings = settings_from(request);
      Op::for_command(views, settings, request.out_dtype);
      take_inputs(request, members_of<Slot>(views));
      request.settings = named(operation<Op>().settings, detail::values_of(settings));
    }
    return request;
  }

 private:
  ViewsOf<Op> views_;
  Settings settings_;
};

template <class Op>
AnyCall checked_call(ViewsOf<Op> given, const typename Op::Settings& settings) {
  const auto slots = members_of<Slot>(given);
  name_outputs(slots);
  ViewsOf<Op> checked = given;
  auto problem = std::make_shared<const ProblemOf<Op>>(Op::check(checked, settings));
  settle_outputs(Op::name, slots);
  return {std::move(problem), std::make_shared<const InvocationOf<Op>>(given, settings), slots,
          members_of<Slot>(checked)};
}

template <class Op>
Operation erased_operation() {
  ViewsOf<Op> views{};
  Operation erased{.name = Op::name,
                   .summary = Op::summary,
                   .operands = operand_infos(members_of<Slot>(views)),
                   .settings = setting_infos<typename Op::Settings>(),
                   .check = InvocationOf<Op>::check,
                   .for_command = InvocationOf<Op>::for_command};
  if constexpr (requires { typename Op::Sizes; }) {
    erased.sizes = setting_infos<typename Op::Sizes>();
    erased.example = InvocationOf<Op>::example;
  }
  return erased;
}

}  // namespace detail

/// Never destroyed, since a user's static objects may call it from their destructors.
template <Description Op>
const Operation& operation() {
  static const Operation& erased = *new Operation(detail::erased_operation<Op>());
  return erased;
}

}  // namespace cubist::op
