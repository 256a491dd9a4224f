module;
#include <concepts>
#include <optional>
#include <string>
#include <utility>
#include <vector>

export module cubist.kernels.components:buffer_loader;

import cubist;
import :copy_mechanisms;
import :loading_strategies;
import :precision;
import :stage;

export namespace cubist {

/// Symmetric: each element stands for itself times `scale`.
struct Quantization {
  Value<f32> scale;
};

/// One k-tile of one operand: M x K on the left, and K x N on the right.
template <Scalar T>
struct BufferReader : SharedTile<T> {
  std::optional<Value<f32>> scale;  ///< that the product owes, if the operand is quantized
};

/// Owns one operand's stage, and a view of the operand that moves along K. It starts copies and
/// never waits: that is the caller's part, through the mechanism and the block's barrier.
template <MatmulPrecision MP, StageConfig S, CopyMechanism CM,
          LoadingStrategy<typename MP::Input, typename MP::Stage, CM> L>
class AsyncBufferLoader {
  using Input = MP::Input;
  using InStage = MP::Stage;

 public:
  /// `tensor` is M x K on the left and K x N on the right, and may be a `VirtualTensor` if `L` is
  /// synchronous. The view starts at row `x_offset` and column `y_offset`. A quantized operand is
  /// staged as it is, and its readers carry the scale.
  AsyncBufferLoader(const In<Input, 2>& tensor, const Value<i32>& x_offset,
                    const Value<i32>& y_offset, const std::optional<Quantization>& quantization,
                    InputIdent ident, const S& config, L strategy = {}, Here here = {})
      : by_depth_(ident == InputIdent::lhs ? tensor : tensor.transposed(here)),
        first_(ident == InputIdent::lhs ? x_offset : y_offset),
        k_(ident == InputIdent::lhs ? y_offset : x_offset, "view_k", here),
        quantization_(quantization),
        strategy_(std::move(strategy)),
        is_left_(ident == InputIdent::lhs),
        along_k_(config.major(ident) == Major::k),
        depth_(config.tile_shape().k) {
    const int extent = stage_extent(config, ident);
    const TileSpec<InStage> spec{along_k_ ? extent : depth_, along_k_ ? depth_ : extent};
    const auto allocate = [&] {
      for (const char* name : {" buffer a", " buffer b"}) {
        buffers_.emplace_back(Scope::current(),
                              LocatedText{std::string{is_left_ ? "lhs" : "rhs"} + name, here},
                              L::Layout::of(spec));
      }
    };
    as_block(allocate, here);
  }

  /// Records nothing.
  [[nodiscard]] BufferReader<InStage> reader(BufferId id) const {
    return {along_k_ == is_left_ ? buffer(id) : buffer(id).transposed(),
            quantization_ ? std::optional{quantization_->scale} : std::nullopt};
  }

  /// Once for each pair of buffers, by twice the tile's K.
  void advance_view(const Value<i32>& k_offset) { k_ += k_offset; }

  /// Every thread starts its share of the view's first k-tile, or its second.
  void fill_stage(CM& mechanism, BufferId id, Here here = {}) const {
    const CallSite site{here};
    const Value<i32> k = k_ + static_cast<int>(id) * depth_;
    using Job = BufferFill<Input, InStage>;
    const auto fill = [&] {
      strategy_.fill(along_k_ ? Job{by_depth_, first_, k, buffer(id)}
                              : Job{by_depth_.transposed(), k, first_, buffer(id)},
                     mechanism);
    };
    as_block(fill);
  }

  /// Zeroes one buffer with ordinary stores. The block must meet before it is filled.
  void clear_stage(BufferId id, Here here = {}) const {
    const CallSite site{here};
    const auto clear_vector = [](const Pointer<InStage>& place, const auto&... /*position*/) {
      place.store(Line<InStage, 16 / sizeof(InStage)>{InStage{}});
    };
    const auto clear = [&] { for_each_vector(buffer(id), clear_vector); };
    as_block(clear);
  }

 private:
  [[nodiscard]] const SharedTile<InStage>& buffer(BufferId id) const {
    return buffers_[static_cast<int>(id)];
  }

  In<Input, 2> by_depth_;
  Value<i32> first_;
  Var<i32> k_;
  std::optional<Quantization> quantization_;
  L strategy_;
  bool is_left_;
  bool along_k_;
  int depth_;
  std::vector<SharedTile<InStage>> buffers_;  ///< row-major, so M x K or N x K if `along_k_`
};

}  // namespace cubist
