module;
#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.operation.core;

namespace cubist::op {

void OutputView::infer(DType dtype, const Extents& extents) {
  if (inference != nullptr) {
    inference->layout = TensorView{nullptr, inference->requested.value_or(dtype), extents};
    *this = *inference->layout;
  } else if (this->extents() != extents) {
    if (describe() == TensorView{}.describe()) {
      throw InputError(detail::concat("the output '", name,
                                      "' was left out; pass a tensor with the shape [",
                                      detail::join(extents), "]"));
    }
    throw InputError(detail::concat(name, " is ", describe(), ", but the result has the shape [",
                                    detail::join(extents), "]"));
  }
}

void OutputView::infer_exactly(DType dtype, const Extents& extents) {
  infer(dtype, extents);
  if (this->dtype() != dtype) {
    throw InputError(
        detail::concat(name, " is ", describe(), ", but the result is of ", name_of(dtype)));
  }
}

namespace detail {
namespace {

template <class Member>
Member* member_if(const Slot& slot) {
  Member* const* const member = std::get_if<Member*>(&slot.member);
  return member == nullptr ? nullptr : *member;
}

/// Null if the slot is no output, or an absent one.
OutputView* output_in(const Slot& slot) {
  auto* const optional = member_if<std::optional<OutputView>>(slot);
  return optional != nullptr && *optional ? &**optional : member_if<OutputView>(slot);
}

/// Empty for a number.
std::optional<OperandInfo> info_of(const Slot& slot) {
  const auto of_member = [&]<class Member>(Member* /*member*/) -> std::optional<OperandInfo> {
    const auto holds = []<class View>(View* /*view*/) {
      return std::is_same_v<Member, View> || std::is_same_v<Member, std::optional<View>>;
    };
    if (holds(static_cast<KernelArgument*>(nullptr))) {
      return std::nullopt;
    }
    const Access read = holds(static_cast<InOutView*>(nullptr)) ? Access::in_out : Access::in;
    constexpr bool is_list = std::is_same_v<Member, std::vector<TensorView>>;
    return OperandInfo{.name = slot.name,
                       .access = holds(static_cast<OutputView*>(nullptr)) ? Access::out : read,
                       .is_optional = !is_list && !std::is_base_of_v<TensorView, Member>,
                       .is_list = is_list};
  };
  return std::visit(of_member, slot.member);
}

void set_view(const Slot& slot, const TensorView& view) {
  const auto set = [&]<class Member>(Member* member) {
    if constexpr (std::is_same_v<Member, std::vector<TensorView>>) {
      member->push_back(view);
    } else {
      *member = view;
    }
  };
  std::visit(set, slot.member);
}

/// Refuses an output unless each axis steps over all that the shorter-strided ones reach.
void check_no_overlap(const char* name, const TensorView& view) {
  for (int axis = 0; axis < view.rank() && view.size() > 0; ++axis) {
    i64 reach = 0;
    for (int other = 0; other < view.rank(); ++other) {
      const bool is_inside = other != axis && view.stride(other) <= view.stride(axis);
      reach += is_inside ? (view.extent(other) - 1) * view.stride(other) : 0;
    }
    if (view.extent(axis) > 1 && view.stride(axis) <= reach) {
      throw InputError(concat("the strides [", join(view.strides()), "] of ", name, ", ",
                              view.describe(),
                              ", let its elements overlap; pass a dense tensor, or a slice or a "
                              "permutation of one"));
    }
  }
}

void check_names(const std::string& operation, Slots slots, const Request& request) {
  const std::vector<Operand> taken = operands_in(slots);
  const auto check = [&](const std::string& name) {
    if (std::ranges::count(taken, name, &Operand::name) == 0) {
      throw InputError(
          concat(operation, " has no operand '", name, "'; it has ",
                 join(std::views::transform(operand_infos(slots), [](const OperandInfo& info) {
                   return info.is_list ? concat(info.name, "0, ", info.name, "1...") : info.name;
                 }))));
    }
  };
  std::ranges::for_each(std::views::keys(request.tensors), check);
  std::ranges::for_each(request.wanted, check);
}

}  // namespace

std::vector<OperandInfo> operand_infos(Slots slots) {
  std::vector<OperandInfo> infos;
  for (const Slot& slot : slots) {
    if (std::optional<OperandInfo> info = info_of(slot)) {
      infos.push_back(std::move(*info));
    }
  }
  return infos;
}

std::vector<Operand> operands_in(Slots slots) {
  std::vector<Operand> operands;
  operands.reserve(slots.size());
  for (const Slot& slot : slots) {
    for_each_view(slot, [&](const TensorView& view, Access access, int position) {
      operands.push_back({position < 0 ? slot.name : concat(slot.name, position), access, view});
    });
  }
  return operands;
}

void assign(const std::string& operation, Slots slots, const Request& request) {
  std::optional<DType> requested = request.out_dtype;
  for (const Slot& slot : slots) {
    const std::optional<OperandInfo> info = info_of(slot);
    if (!info) {
      continue;
    }
    const bool is_output = info->access == Access::out;
    const std::optional<DType> dtype = is_output ? std::exchange(requested, {}) : std::nullopt;
    if (info->is_list) {
      for (int i = 0; request.tensors.contains(concat(slot.name, i)); ++i) {
        set_view(slot, request.tensors.at(concat(slot.name, i)));
      }
    } else if (const auto given = request.tensors.find(slot.name); given != request.tensors.end()) {
      set_view(slot, given->second);
    } else if (is_output &&
               (!info->is_optional || std::ranges::count(request.wanted, info->name) != 0)) {
      set_view(slot, {});
      output_in(slot)->inference = std::make_shared<OutputView::Inference>(dtype);
    } else if (!info->is_optional) {
      throw InputError(concat(operation, " needs the tensor '", slot.name, "'"));
    }
  }
  check_names(operation, slots, request);
}

void take_inputs(Request& request, Slots slots) {
  const NamedTensors before = std::exchange(request.tensors, {});
  for (const Operand& operand : operands_in(slots)) {
    if (operand.access != Access::out || before.contains(operand.name)) {
      request.tensors[operand.name] = operand.view;
    }
  }
  for (const Slot& slot : slots) {
    const auto* const optional = member_if<std::optional<OutputView>>(slot);
    if (optional != nullptr && *optional &&
        std::ranges::count(request.wanted, std::string{slot.name}) == 0) {
      request.wanted.emplace_back(slot.name);
    }
  }
}

void name_outputs(Slots slots) {
  for (const Slot& slot : slots) {
    if (OutputView* const output = output_in(slot)) {
      output->name = slot.name;
    }
  }
}

void settle_outputs(const std::string& operation, Slots slots) {
  for (const Slot& slot : slots) {
    if (OutputView* const output = output_in(slot); output != nullptr && !output->is_given()) {
      const std::optional<TensorView> layout = std::exchange(output->inference, nullptr)->layout;
      if (!layout) {
        throw InputError(concat(operation, " needs the tensor '", slot.name,
                                "', since its check does not infer it"));
      }
      *output = *layout;
    }
    for_each_view(slot, [&](const TensorView& view, Access access, int /*position*/) {
      if (access != Access::in) {
        check_no_overlap(slot.name, view);
      }
    });
  }
}

}  // namespace detail
}  // namespace cubist::op
