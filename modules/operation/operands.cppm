// An operation's tensors as a caller gives them.
module;
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

export module cubist.operation.core:operands;

import cubist.runtime;
import :settings;

export namespace cubist {

using NamedTensors = std::map<std::string, TensorView>;

}  // namespace cubist

export namespace cubist::op {

/// An output, which the caller either gives or leaves to the operation's check to infer.
class OutputView : public TensorView {
 public:
  /// What the check found for an output that was not given.
  struct Inference {
    std::optional<DType> requested;
    std::optional<TensorView> layout;
  };

  OutputView() = default;
  OutputView(TensorView view) : TensorView(std::move(view)) {}
  OutputView(const Tensor& tensor) : TensorView(tensor) {}

  OutputView& operator=(const TensorView& view) {
    TensorView::operator=(view);
    return *this;
  }

  /// A check calls it before it looks at the view. One that was given must have these extents. Any
  /// other becomes a dense layout with them, of `dtype` unless the caller asked for another type.
  void infer(DType dtype, const Extents& extents);

  /// The same, for an output that can have no other type.
  void infer_exactly(DType dtype, const Extents& extents);

  [[nodiscard]] bool is_given() const { return inference == nullptr; }

  const char* name = "out";
  std::shared_ptr<Inference> inference;
};

/// A tensor that is read and written.
struct InOutView : TensorView {
  InOutView() = default;
  InOutView(TensorView view) : TensorView(std::move(view)) {}
  InOutView(const Tensor& tensor) : TensorView(tensor) {}
};

struct OperandInfo {
  std::string name;
  Access access = Access::in;
  bool is_optional = false;
  bool is_list = false;  ///< of tensors called "x0", "x1" and so on
};

/// A call of an operation, by names. Its tensors need no memory.
struct Request {
  NamedTensors tensors;  ///< the outputs that are left out are inferred
  SettingValues settings;
  std::optional<DType> out_dtype;   ///< of the first output, if that is inferred
  std::vector<std::string> wanted;  ///< the optional outputs to infer too
};

// Unless GCC 15 declares the constructors here, it deletes them in a file without <map>.
static_assert(std::is_copy_constructible_v<Request> && std::is_move_constructible_v<Request>);

/// One tensor of a call.
struct Operand {
  std::string name;
  Access access = Access::in;
  TensorView view;
};

}  // namespace cubist::op

export namespace cubist::op::detail {

/// A member of an operation's `Operands<Views>`.
struct Slot {
  const char* name;
  std::variant<TensorView*, std::optional<TensorView>*, std::vector<TensorView>*, OutputView*,
               std::optional<OutputView>*, InOutView*, std::optional<InOutView>*,
               std::optional<KernelArgument>*>
      member;
};

using Slots = std::span<const Slot>;

/// Calls `visit(view, access, position in a list or -1)` for each tensor that the member holds.
template <class Visit>
void for_each_view(const Slot& slot, const Visit& visit) {
  const auto of_member = [&]<class Member>(Member* member) {
    const auto one = [&]<class View>(const View& view) {
      if constexpr (std::is_base_of_v<TensorView, View>) {
        constexpr Access written = std::is_same_v<View, OutputView> ? Access::out : Access::in_out;
        visit(view, std::is_same_v<View, TensorView> ? Access::in : written, -1);
      }
    };
    if constexpr (std::is_base_of_v<TensorView, Member>) {
      one(*member);
    } else if constexpr (std::is_same_v<Member, std::vector<TensorView>>) {
      for (int position = 0; const TensorView& view : *member) {
        visit(view, Access::in, position++);
      }
    } else if (*member) {
      one(**member);
    }
  };
  std::visit(of_member, slot.member);
}

std::vector<OperandInfo> operand_infos(Slots slots);
std::vector<Operand> operands_in(Slots slots);

/// Throws an `InputError` for a tensor that is missing, or that the operation does not have.
void assign(const std::string& operation, Slots slots, const Request& request);

/// Replaces the request's inputs, and its wanted outputs, by those of the slots.
void take_inputs(Request& request, Slots slots);

/// Before a check: tells each output its name. After it: gives each its inferred layout, and
/// refuses one whose elements overlap.
void name_outputs(Slots slots);
void settle_outputs(const std::string& operation, Slots slots);

}  // namespace cubist::op::detail
