// The global level: one block's loop over K.
module;
#include <concepts>
#include <cstddef>
#include <deque>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.kernels.components:global_matmul;

import cubist;
import :buffer_loader;
import :copy_mechanisms;
import :loading_strategies;
import :precision;
import :stage;
import :tile_matmul;

export namespace cubist {

/// One block's share of a product.
template <Scalar T>
struct BlockJob {
  In<T, 2> lhs;  ///< M x K
  In<T, 2> rhs;  ///< K x N
  Value<i32> row;
  std::vector<Value<i32>> columns;  ///< where each of the block's tiles starts: two for a gate
  std::optional<Quantization> lhs_quantization;
  std::optional<Quantization> rhs_quantization;
};

/// What one warp ends with.
template <Scalar T>
struct WarpSums {
  GridPosition corner;                ///< within the block's tile
  std::vector<RegisterTile<T>> sums;  ///< one for each of the job's `columns`
  std::optional<Value<f32>> scale;    ///< that quantized operands still owe
};

/// Every warp makes one, as a team of its own, and then calls `run` for each of the block's tiles.
template <class Level, class MP, class S>
concept GlobalMatmul = std::constructible_from<Level, Scope&, S> &&
                       requires(Level& level, const BlockJob<typename MP::Input>& job) {
                         { level.run(job) } -> std::same_as<WarpSums<typename MP::Accumulator>>;
                       };

/// Fills one buffer while the other is multiplied, with one barrier for each k-tile.
template <MatmulPrecision MP, StageConfig S, CopyMechanism CM,
          LoadingStrategy<typename MP::Input, typename MP::Stage, CM> L,
          StageMatmul<typename MP::Stage, S> StageLevel = WarpPerTile<
              std::conditional_t<std::same_as<typename MP::Stage, f32>, FmaTile, TensorCoreTile>>>
class DoubleBuffered {
  using InStage = MP::Stage;
  using Sum = MP::Accumulator;
  using Job = BlockJob<typename MP::Input>;
  using Loader = AsyncBufferLoader<MP, S, CM, L>;

 public:
  DoubleBuffered(Scope& s, const S& config, L lhs = {}, L rhs = {})
      : config_(config), lhs_(std::move(lhs)), rhs_(std::move(rhs)), first_(s), second_(s) {}

  WarpSums<Sum> run(const Job& job) {
    Scope& s = Scope::current();
    const int tile_depth = config_.tile_shape().k;
    start(job);
    const auto multiply_all = [&] {
      fill(BufferId::a, 0);
      for (const auto k : s.range(0, *depth_, 2 * tile_depth)) {
        step(BufferId::a, k);
        const auto second_half = [&] {
          advance(2 * tile_depth);
          step(BufferId::b, k + tile_depth);
        };
        s.if_(depth_->is_multiple_of(2 * tile_depth) ? Value<bool>{true} : k < *depth_ - tile_depth,
              second_half);
      }
      const auto wait_first = [&] { first_.wait(); };
      const auto wait_second = [&] { second_.wait(); };
      // The last step's fill lies past the end, but must land before the buffer has another use.
      s.if_(ceil_div(*depth_, tile_depth) % 2 == 0, wait_first, wait_second);
    };
    s.if_(*depth_ > 0, multiply_all);
    WarpSums<Sum> all = result();
    depth_.reset();
    loaders_.clear();
    sums_.clear();
    return all;
  }

 private:
  void start(const Job& job) {
    const MatmulShape tile = config_.tile_shape();
    depth_.emplace(job.lhs.extent(1));
    loaders_.emplace_back(job.lhs, job.row, 0, job.lhs_quantization, InputIdent::lhs, config_,
                          lhs_);
    for (const Value<i32>& column : job.columns) {
      loaders_.emplace_back(job.rhs, 0, column, job.rhs_quantization, InputIdent::rhs, config_,
                            rhs_);
      sums_.push_back(accumulator<Sum>(tile.m, tile.n));
    }
  }

  CM& mechanism(BufferId id) { return id == BufferId::a ? first_ : second_; }

  /// With the k-tile that starts at `k`.
  void fill(BufferId id, const Value<i32>& k) {
    Scope& s = Scope::current();
    const int tile_depth = config_.tile_shape().k;
    // Stale rows and columns only reach sums that are never stored, but a stale K would reach all.
    if (!L::zeroes_overhang && !depth_->is_multiple_of(tile_depth)) {
      const auto clear_tail = [&] {
        for (const Loader& loader : loaders_) {
          loader.clear_stage(id);
        }
        mechanism(id).release();
        s.sync_block();
      };
      s.if_((k > *depth_ - tile_depth) & (k < *depth_), clear_tail);
    }
    for (const Loader& loader : loaders_) {
      loader.fill_stage(mechanism(id), id);
    }
    mechanism(id).commit();
  }

  /// Multiplies the k-tile at `k`, and starts filling the other buffer with the next.
  void step(BufferId id, const Value<i32>& k) {
    const BufferId other = id == BufferId::a ? BufferId::b : BufferId::a;
    mechanism(id).wait();
    mechanism(other).release();
    Scope::current().sync_block();

    // With no branch between them, the copies' instructions can hide among the first MMAs.
    const int tile_depth = config_.tile_shape().k;
    const int head = needs_promotion(dtype_of<InStage>) ? 0 : 32 / sizeof(InStage);
    multiply(id, 0, head);
    fill(other, k + tile_depth);
    multiply(id, head, tile_depth - head);
  }

  void advance(int k_offset) {
    for (Loader& loader : loaders_) {
      loader.advance_view(k_offset);
    }
  }

  void multiply(BufferId id, int first_k, int count) {
    for (std::size_t i = 0; count > 0 && i < sums_.size(); ++i) {
      StageLevel::multiply(config_, sums_[i], loaders_.front().reader(id).columns(first_k, count),
                           loaders_[i + 1].reader(id).rows(first_k, count));
    }
  }

  [[nodiscard]] WarpSums<Sum> result() const {
    WarpSums<Sum> all{.corner = StageLevel::corner(config_)};
    for (const Accumulator<Sum>& sum : sums_) {
      all.sums.push_back(sum.read());
    }
    const auto left = loaders_.front().reader(BufferId::a).scale;
    const auto right = loaders_.back().reader(BufferId::a).scale;
    if (left || right) {
      all.scale.emplace(left.value_or(1.0F) * right.value_or(1.0F));
    }
    return all;
  }

  S config_;
  L lhs_;
  L rhs_;
  CM first_;
  CM second_;

  // Of the present job, and empty between jobs, since `run` may be called in a staged loop.
  std::optional<Size> depth_;
  std::deque<Loader> loaders_;  ///< the left one, then the right ones
  std::deque<Accumulator<Sum>> sums_;
};

}  // namespace cubist
