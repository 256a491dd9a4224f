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
import cubist.files;
import cubist.kernels;

namespace cubist::python {
namespace {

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
  if (nb::isinstance<nb::str>(object)) {
    Py_ssize_t size = 0;
    const char* const word = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
    return word != nullptr ? std::string(word, size) : throw nb::python_error();
  }
  if (PyFloat_Check(object.ptr())) {
    return PyFloat_AsDouble(object.ptr());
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

void note(Key& key, const op::SettingValue& value) {
  key.note(static_cast<i64>(value.index()));
  if (const auto* word = std::get_if<std::string>(&value)) {
    key.note(std::ssize(*word));
    for (std::size_t first = 0; first < word->size(); first += sizeof(i64)) {
      std::array<char, sizeof(i64)> letters{};
      word->copy(letters.data(), letters.size(), first);
      key.note(std::bit_cast<i64>(letters));
    }
  } else if (const auto* list = std::get_if<std::vector<i64>>(&value)) {
    key.note(std::ssize(*list));
    for (const i64 number : *list) {
      key.note(number);
    }
  } else if (const auto* real = std::get_if<f64>(&value)) {
    key.note(std::bit_cast<i64>(*real));
  } else {
    const auto* flag = std::get_if<bool>(&value);
    key.note(flag != nullptr ? i64{*flag} : std::get<i64>(value));
  }
}

/// Each size class is expanded once, and classes that have the same code share its executable.
Executable executable_for(const op::AnyCall& call, const Device& device) {
  using Problem = op::detail::ProblemPointer;
  const auto precedes = [](const Problem& a, const Problem& b) { return a->precedes(*b); };
  struct Loaded {
    std::map<Problem, Executable, decltype(precedes)> by_class;
    std::map<std::pair<u64, std::size_t>, Executable> by_code;  ///< by two hashes
  };
  static auto& all = *new std::map<std::pair<u64, const op::Operation*>, Loaded>;

  const op::detail::Choice choice = op::detail::choose(call.problem(), device, {});
  Loaded& loaded = all[{device.id(), &call.operation()}];
  if (const auto found = loaded.by_class.find(choice.problem); found != loaded.by_class.end()) {
    return found->second;
  }
  std::optional<WithoutGil> released{std::in_place};
  Program program = choice.problem->program(device.target(), choice.config);
  const std::string text = describe(program);
  const std::pair code{detail::checksum(text), std::hash<std::string>{}(text)};
  released.reset();
  if (std::ssize(loaded.by_class) >= op::default_cache_limit) {
    loaded.by_class.clear();
    loaded.by_code.clear();
  }
  auto found = loaded.by_code.find(code);
  if (found == loaded.by_code.end()) {
    released.emplace();
    const Executable executable = device.load(std::move(program), {.keeps_operations = false});
    released.reset();
    found = loaded.by_code.try_emplace(code, executable).first;
  }
  return loaded.by_class.try_emplace(choice.problem, found->second).first->second;
}

/// A call has one value for each operand that is no list, then for each setting, and then the first
/// output's type. An output's value is an array, True to ask for it, or else None or False.
using Values = std::span<const nb::handle>;

constexpr std::size_t most_values = 32;

/// Of a call's tensors, by their places among its values.
using Addresses = std::array<void*, most_values>;

struct Output {
  std::size_t place = 0;
  nb::object allocator;  ///< null if it is given
  DType type = DType::u8;
};

/// What calls share if they differ only in their addresses.
struct Plan {
  std::vector<Output> outputs;
  std::optional<Executable> executable;  ///< absent if there is nothing to compute
  std::vector<KernelArgument> arguments;
  std::vector<int> sources;  ///< each argument's place among the values; -1 for a number
  i64 workspace_bytes = 0;
  const char* objection_to_capture = nullptr;
  bool is_kept_for_graphs = false;

  /// A copy of `arguments` that a call takes while it launches, since other threads may run then.
  std::vector<KernelArgument> spare;

  void launch(Arrays& arrays, const Addresses& addresses) {
    if (!executable) {
      return;
    }
    if (objection_to_capture != nullptr && arrays.device().is_capturing(arrays.stream())) {
      throw InputError(objection_to_capture);
    }
    is_kept_for_graphs = is_kept_for_graphs || arrays.keep_for_graphs(*executable);
    std::vector<KernelArgument> own = spare.empty() ? arguments : std::exchange(spare, {});
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (sources[i] >= 0 && own[i].tensor.data() != addresses[sources[i]]) {
        own[i].tensor = own[i].tensor.at_address(addresses[sources[i]]);
      }
    }
    arrays.launch(*executable, own, workspace_bytes);
    spare = std::move(own);
  }
};

/// One result is itself, and several are a tuple.
void add_result(nb::object& results, const nb::object& result, std::size_t count) {
  if (count == 1) {
    results = result;
  } else {
    results = results.is_valid() ? results + nb::make_tuple(result) : nb::make_tuple(result);
  }
}

/// The tensors of one call, in the order of the operation's operands.
struct Tensors {
  std::array<u8, most_values> operands{};
  std::vector<TensorView> views;
  u64 inferred = 0;  ///< a bit for each that is left to the check

  [[nodiscard]] bool is_inferred(std::size_t place) const { return (inferred >> place & 1) != 0; }
};

enum class Use : u8 { absent, inferred, given };

Use use_of(const op::OperandInfo& operand, nb::handle value) {
  const bool is_output = operand.access == Access::out;
  if (operand.is_optional && (value.is_none() || (is_output && value.is(Py_False)))) {
    return Use::absent;
  }
  return is_output && value.is(operand.is_optional ? Py_True : Py_None) ? Use::inferred
                                                                        : Use::given;
}

/// With the first tensor that has its address, since a check may see that it works in place.
void note_place(Key& key, std::size_t place, Use use, const Addresses& addresses) {
  const auto twin = std::ranges::find(addresses, addresses[place]) - addresses.begin();
  key.note(twin << 16 | static_cast<i64>(place) << 8 | static_cast<i64>(use));
}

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
      defaulted_ |= u64{setting.fallback.has_value()} << count_;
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
    std::shared_ptr<Plan> plan;
    return call_with(values_in(values), is_dispatched, plan);
  }

  /// A null object unless the call has the required operands by position, other values by name,
  /// and plain tensors on a GPU as its arrays.
  nb::object call_plainly(Objects arrays, PyObject* names, Objects named) {
    if (arrays.size() != required_.size()) {
      return {};
    }
    std::array<nb::handle, most_values> values;
    values.fill(Py_None);
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      values[required_[i]] = arrays[i];
    }
    for (Py_ssize_t i = 0; i < std::ssize(named); ++i) {
      PyObject* const place = PyDict_GetItem(places_.ptr(), PyTuple_GetItem(names, i));
      if (place == nullptr) {
        return {};
      }
      const std::size_t index = PyLong_AsSize_t(place);
      if (named[i] == Py_None && (defaulted_ >> index & 1) != 0) {
        return {};  // for Python to refuse
      }
      values[index] = named[i];
    }
    return call_on_tensors(std::span{values}.first(count_));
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

  /// The same as `call_with`, but a call like an earlier one makes no views.
  nb::object call_on_tensors(Values values) {
    Arrays arrays{described_->name.c_str(), false};
    Key key;
    Addresses addresses{};
    for (std::size_t place = 0; const op::OperandInfo& operand : operands_) {
      const Use use = use_of(operand, values[place]);
      if (use == Use::given) {
        const std::optional<void*> address = arrays.note_tensor(values[place], operand.access, key);
        if (!address) {
          return {};
        }
        addresses[place] = *address;
      }
      if (use != Use::absent) {
        note_place(key, place, use, addresses);
      }
      ++place;
    }
    note_settings(key, values);

    std::shared_ptr<Plan> plan = find_plan(key);
    if (plan == nullptr) {
      const nb::object results = call_with(values, false, plan);
      keep_plan(key, plan);
      return plan != nullptr ? results : nb::object{};
    }
    nb::object results;
    for (const Output& output : plan->outputs) {
      const bool is_new = output.allocator.is_valid();
      const nb::object result = is_new ? result_of(PyObject_CallNoArgs(output.allocator.ptr()))
                                       : nb::borrow(values[output.place]);
      if (is_new) {
        addresses[output.place] = address_of_new(result);
      }
      add_result(results, result, plan->outputs.size());
    }
    plan->launch(arrays, addresses);
    return results.is_valid() ? results : nb::none();
  }

  /// Sets `plan`, unless the call is intercepted.
  nb::object call_with(Values values, bool is_dispatched, std::shared_ptr<Plan>& plan) {
    Arrays arrays{described_->name.c_str(), is_dispatched};
    const auto view_of = [&](nb::handle given, const op::OperandInfo& operand) {
      return arrays.view(given, operand.name, operand.access);
    };
    const Tensors tensors = tensors_of(values, view_of);
    if (arrays.is_intercepted()) {
      return nb::not_implemented();
    }
    Addresses addresses{};
    Key key = key_of(arrays, tensors, addresses);
    note_settings(key, values);
    plan = find_plan(key);

    std::optional<op::Request> request;
    std::vector<Output> outputs;
    if (plan == nullptr) {
      request = request_of(tensors, values);
      outputs = outputs_of(arrays, tensors, described_->check(*request));
    } else {
      outputs = plan->outputs;
    }
    nb::object results;
    for (Output& output : outputs) {
      const bool is_new = output.allocator.is_valid();
      const nb::object result = is_new ? output.allocator() : nb::borrow(values[output.place]);
      add_result(results, result, outputs.size());
      if (!is_new) {
        continue;
      }
      // JAX may give a narrower type than was asked for, and another at each call.
      const TensorView view = arrays.view_of_new(result);
      if (std::exchange(output.type, view.dtype()) != view.dtype() && !request) {
        plans_.clear();
        return call_with(values, is_dispatched, plan);
      }
      addresses[output.place] = view.data();
      if (request) {
        request->tensors[operands_[output.place].name] = view;
      }
    }
    if (request) {
      plan = plan_of(described_->check(*request), arrays.device(), addresses);
      plan->outputs = std::move(outputs);
      keep_plan(key, plan);
    }
    plan->launch(arrays, addresses);
    return results.is_valid() ? results : nb::none();
  }

  template <class ViewOf>
  Tensors tensors_of(Values values, const ViewOf& view_of) const {
    Tensors tensors;
    tensors.views.reserve(4);
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      const op::OperandInfo& operand = operands_[i];
      const nb::handle value = values[i];
      const Use use = use_of(operand, value);
      if (use == Use::absent) {
        continue;
      }
      const bool is_inferred = use == Use::inferred;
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

  /// Its first word is never negative, as that of a key from `note_tensor` is.
  static Key key_of(Arrays& arrays, const Tensors& tensors, Addresses& addresses) {
    Key key;
    key.note(static_cast<i64>(arrays.device().id()));
    key.note(arrays.origin());
    for (std::size_t i = 0; i < tensors.views.size(); ++i) {
      const TensorView& view = tensors.views[i];
      addresses[tensors.operands[i]] = view.data();
      const int alignment = std::countr_zero(reinterpret_cast<u64>(view.data()) | 16);
      key.note(view.rank() << 16 | static_cast<int>(view.dtype()) << 8 | alignment);
      for (int axis = 0; axis < view.rank(); ++axis) {
        key.note(view.extents()[axis]);
        key.note(view.strides()[axis]);
      }
      note_place(key, tensors.operands[i], tensors.is_inferred(i) ? Use::inferred : Use::given,
                 addresses);
    }
    return key;
  }

  void note_settings(Key& key, Values values) {
    const nb::handle type = values.back();
    if (!type.is_none() && !type.is(last_out_dtype_)) {
      last_dtype_ = dtype_of_object(type);
      last_out_dtype_ = nb::borrow(type);
    }
    key.note(type.is_none() ? -1 : -2 - static_cast<i64>(last_dtype_));  // unlike a tensor's word
    const auto note_setting = [&](const op::SettingInfo& info, const op::SettingValue& value) {
      key.note(&info - described_->settings.data());
      note(key, value);
    };
    for_each_setting(values, note_setting);
  }

  [[nodiscard]] std::shared_ptr<Plan> find_plan(const Key& key) const {
    const auto found = plans_.find(key.words());
    return found != plans_.end() ? found->second : nullptr;
  }

  void keep_plan(const Key& key, const std::shared_ptr<Plan>& plan) {
    if (plans_.size() >= detail::most_forms) {
      plans_.clear();
    }
    if (const std::span<const i64> words = key.words(); plan != nullptr && !words.empty()) {
      plans_.insert_or_assign({words.begin(), words.end()}, plan);
    }
  }

  static std::vector<Output> outputs_of(Arrays& arrays, const Tensors& tensors,
                                        const op::AnyCall& checked) {
    std::vector<Output> outputs;
    for (std::size_t i = 0; const op::Operand& operand : checked.operands()) {
      if (operand.access == Access::out) {
        outputs.push_back({tensors.operands[i],
                           tensors.is_inferred(i) ? arrays.allocator(operand.view) : nb::object{}});
      }
      ++i;
    }
    return outputs;
  }

  static std::shared_ptr<Plan> plan_of(const op::AnyCall& checked, const Device& device,
                                       const Addresses& addresses) {
    const auto plan = std::make_shared<Plan>();
    if (checked.problem()->is_empty()) {
      return plan;
    }
    plan->executable = executable_for(checked, device);
    plan->arguments = checked.arguments();
    plan->workspace_bytes = plan->executable->workspace_bytes(plan->arguments);
    plan->objection_to_capture = checked.problem()->objection_to_capture();
    for (KernelArgument& argument : plan->arguments) {
      const auto source = std::ranges::find(addresses, argument.tensor.data()) - addresses.begin();
      plan->sources.push_back(argument.is_tensor ? static_cast<int>(source) : -1);
      argument.options = nullptr;  // they were just held to the program's
    }
    return plan;
  }

  const op::Operation* described_;
  std::vector<op::OperandInfo> operands_;
  std::size_t count_ = 0;  ///< of a call's values
  std::vector<std::size_t> required_;
  nb::dict places_;    ///< of the others, by name
  u64 defaulted_ = 0;  ///< a bit for the place of each setting that has a default
  detail::ByForm<std::shared_ptr<Plan>> plans_;
  nb::object last_out_dtype_;
  DType last_dtype_ = DType::f32;
};

Shortcut shortcut_to(const nb::object& operation) {
  const auto call = [operation, own = nb::cast<Operation*>(operation)](
                        Objects arrays, PyObject* names, Objects named) {
    return own->call_plainly(arrays, names, named);
  };
  return {call};
}

}  // namespace

void bind_operations(nb::module_& module) {
  nb::class_<Operation>(module, "Operation")
      .def("describe", &Operation::describe)
      .def("infer", &Operation::infer)
      .def("call", &Operation::call)
      .def("shortcut", shortcut_to);
  const auto wrap = [](const op::Operation* operation) { return Operation{*operation}; };
  module.attr("operations") = tuple_of(library::operations(), wrap);
}

}  // namespace cubist::python
