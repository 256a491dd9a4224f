// Implicit GEMM: a convolution's operands as `pipelined_matmul` takes them. Rows are output pixels
// and filters, batches are groups, and K runs over taps and then channels.
module;
#include <array>
#include <compare>
#include <functional>
#include <vector>

export module cubist.kernels.conv:sources;

import cubist.kernels.components;

export namespace cubist {

struct ConvWindow {
  /// How a filter moves along one axis of an image.
  struct Axis {
    int input = 1;  ///< the image's extent
    int taps = 1;
    int stride = 1;
    int padding = 0;
    int dilation = 1;

    /// From the first tap to the last.
    [[nodiscard]] constexpr int reach() const { return (taps - 1) * dilation; }
    [[nodiscard]] constexpr int outputs() const {
      return (input + 2 * padding - reach() - 1) / stride + 1;
    }

    /// Where an output's first tap lies.
    [[nodiscard]] Value<i32> origin(const Value<i32>& output) const {
      return output * stride - padding;
    }

    [[nodiscard]] constexpr bool suits_im2col() const {
      return stride <= 8 && padding <= 127 && reach() - padding <= 128;
    }

    friend auto operator<=>(const Axis&, const Axis&) = default;
  };

  Axis down;
  Axis across;

  struct Origin {
    Value<i32> image;
    Value<i32> row;
    Value<i32> column;
  };

  /// Of the window of an output pixel, counted through the whole batch.
  [[nodiscard]] Origin origin(const Value<i32>& pixel) const {
    const Value<i32> line = pixel / across.outputs();
    return {.image = line / down.outputs(),
            .row = down.origin(line % down.outputs()),
            .column = across.origin(pixel % across.outputs())};
  }

  [[nodiscard]] constexpr int taps() const { return down.taps * across.taps; }

  /// The output pixels of one image.
  [[nodiscard]] constexpr i64 outputs() const { return i64{down.outputs()} * across.outputs(); }

  friend auto operator<=>(const ConvWindow&, const ConvWindow&) = default;
};

namespace detail {

/// One step of K, which takes a slice of one tap's channels. Its config's `step_bytes` must be 128.
template <Scalar T>
struct ConvStep {
  static constexpr int slice = 128 / sizeof(T);

  Value<i32> tap_row;
  Value<i32> tap_column;
  Value<i32> channel;  ///< within the group

  static ConvStep at(const ConvWindow& window, int channels, const Value<i32>& k) {
    const auto slices = static_cast<int>(ceil_div(channels, slice));
    const Value<i32> tap = k / (slices * slice);
    return {tap / window.across.taps, tap % window.across.taps, k / slice % slices * slice};
  }

  static i64 depth(const ConvWindow& window, int channels) {
    return window.taps() * ceil_div(channels, slice) * slice;
  }
};

}  // namespace detail

/// The patches of `x` [N, H, W, groups * channels], by im2col TMA, which cannot be multicast. With
/// several groups, `channels` must be whole slices.
template <Scalar T>
TileSource<T> patch_source(const In<T, 4>& x, const ConvWindow& window, int channels) {
  const auto load = [=](SlotLoads& loads, const SharedTile<T>& to, const TilePosition& corner) {
    const auto& [down, across] = window;
    const Im2colMap map{
        x,
        {.lower_corner = {-down.padding, -across.padding},
         .upper_corner = {down.padding - down.reach(), across.padding - across.reach()},
         .strides = {down.stride, across.stride},
         .pixels = to.rows(),
         .channels = to.columns()},
        SwizzleWidth::b128};
    const ConvWindow::Origin first = window.origin(corner.row);
    const auto step = detail::ConvStep<T>::at(window, channels, corner.column);
    const auto fetch = [=](const MBarrier& landed) {
      map.load(to.pointer(0, 0),
               {first.image, first.row, first.column, corner.batch * channels + step.channel},
               {step.tap_row * window.down.dilation, step.tap_column * window.across.dilation},
               landed);
    };
    loads.load(map.box_bytes(), fetch);
  };
  return {.depth = detail::ConvStep<T>::depth(window, channels), .load = load};
}

/// The filters of `weight` [groups * filters, R, S, channels].
template <Scalar T>
TileSource<T> filter_source(const In<T, 4>& weight, const ConvWindow& window, int channels,
                            int filters) {
  const auto tile_at = [=](const TilePosition& corner) {
    const auto step = detail::ConvStep<T>::at(window, channels, corner.column);
    return weight.permuted({1, 2, 0, 3})
        .at(step.tap_row, step.tap_column, corner.batch * filters + corner.row, step.channel);
  };
  const auto load = [=](SlotLoads& loads, const SharedTile<T>& to, const TilePosition& corner) {
    loads.load(to, tile_at(corner));
  };
  const auto prefetch = [=](const SharedTile<T>& like, const TilePosition& corner) {
    cubist::prefetch(like, tile_at(corner));
  };
  return {
      .depth = detail::ConvStep<T>::depth(window, channels), .load = load, .prefetch = prefetch};
}

}  // namespace cubist
