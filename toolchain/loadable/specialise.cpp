// Specialising a function on its arguments.
module;
#include <algorithm>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.loadable;

import cubist;
import cubist.untyped;
import :specialisations;

namespace cubist::loadable {
namespace {

using detail::concat;
using Arguments = std::span<const Argument>;
using Order = TensorSpec::Order;

constexpr int wide = 16;

int alignment_of(const TensorView& view) {
  return 1 << std::countr_zero(reinterpret_cast<std::uintptr_t>(view.data()) | wide);
}

/// 16, or else the elements in 16 bytes, if that divides `number`; else 1.
int divisor_of(i64 number, DType type) {
  if (number % wide == 0) {
    return wide;
  }
  const int line = wide >> std::countr_zero(static_cast<u32>(size_of(type)));
  return (number & (line - 1)) == 0 ? line : 1;
}

/// Every call asks this of every tensor, so it makes no view and no list of strides.
Order order_of(const TensorView& view) {
  const int last = view.rank() - 1;
  const auto is_dense = [&](int swapped) {
    u64 dense_stride = 1;
    for (int step = 0; step <= last; ++step) {
      const int axis = last - (step < 2 ? step ^ swapped : step);
      if (view.extents()[axis] != 1 && std::cmp_not_equal(view.strides()[axis], dense_stride)) {
        return false;
      }
      dense_stride *= static_cast<u64>(view.extents()[axis]);
    }
    return true;
  };
  if (is_dense(0) || view.size() == 0) {
    return Order::row_major;
  }
  return last >= 1 && is_dense(1) ? Order::column_major : Order::any;
}

/// Calls `visit(bit, number)` for each extent, and for each stride unless the extents give those.
template <class Visit>
void for_each_dimension(const TensorView& view, Order order, const Visit& visit) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    visit(static_cast<u16>(1U << axis), view.extents()[axis]);
    if (order == Order::any) {
      visit(static_cast<u16>(1U << (Extents::capacity + axis)), view.strides()[axis]);
    }
  }
}

/// Calls `visit(position, bit, number)` for those of every tensor.
template <class Visit>
void for_each_dimension(Arguments arguments, const Visit& visit) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (const auto* view = std::get_if<TensorView>(&arguments[i])) {
      for_each_dimension(*view, order_of(*view), [&](u16 bit, i64 n) { visit(i, bit, n); });
    }
  }
}

TensorSpec spec_of(const TensorView& view, u16 pins) {
  TensorSpec spec{.order = order_of(view), .alignment = alignment_of(view)};
  std::vector<Dimension> extents;
  std::vector<Dimension> strides;
  for_each_dimension(view, spec.order, [&](u16 bit, i64 number) {
    const bool is_stride = bit >= 1U << Extents::capacity;
    const bool is_static = (pins & bit) != 0 || (is_stride && number == 1);
    (is_stride ? strides : extents)
        .push_back(is_static ? number : dynamic.multiple_of(divisor_of(number, view.dtype())));
  });
  spec.extents = extents;
  return spec.order == Order::any ? spec.strides(strides) : spec;
}

/// All that `spec_of` and the host values tell an expansion, but for the values of the pins.
void write_key(Key& key, const Device& device, std::span<const Parameter> parameters,
               Arguments arguments) {
  key.clear();
  add_number(key, static_cast<i64>(device.id()));
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const auto add = [&]<class T>(const T& value) {
      constexpr bool is_number = std::integral<T> || std::floating_point<T>;
      if (is_number && parameters[i].kind == Parameter::Kind::scalar) {
        key += 's';
        return;
      }
      key += static_cast<char>(arguments[i].index());
      if constexpr (std::same_as<T, TensorView>) {
        const Order order = order_of(value);
        key += {static_cast<char>(value.dtype()), static_cast<char>(value.rank()),
                static_cast<char>(order), static_cast<char>(alignment_of(value))};
        for_each_dimension(value, order, [&](u16 /*bit*/, i64 number) {
          key += static_cast<char>(number == 1 ? 0 : divisor_of(number, value.dtype()));
        });
      } else if constexpr (std::same_as<T, std::string>) {
        add_number(key, std::ssize(value));
        key += value;
      } else if constexpr (is_number) {
        add_number(key, static_cast<i64>(to_bits(value)));
      }
    };
    std::visit(add, arguments[i]);
  }
}

/// Adds the pins, and their values. False if those are all 1, which the key has said already.
bool extend_key(Key& key, Arguments arguments, const Pins& pins) {
  const std::size_t length = key.size();
  for_each_dimension(arguments, [&](std::size_t position, u16 bit, i64 number) {
    if ((pins[position] & bit) != 0 && number != 1) {
      add_number(key, static_cast<i64>(position << 16U | bit));
      add_number(key, number);
    }
  });
  return key.size() > length;
}

/// Expands a function for one call's arguments.
class Expander {
 public:
  Expander(const Function& function, const Target& target, Arguments arguments,
           const Choices& choices)
      : function_(function), target_(target), arguments_(arguments), choices_(choices) {
    check_arguments(function.name, function.parameters, arguments);
  }

  /// Starts from `pins`, which may be empty, and leaves there what was made static.
  Program expand(Pins& pins) const {
    const Pins none(arguments_.size());
    const Pins all(arguments_.size(), 0xFFFF);
    pins.resize(arguments_.size());
    for_each_dimension(arguments_, [&](std::size_t position, u16 bit, i64 number) {
      pins[position] |= choices_.exact || number == 1 ? bit : u16{0};
    });
    if (choices_.exact) {
      return with(pins);
    }
    if (std::optional<Program> program = attempt(pins)) {
      return std::move(*program);
    }
    if (attempt(all)) {
      pins = fewest(all, pins);
      return with(pins);
    }
    // An extent of 1 may be what the function cannot take. If not, the exact shapes' error is the
    // one that no spec would cure.
    if (std::optional<Program> program = pins == none ? std::nullopt : attempt(none)) {
      pins = none;
      return std::move(*program);
    }
    pins = all;
    return with(pins);
  }

 private:
  /// Takes out of `pins` each that is not among `kept`, if the function expands without it.
  [[nodiscard]] Pins fewest(Pins pins, const Pins& kept) const {
    for_each_dimension(arguments_, [&](std::size_t position, u16 bit, i64 /*number*/) {
      Pins fewer = pins;
      fewer[position] ^= bit;
      if ((kept[position] & bit) == 0 && attempt(fewer, false)) {
        pins = fewer;
      }
    });
    return pins;
  }

  [[nodiscard]] std::optional<Program> attempt(const Pins& pins, bool simplify = true) const {
    try {
      return with(pins, simplify);
    } catch (const ExpansionError&) {
      return std::nullopt;
    }
  }

  [[nodiscard]] Program with(const Pins& pins, bool simplify = true) const {
    std::vector<Given> given;
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      if (const auto* view = std::get_if<TensorView>(&arguments_[i])) {
        TensorSpec spec = spec_of(*view, pins[i]);
        spec.in_place_partner = partner_of(function_.parameters[i].name);
        given.emplace_back(TypedSpec{view->dtype(), spec});
      } else {
        given.emplace_back(arguments_[i]);
      }
    }
    return function_.expand({.target = target_, .simplify = simplify}, given);
  }

  /// Empty if it has none, or if that is absent.
  [[nodiscard]] std::string partner_of(const std::string& name) const {
    for (const auto& [written, partner] : choices_.in_place) {
      for (std::size_t i = 0; written == name && i < arguments_.size(); ++i) {
        if (function_.parameters[i].name == partner &&
            std::holds_alternative<TensorView>(arguments_[i])) {
          return partner;
        }
      }
    }
    return {};
  }

  const Function& function_;
  Target target_;
  Arguments arguments_;
  const Choices& choices_;
};

void check_in_place(const Function& function, const Choices& choices) {
  const auto tensor_named = [&](const std::string& name) -> const Parameter& {
    const auto found = std::ranges::find(function.parameters, name, &Parameter::name);
    if (found == function.parameters.end() || found->kind != Parameter::Kind::tensor) {
      throw InputError(concat(function.name, " has no tensor named '", name, "'"));
    }
    return *found;
  };
  for (const auto& [written, partner] : choices.in_place) {
    if (tensor_named(written).access == Access::in) {
      throw InputError(concat(function.name, " does not write '", written,
                              "'; name the output first, and then what it may be the same as"));
    }
    tensor_named(partner);
  }
}

class FunctionSpecialisations final : public Specialisations {
 public:
  FunctionSpecialisations(const Function& function, Choices choices)
      : Specialisations(function.name, function.parameters),
        function_(function),
        choices_(std::move(choices)) {
    check_in_place(function, choices_);
  }

  [[nodiscard]] Kernel with(const Choices& choices) const override {
    return kernel_of(function_, choices);
  }

  std::optional<Executable> find(const Device& device, Arguments given) override {
    thread_local Key key;
    write_key(key, device, parameters, given);
    Cache::Entry entry = cache_.find(key);
    if (entry.pins) {
      extend_key(key, given, *entry.pins);
      entry = cache_.find(key);
    }
    return std::move(entry.executable);
  }

  Executable load(const Device& device, Arguments given) override {
    const Expander expander{function_, device.target(), given, choices_};
    Key key;
    write_key(key, device, parameters, given);
    const std::shared_ptr<const Pins> known = cache_.find(key).pins;
    Pins pins = known ? *known : Pins{};
    const Executable executable = device.load(expander.expand(pins), {.keeps_operations = false});

    Key longer = key;
    if (extend_key(longer, given, pins)) {
      cache_.keep(key, {.pins = std::make_shared<const Pins>(pins)});
    }
    cache_.keep(longer, {.executable = executable});
    return executable;
  }

 private:
  Function function_;
  Choices choices_;
  Cache cache_;
};

}  // namespace

Program specialise(const Function& function, const Target& target, Arguments arguments,
                   const Choices& choices) {
  check_in_place(function, choices);
  Pins pins;
  return Expander{function, target, arguments, choices}.expand(pins);
}

Kernel kernel_of(const Function& function, const Choices& choices) {
  return Kernel{std::make_shared<FunctionSpecialisations>(function, choices)};
}

}  // namespace cubist::loadable
