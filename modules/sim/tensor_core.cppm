// What a tensor core computes, and where it finds its operands.
module;
#include <array>
#include <cstddef>
#include <span>

module cubist.sim:tensor_core;

import cubist.ir;
import :lanes;
import :memory;

namespace cubist::sim {

constexpr int mma_k_bytes = 32;
constexpr int warp_rows = 16;
constexpr int max_mma_columns = 256;

/// Rows of A or columns of B. Every input type converts to a float exactly.
struct MmaOperand {
  DType type = DType::bf16;
  std::array<std::array<f32, max_mma_columns>, mma_k_bytes> values;  ///< by k, then row or column
  std::array<Origin, max_mma_columns> origins;                       ///< of any taint in each

  [[nodiscard]] int depth() const { return mma_k_bytes / size_of(type); }
  void reset(DType new_type);
};

/// Sixteen bytes of an operand in shared memory, which run along its major axis.
struct Chunk {
  u32 address = 0;
  u16 row = 0;
  u16 k = 0;
};

/// A wgmma operand in shared memory.
class MatrixDescriptor {
 public:
  MatrixDescriptor(u64 bits, Major major, DType type);

  /// The two chunks for each of `rows` rows. Those of each group of eight rows lie together.
  std::span<Chunk> chunks(int rows, std::span<Chunk> storage) const;

 private:
  [[nodiscard]] u32 offset(u32 row, u32 k) const;

  u32 start_;
  u32 leading_;
  u32 stride_;
  u32 base_offset_;
  SwizzleWidth swizzle_;
  Major major_;
  u32 size_;
};

void unpack_chunk(MmaOperand& operand, Chunk chunk, Major major, const std::byte* bytes,
                  Taint taint);

/// Unpacks register `index` of a warp's four of A into the 16 rows from `first_row`.
void unpack_a(MmaOperand& a, int first_row, int index, const Register& fragment);

/// Unpacks register `index` of a warp's two of B.
void unpack_b(MmaOperand& b, int index, const Register& fragment);

struct MmaMode {
  bool accumulates = true;
  bool exact = false;
  bool widens_fp8 = false;  ///< as mma.sync does on Hopper
};

/// Multiplies 16 rows of A by two columns of B for each of a warp's accumulator registers.
void multiply(const MmaOperand& a, int first_row, const MmaOperand& b,
              std::span<Register> accumulator, MmaMode mode);

}  // namespace cubist::sim
