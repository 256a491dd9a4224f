// What the code that toolchain/clang_plugin/kernel_list.cpp generates calls. It is compiled with
// every user's file, so its templates do no more than name types.
module;
#include <concepts>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <type_traits>

export module cubist.loadable:listing;

import cubist;
import cubist.untyped;
import :file;

export namespace cubist::loadable {

/// The part of a `Parameter` that follows from its C++ type.
struct Form {
  Parameter::Kind kind = Parameter::Kind::text;
  bool has_type = false;
  DType type = DType::u8;
  int rank = any_rank;
  Access access = Access::in;
  bool demands_tma = false;
  bool is_optional = false;
};

template <class T>
constexpr Form form_of{std::is_enum_v<T> ? Parameter::Kind::enumeration : Parameter::Kind::text};

template <>
constexpr Form form_of<DType>{Parameter::Kind::dtype};

template <class T>
  requires std::is_arithmetic_v<T>
constexpr Form form_of<T>{Parameter::Kind::number, true, dtype_of<T>};

template <class T>
constexpr Form form_of<Value<T>>{Parameter::Kind::scalar, true, dtype_of<T>};

template <>
constexpr Form form_of<Size>{Parameter::Kind::scalar, true, DType::i64};

template <class T, int Rank, Access Rights>
constexpr Form form_of<TensorRef<T, Rank, Rights>>{Parameter::Kind::tensor, true, dtype_of<T>, Rank,
                                                   Rights};

template <class T, int Rank, Access Rights>
constexpr Form form_of<TmaTensor<T, Rank, Rights>>{
    Parameter::Kind::tensor, true, dtype_of<T>, Rank, Rights, true};

template <Access Rights>
constexpr Form form_of<UntypedParameter<Rights>>{.kind = Parameter::Kind::tensor, .access = Rights};

constexpr Form optional_form(Form form) {
  form.is_optional = true;
  return form;
}

template <class T>
constexpr Form form_of<std::optional<T>> = optional_form(form_of<std::remove_const_t<T>>);

/// Makes a function's C++ arguments, in order, during its expansion.
class Reader {
 public:
  /// Every host value in `given` is one that its parameter has accepted.
  Reader(detail::Signature& signature, std::span<const Parameter> parameters,
         std::span<const Given> given);

  template <class T>
  T next(Here here = {}) {
    const CallSite site{here};
    constexpr Form form = form_of<T>;
    if constexpr (form.is_optional) {
      return skip_absent() ? T{} : T{next<std::remove_const_t<typename T::value_type>>(here)};
    } else if constexpr (form.kind == Parameter::Kind::tensor) {
      return T{tensor()};
    } else if constexpr (std::same_as<T, Size>) {
      return size();
    } else if constexpr (form.kind == Parameter::Kind::scalar) {
      return T{scalar()};
    } else if constexpr (std::is_pointer_v<T>) {
      return text().c_str();
    } else if constexpr (form.kind == Parameter::Kind::text) {
      return T{text()};
    } else if constexpr (std::floating_point<T>) {
      return static_cast<T>(real());
    } else {
      return static_cast<T>(integer());
    }
  }

  /// Follows the last `next`.
  Scope& scope();

 private:
  bool skip_absent();
  detail::AnyTensor tensor();
  detail::AnyValue scalar();
  Size size();
  const std::string& text();
  f64 real();
  i64 integer();

  detail::Signature* signature_;
  std::span<const Parameter> parameters_;
  std::span<const Given> given_;
  std::size_t position_ = 0;
};

/// Fills in a `File`. Each call adds to the latest function, or to its latest parameter.
class Listing {
 public:
  explicit Listing(File& file) : file_(&file) {}

  void function(const char* name, const char* scope, bool is_called, Here here = {});
  void refusal(const char* reason);
  void body(void (*call)(Reader&));

  void parameter(const char* name, Form form);
  void enumerator(const char* name, u64 bits);
  void default_absent();
  void default_text(const char* text);
  void default_number(DType type, u64 bits);

  void exports(decltype(File::exports) add);
  void exports(decltype(File::shaped_exports) add);

 private:
  [[nodiscard]] Parameter& latest_parameter() const;

  File* file_;
};

}  // namespace cubist::loadable
