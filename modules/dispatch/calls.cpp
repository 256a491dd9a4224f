module;
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

module cubist.dispatch.calls;

namespace cubist::detail {
namespace {

auto& prepared_calls() {
  thread_local ByForm<std::shared_ptr<PreparedCall>> all;
  return all;
}

}  // namespace

bool SameWords::operator()(Words a, Words b) const noexcept {
  return std::ranges::equal(a, b);
}

std::size_t HashOfWords::operator()(Words words) const noexcept {
  u64 hash = 0;
  for (const i64 word : words) {
    hash = (std::rotl(hash, 5) ^ static_cast<u64>(word)) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

u64 new_call_owner() {
  static std::atomic<u64> count = 0;
  return ++count;
}

CallForm::CallForm(u64 owner, const Device& device, u64 generation) {
  for (const u64 word : {owner, device.id(), generation}) {
    note(static_cast<i64>(word));
  }
}

void CallForm::note(const TensorView& view) {
  const int alignment = std::countr_zero(reinterpret_cast<u64>(view.data()) | 16);
  note(static_cast<int>(view.is_read_only()) << 24 | view.rank() << 16 |
       static_cast<int>(view.dtype()) << 8 | alignment);
  for (int axis = 0; axis < view.rank(); ++axis) {
    note(view.extents()[axis]);
    note(view.strides()[axis]);
  }
}

void CallForm::note(const std::optional<TensorView>& view) {
  if (view) {
    note(*view);
  } else {
    note(-1);
  }
}

void CallForm::pass(const TensorView& view) {
  note(view);
  passed_.at(passed_count_++) = reinterpret_cast<u64>(view.data());
}

void CallForm::pass(const std::optional<TensorView>& view, bool is_read) {
  if (view && is_read) {
    pass(*view);
  } else {
    note(view);
  }
}

void CallForm::pass(f32 factor, bool is_present) {
  note(is_present ? 1 : 0);
  if (is_present) {
    passed_.at(passed_count_++) = to_bits(factor);
  }
}

std::shared_ptr<const PreparedCall> CallForm::find() const {
  const auto& all = prepared_calls();
  const auto found = all.find(Words(words_).first(word_count_));
  if (found == all.end()) {
    return nullptr;
  }
  for (std::size_t i = 0; i < passed_count_; ++i) {
    KernelArgument& argument = found->second->arguments[i];
    TensorView& view = argument.tensor;
    if (!argument.is_tensor) {
      argument.scalar_bits = argument.scalar_type == DType::f32 ? passed_[i] : argument.scalar_bits;
    } else if (reinterpret_cast<u64>(view.data()) != passed_[i]) {
      view = view.at_address(reinterpret_cast<void*>(passed_[i]));
    }
  }
  return found->second;
}

std::shared_ptr<const PreparedCall> CallForm::keep(PreparedCall call) const {
  bool is_in_order = call.arguments.size() == passed_count_;
  for (std::size_t i = 0; is_in_order && i < passed_count_; ++i) {
    const KernelArgument& argument = call.arguments[i];
    is_in_order =
        !argument.is_tensor || reinterpret_cast<u64>(argument.tensor.data()) == passed_[i];
  }
  if (!is_in_order) {
    throw InternalError("a call's form does not pass the arguments of its kernel");
  }
  // What a thread remembers must keep no tensor alive.
  for (KernelArgument& argument : call.arguments) {
    argument.tensor = argument.tensor.at_address(argument.tensor.data());
  }
  auto& all = prepared_calls();
  if (all.size() >= most_forms) {
    all.clear();
  }
  return all[{words_.begin(), words_.begin() + word_count_}] =
             std::make_shared<PreparedCall>(std::move(call));
}

}  // namespace cubist::detail
