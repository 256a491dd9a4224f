module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <future>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.bench.library;

import cubist.dispatch;
import cubist.bench.toolbox;
import cubist.kernels;

namespace cubist::bench {
namespace {

constexpr std::size_t most_swept = 32;

using Extras = std::vector<std::pair<std::string, std::function<Program()>>>;

/// The same machine code, launched so that it starts only once the previous call has ended.
Program without_overlap(Program program) {
  if (!program.plan.launches.empty()) {
    program.plan.launches.front().dependent = false;
  }
  return program;
}

Extras extras_for(const Rig& rig, const op::AnyCall& call, op::RunOptions options) {
  Extras extras;
  extras.emplace_back("serial", [expand = call.pick(rig.device, options).expand] {
    return without_overlap(expand());
  });
  if (!rig.tuned) {
    op::use_tuned_shapes(true);
    if (const op::Pick pick = call.pick(rig.device, options); pick.is_tuned && pick.is_exact) {
      extras.emplace_back("tuned", pick.expand);
    }
    op::use_tuned_shapes(false);
  }
  options.exact = true;
  if (rig.exact) {
    extras.emplace_back("exact", call.pick(rig.device, options).expand);
  }
  Target target = options.features.value_or(rig.device.target());
  target.sm_count = rig.device.target().sm_count;
  target.memory_bandwidth = rig.device.target().memory_bandwidth;
  for (const auto& [name, expand] :
       rig.sweeps ? call.candidates(target) : std::vector<cubist::Candidate>{}) {
    if (extras.size() < most_swept) {
      extras.emplace_back(name, expand);
    }
  }
  return extras;
}

/// The row's value for one of the operation's sizes or settings.
op::SettingValues fields_among(const Workload& workload,
                               const std::vector<op::SettingInfo>& infos) {
  op::SettingValues values;
  for (const op::SettingInfo& info : infos) {
    if (workload.words.contains(info.name)) {
      values[info.name] = workload.word(info.name);
    } else if (workload.numbers.contains(info.name)) {
      const i64 number = workload.number(info.name);
      values[info.name] =
          info.kind == op::SettingInfo::Kind::flag ? op::SettingValue{number != 0} : number;
    }
  }
  return values;
}

}  // namespace

void enter_library(const Rig& rig, const std::function<op::AnyCall(int set)>& call,
                   Problem& problem, const std::optional<Target>& features) {
  const op::AnyCall first = call(0);
  op::RunOptions options{.stream = rig.stream, .features = features};
  const Extras extras = extras_for(rig, first, options);
  std::vector<std::future<Executable>> kernels;
  for (const auto& [name, expand] : extras) {
    kernels.push_back(std::async(std::launch::async, [&] { return rig.device.load(expand()); }));
  }

  // Like the peers, we are given our workspace.
  options.workspace = rig.device.allocate(DType::u8, {first.workspace_bytes(rig.device, options)});
  problem.candidates.push_back({"cubist", Side::ours, [&rig, call, options](int set) {
                                  call(set).run(rig.device, options);
                                }});
  for (std::size_t i = 0; i < extras.size(); ++i) {
    const Executable kernel = kernels[i].get();
    const LaunchOptions launch{
        rig.stream, rig.device.allocate(DType::u8, {kernel.workspace_bytes(first.arguments())})};
    problem.candidates.push_back({extras[i].first, Side::extra,
                                  [=](int set) { kernel.launch(launch, call(set).arguments()); }});
  }
}

const op::Operation* find_operation(const std::string& name) {
  const std::vector<const op::Operation*> all = library::operations();
  const auto found = std::ranges::find(all, name, &op::Operation::name);
  return found == all.end() || (*found)->example == nullptr ? nullptr : *found;
}

Operands::Operands(const Rig& rig, const std::string& operation, DType dtype,
                   const op::SettingValues& sizes, const op::SettingValues& settings)
    : operation_(find_operation(operation)), settings_(settings) {
  if (operation_ == nullptr) {
    throw InputError(detail::concat("the library has no ", operation));
  }
  const op::AnyCall layouts =
      operation_->check(operation_->example({.settings = settings}, sizes, dtype));
  for (const op::Operand& operand : layouts.operands()) {
    bytes_ += static_cast<f64>(operand.view.size_bytes());
  }
  const int count = sets_for(bytes_);
  sets_ = std::make_shared<std::vector<NamedTensors>>(count);
  for (u64 seed = 0; const auto& [name, access, layout] : layouts.operands()) {
    const i64 span = layout.span_bytes() / size_of(layout.dtype());
    const Tensor memory = access == Access::out
                              ? allocate_sets(rig, layout.dtype(), count, span)
                              : normal_sets(rig, layout.dtype(), count, span, seed++);
    for (int set = 0; set < count; ++set) {
      (*sets_)[set][name] = memory.select(0, set).as_strided(layout.extents(), layout.strides());
    }
    output_ = output_.empty() && access == Access::out ? name : output_;
  }
}

op::AnyCall Operands::call(int set) const {
  return operation_->check({(*this)[set], settings_});
}

Problem Operands::problem(const Rig& rig, const std::optional<Target>& features) const {
  Problem problem{.bytes = bytes_};
  for (const NamedTensors& set : *sets_) {
    problem.outputs.push_back(set.at(output_));
  }
  enter_library(rig, [operands = *this](int set) { return operands.call(set); }, problem, features);
  return problem;
}

Problem described_problem(const Rig& rig, const Workload& workload) {
  const op::Operation* const operation = find_operation(workload.op);
  if (operation == nullptr) {
    throw InputError(detail::concat("the library has no ", workload.op));
  }
  std::vector<std::string_view> fields;
  for (const auto* infos : {&operation->sizes, &operation->settings}) {
    for (const op::SettingInfo& info : *infos) {
      fields.emplace_back(info.name);
    }
  }
  workload.allow_only(fields);
  const Operands operands{rig, workload.op, workload.dtype(),
                          fields_among(workload, operation->sizes),
                          fields_among(workload, operation->settings)};
  Problem problem = operands.problem(rig);
  problem.has_peers = false;
  problem.judge = [&rig, operands, outputs = problem.outputs](const TensorView& output) {
    constexpr f64 budget = 0x1p22;
    const auto set = static_cast<int>(std::ranges::find(outputs, output.data(), &TensorView::data) -
                                      outputs.begin());
    NamedTensors on_host;
    for (const auto& [name, view] : operands[set]) {
      on_host[name] = allocate_on_host(view.dtype(), view.extents());
      rig.device.download(view, on_host[name], rig.stream);
    }
    Accuracy accuracy;
    for (const auto& [name, comparison] : operands.call(set).compare(on_host, budget)) {
      if (!comparison.passed()) {
        return Accuracy{.error = std::numeric_limits<f64>::quiet_NaN()};
      }
      accuracy.error = std::max(accuracy.error, comparison.relative_error());
    }
    return accuracy;
  };
  return problem;
}

}  // namespace cubist::bench
