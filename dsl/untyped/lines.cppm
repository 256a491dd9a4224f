// Lines whose element type is a host value.
module;
#include <span>
#include <utility>
#include <vector>

export module cubist.untyped:lines;

import cubist.tile;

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

}  // namespace cubist
