// What follows from an operation's forms: its table key, and its kernel's arguments.
module;
#include <algorithm>
#include <compare>
#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

module cubist.operation;

import cubist.dispatch;

namespace cubist::op::detail {
namespace {

using cubist::detail::Signature;

std::span<const TensorForm> forms_in(const FormSlot& slot) {
  const auto as_span = []<class Member>(const Member* member) -> std::span<const TensorForm> {
    if constexpr (std::is_same_v<Member, TensorForm>) {
      return {member, 1};
    } else if constexpr (std::is_same_v<Member, std::optional<TensorForm>>) {
      return {*member ? &**member : nullptr, *member ? 1U : 0U};
    } else if constexpr (std::is_same_v<Member, std::vector<TensorForm>>) {
      return *member;
    } else {
      return {};
    }
  };
  return std::visit(as_span, slot.member);
}

/// Null for a tensor.
const std::optional<DType>* number_in(const FormSlot& slot) {
  const auto* const number = std::get_if<const std::optional<DType>*>(&slot.member);
  return number == nullptr ? nullptr : *number;
}

Access access_of(const Operation& operation, const FormSlot& slot) {
  return std::ranges::find(operation.operands, slot.name, &OperandInfo::name)->access;
}

std::string name_in(const FormSlot& slot, std::size_t position) {
  const bool is_list = std::holds_alternative<const std::vector<TensorForm>*>(slot.member);
  return is_list ? concat(slot.name, position) : slot.name;
}

Declared declare(Signature& signature, const Operation& operation, const FormSlot& slot) {
  if (const std::optional<DType>* number = number_in(slot); number != nullptr && *number) {
    return {.number = UntypedLine{cubist::detail::Bundle::of(signature.scalar(**number))}};
  }
  Declared declared;
  for (const TensorForm& form : forms_in(slot)) {
    const Access access = access_of(operation, slot);
    declared.tensors.push_back(signature.tensor({form.dtype, any_rank, access, false}));
    declared.tensors.back().writable = access != Access::in;
  }
  return declared;
}

/// A shipped program meets no check but its own.
void require_named_extents(Scope& s, std::span<const FormSlot> slots,
                           std::span<const Declared> declared) {
  std::map<std::string, std::pair<std::string, Size>> firsts;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    for (std::size_t position = 0; const TensorForm& form : forms_in(slots[i])) {
      const UntypedTensor tensor{declared[i].tensors[position]};
      const std::string operand = name_in(slots[i], position++);
      for (int axis = 0; axis < tensor.rank(); ++axis) {
        if (const char* const name = form.axis_names[axis]) {
          const auto [first, is_new] = firsts.try_emplace(name, operand, tensor.extent(axis));
          const auto& [owner, extent] = first->second;
          if (!is_new) {
            s.require(tensor.extent(axis) == extent,
                      concat(owner, " has {} ", name, ", but ", operand, " has {}"), extent,
                      tensor.extent(axis));
          }
        }
      }
    }
  }
}

}  // namespace

std::vector<TensorForm> form_of(const std::vector<TensorView>& views) {
  std::vector<TensorForm> forms(views.size());
  std::ranges::transform(views, forms.begin(), TensorForm::of);
  return forms;
}

std::optional<DType> form_of(const std::optional<KernelArgument>& number) {
  if (number && number->is_tensor) {
    throw InputError("an op::Number takes a scalar, but was given a tensor");
  }
  return number ? std::optional{number->scalar_type} : std::nullopt;
}

std::strong_ordering compare_forms(std::span<const FormSlot> a, std::span<const FormSlot> b) {
  for (std::size_t i = 0; i < a.size(); ++i) {
    const auto compare = [&]<class Member>(const Member* member) -> std::strong_ordering {
      return *member <=> *std::get<const Member*>(b[i].member);
    };
    if (const std::strong_ordering order = std::visit(compare, a[i].member); std::is_neq(order)) {
      return order;
    }
  }
  return std::strong_ordering::equal;
}

bool FormList::is_empty() const {
  bool has_output = false;
  for (const FormSlot& slot : slots) {
    for (const TensorForm& form : forms_in(slot)) {
      if (access_of(*operation, slot) == Access::out) {
        if (std::ranges::count(form.extents, 0) == 0) {
          return false;
        }
        has_output = true;
      }
    }
  }
  return has_output;
}

bool FormList::is_exact() const {
  return std::ranges::all_of(slots, [](const FormSlot& slot) {
    return std::ranges::all_of(forms_in(slot), &TensorForm::is_exact);
  });
}

f64 FormList::work() const {
  constexpr f64 per_element = 512;  // it takes the simulator as long as this many multiply-adds
  i64 most = 0;
  for (const FormSlot& slot : slots) {
    for (const TensorForm& form : forms_in(slot)) {
      most = std::max(most, form.view().size());
    }
  }
  return per_element * static_cast<f64>(most);
}

TableKey FormList::key(const Target& target, std::span<const FixedOption> options) const {
  TableKey key{.variant = name_of(target)};
  for (const FormSlot& slot : slots) {
    for (const TensorForm& form : forms_in(slot)) {
      if (key.layout.empty()) {
        key.shape.assign(form.extents.begin(), form.extents.end());
        key.size_class = SizeClass::from_elem_count(form.view().size());
      }
      key.variant += concat(", ", slot.name, " ", name_of(form.dtype), "/", form.extents.size());
      key.layout += concat(key.layout.empty() ? "" : " ",
                           cubist::detail::layout_of(form.extents, form.strides, form.alignment));
    }
  }
  for (const FixedOption& option : options) {
    key.variant += concat(", ", option.name, " ", option.value);
  }
  return key;
}

std::vector<FixedOption> FormList::presences() const {
  std::vector<FixedOption> all;
  for (const FormSlot& slot : slots) {
    if (const std::optional<DType>* number = number_in(slot)) {
      all.push_back({slot.name, *number ? "a number" : "none"});
    } else if (std::holds_alternative<const std::optional<TensorForm>*>(slot.member)) {
      all.push_back({slot.name, forms_in(slot).empty() ? "none" : "a tensor"});
    }
  }
  return all;
}

Program expand_operation(const Target& target, const FormList& forms,
                         std::span<const FixedOption> options,
                         FunctionRef<void(std::span<const Declared>)> kernel) {
  std::vector<cubist::detail::Spec> specs;
  for (const FormSlot& slot : forms.slots) {
    if (const std::optional<DType>* number = number_in(slot); number != nullptr && *number) {
      specs.emplace_back(scalar(slot.name));
    }
    for (std::size_t position = 0; const TensorForm& form : forms_in(slot)) {
      specs.emplace_back(form.spec(name_in(slot, position++)));
    }
  }
  const auto body = [&](Signature& signature) {
    std::vector<Declared> declared;
    declared.reserve(forms.slots.size());
    for (const FormSlot& slot : forms.slots) {
      declared.push_back(declare(signature, *forms.operation, slot));
    }
    signature.finish();
    require_named_extents(Scope::current(), forms.slots, declared);
    if (forms.is_empty()) {
      Scope::current().grid(0, warp_size);
    } else {
      kernel(declared);
    }
  };
  Program program = cubist::detail::run_expansion({.target = target, .name = forms.operation->name},
                                                  specs, body, {});
  program.fixed_options = option_lines(options, true);
  return program;
}

}  // namespace cubist::op::detail
