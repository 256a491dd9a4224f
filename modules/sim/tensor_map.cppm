// Tensor maps: what the driver accepts, and which bytes a box covers.
module;
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.sim:tensor_map;

import cubist.ir;
import :memory;

namespace cubist::sim {

/// Where the byte at a shared address lies once swizzled. TMA and wgmma share this rule.
constexpr u32 swizzled(u32 address, SwizzleWidth width, u32 base_offset = 0) {
  const u32 chunks = static_cast<u32>(width) / granule;
  return address ^ ((((address >> 7U) - base_offset) & (chunks - 1)) * granule);
}

/// A run of bytes that a copy moves.
struct Piece {
  u32 shared = 0;  ///< before swizzling
  u32 bytes = 0;
  u32 present = 0;  ///< how many of the first bytes lie in global memory; a load fills the rest
  int lane = 0;
  u64 global = 0;
  Buffer* buffer = nullptr;
};

class TensorMap {
 public:
  TensorMap(const ir::TensorMapRecipe& recipe, const ir::Binding& binding);

  [[nodiscard]] const ir::TensorMapRecipe& recipe() const { return *recipe_; }
  [[nodiscard]] int rank() const { return static_cast<int>(extents_.size()); }
  [[nodiscard]] bool is_empty() const;

  /// Why the driver would refuse to encode it.
  [[nodiscard]] std::optional<std::string> find_fault() const;

  /// The bytes of one row of a box.
  [[nodiscard]] u32 row_bytes() const;

  /// The box at `coordinates`, laid out from the address `shared`. `offsets` are im2col's.
  [[nodiscard]] std::vector<Piece> box(u32 shared, std::span<const i64> coordinates,
                                       std::span<const i64> offsets) const;

  /// Whether an im2col walk may start here.
  [[nodiscard]] bool starts_in_window(std::span<const i64> coordinates) const;

 private:
  [[nodiscard]] std::optional<std::string> find_tensor_fault() const;
  [[nodiscard]] std::optional<std::string> find_box_fault() const;
  [[nodiscard]] std::optional<std::string> find_window_fault(const ir::Im2col& window) const;
  [[nodiscard]] i64 rows() const;
  void advance(std::span<i64> at, std::span<const i64> start) const;
  void add_row(std::vector<Piece>& pieces, u32 shared, std::span<const i64> at,
               std::span<const i64> offsets) const;

  const ir::TensorMapRecipe* recipe_;
  u64 address_;
  std::vector<i64> extents_;
  std::vector<i64> strides_;  ///< in bytes, of every axis
};

}  // namespace cubist::sim
