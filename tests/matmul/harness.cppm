// Runs products on small integers, where every kernel must give the f64 result, rounded once.
module;
#include <functional>
#include <optional>
#include <string>
#include <vector>

export module cubist.matmul_harness;

export import cubist.kernels.matmul;
export import cubist.reference;
export import cubist.testing;

export namespace cubist::testing {

enum class Storage : u8 {
  rows,            ///< row-major, with every row at a multiple of 16 bytes
  columns,         ///< the same, column-major
  unaligned_rows,  ///< with an odd start and an odd pitch
  unaligned_columns,
  scattered,  ///< with no contiguous axis
};

/// Matrices inside a larger allocation that is otherwise NaN (or -1), so that a stray read spoils
/// the result and a stray write shows.
class Guarded {
 public:
  Guarded(const Device& device, const TensorView& values, Storage storage = Storage::rows);

  /// With the guard's bytes in every element too.
  static Guarded poisoned(const Device& device, DType dtype, const Extents& extents,
                          Storage storage = Storage::rows);

  [[nodiscard]] TensorView on_device() const { return inner(on_device_); }
  [[nodiscard]] TensorView on_host() const { return inner(on_host_); }

  /// Downloads the elements, and checks that the guards are intact.
  [[nodiscard]] std::vector<f64> values() const;

 private:
  [[nodiscard]] TensorView inner(const TensorView& whole) const;

  Device device_;
  Extents extents_;
  Storage storage_;
  Tensor on_host_;
  Tensor on_device_;
};

Guarded guarded_integers(const Device& device, DType dtype, const Extents& extents, u64 seed,
                         Storage storage = Storage::rows);

std::vector<f64> exact_product(const Guarded& a, const Guarded& b);

/// Checks that `out` holds each of `exact`, rounded once.
void check_holds(const Guarded& out, const std::vector<f64>& exact);

/// Four SMs if it is the simulator, so that blocks take many tiles.
Device small_device();

struct Trial {
  Extents a;
  Extents b;
  DType dtype = DType::bf16;
  std::optional<DType> result;
  Storage a_storage = Storage::rows;
  Storage b_storage = Storage::columns;
  Storage out_storage = Storage::rows;
  bool tf32 = false;
  Target target = sm_90a;
  std::optional<MatmulConfig> config;
};

void check_exact(const Trial& trial);

/// The same for each of the trial's candidates that is `wanted`.
void check_candidates(const Trial& trial, const std::function<bool(const MatmulConfig&)>& wanted);

}  // namespace cubist::testing
