// What the convolution's own files share.
module;
#include <optional>
#include <vector>

module cubist.kernels.conv:internal;

import cubist.kernels.fused;
import :description;

namespace cubist::conv {

using library::Conv2d;
using Views = Conv2d::Operands<op::Views>;
using Staged = Conv2d::Operands<op::Staged>;

/// The most output pixels. It leaves room in an i32 for the tiles that overhang.
constexpr i64 longest_axis = (i64{1} << 31) - (1 << 16);

/// The most elements of shared memory that the halo and the direct kernel may fill.
constexpr i64 most_halo_elements = 12288;
constexpr i64 most_direct_taps = 384;

/// How the halo kernel lays out K, and the input under a tile.
struct HaloShape {
  static constexpr int tile_columns = 64;

  i64 run;     ///< one row of a filter, padded to a multiple of 8
  i64 depth;   ///< all of its rows, padded to a multiple of 16
  i64 height;  ///< of the input
  i64 pitch;   ///< the elements in each of those rows

  static HaloShape of(const ConvWindow& window, int channels, int rows);
};

/// The extents of the result, or an `InputError` with both shapes.
Extents result_extents(const TensorView& x, const TensorView& weight,
                       const Conv2d::Settings& settings);

/// The epilogue of operands as they were given.
fused::Terms terms_of(const Views& given, const Conv2d::Settings& settings);

/// The forms of the tensors that the epilogue reads.
std::vector<TensorForm> epilogue_forms(const Conv2dProblem& problem);

/// How many filters make one channel of the output.
int halves_of(const Conv2dProblem& problem);

/// The type in shared memory.
DType stage_type(const Conv2dProblem& problem);

/// The channels in one step of a product.
int slice_of(const Conv2dProblem& problem);

/// A group's channels, padded to whole runs of 16 bytes.
int padded_channels(const Conv2dProblem& problem);

/// The rule that keeps a config from a problem, or null.
const char* broken_rule(const Target& target, const Conv2dProblem& problem,
                        const Conv2dConfig& config);

/// Each adds the kernels of one algorithm to the program.
void add_kernels(Scope& s, const Conv2dProblem& problem, const PipelineConfig& config,
                 const Staged& staged, const fused::StagedTerms& terms);
void add_kernels(Scope& s, const Conv2dProblem& problem, const Stage& config, const Staged& staged,
                 const fused::StagedTerms& terms);
void add_kernels(Scope& s, const Conv2dProblem& problem, const HaloConfig& config,
                 const Staged& staged, const fused::StagedTerms& terms);
void add_kernels(Scope& s, const Conv2dProblem& problem, const DirectConfig& config,
                 const Staged& staged, const fused::StagedTerms& terms);

/// Calls `add(MP{})`, for a problem of f16 or bf16.
template <class Add>
void with_narrow_precision(const Conv2dProblem& problem, const Add& add) {
  const bool widens = problem.out.dtype == DType::f32;
  if (problem.x.dtype == DType::f16) {
    widens ? add(Precision<f16, f32>{}) : add(Precision<f16>{});
  } else {
    widens ? add(Precision<bf16, f32>{}) : add(Precision<bf16>{});
  }
}

}  // namespace cubist::conv
