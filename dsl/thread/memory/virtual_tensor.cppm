module;
#include <array>
#include <concepts>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

export module cubist.thread:virtual_tensor;

import cubist.base;
import :any_tensor;
import :bits;
import :bundle;
import :call_site;
import :functions;
import :size;
import :tensor;
import :value;

export namespace cubist {

/// A tensor whose reads and writes are your code. It goes wherever an `In`, `Out` or `InOut` does,
/// and its views and bounds checks work as theirs do.
///
///     VirtualTensor<f32, 1> doubled{"doubled", {n}, [=](auto i) { return x(i) * 2; }};
///
/// The functions take one `Value<i32>` for each axis, and `write` then the value. They are kept, so
/// capture by value. `read` should have no effects: an `InOut` reads each element that it indexes.
template <Scalar T, int Rank, Access Rights = Access::in>
class VirtualTensor : public TensorRef<T, Rank, Rights> {
  using Extents = std::array<Size, Rank>;
  using Position = std::span<const Value<i32>>;

 public:
  template <class Function>
    requires(Rights != Access::in_out)
  VirtualTensor(std::string name, const Extents& extents, Function read_or_write)
      : VirtualTensor(std::move(name), extents, one_way(std::move(read_or_write))) {}

  template <class Read, class Write>
    requires(Rights == Access::in_out)
  VirtualTensor(std::string name, const Extents& extents, Read read, Write write)
      : VirtualTensor(std::move(name), extents,
                      detail::ComputedStorage{.read = reader(std::move(read)),
                                              .write = writer(std::move(write))}) {}

 private:
  VirtualTensor(std::string name, const Extents& extents, detail::ComputedStorage storage)
      : TensorRef<T, Rank, Rights>(
            detail::AnyTensor::dense(std::move(name), dtype_of<T>, std::move(storage), extents)) {}

  template <class Function, class... Last>
  static auto call_at(const Function& function, Position position, const Last&... last) {
    const auto call = [&]<std::size_t... Axis>(std::index_sequence<Axis...>) {
      return function(position[Axis]..., last...);
    };
    return call(std::make_index_sequence<Rank>{});
  }

  template <class Read>
  static auto reader(Read read) {
    auto read_at = [read](Position position) { return Value<T>{call_at(read, position)}.any(); };
    return read_at;
  }

  template <class Write>
  static auto writer(Write write) {
    auto write_at = [write](Position position, const detail::AnyValue& value) {
      call_at(write, position, Value<T>{value});
    };
    return write_at;
  }

  template <class Function>
  static detail::ComputedStorage one_way(Function function) {
    if constexpr (Rights == Access::in) {
      return {.read = reader(std::move(function))};
    } else {
      return {.write = writer(std::move(function))};
    }
  }
};

/// A matrix of 4-bit integers, stored two to a byte with the first in the low bits. `T` is i8 for
/// signed ones, or u8. For speed, load whole words and use `unpack_nibbles`.
template <class T>
  requires std::same_as<T, i8> || std::same_as<T, u8>
In<T, 2> nibbles_of(const In<u8, 2>& bytes) {
  const auto read = [bytes](const Value<i32>& row, const Value<i32>& column) {
    return extract_bits(cast<T>(bytes(row, column / 2)), cast<T>(column % 2 * 4), 4);
  };
  return VirtualTensor<T, 2>{bytes.any().name, {bytes.extent(0), bytes.extent(1) * 2}, read};
}

}  // namespace cubist
