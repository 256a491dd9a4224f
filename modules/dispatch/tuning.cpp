// The judge and the table together: tuning a problem once, and launching what won.
module;
#include <algorithm>
#include <bit>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.dispatch;

import cubist.dispatch.calls;

namespace cubist {
namespace {

using detail::concat;
using detail::join;

/// Empty for one that does not expand, as in its score.
std::string code_of(const Candidate& candidate, const TuningOptions& options) {
  try {
    return fingerprint(candidate.expand(), options);
  } catch (const Error&) {
    return {};
  }
}

bool is_settled(const TableEntry& entry, std::span<const Candidate> candidates,
                const TuningOptions& options) {
  const auto was_judged = [&](const Candidate& candidate) {
    const auto score = std::ranges::find(entry.scores, candidate.name, &Score::name);
    return score != entry.scores.end() && score->code == code_of(candidate, options);
  };
  return entry.winner() != nullptr && std::ranges::all_of(candidates, was_judged);
}

/// A shorter list must not clear the names of those that it leaves out.
void keep_failures(const TableEntry& earlier, std::vector<Score>& scores) {
  for (const Score& score : earlier.scores) {
    if (score.standing > Standing::refused &&
        std::ranges::count(scores, score.name, &Score::name) == 0) {
      scores.push_back(score);
    }
  }
}

/// This thread's. A form names its `TunedKernel`, which keeps the kernel.
detail::ByForm<const Executable*>& recent_kernels() {
  thread_local detail::ByForm<const Executable*> all;
  return all;
}

int alignment_of(const TensorView& view, u64 most) {
  return static_cast<int>(std::gcd(reinterpret_cast<u64>(view.data()), most));
}

}  // namespace

std::string detail::layout_of(const Extents& extents, const Extents& strides, int alignment) {
  return concat(join(extents, "x"), ":", join(strides, ","), "@", alignment);
}

TableEntry tune(const Device& device, const TableKey& key, std::span<const Candidate> candidates,
                std::span<const KernelArgument> arguments, const TuningOptions& options) {
  const std::span<const Candidate> chosen = shortlisted(device, candidates, options);
  if (key.card != card_of(device)) {
    throw InputError(concat("cannot tune for '", key.card, "' on '", card_of(device), "'"));
  }
  const std::shared_ptr<const DispatchTable> table = table_for(device);
  const TableEntry* const known = table->find(key);
  TableEntry entry{.key = key};
  if (known != nullptr && !options.again && is_settled(*known, chosen, options)) {
    entry.scores = known->scores;
    rank_by(options.criterion, entry.scores);
    if (entry == *known) {
      return entry;
    }
  } else {
    entry.scores = judge(device, chosen, arguments, options);
  }
  // Refusals alone say more about the arguments or the compiler than about the candidates.
  const auto has_run = [](const Score& score) { return score.standing != Standing::refused; };
  if (std::ranges::none_of(entry.scores, has_run)) {
    return entry;
  }
  if (known != nullptr) {
    keep_failures(*known, entry.scores);
    rank_by(options.criterion, entry.scores);
  }
  remember(entry);
  return entry;
}

class TunedKernel::State {
 public:
  State(Device device, std::string name, std::vector<Candidate> candidates, OpKind kind)
      : device_(std::move(device)),
        name_(std::move(name)),
        candidates_(std::move(candidates)),
        kind_(kind),
        loaded_(candidates_.size()) {
    check_names(candidates_);
    std::vector<std::string> names(candidates_.size());
    std::ranges::transform(candidates_, names.begin(), &Candidate::name);
    candidate_set_ = candidate_set_of(std::move(names));
  }

  [[nodiscard]] TableKey key(Arguments arguments) const {
    TableKey key{.card = card_of(device_), .kernel = name_, .candidate_set = candidate_set_};
    std::vector<Extents> operands;
    std::vector<std::string> types;
    std::vector<std::string> layouts;
    for (const KernelArgument& argument : arguments) {
      if (argument.is_tensor) {
        const TensorView& view = argument.tensor;
        operands.push_back(view.extents());
        types.push_back(concat(name_of(view.dtype()), "/", view.rank()));
        layouts.push_back(
            detail::layout_of(view.extents(), view.strides(), alignment_of(view, 16)));
        key.shape.insert(key.shape.end(), view.extents().begin(), view.extents().end());
      }
    }
    key.variant = join(types, " ");
    key.size_class = SizeClass::for_op(kind_, operands);
    key.layout = join(layouts, " ");
    return key;
  }

  TableEntry tune(const TuningOptions& options, Arguments arguments) const {
    return cubist::tune(device_, key(arguments), candidates_, arguments, options);
  }

  /// Loads what it returns.
  std::size_t choose(Arguments arguments) {
    std::vector<std::string> refusals;
    const auto applies = [&](std::size_t index) {
      try {
        [[maybe_unused]] const i64 checked = kernel(index).workspace_bytes(arguments);
        return true;
      } catch (const InputError& error) {
        refusals.push_back(concat("'", candidates_[index].name, "': ", error.what()));
      } catch (const ExpansionError& error) {
        refusals.push_back(concat("'", candidates_[index].name, "': ", error.what()));
      }
      return false;
    };
    const TableKey problem = key(arguments);
    const std::shared_ptr<const DispatchTable> table = table_for(device_);
    const auto can_run = [&](const TablePick& pick) {
      const std::size_t index = index_of(pick.candidate);
      return index < candidates_.size() && applies(index);
    };
    if (const auto pick = table->pick_nearest(problem, {.applies = can_run})) {
      return index_of(pick->candidate);
    }
    refusals.clear();
    for (std::size_t index = 0; index < candidates_.size(); ++index) {
      if (table->has_failed(problem, candidates_[index].name)) {
        refusals.push_back(concat("'", candidates_[index].name, "' failed when it was tuned"));
      } else if (applies(index)) {
        return index;
      }
    }
    throw InputError(concat("no candidate of '", name_, "' can run these arguments; the first, ",
                            refusals.front()));
  }

  [[nodiscard]] const std::string& name(std::size_t index) const { return candidates_[index].name; }

  /// It is never dropped, since a CUDA graph may have captured it.
  const Executable& kernel(std::size_t index) {
    const std::scoped_lock lock(mutex_);
    if (!loaded_[index]) {
      loaded_[index] = device_.load(candidates_[index].expand());
    }
    return *loaded_[index];
  }

  /// Calls `use` with the kernel for these arguments, which is chosen once for each form of call.
  auto with_kernel(Arguments arguments, const auto& use) {
    detail::CallForm form(owner_, device_, detail::table_generation());
    for (const KernelArgument& argument : arguments) {
      if (argument.is_tensor) {
        form.note(argument.tensor);
      }
    }
    if (!form.is_whole()) {
      return use(kernel(choose(arguments)));
    }
    detail::ByForm<const Executable*>& known = recent_kernels();
    const auto found = known.find(form.words());
    if (found == known.end()) {
      const Executable& chosen = kernel(choose(arguments));
      if (known.size() >= detail::most_forms) {
        known.clear();
      }
      known[{form.words().begin(), form.words().end()}] = &chosen;
      return use(chosen);
    }
    try {
      return use(*found->second);
    } catch (const InputError&) {
      // Nothing ran. It may have assumed something of a scalar or an address, which a form omits.
      return use(kernel(choose(arguments)));
    }
  }

 private:
  [[nodiscard]] std::size_t index_of(const std::string& name) const {
    return std::ranges::find(candidates_, name, &Candidate::name) - candidates_.begin();
  }

  Device device_;
  std::string name_;
  std::vector<Candidate> candidates_;
  OpKind kind_;
  std::string candidate_set_;
  u64 owner_ = detail::new_call_owner();
  std::mutex mutex_;
  std::vector<std::optional<Executable>> loaded_;
};

TunedKernel::TunedKernel(Device device, std::string name, std::vector<Candidate> candidates,
                         OpKind kind)
    : state_(std::make_shared<State>(std::move(device), std::move(name), std::move(candidates),
                                     kind)) {}

TableEntry TunedKernel::tune(const TuningOptions& options, Arguments arguments) const {
  return state_->tune(options, arguments);
}

void TunedKernel::launch(const LaunchOptions& options, Arguments arguments) const {
  state_->with_kernel(arguments,
                      [&](const Executable& kernel) { kernel.launch(options, arguments); });
}

std::string TunedKernel::pick(Arguments arguments) const {
  return state_->name(state_->choose(arguments));
}

i64 TunedKernel::workspace_bytes(Arguments arguments) const {
  return state_->with_kernel(
      arguments, [&](const Executable& kernel) { return kernel.workspace_bytes(arguments); });
}

TableKey TunedKernel::key(Arguments arguments) const {
  return state_->key(arguments);
}

}  // namespace cubist
