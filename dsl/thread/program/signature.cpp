module;
#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

using ir::ExpressionKind;

std::vector<ir::Argument>& arguments() {
  return Expansion::current().program.plan.arguments;
}

int add_argument(ir::Argument argument) {
  const auto number = static_cast<int>(arguments().size());
  if (argument.name.empty()) {
    argument.name = default_argument_name(argument, number);
  }
  arguments().push_back(std::move(argument));
  return number;
}

/// Builds one tensor argument, with a launch check for each thing that it assumes.
class TensorArgument {
 public:
  TensorArgument(const TensorParameter& parameter, TensorSpec spec)
      : parameter_(parameter), spec_(std::move(spec)) {
    const int rank = settle_rank();
    number_ = add_argument(
        {.name = spec_.name, .type = parameter.type, .rank = rank, .access = parameter.access});
    name_ = arguments().back().name;
    for (int axis = 0; axis < rank; ++axis) {
      extents_.push_back(extent(axis));
      is_empty_ = is_empty_ | (extents_.back() == 0);
    }
  }

  AnyTensor build() {
    const Size address = given(ExpressionKind::address, 0);
    AnyTensor tensor = AnyTensor::dense(
        name_, parameter_.type, GlobalStorage{.address = address, .argument = number_}, extents_);
    tensor.alignment =
        std::max(spec_.alignment, parameter_.demands_tma ? 16 : size_of(parameter_.type));
    if (!std::has_single_bit(static_cast<u32>(tensor.alignment))) {
      refuse("the alignment of ", name_, " must be a power of two, not ", tensor.alignment);
    }
    if (tensor.alignment > size_of(parameter_.type)) {
      require((address % tensor.alignment == 0) | is_empty_,
              concat(name_, " must start at a multiple of ", tensor.alignment,
                     " bytes, but is {} past one"),
              {address % tensor.alignment});
    }
    settle_strides(tensor);
    if (parameter_.demands_tma) {
      demand_tma(tensor, is_empty_, parameter_.access != Access::in);
    }
    return tensor;
  }

 private:
  [[nodiscard]] int settle_rank() const {
    const std::string what =
        spec_.name.empty() ? concat("argument ", arguments().size()) : spec_.name;
    if (parameter_.rank == any_rank && !spec_.extents) {
      refuse(what, " has any_rank, so it needs a spec with its shape");
    }
    const auto rank = spec_.extents ? static_cast<int>(spec_.extents->size()) : parameter_.rank;
    if (parameter_.rank != any_rank && rank != parameter_.rank) {
      refuse(what, " has rank ", parameter_.rank, ", but its spec has ", rank, " extents");
    }
    if (spec_.given_strides && std::cmp_not_equal(spec_.given_strides->size(), rank)) {
      refuse(what, " has rank ", rank, ", but its spec has ", spec_.given_strides->size(),
             " strides");
    }
    if (rank > ir::max_rank) {
      refuse(what, " has rank ", rank, ", but the most is ", ir::max_rank);
    }
    return rank;
  }

  [[nodiscard]] Size given(ExpressionKind kind, int axis) const {
    return Size::from_plan({.kind = kind, .argument = number_, .axis = axis});
  }

  /// `actual`, or the number that it is promised to be. The check passes whenever `moot` holds.
  [[nodiscard]] static Size promised(const Dimension& promise, const Size& actual,
                                     const std::string& what, const Condition& moot) {
    if (promise.value < 0 && promise.value) {
      refuse(what, " cannot be ", *promise.value,
             "; for one that is known at launch, write dynamic");
    }
    if (promise.multiple < 1) {
      refuse(what, " cannot be a multiple of ", promise.multiple);
    }
    if (promise.value) {
      require((actual == *promise.value) | moot,
              concat(what, " is {}, but the kernel was expanded for ", *promise.value), {actual});
      return *promise.value;
    }
    require(
        (actual % promise.multiple == 0) | moot,
        concat(what, " is {}, but the kernel was expanded for a multiple of ", promise.multiple),
        {actual});
    return actual.assuming_multiple_of(promise.multiple);
  }

  [[nodiscard]] Size extent(int axis) const {
    return promised(spec_.extents ? (*spec_.extents)[axis] : dynamic,
                    given(ExpressionKind::extent, axis), concat("extent ", axis, " of ", name_),
                    Condition{0});
  }

  void settle_strides(AnyTensor& tensor) const {
    const int rank = tensor.rank();
    if (spec_.order == TensorSpec::Order::column_major && rank >= 2) {
      tensor.axes[rank - 2].stride = 1;
      tensor.axes[rank - 1].stride = extents_[rank - 2];
    }
    for (int axis = 0; axis < rank; ++axis) {
      const Size actual = given(ExpressionKind::stride, axis);
      const Condition moot = (extents_[axis] <= 1) | is_empty_;
      const std::string what = concat("stride ", axis, " of ", name_);
      Size& stride = tensor.axes[axis].stride;
      if (spec_.given_strides) {
        stride = promised((*spec_.given_strides)[axis], actual, what, moot);
      } else if (spec_.order != TensorSpec::Order::any) {
        require(
            (actual == stride) | moot,
            concat(what, " is {}, but the kernel was expanded for a dense tensor, where it is {}"),
            {actual, stride});
      } else {
        const bool contiguous = parameter_.demands_tma && axis == rank - 1;
        stride = promised(contiguous ? Dimension{1} : dynamic, actual, what, moot);
      }
    }
  }

  TensorParameter parameter_;
  TensorSpec spec_;
  int number_ = 0;
  std::string name_;
  std::vector<Size> extents_;
  Condition is_empty_{0};
};

}  // namespace

template <class Kind>
const Kind* Signature::take() {
  const Kind* next = taken_ < specs_.size() ? std::get_if<Kind>(&specs_[taken_]) : nullptr;
  taken_ += next != nullptr ? 1 : 0;
  return next;
}

AnyTensor Signature::tensor(const TensorParameter& parameter) {
  const auto* spec = take<TensorSpec>();
  if (spec != nullptr && !spec->in_place_partner.empty()) {
    in_place_.emplace_back(arguments().size(), spec->in_place_partner);
  }
  return TensorArgument{parameter, spec != nullptr ? *spec : TensorSpec{}}.build();
}

AnyValue Signature::scalar(DType type) {
  const auto* spec = take<ScalarSpec>();
  const int number =
      add_argument({.name = spec != nullptr ? spec->name : "", .type = type, .is_tensor = false});
  Expansion& expansion = Expansion::current();
  return {
      .kind = AnyValue::Kind::from_plan,
      .type = type,
      .owner = expansion.serial(),
      .payload = ir::index(expansion.intern({.kind = ExpressionKind::scalar, .argument = number}))};
}

Size Signature::size() {
  scalar(DType::i64);
  return Size::from_plan(
      {.kind = ExpressionKind::scalar, .argument = static_cast<int>(arguments().size()) - 1});
}

bool Signature::skip_absent() {
  return take<std::nullopt_t>() != nullptr;
}

const void* Signature::host_value(const char* type) {
  const auto* value = take<HostValue>();
  if (value == nullptr || value->type != type) {
    refuse(
        "the kernel has a host parameter, whose value must be given after it, in order and with "
        "exactly its type; for one that is set at launch, declare a Value<T> or a Size");
  }
  return value->object;
}

void Signature::finish() {
  if (taken_ < specs_.size()) {
    refuse("spec ", taken_ + 1, " of ", specs_.size(),
           " fits no parameter of the kernel; specs follow the order of the parameters");
  }
  for (const auto& [number, partner] : in_place_) {
    const auto found = std::ranges::find(arguments(), partner, &ir::Argument::name);
    if (found == arguments().end()) {
      refuse(arguments()[number].name, " is in place with ", partner,
             ", but no argument has that name");
    }
    arguments()[number].in_place_with = static_cast<int>(found - arguments().begin());
  }
}

}  // namespace cubist::detail
