// How a consumer of the pipelined matmul gets its finished chunks to the output.
module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.components:tile_writer;

import cubist;
import :batches;
import :finish;
import :pipeline_config;
import :scheduler;
import :tile_store;

namespace cubist {

/// The last chunks of a tile, kept two elements to a register until there is time to store them.
template <Scalar T>
class HeldChunks {
 public:
  /// Holds `chunks` from number `first` on. If `is_always_refilled`, a `hold` follows each
  /// `release`.
  HeldChunks(int rows, const std::vector<Chunk>& chunks, int first, bool is_always_refilled)
      : rows_(rows),
        chunks_(chunks),
        first_(first),
        is_always_refilled_(is_always_refilled),
        words_(chunks.size()) {
    for (std::size_t chunk = first; chunk < chunks.size(); ++chunk) {
      const int count = rows * chunks[chunk].count / (current_team().size() * per_word);
      words_[chunk].reserve(count);
      for (int i = 0; i < count; ++i) {
        words_[chunk].emplace_back(0U, "held");
      }
    }
  }

  [[nodiscard]] bool holds(int chunk) const { return chunk >= first_; }

  void hold(const TilePosition& corner, int chunk, const RegisterTile<T>& values) {
    const std::vector<Value<T>> elements = values.elements();
    for (std::size_t word = 0; word < words_[chunk].size(); ++word) {
      const auto element_at = [&](int i) { return elements[word * per_word + i]; };
      words_[chunk][word] = bit_cast<u32>(Word::generate(element_at));
    }
    batch_ = corner.batch;
    row_ = corner.row;
    column_ = corner.column;
  }

  /// Stores what is held, if anything is.
  void release(const TileStore<T>& store, const Value<bool>& now) {
    const auto store_all = [&] {
      for (std::size_t chunk = first_; chunk < chunks_.size(); ++chunk) {
        store.put({.batch = batch_, .row = row_, .column = column_}, static_cast<int>(chunk),
                  unpacked(chunk));
      }
      if (!is_always_refilled_) {
        row_ = -1;
      }
    };
    Scope::current().if_(now & (row_ >= 0), store_all);
  }

 private:
  static constexpr int per_word = 4 / sizeof(T);
  using Word = Line<T, per_word>;

  [[nodiscard]] RegisterTile<T> unpacked(std::size_t chunk) const {
    std::vector<Value<T>> elements;
    for (const Var<u32>& word : words_[chunk]) {
      const Word packed = bit_cast<Word>(word);
      for (int i = 0; i < per_word; ++i) {
        elements.push_back(packed[i]);
      }
    }
    return RegisterTile<T>::from_elements(rows_, chunks_[chunk].count, elements);
  }

  int rows_;
  std::vector<Chunk> chunks_;
  int first_;
  bool is_always_refilled_;
  std::vector<std::vector<Var<u32>>> words_;
  Var<i32> batch_{0, "held_batch"};
  Var<i32> row_{-1, "held_row"};
  Var<i32> column_{0, "held_column"};
};

/// What the producer and the consumers both know of a tile's way out.
template <Scalar T>
struct OutputPlan {
  OutMatrices<T> out;  ///< as the accumulators see it, so transposed if the operands are swapped
  int rows;            ///< that each team stores
  int columns;
  std::optional<TMAStoreExecutor> executor;  ///< absent for rows that TMA cannot store

  OutputPlan(const PipelineConfig& config, const OutMatrices<T>& output, int halves, bool cuts_rows)
      : out(output),
        rows(config.team_rows()),
        columns(config.tile_columns / (halves * config.cluster_layers)) {
    const bool transposes = is_column_major(out);
    const int group = columns % 16 == 0 ? config.cta_group : 1;
    if (!cuts_rows && tma_can_store(detail::transposed_if(transposes, out))) {
      executor = TMAStoreExecutor::fitted(
          {.mma_m = rows * group, .mma_n = columns, .cta_group = group, .transpose_c = transposes},
          sizeof(T), StoreBuffers::bytes);
    }
  }

  [[nodiscard]] std::vector<Chunk> chunks() const {
    const int row_bytes = StoreBuffers::bytes / rows;
    return executor ? TileStore<T>::chunks_for(*executor)
                    : detail::chunks_of(columns, row_bytes / static_cast<int>(sizeof(T)));
  }
};

/// One team's. Make it within the team's role, outside any loop.
template <Scalar T>
class TileWriter {
 public:
  TileWriter(Scope& s, const OutputPlan<T>& plan, bool defers, const SchedulerTraits& traits)
      : cuts_rows_(traits.cuts_rows), out_(plan.out), chunks_(plan.chunks()) {
    if (!plan.executor) {
      staging_.emplace(s, "staging", tile_of(out_, plan.rows, chunks_.front().count));
      return;
    }
    store_.emplace(s, *plan.executor,
                   detail::transposed_if(plan.executor->config.transpose_c, out_));
    if (defers && sizeof(T) == 2 && std::ssize(chunks_) > store_->buffered_chunks()) {
      held_.emplace(plan.rows, chunks_, store_->buffered_chunks(), traits.finishes_every_tile);
    }
  }

  void put(const TilePosition& corner, const Value<i32>& row_end, int chunk,
           const RegisterTile<T>& values) {
    if (held_ && held_->holds(chunk)) {
      held_->hold(corner, chunk, values);
    } else if (store_) {
      store_->put(corner, chunk, values);
    } else {
      // Through shared memory, a warp's elements lie side by side, whatever their alignment.
      const SharedTile<T> part = staging_->columns(0, values.columns());
      copy(part, values);
      const TensorTile<T> place =
          matrix_of(out_, corner.batch).at(corner.row, corner.column + chunks_[chunk].first);
      copy(cuts_rows_ ? place.rows_below(row_end) : place, part);
    }
  }

  /// A writer that defers needs this once, with `now` true, between one tile and the next.
  void catch_up(const Value<bool>& now) {
    if (held_) {
      held_->release(*store_, now);
    }
  }

  void finish() {
    catch_up(true);
    if (store_) {
      store_->drain();
    }
  }

 private:
  bool cuts_rows_;
  OutMatrices<T> out_;
  std::vector<Chunk> chunks_;
  std::optional<TileStore<T>> store_;
  std::optional<HeldChunks<T>> held_;
  std::optional<SharedTile<T>> staging_;
};

}  // namespace cubist
