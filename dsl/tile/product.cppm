// One tile product with its operands in place, and the three instructions that can compute it.
module;
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.tile:product;

import cubist.ir;
import cubist.thread;
import :mma;
import :register_layout;
import :shared_tile;

namespace cubist::detail {

/// An instruction takes this much of K.
constexpr int step_bytes = 32;

/// How a team's warps share the sums of `TileLayout::fragment`, padding included.
struct WarpGrid {
  int down;
  int across;
  int bands;    ///< of 16 rows, in each warp
  int columns;  ///< in each warp

  WarpGrid(int rows, int all_columns, int warps, int warps_across);

  [[nodiscard]] int row_of(int band) const { return 16 * down * band; }
  [[nodiscard]] int first_sum(int band, int column) const { return (band * columns + column) / 2; }

  /// This warp's place.
  [[nodiscard]] Value<i32> warp_down() const;
  [[nodiscard]] Value<i32> first_column() const;
};

/// Absent unless MMAs can add to this layout.
std::optional<WarpGrid> grid_of(const TileLayout& layout);

/// The fragment that leaves each warp of a team the least work.
TileLayout product_layout(int rows, int columns, int warps);

enum class Instruction : u8 { wgmma, mma_sync, fma };

/// The operands are padded to whole bands, columns and steps.
struct Product {
  WarpGrid grid;
  Instruction instruction;
  ir::MmaTypes types;
  int steps;
  std::optional<AnySharedTile> a;  ///< absent if A is in registers
  std::vector<AnyValue> a_words;   ///< four for each band and step
  std::optional<AnySharedTile> b;  ///< this warp's columns, as N x K
  bool uses_scratch = false;
  std::string description;  ///< for `inspect`

  [[nodiscard]] int step() const { return step_bytes / size_of(types.b); }
  [[nodiscard]] int first_word(int band, int k) const { return 4 * (band * steps + k); }
};

int rows_of(const Factor& factor);
int columns_of(const Factor& factor);
DType type_of(const Factor& factor);

bool team_has_wgmma();

/// Picks the instruction, and moves the operands to where it can read them.
Product prepare_product(const WarpGrid& grid, const Factor& a, const Factor& b,
                        bool rounds_to_tf32);

/// Why wgmma cannot read an MN x K operand that ldmatrix can, or null.
const char* wgmma_obstacle(const AnySharedTile& operand);

/// `sum` holds a thread's registers of the fragment. The first leaves one group in flight.
void multiply_by_wgmma(const Product& product, const AnyVariable& sum,
                       const Value<bool>& accumulate);
void multiply_by_mma_sync(const Product& product, const AnyVariable& sum,
                          const Value<bool>& accumulate);
void multiply_by_fma(const Product& product, const AnyVariable& sum, const Value<bool>& accumulate);

}  // namespace cubist::detail
