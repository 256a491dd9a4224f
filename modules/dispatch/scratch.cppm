// The judge's copies of a call's tensors, and how far apart two results are.
module;
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.dispatch:scratch;

import cubist.runtime;

namespace cubist {

/// Every float type reads it as NaN.
constexpr u8 poison = 0xFF;

/// What the candidates' signatures say of an argument.
struct Use {
  std::string name;
  bool is_read = false;
  bool is_written = false;
};

/// The elements of a tensor that a candidate wrote, with the last index running fastest.
struct Output {
  std::string name;
  std::vector<int> arguments;  ///< that are this very view
  DType dtype = DType::u8;
  bool has_strays = false;  ///< bytes around or between the elements have changed
  std::vector<std::byte> bytes;

  [[nodiscard]] i64 size() const { return std::ssize(bytes) / size_of(dtype); }
  [[nodiscard]] f64 at(i64 element) const;

  /// The root mean square of the finite ones among an even sample.
  [[nodiscard]] f64 typical_size() const;
};

/// Whether the program takes all these arguments as `Out`, and so must write every element.
bool only_writes(const Program& program, std::span<const int> arguments);

/// Arguments on the device that are the judge's own.
struct Copy {
  std::vector<Tensor> memory;
  std::vector<KernelArgument> arguments;
};

/// A host image of each tensor, with its layout and alignment, between guard bytes.
class Scratch {
 public:
  Scratch(Device device, std::span<const KernelArgument> arguments, std::span<const Use> uses,
          bool random_inputs, Stream stream);

  [[nodiscard]] i64 bytes() const;
  [[nodiscard]] std::vector<KernelArgument> on_host() const;
  [[nodiscard]] Copy upload() const;

  /// Puts back what a launch changed, and fills the tensors that `next` only writes with `filler`.
  void reset(Copy& copy, const Program& next, u8 filler, Stream stream) const;

  [[nodiscard]] std::vector<Output> download(const Copy& copy, Stream stream) const;

 private:
  struct Buffer {
    Use use;
    std::vector<int> arguments;  ///< several, where they are the very same view
    i64 offset = 0;              ///< of the first element in the image
    std::vector<std::byte> image;
  };

  void fill(Buffer& buffer, bool random_inputs, Stream stream) const;
  [[nodiscard]] Output download(const Buffer& buffer, const Tensor& memory, Stream stream) const;
  [[nodiscard]] TensorView view_in(const void* memory, const Buffer& buffer) const;
  void place(const void* memory, const Buffer& buffer, std::vector<KernelArgument>& into) const;

  Device device_;
  std::vector<KernelArgument> arguments_;
  std::vector<Buffer> buffers_;
};

/// An element that is not what it should be.
struct Mismatch {
  i64 element = 0;
  f64 found = 0;
  f64 expected = 0;
};

f64 default_tolerance(DType dtype);

/// Whether `found`, of `dtype`, is as near to `expected` as `TuningOptions::tolerance` asks.
bool is_near(DType dtype, f64 found, f64 expected, f64 typical_size, f64 tolerance);

std::optional<Mismatch> first_mismatch(const Output& found, const Output& expected, f64 tolerance);

/// Whether all the element's bytes are `filler`.
bool is_filled(const Output& output, u8 filler, i64 element);
std::optional<i64> first_filled(const Output& output, u8 filler, i64 start = 0);

}  // namespace cubist
