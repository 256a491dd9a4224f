// Tensors and lines whose element type is a host value, so that a kernel that serves many types is
// compiled by C++ once. The types are still settled at expansion, and cost the device nothing.
module;
#include <optional>
#include <span>
#include <utility>
#include <vector>

export module cubist.untyped;

export import cubist.thread;

export namespace cubist {

/// Like a `Line`, with its type and its length chosen at expansion. To compute, take its values.
class UntypedLine : public detail::Handle<UntypedLine> {
 public:
  UntypedLine(const UntypedLine&) = default;
  UntypedLine(UntypedLine&&) noexcept = default;
  using detail::Handle<UntypedLine>::operator=;

  explicit UntypedLine(detail::Bundle bundle) : bundle_(std::move(bundle)) {}

  template <Scalar T>
  UntypedLine(const Value<T>& value) : bundle_(value.bundle()) {}

  template <Scalar T>
  UntypedLine(const std::vector<Value<T>>& values)
      : UntypedLine(joined(std::vector<UntypedLine>(values.begin(), values.end()))) {}

  static UntypedLine repeated(DType dtype, int count, f64 number);

  /// One after the other. There is at least one, and all have the same type.
  static UntypedLine joined(std::span<const UntypedLine> parts, Here here = {});

  [[nodiscard]] DType dtype() const { return bundle_.type(); }
  [[nodiscard]] int size() const { return bundle_.size(); }

  /// A line of one element.
  [[nodiscard]] UntypedLine at(int index, Here here = {}) const;

  /// As `cast` and `bit_cast` do.
  [[nodiscard]] UntypedLine converted(DType dtype, Here here = {}) const;
  [[nodiscard]] UntypedLine reinterpreted(DType dtype, Here here = {}) const;

  /// An element, or all of them, converted to `T`.
  template <Scalar T>
  [[nodiscard]] Value<T> value(int index = 0, Here here = {}) const {
    return Value<T>{at(index, here).converted(dtype_of<T>, here).bundle()};
  }

  template <Scalar T>
  [[nodiscard]] const std::vector<Value<T>> values(Here here = {}) const {
    std::vector<Value<T>> all;
    all.reserve(size());
    for (int index = 0; index < size(); ++index) {
      all.push_back(value<T>(index, here));
    }
    return all;
  }

  [[nodiscard]] const detail::Bundle& bundle() const { return bundle_; }

 private:
  friend detail::Handle<UntypedLine>;
  UntypedLine& operator=(const UntypedLine&) && = default;  // a line changes by joined()

  detail::Bundle bundle_;
};

/// One index for each axis.
using Indices = std::vector<Index>;

/// A tensor of any type and rank. Its accesses mean what those of an `In` or an `Out` do,
/// and convert the lines that they are given to its type.
class UntypedTensor : public detail::Handle<UntypedTensor> {
 public:
  UntypedTensor(const UntypedTensor&) = default;
  UntypedTensor(UntypedTensor&&) noexcept = default;
  using detail::Handle<UntypedTensor>::operator=;

  explicit UntypedTensor(detail::AnyTensor tensor) : tensor_(std::move(tensor)) {}

  /// As `Scope::shared` makes.
  static UntypedTensor shared(Scope& s, const LocatedText& name, DType dtype,
                              const std::vector<i64>& extents);

  [[nodiscard]] DType dtype() const { return tensor_.type; }
  [[nodiscard]] int rank() const { return tensor_.rank(); }
  [[nodiscard]] Size extent(int axis, Here here = {}) const;

  [[nodiscard]] UntypedTensor transposed(Here here = {}) const;

  [[nodiscard]] Value<bool> contains(const Indices& at, Here here = {}) const;
  [[nodiscard]] UntypedLine load_or(const Indices& at, const UntypedLine& fallback,
                                    Here here = {}) const;
  void store_if(const Indices& at, const UntypedLine& line, Here here = {}) const;

  /// As through a pointer: unchecked on a GPU, and the line must lie at a multiple of its size, or
  /// of 16 bytes if that is less.
  [[nodiscard]] Address address(const Indices& at, Here here = {}) const;
  [[nodiscard]] UntypedLine load_vector(const Indices& at, int count, Here here = {}) const;
  void store_vector(const Indices& at, const UntypedLine& line, Here here = {}) const;

 private:
  friend detail::Handle<UntypedTensor>;
  UntypedTensor& operator=(const UntypedTensor&) && = default;  // to store, use store_if()

  detail::AnyTensor tensor_;
};

/// A kernel's parameter. It takes a `TypedSpec`; an optional or a vector of them takes an optional
/// or a vector of specs.
template <Access Rights>
struct UntypedParameter : UntypedTensor {
  using UntypedTensor::UntypedTensor;
};

using UntypedIn = UntypedParameter<Access::in>;
using UntypedOut = UntypedParameter<Access::out>;

/// `spec` gives the rank. What it is in place with must be an earlier parameter.
struct TypedSpec {
  DType dtype;
  TensorSpec spec;
};

namespace detail {

AnyTensor declare_tensor(const TypedSpec& typed, Access access);

template <Access Rights>
struct Parameter<UntypedParameter<Rights>> {
  static UntypedParameter<Rights> make(Signature& signature) {
    return UntypedParameter<Rights>{declare_tensor(Parameter<TypedSpec>::make(signature), Rights)};
  }
};

template <Access Rights>
struct Parameter<std::optional<UntypedParameter<Rights>>> {
  static std::optional<UntypedParameter<Rights>> make(Signature& signature) {
    if (signature.skip_absent()) {
      return std::nullopt;
    }
    const auto& typed = *static_cast<const std::optional<TypedSpec>*>(
        signature.host_value(&type_tag<std::optional<TypedSpec>>));
    if (!typed) {
      return std::nullopt;
    }
    return UntypedParameter<Rights>{declare_tensor(*typed, Rights)};
  }
};

template <Access Rights>
struct Parameter<std::vector<UntypedParameter<Rights>>> {
  static std::vector<UntypedParameter<Rights>> make(Signature& signature) {
    const auto specs = Parameter<std::vector<TypedSpec>>::make(signature);
    std::vector<UntypedParameter<Rights>> tensors;
    tensors.reserve(specs.size());
    for (const TypedSpec& typed : specs) {
      tensors.emplace_back(declare_tensor(typed, Rights));
    }
    return tensors;
  }
};

}  // namespace detail
}  // namespace cubist
