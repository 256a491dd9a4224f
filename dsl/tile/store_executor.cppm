// Which TMA boxes take a register tile from its staging tile to the tensor.
module;
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

export module cubist.tile:store_executor;

import cubist.thread;
import :register_tile;
import :shared_tile;

export namespace cubist {

/// How the output of one MMA tile is cut into stages, which here are chunks of its columns.
///
/// With a `cta_group` of 2, two blocks share the tile's rows. On Hopper they are a cluster, each
/// with MMAs of its own, and only the layout of the stores is that of a pair.
struct EpilogueConfig {
  int mma_m = 64;
  int mma_n = 256;
  int stage_n = 64;
  int cta_group = 1;
  bool transpose_c = false;  ///< element (m, n) goes to row n and column m

  static constexpr int fragment_size = 4;

  [[nodiscard]] constexpr int bm() const { return mma_m / cta_group; }
  [[nodiscard]] constexpr int bn() const { return mma_n / cta_group; }

  /// Whether a stage holds two chunks of columns, `bn()` apart.
  [[nodiscard]] constexpr bool is_split() const { return cta_group == 2 && mma_m != 256; }
  [[nodiscard]] constexpr int halves() const { return is_split() ? 2 : 1; }

  /// Whether each of four warps stages 32 rows of a chunk's worth, and not 16.
  [[nodiscard]] constexpr bool is_lower_frag_required() const {
    return cta_group != 1 || bm() != 64;
  }

  [[nodiscard]] constexpr int num_stages() const { return mma_n / halves() / stage_n; }
};

/// Where one warp's stores of one stage go. `I` is `int`, or `Value<i32>` in a kernel.
template <class I>
struct TMAStoreCoords {
  I coord_m;
  I coord_n;
  I coord_b;
  I c_smem_coord_m;  ///< the half of the staging tile that the warp sends

  /// `tile_m` counts each block's `bm()` rows, and `tile_n` whole tiles.
  constexpr TMAStoreCoords(const EpilogueConfig& config, const I& tile_m, const I& tile_n,
                           const I& batch, int stage, const I& warp)
      : coord_m(tile_m * config.bm()),
        coord_n(tile_n * config.mma_n + stage * config.stage_n),
        coord_b(batch),
        c_smem_coord_m(config.is_split() ? warp / 2 : I{0}) {
    coord_n = coord_n + c_smem_coord_m * config.bn();
  }
};

/// One TMA store.
template <class I>
struct StoreBox {
  I source_offset;  ///< in elements of the staging tile, before the swizzle
  I inner;
  I outer;

  friend bool operator==(const StoreBox&, const StoreBox&) = default;
};

struct TMAStoreExecutor;

namespace detail {
void execute_stage(const TMAStoreExecutor& executor, const AnyTensorTile& origin,
                   const AnySharedTile& staging, const TMAStoreCoords<Value<i32>>& at,
                   std::optional<AtomicOp> reduce);
}  // namespace detail

/// Sends a stage's staging tile to the output. `copy` gives each warp one, for 16 rows at a time;
/// `StoreBuffers` takes one for a team.
struct TMAStoreExecutor {
  enum class Path : u8 { transposed_split, transposed, plain };

  EpilogueConfig config;
  int element_bytes = 2;
  SwizzleWidth swizzle = SwizzleWidth::b128;

  [[nodiscard]] constexpr Path path() const {
    if (!config.transpose_c) {
      return Path::plain;
    }
    return config.is_split() ? Path::transposed_split : Path::transposed;
  }

  /// Rows of the staging tile as the accumulator sees it, with the halves one below the other.
  [[nodiscard]] constexpr int staged_rows() const { return config.bm() * config.halves(); }

  [[nodiscard]] constexpr int swizzle_width() const {
    return static_cast<int>(swizzle) / element_bytes;
  }
  [[nodiscard]] constexpr int num_c_smem_tiles() const { return config.bm() / swizzle_width(); }
  [[nodiscard]] constexpr int c_smem_shape0() const {
    return config.transpose_c ? config.stage_n : staged_rows();
  }
  [[nodiscard]] constexpr int stage_contiguous_size() const {
    return config.transpose_c ? staged_rows() : config.stage_n;
  }
  [[nodiscard]] constexpr int cg1_tma_bm() const { return c_smem_shape0(); }
  [[nodiscard]] constexpr int cg2_tma_bm() const {
    return config.mma_m == 256 ? c_smem_shape0() : config.bm();
  }
  [[nodiscard]] constexpr int tma_bm() const {
    return config.cta_group == 2 ? cg2_tma_bm() : cg1_tma_bm();
  }

  [[nodiscard]] constexpr int box_inner() const {
    return config.transpose_c ? swizzle_width() : config.stage_n;
  }
  [[nodiscard]] constexpr int box_outer() const {
    return config.transpose_c ? config.stage_n : tma_bm();
  }

  /// For each warp that issues.
  [[nodiscard]] constexpr int box_count() const {
    return config.transpose_c ? num_c_smem_tiles() : 1;
  }

  /// Of the team's four warps, 0 does; and 2, for the second half of a split stage.
  template <class I>
  [[nodiscard]] constexpr auto issues(const I& warp) const {
    return warp % (4 / config.halves()) == 0;
  }

  template <class I>
  [[nodiscard]] constexpr StoreBox<I> box(const TMAStoreCoords<I>& at, int number) const {
    const I half_offset = at.c_smem_coord_m * (config.bm() * config.stage_n);
    if (path() == Path::plain) {
      return {.source_offset = half_offset, .inner = at.coord_n, .outer = at.coord_m};
    }
    return {.source_offset = half_offset + number * config.stage_n * swizzle_width(),
            .inner = at.coord_m + number * swizzle_width(),
            .outer = at.coord_n};
  }

  /// The rule for a team's executor that it breaks, or null.
  [[nodiscard]] constexpr const char* validate() const {
    if ((config.cta_group != 1 && config.cta_group != 2) ||
        (config.bm() != 64 && config.bm() != 128) || config.mma_m % config.cta_group != 0) {
      return "cta_group is 1 or 2, and mma_m gives each block 64 or 128 rows";
    }
    if (config.stage_n < 8 || config.stage_n > 256 || config.stage_n % 8 != 0 || config.mma_n < 1 ||
        config.mma_n % (config.stage_n * config.halves()) != 0) {
      return "stage_n is a multiple of 8 up to 256 that divides mma_n, or half of it when split";
    }
    if (config.transpose_c && config.bm() % swizzle_width() != 0) {
      return "the swizzle of a transposed store must divide a block's rows";
    }
    if (!config.transpose_c && config.stage_n != swizzle_width()) {
      return "a row of a stage must be as wide as the swizzle, or 16 bytes if there is none";
    }
    return nullptr;
  }

  template <Scalar T>
  [[nodiscard]] constexpr TileSpec<T> staging_spec() const {
    return TileSpec<T>{staged_rows(), config.stage_n}
        .column_major(config.transpose_c)
        .swizzled(swizzle);
  }

  /// One lane of each warp that `issues` calls this, once the tile's writers have run a proxy fence
  /// and met. It leaves the stores in the lane's open bulk group. The coordinates count from
  /// `origin`, in a tensor with contiguous rows.
  template <Scalar T>
  void execute(const TensorTile<T>& origin, const SharedTile<T>& staging,
               const TMAStoreCoords<Value<i32>>& at, std::optional<AtomicOp> reduce = {},
               Here here = {}) const {
    const CallSite site{here};
    detail::execute_stage(*this, origin.any(), staging.any(), at, reduce);
  }

  /// With the widest stages that fit in `stage_bytes` and divide the tile.
  static constexpr TMAStoreExecutor fitted(EpilogueConfig tile, int bytes_of_element,
                                           int stage_bytes) {
    const int most = stage_bytes / (tile.bm() * tile.halves() * bytes_of_element);
    tile.stage_n = 8;
    while (2 * tile.stage_n <= most && tile.mma_n % (2 * tile.stage_n * tile.halves()) == 0) {
      tile.stage_n *= 2;
    }
    const int row_bytes = tile.transpose_c ? 128 : tile.stage_n * bytes_of_element;
    return {.config = tile,
            .element_bytes = bytes_of_element,
            .swizzle = static_cast<SwizzleWidth>(row_bytes)};
  }
};

/// Two staging buffers, which a team of four warps fills in turn for an executor to send. Make it
/// within the team's role, outside any loop. Its stores are final, as in `StoreOptions`.
class StoreBuffers {
 public:
  /// Each buffer holds as many stages as fit in this, and they go out together.
  static constexpr int bytes = 8192;

  static constexpr int stages_in_each(const TMAStoreExecutor& executor) {
    const int stage = executor.staged_rows() * executor.config.stage_n * executor.element_bytes;
    return std::max(bytes / stage, 1);
  }

  StoreBuffers(Scope& s, const TMAStoreExecutor& executor, DType type, Here here = {});

  /// A tile's chunks come in order: a buffer's worth of stages each, and if the tile is split, from
  /// its two halves in turn. `corner` is the whole tile's, in a tensor with contiguous rows.
  template <Scalar T>
  void put(const TensorTile<T>& corner, int chunk, const RegisterTile<T>& values,
           Here here = {}) const {
    const CallSite site{here};
    put_any(corner.any(), chunk, values.bundle());
  }

  /// After the last tile: shared memory must outlast the stores that read it.
  void drain(Here here = {}) const;

 private:
  void put_any(const detail::AnyTensorTile& corner, int chunk, const detail::Bundle& values) const;

  TMAStoreExecutor executor_;
  std::vector<detail::AnySharedTile> stages_;
};

}  // namespace cubist
