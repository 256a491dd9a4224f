// From a kernel's C++ parameters and the caller's specs to the program's arguments.
module;
#include <concepts>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

export module cubist.thread:signature;

import cubist.runtime;
import :any_tensor;
import :bundle;
import :call_site;
import :fields;
import :size;
import :spec;
import :tensor;
import :value;

export namespace cubist::detail {

template <class T>
constexpr char type_tag = 0;

/// A host parameter's value, borrowed while the expansion lasts.
struct HostValue {
  const void* object;
  const char* type;
};

using Spec = std::variant<TensorSpec, ScalarSpec, std::nullopt_t, HostValue>;

template <class X>
Spec make_spec(const X& given) {
  if constexpr (std::convertible_to<const X&, TensorView>) {
    return like(given);
  } else if constexpr (std::same_as<X, std::optional<TensorSpec>> ||
                       std::same_as<X, std::optional<ScalarSpec>>) {
    return given ? Spec{*given} : Spec{std::nullopt};
  } else if constexpr (std::same_as<X, TensorSpec> || std::same_as<X, ScalarSpec> ||
                       std::same_as<X, std::nullopt_t>) {
    return given;
  } else {
    return HostValue{.object = &given, .type = &type_tag<X>};
  }
}

struct TensorParameter {
  DType type;
  int rank;
  Access access;
  bool demands_tma;
};

/// Hands the specs to the parameters in order. A staged parameter takes the next spec if that is of
/// its kind, and otherwise assumes nothing.
class Signature {
 public:
  explicit Signature(std::span<const Spec> specs) : specs_(specs) {}

  AnyTensor tensor(const TensorParameter& parameter);
  AnyValue scalar(DType type);
  Size size();
  bool skip_absent();
  const void* host_value(const char* type);

  /// Refuses specs that no parameter took.
  void finish();

  /// How many the kernel's C++ function has after its `Scope`.
  void set_parameters(int count) { parameters_ = count; }
  [[nodiscard]] int parameters() const { return parameters_; }

 private:
  template <class Kind>
  const Kind* take();

  std::span<const Spec> specs_;
  std::size_t taken_ = 0;
  int parameters_ = 0;
  std::vector<std::pair<int, std::string>> in_place_;
};

template <class T>
struct Parameter {
  static T make(Signature& signature) {
    return *static_cast<const T*>(signature.host_value(&type_tag<T>));
  }
};

template <class T, int Rank, Access Rights>
struct Parameter<TensorRef<T, Rank, Rights>> {
  static TensorRef<T, Rank, Rights> make(Signature& signature) {
    return TensorRef<T, Rank, Rights>{signature.tensor({dtype_of<T>, Rank, Rights, false})};
  }
};

template <class T, int Rank, Access Rights>
struct Parameter<TmaTensor<T, Rank, Rights>> {
  static TmaTensor<T, Rank, Rights> make(Signature& signature) {
    return TmaTensor<T, Rank, Rights>{signature.tensor({dtype_of<T>, Rank, Rights, true})};
  }
};

template <class T>
struct Parameter<Value<T>> {
  static Value<T> make(Signature& signature) { return Value<T>{signature.scalar(dtype_of<T>)}; }
};

template <>
struct Parameter<Size> {
  static Size make(Signature& signature) { return signature.size(); }
};

template <class T>
struct Parameter<std::optional<T>> {
  static std::optional<T> make(Signature& signature) {
    return signature.skip_absent() ? std::nullopt : std::optional<T>{Parameter<T>::make(signature)};
  }
};

template <HasFields T>
struct Parameter<T> {
  static T make(Signature& signature) {
    const auto make_field = [&]<class Field>(std::type_identity<Field>) {
      return Parameter<Field>::make(signature);
    };
    return make_from_fields<T>(make_field);
  }
};

}  // namespace cubist::detail
