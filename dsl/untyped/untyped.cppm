// Tensors, lines and tiles whose element type is a host value, so that a kernel that serves many
// types is compiled by C++ once. The types are still settled at expansion, and cost the device
// nothing.
module;
#include <optional>
#include <utility>
#include <vector>

export module cubist.untyped;

export import cubist.tile;
export import :lines;
export import :tiles;

export namespace cubist {

/// One index for each axis.
using Indices = std::vector<Index>;

/// Like a `TensorTile`.
struct UntypedTensorTile {
  detail::AnyTensorTile tile;
};

/// A tensor of any type and rank. Its accesses mean what those of an `In` or an `Out` do,
/// and convert the lines and tiles that they are given to its type.
class UntypedTensor : public detail::Handle<UntypedTensor> {
 public:
  using Tile = UntypedTile;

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
  [[nodiscard]] UntypedTensor broadcast(int axis, const Size& extent, Here here = {}) const;

  /// The tile over the last two axes whose first element is here. A tensor of one axis is a row.
  [[nodiscard]] UntypedTensorTile at(const Indices& corner, Here here = {}) const;

  [[nodiscard]] Value<bool> contains(const Indices& at, Here here = {}) const;
  [[nodiscard]] UntypedLine load_or(const Indices& at, const UntypedLine& fallback,
                                    Here here = {}) const;
  void store_if(const Indices& at, const UntypedLine& line, Here here = {}) const;

  /// As through a pointer: unchecked on a GPU, and the line must lie at a multiple of its size, or
  /// of 16 bytes if that is less.
  [[nodiscard]] Address address(const Indices& at, Here here = {}) const;
  [[nodiscard]] UntypedLine load_vector(const Indices& at, int count, Here here = {}) const;
  void store_vector(const Indices& at, const UntypedLine& line, Here here = {}) const;

  [[nodiscard]] const detail::AnyTensor& any() const { return tensor_; }

 private:
  friend detail::Handle<UntypedTensor>;
  UntypedTensor& operator=(const UntypedTensor&) && = default;  // to store, use store_if()

  detail::AnyTensor tensor_;
};

/// These do what their typed forms do. What is out of range reads as `other`.
UntypedTile to_registers(const UntypedTensorTile& from, TileExtent rows, TileExtent columns,
                         f64 other = 0, Here here = {});
void copy(const UntypedTensorTile& to, const UntypedTile& from, Here here = {});
UntypedTile gather(const UntypedTensor& from, const std::vector<IndexTile>& at, f64 other = 0,
                   Here here = {});
void scatter(const UntypedTensor& to, const UntypedTile& values, const std::vector<IndexTile>& at,
             Here here = {});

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
