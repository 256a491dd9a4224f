// A stage: two k-tiles of each operand in shared memory, and how their elements lie there.
module;
#include <concepts>
#include <optional>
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

/// Maps a buffer's (outer, inner) to an offset in elements. Each 16 bytes of the inner axis stay
/// together, and the pattern repeats every 8 rows.
template <class L>
concept TilingLayout = requires(int extent) {
  { L::of(DType::f16, extent, extent) } -> std::same_as<SwizzledLayout>;
};

/// Whole rows, padded by 16 bytes so that 8 of them start in different banks.
struct StridedTiling {
  static constexpr SwizzledLayout of(DType type, int outer, int inner) {
    return {
        .layout = {.rows = {Mode{outer, inner + 16 / size_of(type)}}, .columns = {Mode{inner, 1}}}};
  }
};

/// Tiles of 8 rows by 16 bytes, each dense, in row-major order.
struct ContiguousTiling {
  static constexpr SwizzledLayout of(DType type, int outer, int inner) {
    const int run = 16 / size_of(type);
    return {.layout = tiled(Layout::row_major(8, run), Layout::row_major(outer / 8, inner / run))};
  }
};

/// As TMA writes it: slabs of up to 128 bytes, swizzled.
struct SwizzledTiling {
  static constexpr SwizzledLayout of(DType type, int outer, int inner) {
    return TileFormat{.type = type, .rows = outer, .columns = inner}.layout();
  }
};

/// One k-tile of one operand in shared memory. Its inner axis is the contiguous one.
template <Scalar T>
struct StageBuffer {
  Pointer<T> start;
  SwizzledLayout layout;

  /// Elements in 16 bytes.
  static constexpr int run = 16 / sizeof(T);

  [[nodiscard]] int outer() const { return layout.layout.rows.extent(); }
  [[nodiscard]] int inner() const { return layout.layout.columns.extent(); }

  /// A constant number of further rows is given apart, so that it can fold into the instruction.
  [[nodiscard]] Pointer<T> at(const Value<i32>& outer_index, const Value<i32>& inner_index,
                              int further = 0) const {
    constexpr int size = sizeof(T);
    const Value<u32> row = cast<u32>(outer_index + further % 8);
    const Address near = start.plus_bytes(layout(row, cast<u32>(inner_index)) * size);
    return Pointer<T>{near.plus_bytes(layout.layout(further - further % 8, 0) * size)};
  }
};

/// A part of a buffer as the MMAs see it: rows of the left operand, or columns of the right, by K.
template <Scalar T>
struct BufferReader {
  StageBuffer<T> buffer;
  Major major = Major::k;
  Value<i32> first_mn = 0;
  int first_k = 0;
  int depth = 0;

  /// What the product is to be multiplied by, for an operand that is quantized.
  std::optional<Value<f32>> scale;

  [[nodiscard]] BufferReader from(const Value<i32>& mn) const {
    return {buffer, major, first_mn + mn, first_k, depth, scale};
  }

  [[nodiscard]] BufferReader along_k(int first, int count) const {
    return {buffer, major, first_mn, first_k + first, count, scale};
  }

  /// At (`mn + further_mn`, `k + further_k`).
  [[nodiscard]] Pointer<T> at(const Value<i32>& mn, const Value<i32>& k, int further_mn,
                              int further_k) const {
    return major == Major::k ? buffer.at(first_mn + mn, k + (first_k + further_k), further_mn)
                             : buffer.at(k, first_mn + mn + further_mn, first_k + further_k);
  }
};

}  // namespace cubist
