// A stage: two k-tiles of each operand in shared memory, and how their elements lie there.
module;
#include <concepts>
#include <string>
#include <vector>

export module cubist.kernels.components:stage;

import cubist;

export namespace cubist {

enum class InputIdent : u8 { lhs, rhs };

/// The first and the second k-tile of a stage.
enum class BufferId : u8 { a, b };

struct MatmulShape {
  int m = 0;
  int n = 0;
  int k = 0;
};

/// A stage is `tile_count()` tiles of `tile_shape()`, two of them along K, with a warp for each of
/// the others. `major` is an operand's contiguous axis in shared memory.
template <class S>
concept StageConfig = requires(const S& config, InputIdent ident) {
  { config.tile_shape() } -> std::same_as<MatmulShape>;
  { config.tile_count() } -> std::same_as<MatmulShape>;
  { config.major(ident) } -> std::same_as<Major>;
};

/// A `StageConfig` of plain numbers.
struct Stage {
  MatmulShape tile{.m = 64, .n = 64, .k = 64};
  int warp_rows = 2;
  int warp_columns = 4;
  Major lhs_major = Major::k;
  Major rhs_major = Major::k;

  [[nodiscard]] constexpr MatmulShape tile_shape() const { return tile; }
  [[nodiscard]] constexpr MatmulShape tile_count() const {
    return {.m = warp_rows, .n = warp_columns, .k = 2};
  }
  [[nodiscard]] constexpr Major major(InputIdent ident) const {
    return ident == InputIdent::lhs ? lhs_major : rhs_major;
  }

  [[nodiscard]] constexpr const char* validate(const Target& target, DType type,
                                               int halves = 1) const;
};

/// The rows of the left operand, or the columns of the right, that a stage holds.
template <StageConfig S>
constexpr int stage_extent(const S& config, InputIdent ident) {
  return ident == InputIdent::lhs ? config.tile_shape().m * config.tile_count().m
                                  : config.tile_shape().n * config.tile_count().n;
}

/// The rule that a stage breaks, or null. With a gate, it holds `halves` right operands.
template <StageConfig S>
constexpr const char* validate_stage(const S& config, const Target& target, DType type,
                                     int halves) {
  const MatmulShape tile = config.tile_shape();
  const MatmulShape count = config.tile_count();
  if (tile.m < 16 || tile.n < 16 || tile.k < 1 || tile.m % 16 != 0 || tile.n % 16 != 0 ||
      tile.k * size_of(type) % 32 != 0 || tile.k > 256) {
    return "a tile's M and N are multiples of 16, and its K, up to 256, a multiple of 32 bytes";
  }
  if (count.k != 2 || count.m < 1 || count.n < 1 || count.m * count.n % 4 != 0 ||
      count.m * count.n > 32) {
    return "a stage is two tiles deep, and has 4 to 32 warps in steps of 4";
  }
  if (tile.m * tile.n * halves > 128 * warp_size) {
    return "the tile's sums do not fit in a warp's registers";
  }
  const int extents =
      stage_extent(config, InputIdent::lhs) + halves * stage_extent(config, InputIdent::rhs);
  if (2 * extents * tile.k * size_of(type) > target.shared_bytes) {
    return "the stage does not fit in shared memory";
  }
  return nullptr;
}

constexpr const char* Stage::validate(const Target& target, DType type, int halves) const {
  return validate_stage(*this, target, type, halves);
}

/// How a buffer lies in shared memory: `L::of(spec)` is a row-major tile's spec, arranged its way.
template <class L>
concept TilingLayout = requires(const TileSpec<f16>& spec) {
  { L::of(spec) } -> std::same_as<TileSpec<f16>>;
};

/// Whole rows, padded by 16 bytes so that 8 of them start in different banks.
struct StridedTiling {
  template <Scalar T>
  static constexpr TileSpec<T> of(const TileSpec<T>& spec) {
    return spec.padded();
  }
};

/// Tiles of 8 rows by 16 bytes, each dense.
struct ContiguousTiling {
  template <Scalar T>
  static constexpr TileSpec<T> of(const TileSpec<T>& spec) {
    return spec.swizzled(SwizzleWidth::none);
  }
};

/// As TMA writes it: slabs of up to 128 bytes, swizzled.
struct SwizzledTiling {
  template <Scalar T>
  static constexpr TileSpec<T> of(const TileSpec<T>& spec) {
    return spec;
  }
};

}  // namespace cubist
