module;
#include <concepts>
#include <optional>
#include <string>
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
                    InputIdent ident, const S& config, Here here = {})
      : by_depth_(ident == InputIdent::lhs ? tensor : tensor.transposed(here)),
        first_(ident == InputIdent::lhs ? x_offset : y_offset),
        k_(ident == InputIdent::lhs ? y_offset : x_offset, "view_k", here),
        quantization_(quantization),
        major_(config.major(ident)),
        depth_(config.tile_shape().k),
        layout_(major_ == Major::k
                    ? L::Layout::of(dtype_of<InStage>, stage_extent(config, ident), depth_)
                    : L::Layout::of(dtype_of<InStage>, depth_, stage_extent(config, ident))),
        memory_(Scope::current().aligned_shared<InStage>(
            {ident == InputIdent::lhs ? "lhs stage" : "rhs stage", here}, alignment(), 2,
            ceil_div(layout_.layout.span(), unit()) * unit())) {}

  /// Records nothing.
  [[nodiscard]] BufferReader<InStage> reader(BufferId id) const {
    return {.buffer = buffer(id),
            .major = major_,
            .depth = depth_,
            .scale = quantization_ ? std::optional{quantization_->scale} : std::nullopt};
  }

  /// Once for each pair of buffers, by twice the tile's K.
  void advance_view(const Value<i32>& k_offset) { k_ += k_offset; }

  /// Every thread starts its share of the view's first k-tile, or its second.
  void fill_stage(CM& mechanism, BufferId id, Here here = {}) const {
    const CallSite site{here};
    const Value<i32> k = k_ + static_cast<int>(id) * depth_;
    using Job = BufferFill<Input, InStage>;
    L::fill(major_ == Major::k ? Job{by_depth_, first_, k, buffer(id)}
                               : Job{by_depth_.transposed(), k, first_, buffer(id)},
            mechanism);
  }

  /// Zeroes one buffer with ordinary stores. The block must meet before it is filled.
  void clear_stage(BufferId id, Here here = {}) const {
    const CallSite site{here};
    const StageBuffer<InStage> cleared = buffer(id);
    const Line<InStage, StageBuffer<InStage>::run> zeros{InStage{}};
    const auto clear_run = [&](const Value<i32>& outer, const Value<i32>& inner, int further) {
      cleared.at(outer, inner, further).store(zeros);
    };
    for_each_run(cleared.outer(), cleared.inner(), zeros.size, 1, clear_run);
  }

 private:
  /// A swizzle's pattern starts at a multiple of 8 of its rows.
  [[nodiscard]] int alignment() const { return 128 << layout_.swizzle.bits; }
  [[nodiscard]] int unit() const { return alignment() / static_cast<int>(sizeof(InStage)); }

  [[nodiscard]] StageBuffer<InStage> buffer(BufferId id) const {
    return {.start = memory_.pointer(static_cast<int>(id), 0), .layout = layout_};
  }

  In<Input, 2> by_depth_;
  Value<i32> first_;
  Var<i32> k_;
  std::optional<Quantization> quantization_;
  Major major_;
  int depth_;
  SwizzledLayout layout_;
  InOut<InStage, 2> memory_;
};

}  // namespace cubist
