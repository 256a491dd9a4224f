// From a call to its launch. A thread remembers its recent calls by all but their addresses, and
// repeats one with no check and no lock. Any other call is checked, and finds its class's kernel.
module;
#include <malloc.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

module cubist.operation.core;

import cubist.dispatch.calls;
import :kernels;

namespace cubist::op {
namespace {

using detail::concat;
using detail::Invoked;

/// The requests that `warm` has noted on this thread; null outside it. One with a user's function
/// is expanded at once, while all that the function refers to is alive.
using Noted = std::map<KernelRequest, std::optional<Expanded>>;
thread_local Noted* warming = nullptr;

KernelRequest request_for(const AnyCall& call, const Device& device, const RunOptions& options) {
  return {device, target_of(device, options), problem_to_run(call.problem(), device, options)};
}

/// Null for a call that has nothing to compute.
std::shared_ptr<CachedKernel> kernel_for(const AnyCall& call, const Device& device,
                                         const RunOptions& options) {
  if (call.problem()->is_empty()) {
    return nullptr;
  }
  const KernelRequest request = request_for(call, device, options);
  const std::shared_ptr<CachedKernel> kernel = loaded_kernel(request);
  return kernel != nullptr ? kernel : load_kernel(request, pick_and_expand(request)).kernel;
}

void note_for_warming(const AnyCall& call, const Device& device, const RunOptions& options) {
  if (call.problem()->is_empty()) {
    return;
  }
  const KernelRequest request = request_for(call, device, options);
  const auto [place, is_new] = warming->try_emplace(request);
  if (is_new && CallParts{call}.invocation->has_function()) {
    place->second = pick_and_expand(request);
  }
}

/// A call's kernel and arguments.
struct Prepared {
  std::shared_ptr<CachedKernel> kernel;  ///< null if there is nothing to compute
  std::span<const KernelArgument> arguments;

  [[nodiscard]] const Executable& executable() const {
    kernel->touch();
    return kernel->executable.value();
  }

  void launch(const RunOptions& options) const {
    if (kernel != nullptr) {
      executable().launch({.stream = options.stream, .workspace = options.workspace}, arguments);
    }
  }

  [[nodiscard]] i64 workspace_bytes() const {
    return kernel != nullptr ? executable().workspace_bytes(arguments) : 0;
  }
};

/// What a thread remembers of a call. It keeps neither the kernel nor a tensor alive.
struct Remembered {
  std::weak_ptr<CachedKernel> kernel;
  std::vector<KernelArgument> arguments;
  std::vector<int> sources;
  std::optional<i64> workspace_bytes;  ///< once the plan has accepted these very addresses
};

/// One call's place in its thread's memory.
class Recall {
 public:
  explicit Recall(const Invoked& call) : form_(&call.form) {
    const RunOptions& options = call.options;
    form_->note(options.exact ? 1 : 0);
    form_->note(options.features ? options.features->compute_capability : 0);
    if (const std::optional<Target>& features = options.features) {
      form_->note(i64{features->features} << 32 | features->shared_bytes);
      form_->note(features->threads_per_sm);
    }
    for (i64 place = 0; const detail::Slot& slot : call.slots) {
      const auto note_view = [&](const TensorView& view, Access /*access*/, int /*position*/) {
        note(view, place);
      };
      detail::for_each_view(slot, note_view);
      note_number(slot, place++);
    }
    is_memorable_ = !call.has_function && form_->is_whole() && count_ <= addresses_.size();
  }

  /// With its arguments at this call's addresses; or null.
  [[nodiscard]] Remembered* find() const {
    auto& all = remembered().calls;
    const auto found = is_memorable_ ? all.find(form_->words()) : all.end();
    if (found == all.end()) {
      return nullptr;
    }
    Remembered& known = found->second;
    for (std::size_t i = 0; i < known.sources.size(); ++i) {
      TensorView& view = known.arguments[i].tensor;
      if (const int source = known.sources[i]; source >= 0 && view.data() != addresses_[source]) {
        view = view.at_address(addresses_[source]);
        known.workspace_bytes.reset();
      }
    }
    return &known;
  }

  void keep(const AnyCall& call, const std::shared_ptr<CachedKernel>& kernel) const {
    if (!is_memorable_ || kernel == nullptr) {
      return;
    }
    const CallParts parts{call};
    Remembered known{kernel,
                     {parts.arguments.begin(), parts.arguments.end()},
                     {parts.sources.begin(), parts.sources.end()}};
    for (KernelArgument& argument : known.arguments) {
      argument.tensor = argument.tensor.at_address(argument.tensor.data());
    }
    Memory& memory = remembered();
    const auto [place, is_new] = memory.calls.insert_or_assign(
        {form_->words().begin(), form_->words().end()}, std::move(known));
    if (is_new) {
      memory.oldest_first.emplace_back(place->first);
    }
    if (memory.calls.size() > cubist::detail::most_forms) {
      memory.calls.erase(memory.calls.find(memory.oldest_first.front()));
      memory.oldest_first.pop_front();
    }
  }

 private:
  struct Memory {
    cubist::detail::ByForm<Remembered> calls;
    std::deque<cubist::detail::Words> oldest_first;
  };

  static Memory& remembered() {
    thread_local Memory memory;
    return memory;
  }

  /// With its member's place, and the first tensor that has its address, since a check may see that
  /// it works in place.
  void note(const TensorView& view, i64 place) {
    void* const address = view.data();
    std::size_t twin = 0;
    if (count_ < addresses_.size()) {
      addresses_[count_] = address;
      while (addresses_[twin] != address) {
        ++twin;
      }
    }
    form_->note(place << 32 | (address == nullptr ? 0 : static_cast<i64>(twin) + 1));
    form_->note(view);
    ++count_;
  }

  /// A caller may set one, for a check that leaves it alone.
  void note_number(const detail::Slot& slot, i64 place) {
    if (const auto* number = std::get_if<std::optional<KernelArgument>*>(&slot.member);
        number != nullptr && **number) {
      form_->note(place << 32 | static_cast<i64>((**number)->scalar_type));
      form_->note(static_cast<i64>((**number)->scalar_bits));
    }
  }

  cubist::detail::CallForm* form_;
  std::array<void*, 24> addresses_{};
  std::size_t count_ = 0;
  bool is_memorable_ = false;
};

/// Gives the number of kernels that were new.
i64 load_in_parallel(Noted& noted, const WarmOptions& options) {
  const int total = static_cast<int>(noted.size());
  std::mutex mutex;
  auto next = noted.begin();
  int done = 0;
  std::atomic<i64> loaded = 0;
  const auto take = [&](int finished) {
    const std::scoped_lock lock(mutex);
    done += finished;
    if (finished != 0 && options.progress) {
      options.progress({"compiling", done, total});
    }
    return next == noted.end() ? next : next++;
  };
  const auto work = [&] {
    for (auto each = take(0); each != noted.end(); each = take(1)) {
      auto& [request, expanded] = *each;
      if (const std::shared_ptr<CachedKernel> kernel = loaded_kernel(request)) {
        kernel->touch();
      } else if (load_kernel(request, expanded ? std::move(*expanded) : pick_and_expand(request))
                     .is_new) {
        ++loaded;
      }
    }
  };
  const int processors = static_cast<int>(std::thread::hardware_concurrency());
  std::vector<std::future<void>> helpers;
  for (int i = 1; i < std::min(options.threads > 0 ? options.threads : processors, total); ++i) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& helper : helpers) {
    helper.get();
  }
  return loaded;
}

}  // namespace

void AnyCall::run(const Device& device, const RunOptions& options) const {
  if (warming != nullptr) {
    note_for_warming(*this, device, options);
    return;
  }
  const bool is_captured = device.is_capturing(options.stream);
  if (const char* objection = is_captured ? problem_->objection_to_capture() : nullptr) {
    throw InputError(objection);
  }
  const Prepared prepared{kernel_for(*this, device, options), arguments_};
  if (is_captured && prepared.kernel != nullptr) {
    pin(prepared.kernel);
  }
  prepared.launch(options);
}

i64 AnyCall::workspace_bytes(const Device& device, const RunOptions& options) const {
  return Prepared{kernel_for(*this, device, options), arguments_}.workspace_bytes();
}

detail::CallForm detail::begin_form(const Operation& operation, const Device& device) {
  return {reinterpret_cast<u64>(&operation), device, pick_generation()};
}

void detail::run(const Invoked& call) {
  if (warming != nullptr || call.device.is_capturing(call.options.stream)) {
    call.check().run(call.device, call.options);
    return;
  }
  const Recall recall{call};
  if (const Remembered* const known = recall.find()) {
    if (const Prepared prepared{known->kernel.lock(), known->arguments};
        prepared.kernel != nullptr) {
      prepared.launch(call.options);
      return;
    }
  }
  const AnyCall checked = call.check();
  const Prepared prepared{kernel_for(checked, call.device, call.options),
                          CallParts{checked}.arguments};
  recall.keep(checked, prepared.kernel);
  prepared.launch(call.options);
}

i64 detail::workspace_bytes(const Invoked& call) {
  const Recall recall{call};
  if (Remembered* const known = recall.find()) {
    if (const Prepared prepared{known->kernel.lock(), known->arguments};
        prepared.kernel != nullptr) {
      if (!known->workspace_bytes) {
        known->workspace_bytes = prepared.workspace_bytes();
      }
      return *known->workspace_bytes;
    }
  }
  const AnyCall checked = call.check();
  const Prepared prepared{kernel_for(checked, call.device, call.options),
                          CallParts{checked}.arguments};
  recall.keep(checked, prepared.kernel);
  return prepared.workspace_bytes();
}

i64 warm(i64 first, i64 last, const std::function<void(i64)>& calls, const WarmOptions& options) {
  constexpr i64 most_counts = i64{1} << 20;
  if (first < 0 || last < first || last - first >= most_counts) {
    throw InputError(
        concat("warm takes 1 to 2^20 numbers that are not negative, and not those from ", first,
               " to ", last));
  }
  Noted noted;
  {
    const auto restore = [](Noted* outer) { warming = outer; };
    Noted* const outer = std::exchange(warming, &noted);
    const std::shared_ptr<Noted> scope(outer, restore);
    for (i64 offset = 0; offset <= last - first; ++offset) {
      calls(first + offset);
      if (noted.size() > most_problems) {
        throw InputError(
            concat("the calls up to ", first + offset, " have over ", most_problems,
                   " size classes or exact shapes, which is more than the cache keeps"));
      }
    }
  }
  const i64 loaded = load_in_parallel(noted, options);
  malloc_trim(0);  // each compiling thread leaves tens of megabytes in its arena
  if (loaded > cache_limit()) {
    cubist::detail::warn_once(concat("warm loaded ", loaded, " kernels, but the cache keeps ",
                                     cache_limit(), "; raise that with op::set_cache_limit"));
  }
  return loaded;
}

}  // namespace cubist::op
