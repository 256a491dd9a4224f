// What the descriptions of all memory-bound operations share.
module;
#include <boost/hana/define_struct.hpp>

export module cubist.kernels.memory:tiling;

import cubist.operation;

export namespace cubist {

/// How a memory-bound kernel spreads its work. The library chooses whatever is left at 0. All but
/// `vectors` and `batches` are powers of two.
struct MemoryTiling {
  int threads = 0;      ///< in a block
  int row_threads = 0;  ///< those of a block that share a row
  int vectors = 0;      ///< that a thread loads before it uses one
  int cluster = 0;      ///< the blocks that share a row of a softmax or a norm
  int batches = 0;      ///< the most times that they hold `vectors`; past 1, in shared memory

  static constexpr auto list = op::settings(op::setting("threads", &MemoryTiling::threads),
                                            op::setting("row_threads", &MemoryTiling::row_threads),
                                            op::setting("vectors", &MemoryTiling::vectors),
                                            op::setting("cluster", &MemoryTiling::cluster),
                                            op::setting("batches", &MemoryTiling::batches));
};

/// One call of a memory-bound kernel, checked but not yet run. Its arguments are the call's tensors
/// with their axes sorted and merged.
using MemoryJob = op::Call<MemoryTiling>;

namespace library {

/// The operands of an operation from one tensor to another.
template <class As>
struct UnaryOperands {
  BOOST_HANA_DEFINE_STRUCT(UnaryOperands, (op::Input<As>, x), (op::Output<As>, out));
};

/// The `Sizes` of an operation whose example is a matrix.
struct MatrixSizes {
  int rows = 0;
  int columns = 0;

  static constexpr auto list =
      op::settings(op::setting("rows", &MatrixSizes::rows, "Rows of x").required(),
                   op::setting("cols", &MatrixSizes::columns, "Columns of x").required());

  [[nodiscard]] TensorView layout(DType dtype) const { return {nullptr, dtype, {rows, columns}}; }
};

}  // namespace library
}  // namespace cubist
