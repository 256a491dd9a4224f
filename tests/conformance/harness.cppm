// Runs kernels on the test device, and compares their results with the host's.
module;
#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

export module cubist.conformance;

export import cubist;
export import cubist.testing;

export namespace cubist::conformance {

using Needs = std::initializer_list<Feature>;

const Device& device();

/// Skips the test on a GPU that lacks a feature. On the simulator, it also compiles the program for
/// every target that has them all.
Executable load_everywhere(Needs needs, FunctionRef<Program(const Target&)> expand_for);

template <class Kernel, class... Specs>
Executable build(Needs needs, const Kernel& kernel, const Specs&... specs) {
  return load_everywhere(needs,
                         [&](const Target& target) { return expand(target, kernel, specs...); });
}

/// What `blank` fills every byte with.
constexpr u8 poison = 0xA5;

Tensor blank(DType type, const Extents& extents);
Tensor zeros(DType type, const Extents& extents);

/// Element `i` is `make(i)`.
template <class T, class Make>
std::vector<T> tabulate(int count, const Make& make) {
  std::vector<T> values(count);
  for (int i = 0; i < count; ++i) {
    values[i] = static_cast<T>(make(i));
  }
  return values;
}

/// Holds 1, 2, 3, ... so that no element looks like zero fill.
Tensor counting(const Extents& extents);

/// Checks an i32 tensor against `expected(i)`, where `i` counts its elements in row-major order.
void check_elements(const TensorView& view, FunctionRef<int(int)> expected, Here here = {});

/// The PTX of the program on sm_90a. It needs no GPU.
std::string ptx_of(const Executable& executable);
int occurrences(std::string_view text, std::string_view part);

// The float formats from their definitions, sharing no code with the library.
f64 value_of(DType type, u64 bits);
f64 rounded(DType type, f64 value);

struct Tolerance {
  f64 relative = 0;
  f64 absolute = 0;
};

struct Shape {
  int blocks = 1;
  int threads = warp_size;
};

/// Lets a kernel state each result beside the host code that predicts it. Host functions take the
/// thread's index in the grid.
class Sheet {
 public:
  /// Element `i` of `values` in thread `i`, loaded at run time so that nothing folds. They repeat.
  template <Scalar T>
  Value<T> input(const std::vector<T>& values) {
    const Value<u64> bits = load([&](int i) { return to_bits<T>(values[i % values.size()]); });
    if constexpr (std::same_as<T, bool>) {
      return bits != 0;
    } else {
      return bit_cast<T>(cast<detail::UnsignedOfSize<sizeof(T)>>(bits));
    }
  }

  /// Without a tolerance, floats must agree in the sign of zero too. All NaNs are alike.
  template <Staged X, std::invocable<int> Host>
  void expect(const X& actual, const Host& host, Tolerance tolerance = {}, Here here = {}) {
    using T = ElementOf<X>;
    add_row(bits_of<T>(actual), dtype_of<T>, tolerance, here, [&](int i) {
      if constexpr (is_float(dtype_of<T>)) {
        return to_bits(static_cast<f64>(host(i)));
      } else {
        return to_bits(static_cast<T>(host(i)));
      }
    });
  }

  /// `host(thread, element)` predicts a line.
  template <Scalar T, int N, std::invocable<int, int> Host>
  void expect(const Line<T, N>& actual, const Host& host, Tolerance tolerance = {},
              Here here = {}) {
    for (int element = 0; element < N; ++element) {
      expect(actual[element], [&](int i) { return host(i, element); }, tolerance, here);
    }
  }

  /// The same number in every thread.
  template <Staged X, Scalar Number>
  void expect(const X& actual, Number number, Here here = {}) {
    expect(actual, [number](int) { return number; }, {}, here);
  }

  /// Builds `body` as one kernel, runs it, and checks all that it expects.
  static void run(Needs needs, Shape shape, FunctionRef<void(Scope&, Sheet&)> body);

 private:
  struct Row {
    DType type;
    Tolerance tolerance;
    Here here;
    std::vector<u64> expected;  ///< a float's is held as an f64
  };

  struct Tables {
    std::vector<u64> inputs;
    std::vector<Row> rows;
  };

  Sheet(const In<u64, 2>& inputs, const Out<u64, 2>& outputs, int threads, Tables& tables)
      : inputs_(inputs), outputs_(outputs), threads_(threads), tables_(&tables) {}

  template <Scalar T>
  static Value<u64> bits_of(const Value<T>& value) {
    if constexpr (std::same_as<T, bool>) {
      return cast<u64>(value);
    } else {
      return cast<u64>(bit_cast<detail::UnsignedOfSize<sizeof(T)>>(value));
    }
  }

  Value<u64> load(FunctionRef<u64(int)> bits);
  void add_row(const Value<u64>& bits, DType type, Tolerance tolerance, Here here,
               FunctionRef<u64(int)> expected);
  static void check_row(const Row& row, const u64* actual);

  In<u64, 2> inputs_;
  Out<u64, 2> outputs_;
  int threads_;
  Tables* tables_;
};

}  // namespace cubist::conformance
