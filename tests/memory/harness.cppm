module;
#include <functional>
#include <optional>
#include <string>
#include <vector>

export module memory.harness;

export import cubist.kernels.memory;
export import cubist.reference.memory;
export import cubist.testing;

export namespace cubist::testing {

using Numbers = std::vector<f64>;

struct Placement {
  Extents extents;
  std::optional<Extents> strides;  ///< dense, unless given
  i64 offset = 0;                  ///< in elements, past an aligned address

  [[nodiscard]] std::string describe() const;
};

/// The device of these tests.
const Device& device();

/// A tensor on the device. The bytes around it, and it too unless it is given values, are 0xff.
class Placed : public TensorView {
 public:
  Placed(DType dtype, const Placement& placement, const Numbers& values = {});

  /// Holds standard normal values.
  static Placed normal(DType dtype, const Placement& placement, u64 seed = 1);

  /// Holds whole numbers from -3 to 3.
  static Placed integers(DType dtype, const Placement& placement, u64 seed = 1);

  /// A dense copy in host memory, once the bytes around it are found untouched.
  [[nodiscard]] Tensor host() const;
  [[nodiscard]] Numbers values() const { return reference::values_of(host()); }

 private:
  Tensor memory_;
  i64 offset_;
};

/// Runs the program of a job's size class to a clean verdict. For a `target`, it does so on the
/// simulator only.
void run(const MemoryJob& job, const MemoryTiling& tiling = {}, std::optional<Target> target = {});

/// Holds the outputs among these host tensors to the job's own reference.
void expect_right(const MemoryJob& job, const NamedTensors& on_host);

/// The same for tensors on the device, after `launch`, or else after the job's ordinary run.
void run_and_compare(const MemoryJob& job, const std::function<void()>& launch = {});

void expect(const Placed& out, const reference::Exact& exact);

/// Each element is the one given, rounded to its type.
void expect(const Placed& out, const Numbers& values);

/// Three rows of `length` bf16 or wider elements, the last of which starts past 2^32 bytes.
Placement far_rows(i64 length);

}  // namespace cubist::testing
