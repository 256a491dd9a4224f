// Calls of the library's operations. Nothing here knows any one of them.
module;
#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

module cubist.python;

import cubist.dispatch.calls;
import cubist.kernels;

namespace cubist::python {
namespace {

using detail::CallForm;
using detail::concat;

nb::str text_of(std::string_view text) {
  return nb::str(text.data(), text.size());
}

template <class Range, class Convert>
nb::tuple tuple_of(const Range& range, const Convert& convert) {
  nb::list all;
  for (const auto& each : range) {
    all.append(convert(each));
  }
  return nb::tuple(all);
}

nb::tuple tuple_of(std::span<const i64> numbers) {
  return tuple_of(numbers, [](i64 number) { return number; });
}

nb::object object_of(const op::SettingValue& value) {
  if (const auto* word = std::get_if<std::string>(&value)) {
    return text_of(*word);
  }
  if (const auto* list = std::get_if<std::vector<i64>>(&value)) {
    return tuple_of(*list);
  }
  if (const auto* flag = std::get_if<bool>(&value)) {
    return nb::bool_(*flag);
  }
  const auto* real = std::get_if<f64>(&value);
  return real != nullptr ? nb::cast(*real) : nb::cast(std::get<i64>(value));
}

/// Empty unless it is a whole number that i64 holds.
std::optional<i64> integer_of(nb::handle object) {
  if (PyIndex_Check(object.ptr()) == 0 || PyBool_Check(object.ptr())) {
    return std::nullopt;
  }
  const i64 number = PyNumber_AsSsize_t(object.ptr(), PyExc_OverflowError);
  if (PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    return std::nullopt;
  }
  return number;
}

/// Whether the value suits its setting is for the operation's check to say.
std::optional<op::SettingValue> value_of(nb::handle object) {
  if (PyBool_Check(object.ptr())) {
    return object.is(Py_True);
  }
  if (PyFloat_Check(object.ptr())) {
    return PyFloat_AsDouble(object.ptr());
  }
  if (nb::isinstance<nb::str>(object)) {
    const char* const word = nb::borrow<nb::str>(object).c_str();
    return word != nullptr ? std::string{word} : throw nb::python_error();
  }
  if (const std::optional<i64> number = integer_of(object)) {
    return *number;
  }
  if (nb::isinstance<nb::tuple>(object) || nb::isinstance<nb::list>(object)) {
    std::vector<i64> numbers;
    for (const nb::handle each : object) {
      const std::optional<i64> number = integer_of(each);
      if (!number) {
        return std::nullopt;
      }
      numbers.push_back(*number);
    }
    return numbers;
  }
  const nb::object plain = python_function("_dtypes", "plain_number")(object);
  return plain.is_none() ? std::nullopt : value_of(plain);
}

void note(CallForm& form, const op::SettingValue& value) {
  const auto note_all = [&](const auto& items) {
    form.note(std::ssize(items));
    for (const auto item : items) {
      form.note(static_cast<i64>(item));
    }
  };
  form.note(static_cast<i64>(value.index()));
  if (const auto* word = std::get_if<std::string>(&value)) {
    note_all(*word);
  } else if (const auto* list = std::get_if<std::vector<i64>>(&value)) {
    note_all(*list);
  } else if (const auto* real = std::get_if<f64>(&value)) {
    form.note(std::bit_cast<i64>(*real));
  } else {
    const auto* flag = std::get_if<bool>(&value);
    form.note(flag != nullptr ? i64{*flag} : std::get<i64>(value));
  }
}

/// The program that a GPU of the simulator's kind would run. Each size class is expanded once.
std::shared_ptr<const Program> program_for(const op::AnyCall& call, const Device& simulator) {
  using Problem = op::detail::ProblemPointer;
  const auto precedes = [](const Problem& a, const Problem& b) { return a->precedes(*b); };
  using Programs = std::map<Problem, std::shared_ptr<const Program>, decltype(precedes)>;
  static auto& all = *new std::map<std::pair<u64, const op::Operation*>, Programs>;
  constexpr std::size_t most_programs = 64;

  const op::detail::Choice choice = op::detail::choose(call.problem(), simulator, {});
  Programs& programs = all[{simulator.id(), &call.operation()}];
  if (const auto found = programs.find(choice.problem); found != programs.end()) {
    return found->second;
  }
  std::shared_ptr<const Program> program;
  {
    const WithoutGil released;
    program =
        std::make_shared<const Program>(choice.problem->program(simulator.target(), choice.config));
  }
  if (programs.size() >= most_programs) {
    programs.clear();
  }
  return programs[choice.problem] = program;
}

/// A call has one value for each operand that is no list, then for each setting, and then the first
/// output's type. An output's value is an array, True to ask for it, or else None or False.
using Values = std::span<const nb::handle>;

constexpr std::size_t most_values = 32;

/// What calls share if they differ only in their addresses.
struct Plan {
  u64 number = detail::new_call_owner();
  op::SettingValues settings;
  std::vector<nb::object> allocators;  ///< for each tensor of the call; null if it was given
  std::vector<TensorView> layouts;
  std::optional<i64> workspace_bytes;
};

/// The tensors of one call, in the order of the operation's operands.
struct Tensors {
  std::array<u8, most_values> operands{};
  std::vector<TensorView> views;
  u64 inferred = 0;  ///< a bit for each that is left to the check

  [[nodiscard]] bool is_inferred(std::size_t place) const { return (inferred >> place & 1) != 0; }
};

class Operation {
 public:
  explicit Operation(const op::Operation& described) : described_(&described) {
    std::ranges::copy_if(described.operands, std::back_inserter(operands_),
                         [](const op::OperandInfo& operand) { return !operand.is_list; });
    for (const op::OperandInfo& operand : operands_) {
      if (!operand.is_optional && operand.access != Access::out) {
        required_.push_back(count_);
      } else {
        places_[text_of(operand.name)] = count_;
      }
      ++count_;
    }
    for (const op::SettingInfo& setting : described.settings) {
      places_[text_of(setting.name)] = count_++;
    }
    places_["out_dtype"] = count_++;
    if (count_ > most_values) {
      throw InternalError(concat(described.name, " has over ", most_values, " parameters"));
    }
  }

  [[nodiscard]] nb::tuple describe() const {
    const auto of_operand = [](const op::OperandInfo& operand) {
      const char* const read = operand.access == Access::in ? "in" : "in_out";
      return nb::make_tuple(text_of(operand.name), operand.access == Access::out ? "out" : read,
                            operand.is_optional);
    };
    const auto of_setting = [](const op::SettingInfo& setting) {
      constexpr std::array kinds{"flag", "integer", "real", "choice", "integers"};
      return nb::make_tuple(text_of(setting.name), text_of(setting.help),
                            kinds.at(static_cast<std::size_t>(setting.kind)), setting.count,
                            tuple_of(setting.choices, text_of),
                            setting.fallback ? object_of(*setting.fallback) : nb::none());
    };
    return nb::make_tuple(text_of(described_->name), text_of(described_->summary),
                          tuple_of(operands_, of_operand),
                          tuple_of(described_->settings, of_setting));
  }

  /// The type and shape of each output, for a call with a type and a shape in place of each array.
  [[nodiscard]] nb::list infer(const nb::tuple& all) const {
    const std::vector<nb::handle> values = values_in(all);
    const auto layout_of = [](nb::handle given, const op::OperandInfo& /*operand*/) {
      return TensorView{nullptr, dtype_of_object(given[0]), extents_of(given[1])};
    };
    const op::AnyCall checked =
        described_->check(request_of(tensors_of(values, layout_of), values));
    nb::list outputs;
    for (const op::Operand& operand : checked.operands()) {
      if (operand.access == Access::out) {
        outputs.append(nb::make_tuple(text_of(name_of(operand.view.dtype())),
                                      tuple_of(operand.view.extents())));
      }
    }
    return outputs;
  }

  nb::object call(const nb::tuple& values, bool is_dispatched) {
    return call_with(values_in(values), is_dispatched);
  }

  /// `NotImplemented` unless `arrays` are the required operands, and `named` are other values.
  nb::object call_plainly(const nb::tuple& arrays, const nb::dict& named) {
    if (arrays.size() != required_.size()) {
      return nb::not_implemented();
    }
    std::array<nb::handle, most_values> values;
    values.fill(Py_None);
    for (std::size_t i = 0; const nb::handle array : arrays) {
      values[required_[i++]] = array;
    }
    for (const auto [name, value] : named) {
      PyObject* const place = PyDict_GetItem(places_.ptr(), name.ptr());
      if (place == nullptr) {
        return nb::not_implemented();
      }
      values[PyLong_AsSize_t(place)] = value;
    }
    return call_with(std::span{values}.first(count_), false);
  }

 private:
  [[nodiscard]] std::vector<nb::handle> values_in(const nb::tuple& all) const {
    if (all.size() != count_) {
      throw nb::type_error("a call has one value for each parameter");
    }
    std::vector<nb::handle> values(count_);
    for (std::size_t i = 0; const nb::handle value : all) {
      values[i++] = value;
    }
    return values;
  }

  nb::object call_with(Values values, bool is_dispatched) {
    Arrays arrays{described_->name.c_str(), is_dispatched};
    const auto view_of = [&](nb::handle given, const op::OperandInfo& operand) {
      return arrays.view(given, operand.name, operand.access);
    };
    Tensors tensors = tensors_of(values, view_of);
    if (arrays.is_intercepted()) {
      return nb::not_implemented();
    }
    const std::shared_ptr<Plan> plan = plan_for(arrays, tensors, values);

    nb::object results;
    int count = 0;
    for (std::size_t i = 0; i < tensors.views.size(); ++i) {
      const int operand = tensors.operands[i];
      if (operands_[operand].access != Access::out) {
        continue;
      }
      const nb::object result =
          tensors.is_inferred(i) ? plan->allocators[i]() : nb::borrow(values[operand]);
      if (tensors.is_inferred(i)) {
        tensors.views[i] = arrays.view_of_new(result, plan->layouts[i]);
      }
      if (++count == 2) {
        results = nb::make_tuple(results);
      }
      results = count == 1 ? result : results + nb::make_tuple(result);
    }
    run(arrays, *plan, tensors);
    return count == 0 ? nb::none() : results;
  }

  template <class ViewOf>
  Tensors tensors_of(Values values, const ViewOf& view_of) const {
    Tensors tensors;
    tensors.views.reserve(4);
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      const op::OperandInfo& operand = operands_[i];
      const nb::handle value = values[i];
      const bool is_output = operand.access == Access::out;
      if (operand.is_optional && (value.is_none() || (is_output && value.is(Py_False)))) {
        continue;
      }
      const bool is_inferred = is_output && value.is(operand.is_optional ? Py_True : Py_None);
      tensors.inferred |= u64{is_inferred} << tensors.views.size();
      tensors.operands[tensors.views.size()] = static_cast<u8>(i);
      tensors.views.push_back(is_inferred ? TensorView{} : view_of(value, operand));
    }
    return tensors;
  }

  /// Calls `visit(setting, value)` for each that is not None.
  template <class Visit>
  void for_each_setting(Values values, const Visit& visit) const {
    for (std::size_t place = operands_.size(); const op::SettingInfo& info : described_->settings) {
      const nb::handle object = values[place++];
      if (object.is_none()) {
        continue;
      }
      const std::optional<op::SettingValue> value = value_of(object);
      if (!value) {
        throw nb::type_error(concat(described_->name, "'s ", info.name, " cannot be ",
                                    nb::repr(object).c_str(), "; see help(cubist.",
                                    described_->name, ")")
                                 .c_str());
      }
      visit(info, *value);
    }
  }

  [[nodiscard]] op::Request request_of(const Tensors& tensors, Values values) const {
    op::Request request;
    if (const nb::handle type = values.back(); !type.is_none()) {
      request.out_dtype = dtype_of_object(type);
    }
    bool is_first_output = true;
    for (std::size_t i = 0; i < tensors.views.size(); ++i) {
      const op::OperandInfo& operand = operands_[tensors.operands[i]];
      const TensorView& view = tensors.views[i];
      const bool takes_type =
          operand.access == Access::out && std::exchange(is_first_output, false);
      if (tensors.is_inferred(i)) {
        request.wanted.push_back(operand.name);
        continue;
      }
      if (takes_type && request.out_dtype.value_or(view.dtype()) != view.dtype()) {
        throw InputError(concat(described_->name, ": out_dtype is ", name_of(*request.out_dtype),
                                ", but ", operand.name, " is ", view.describe()));
      }
      request.tensors[operand.name] = view;
    }
    const auto keep = [&](const op::SettingInfo& info, const op::SettingValue& value) {
      request.settings[info.name] = value;
    };
    for_each_setting(values, keep);
    request.settings = with_assumptions(request);
    return request;
  }

  /// Settings that follow from the tensors are assumed as the command assumes them. What it refuses
  /// is left to the check, whose words are not about files and flags.
  [[nodiscard]] op::SettingValues with_assumptions(const op::Request& request) const {
    try {
      return described_->for_command(request).settings;
    } catch (const InputError&) {
      return request.settings;
    }
  }

  [[nodiscard]] CallForm form_of(Arrays& arrays, const Tensors& tensors, Values values) {
    CallForm form = op::detail::begin_form(*described_, arrays.device());
    std::array<void*, most_values> addresses;
    form.note(arrays.origin());
    form.note(static_cast<i64>(tensors.inferred << 8 | tensors.views.size()));
    for (std::size_t i = 0; i < tensors.views.size(); ++i) {
      const TensorView& view = tensors.views[i];
      addresses[i] = view.data();
      form.note((std::ranges::find(addresses, addresses[i]) - addresses.begin()) << 8 |
                tensors.operands[i]);
      if (!tensors.is_inferred(i)) {
        form.note(view);
      }
    }
    const nb::handle type = values.back();
    if (!type.is_none() && !type.is(last_out_dtype_)) {
      last_dtype_ = dtype_of_object(type);
      last_out_dtype_ = nb::borrow(type);
    }
    form.note(type.is_none() ? -1 : static_cast<i64>(last_dtype_));
    const auto note_setting = [&](const op::SettingInfo& info, const op::SettingValue& value) {
      form.note(&info - described_->settings.data());
      note(form, value);
    };
    for_each_setting(values, note_setting);
    return form;
  }

  std::shared_ptr<Plan> plan_for(Arrays& arrays, const Tensors& tensors, Values values) {
    const CallForm form = form_of(arrays, tensors, values);
    if (form.is_whole()) {
      if (const auto found = plans_.find(form.words()); found != plans_.end()) {
        return found->second;
      }
    }
    const op::Request request = request_of(tensors, values);
    const op::AnyCall checked = described_->check(request);
    const auto plan = std::make_shared<Plan>();
    plan->settings = request.settings;
    for (std::size_t i = 0; i < tensors.views.size(); ++i) {
      const TensorView& layout = plan->layouts.emplace_back(checked.operands().at(i).view);
      plan->allocators.push_back(tensors.is_inferred(i) ? arrays.allocator(layout) : nb::object{});
    }
    if (plans_.size() >= detail::most_forms) {
      const auto forgotten = std::exchange(plans_, {});
    }
    if (form.is_whole()) {
      plans_.insert_or_assign({form.words().begin(), form.words().end()}, plan);
    }
    return plan;
  }

  void run(Arrays& arrays, Plan& plan, Tensors& tensors) const {
    const auto check = [&] {
      op::Request request{.settings = plan.settings};
      for (std::size_t i = 0; i < tensors.views.size(); ++i) {
        request.tensors[operands_[tensors.operands[i]].name] = tensors.views[i];
      }
      return described_->check(request);
    };
    const Device& device = arrays.device();
    if (arrays.is_on_host()) {
      if (const op::AnyCall checked = check(); !checked.problem()->is_empty()) {
        arrays.simulate(*program_for(checked, device), checked.arguments());
      }
      return;
    }

    // The core remembers calls by their tensors, and here by the plan that has their settings.
    op::RunOptions options{.stream = arrays.stream()};
    const op::detail::Slot slot{"tensors", &tensors.views};
    const auto invoke = [&](const auto& action) {
      const WithoutGil released;
      CallForm form = op::detail::begin_form(*described_, device);
      form.note(~static_cast<i64>(plan.number));
      return action({device, options, {&slot, 1}, form, false, std::cref(check)});
    };
    if (!plan.workspace_bytes) {
      plan.workspace_bytes = invoke(op::detail::workspace_bytes);
    }
    options.workspace = arrays.workspace(*plan.workspace_bytes);
    invoke(op::detail::run);
    arrays.finish();
  }

  const op::Operation* described_;
  std::vector<op::OperandInfo> operands_;
  std::size_t count_ = 0;  ///< of a call's values
  std::vector<std::size_t> required_;
  nb::dict places_;  ///< of the others, by name
  detail::ByForm<std::shared_ptr<Plan>> plans_;
  nb::object last_out_dtype_;
  DType last_dtype_ = DType::f32;
};

}  // namespace

void bind_operations(nb::module_& module) {
  nb::class_<Operation>(module, "Operation")
      .def("describe", &Operation::describe)
      .def("infer", &Operation::infer)
      .def("call", &Operation::call)
      .def("call_plainly", &Operation::call_plainly);
  const auto wrap = [](const op::Operation* operation) { return Operation{*operation}; };
  module.attr("operations") = tuple_of(library::operations(), wrap);
}

}  // namespace cubist::python
