// A batched GEMM for many small matrices, which is bound by memory. Nothing is pipelined: a warp
// loads whole operands into registers and multiplies them on mma.sync, and occupancy hides the
// latency. For the very smallest, each thread computes one element as a dot product.
module;
#include <algorithm>
#include <bit>
#include <concepts>
#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

export module cubist.kernels.components:small_matmul;

import cubist;
import :batches;
import :epilogue;
import :finish;
import :precision;

namespace cubist {

/// How `small_matmul` cuts up its work. Every config is right for any extents.
export struct SmallConfig {
  /// A warp's tile of the output; or 1 x 1, which is a thread's.
  int rows = 16;
  int columns = 16;

  int depth = 16;  ///< of K, loaded at once

  friend constexpr bool operator==(const SmallConfig&, const SmallConfig&) = default;

  static constexpr int warps = 4;  ///< in a block

  [[nodiscard]] constexpr bool is_scalar() const { return rows == 1 && columns == 1; }

  /// The rule that it breaks, or null.
  [[nodiscard]] constexpr const char* validate(const Target& /*target*/, DType stage) const {
    if (is_scalar()) {
      return depth >= 1 && depth <= 32 ? nullptr : "a thread loads 1 to 32 elements of K at once";
    }
    if (!fits(rows, 16) || !fits(columns, 8) || rows * columns > 2048) {
      return "a warp's tile has rows in 16s and columns in 8s, up to 64 each and 2,048 elements";
    }
    if (!fits(depth, is_float(stage) ? 16 : 32)) {
      return "a warp loads up to 64 elements of K at once, in 16s, or for integers in 32s";
    }
    return nullptr;
  }

 private:
  static constexpr bool fits(int extent, int unit) {
    return extent >= unit && extent <= 64 && extent % unit == 0;
  }
};

/// Its name in dispatch tables and on the command line, such as "16x16x16 small".
export std::string describe(const SmallConfig& config);

export std::optional<SmallConfig> parse_small_config(const std::string& name);

/// Sets the grid, and deals tiles to warps or threads in the output's order in memory.
class SmallTiles {
 public:
  struct Product {
    Size batches;
    Size m;
    Size n;
    Size k;
    int element_bytes;
    bool is_column_major;
  };

  SmallTiles(Scope& s, const SmallConfig& config, const Product& product);

  /// In the last block, some of the tiles may not exist.
  using Visit = FunctionRef<void(const TilePosition& corner, const Value<bool>& exists)>;

  void for_each(const Value<i32>& warp_or_thread, Visit visit) const;

 private:
  SmallConfig config_;
  Size down_;
  Size across_;
  Size count_;
  int per_round_;
  Size rounds_ = 1;  ///< of each block
  bool is_column_major_;
};

template <MatmulPrecision MP>
class SmallKernel {
 public:
  using Input = MP::Input;
  using Sum = MP::Accumulator;
  using Output = MP::Output;
  using C = EpilogueType<MP>;

  SmallKernel(Scope& s, const SmallConfig& config, const InMatrices<Input>& a,
              const InMatrices<Input>& b, const OutMatrices<Output>& out,
              const Epilogue<C>& epilogue)
      : config_(config),
        a_(a),
        b_(b),
        out_(out),
        epilogue_(epilogue),
        tiles_(s, config,
               {.batches = batch_count(out),
                .m = out.extent(-2),
                .n = out.extent(-1),
                .k = a.extent(-1),
                .element_bytes = sizeof(Input),
                .is_column_major = is_column_major(out)}) {}

  void run(Scope& s) const {
    s.wait_for_previous_kernel();
    s.release_next_kernel();
    if (config_.is_scalar()) {
      const auto compute = [&](const TilePosition& at, const Value<bool>& exists) {
        compute_element(s, at, exists);
      };
      tiles_.for_each(s.thread_index(), compute);
      return;
    }
    const auto compute_if = [&](const TilePosition& corner, const Value<bool>& exists) {
      const auto compute = [&] { compute_tile(s, corner); };
      s.if_(exists, compute);
    };
    const auto in_warp = [&](const Value<i32>& warp) { tiles_.for_each(warp, compute_if); };
    roles(s, consumers(SmallConfig::warps, in_warp).with_warps(1));
  }

 private:
  /// fp8 is widened, which is exact, and gives sums of full precision on every target.
  using Factor = std::conditional_t<needs_promotion(dtype_of<Input>), f16, Input>;

  void compute_tile(Scope& s, const TilePosition& corner) const {
    const In<Input, 2> a = matrix_of(a_, corner.batch);
    const In<Input, 2> b = matrix_of(b_, corner.batch);
    std::deque<Accumulator<Sum>> sums;
    for (int half = 0; half < epilogue_.halves(); ++half) {
      sums.push_back(accumulator<Sum>(config_.rows, config_.columns));
    }
    for (const auto step : s.range(ceil_div(a.extent(1), config_.depth))) {
      const Value<i32> k = step * config_.depth;
      const auto lhs = cast<Factor>(to_registers(a.at(corner.row, k), config_.rows, config_.depth));
      for (int half = 0; half < epilogue_.halves(); ++half) {
        const auto place = b.at(k, corner.column + half * out_.extent(-1));
        mma(sums[half], lhs, cast<Factor>(to_registers(place, config_.depth, config_.columns)),
            {.tf32 = std::same_as<typename MP::Stage, tf32>});
      }
    }
    detail::ProductTile<C> product{
        .corner = corner, .output_columns = out_.extent(-1), .output_rows = out_.extent(-2)};
    for (const Accumulator<Sum>& sum : sums) {
      product.halves.push_back(cast<C>(sum.read()));
    }
    store(s, product);
  }

  /// Pairs of 16-bit elements would write half a sector at a time, so they meet in shared memory.
  void store(Scope& s, const detail::ProductTile<C>& product) const {
    if (sizeof(Output) > 2) {
      detail::finish_and_store(product, epilogue_, out_);
      return;
    }
    const SharedTile<Output> staging{s, "staging", tile_of(out_, config_.rows, config_.columns)};
    const std::vector<Chunk> chunks = detail::chunks_of(config_.columns, 16);
    const auto stage_chunk = [&](int i, const RegisterTile<C>& result) {
      write_fragments(staging.columns(chunks[i].first, chunks[i].count), cast<Output>(result));
    };
    sync_team();
    detail::finish_tile<C>(product, epilogue_, chunks, stage_chunk);
    sync_team();
    const TilePosition& corner = product.corner;
    copy(matrix_of(out_, corner.batch).at(corner.row, corner.column),
         to_registers(staging).with_layout(coalesced_layout()), {.staging = no_staging});
  }

  [[nodiscard]] TileLayout coalesced_layout() const {
    const bool is_turned = is_column_major(out_);
    const OutMatrices<Output> stored = detail::transposed_if(is_turned, out_);
    const int unaligned = stored.stride(-2).is_multiple_of(2) ? 2 : 1;
    const int vector = has_aligned_rows(stored) ? 8 : unaligned;
    const int along = is_turned ? config_.rows : config_.columns;
    const int threads = std::min<int>(std::bit_ceil<u32>(along / vector), warp_size);
    const TileLayout layout =
        TileLayout::blocked(is_turned ? config_.columns : config_.rows, along, 1, vector, threads);
    return is_turned ? layout.transposed() : layout;
  }

  void compute_element(Scope& s, const TilePosition& own, const Value<bool>& exists) const {
    // Past the last row, nothing is read or written.
    const TilePosition at{.batch = own.batch,
                          .row = select(exists, own.row, Value<i32>{out_.extent(-2)}),
                          .column = own.column};
    // The epilogue takes the block's elements as one tile.
    const TileLayout layout = TileLayout::blocked(s.block_size(), 1, SmallConfig::warps, 1, 1);
    std::vector<RegisterTile<C>> halves;
    for (int half = 0; half < epilogue_.halves(); ++half) {
      const TilePosition place = detail::moved(at, 0, half * out_.extent(-1));
      std::vector<RegisterTile<C>> inputs;
      for (const EpilogueInput<C>& input : epilogue_.inputs()) {
        inputs.push_back(RegisterTile<C>::from_elements(layout, {input.element(place, exists)}));
      }
      const Value<C> sum = cast<C>(dot_product(s, place));
      halves.push_back(epilogue_.apply(RegisterTile<C>::from_elements(layout, {sum}), inputs));
    }
    const RegisterTile<C> result =
        epilogue_.gate() ? epilogue_.gate()(halves[0], halves[1]) : halves[0];
    matrix_of(out_, at.batch)
        .store_if({at.row, at.column}, cast<Output>(result.elements(layout).front()));
  }

  [[nodiscard]] Value<Sum> dot_product(Scope& s, const TilePosition& at) const {
    const In<Input, 2> a = matrix_of(a_, at.batch);
    const In<Input, 2> b = matrix_of(b_, at.batch);
    Var<Sum> sum{0, "sum"};
    for (const auto step : s.range(ceil_div(a.extent(1), config_.depth))) {
      for (int i = 0; i < config_.depth; ++i) {
        const Value<i32> k = step * config_.depth + i;
        const Value<Sum> x = cast<Sum>(a.load_or({at.row, k}, Input{}));
        const Value<Sum> y = cast<Sum>(b.load_or({k, at.column}, Input{}));
        if constexpr (Integer<Sum>) {
          sum += x * y;
        } else {
          sum = fma(x, y, sum);
        }
      }
    }
    return sum;
  }

  SmallConfig config_;
  InMatrices<Input> a_;
  InMatrices<Input> b_;
  OutMatrices<Output> out_;
  Epilogue<C> epilogue_;
  SmallTiles tiles_;
};

/// Adds to the program a kernel for `out = epilogue(a * b)`, where `a` is [..., M, K] and `b` is
/// [..., K, N], with any strides. It runs on every target. Call it outside any `s.kernel()`.
export template <MatmulPrecision MP>
void small_matmul(Scope& s, const SmallConfig& config, const InMatrices<typename MP::Input>& a,
                  const InMatrices<typename MP::Input>& b,
                  const OutMatrices<typename MP::Output>& out,
                  const Epilogue<EpilogueType<MP>>& epilogue = {}, Here here = {}) {
  const CallSite site{here};
  if (const char* rule = config.validate(s.target(), dtype_of<typename MP::Stage>)) {
    refuse("this matmul's config breaks a rule: ", rule);
  }
  require_product(s, a, b, out, epilogue.halves());
  detail::require_sums_fit<MP>(s, a.extent(-1));
  epilogue.require_fits(s, out);
  const auto kernel = [&] { SmallKernel<MP>{s, config, a, b, out, epilogue}.run(s); };
  s.kernel("matmul", kernel);
}

}  // namespace cubist
