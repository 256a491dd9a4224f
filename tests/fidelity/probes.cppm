// Small kernels that each show one behaviour of the hardware, with their inputs.
module;
#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

export module fidelity.probes;

export import cubist;

export namespace fidelity {

using namespace cubist;

/// Of the recording's layout: a tensor for each probe, and its fingerprint in the metadata.
constexpr std::string_view format_version = "1";

/// A dense tensor on the host.
struct Array {
  DType type = DType::u32;
  Extents extents;
  std::vector<std::byte> bytes;

  Array(DType element, const Extents& shape);

  [[nodiscard]] i64 size() const { return std::ssize(bytes) / size_of(type); }

  /// Writes the low `width` bytes of `bits`.
  void put(i64 byte_offset, int width, u64 bits);
};

struct Probe {
  std::string family;  ///< what its outputs are counted under
  std::string variant;
  Array input;
  Array output;  ///< as it is before the launch
  std::function<Program(const TensorSpec& input, const TensorSpec& output)> expand;

  [[nodiscard]] std::string name() const { return family + ": " + variant; }

  /// Changes with the inputs, so that a stale recording is not taken for a wrong simulator.
  [[nodiscard]] std::string fingerprint() const;

  /// The output's bytes after the launch.
  [[nodiscard]] std::vector<std::byte> run(const Device& device) const;
};

std::vector<Probe> all_probes();

}  // namespace fidelity

namespace fidelity {

/// The same numbers with any compiler and library.
class Random {
 public:
  explicit Random(std::string_view seed);

  u64 bits();
  int between(int low, int high);
  bool one_in(int chances) { return between(1, chances) == 1; }

  /// Nearly standard normal, times 2^exponent.
  f64 normal(int exponent = 0);

  Array noise(DType type, const Extents& extents);

 private:
  u64 state_;
};

/// The inputs of `sum(a[k] * b[k]) + c`, chosen to expose one side of its rounding.
enum class Numbers : u8 {
  integers,  ///< small enough that nothing rounds
  normal,
  wide,
  sparse,
  cancelling,
  subnormal,
  tiny,
  extreme,
};

enum class Side : u8 { a, b };

/// The bits of `count` elements along K.
std::vector<u64> draw_operand(Random& random, Numbers numbers, DType type, Side side, int count);
u64 draw_accumulator(Random& random, Numbers numbers, DType a, DType b);

void add_copy_probes(std::vector<Probe>& probes);
void add_product_probes(std::vector<Probe>& probes);

}  // namespace fidelity
