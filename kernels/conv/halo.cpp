// Implicit GEMM over a halo tile, for images of a few channels, such as RGB, whose pixels are too
// small for TMA. A block keeps its filters in shared memory, and brings there the input under each
// tile. One row of a patch is then a run of neighbouring elements, which threads read straight into
// the MMA's left operand.
module;
#include <algorithm>
#include <concepts>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.fused;
import :internal;

namespace cubist::conv {
namespace {

constexpr int threads = warpgroup_size;
constexpr int tile_columns = HaloShape::tile_columns;

template <Scalar T>
class Halo {
 public:
  Halo(Scope& s, const Conv2dProblem& problem, int rows)
      : window_(problem.window),
        channels_(problem.channels()),
        shape_(HaloShape::of(window_, channels_, rows)),
        input_(s.shared<T>("input", shape_.height, shape_.pitch)) {}

  /// `count` filters from `first`, as rows by K.
  [[nodiscard]] SharedTile<T> load_filters(Scope& s, const In<T, 4>& weight,
                                           const Value<i32>& first, int count) const {
    const SharedTile<T> filters{s, "filters", TileSpec<T>{count, static_cast<int>(shape_.depth)}};
    const i64 runs = shape_.depth / 8;
    for (const auto number : s.range(s.thread_index(), count * runs, threads).unroll(4)) {
      const Value<i32> k = number % runs * 8;
      const auto elements = Line<T, 8>::generate([&](int i) {
        const Value<i32> place = k % shape_.run + i;
        return weight.load_or(
            {first + number / runs, k / shape_.run, place / channels_, place % channels_}, 0);
      });
      filters.pointer(number / runs, k).store(elements);
    }
    return filters;
  }

  /// Brings what the outputs from (`row`, `column`) see, once the block is done with the last.
  void load_input(Scope& s, const In<T, 4>& x, const Value<i32>& image, const Value<i32>& row,
                  const Value<i32>& column) const {
    constexpr i64 most_in_flight = 64;
    const i64 laps = ceil_div(shape_.pitch, threads);
    const auto place = [&](i64 i) { return s.thread_index() + i / shape_.height * threads; };
    for (i64 first = 0; first < laps * shape_.height; first += most_in_flight) {
      std::vector<Value<T>> elements;
      for (i64 i = first; i < std::min(first + most_in_flight, laps * shape_.height); ++i) {
        const Value<i32> across = window_.across.origin(column) + place(i) / channels_;
        elements.push_back(
            x.load_or({image, window_.down.origin(row) + i % shape_.height,
                       select(place(i) < shape_.pitch, across, -1), place(i) % channels_},
                      0));
      }
      if (first == 0) {
        s.sync_block();
      }
      for (i64 i = first; i < first + std::ssize(elements); ++i) {
        input_.store_if({i % shape_.height, place(i)}, elements[i - first]);
      }
    }
    s.sync_block();
  }

  /// Of one row of the tile's outputs.
  [[nodiscard]] RegisterTile<T> patches(const Value<i32>& row) const {
    const int pixel_pitch = window_.across.stride * channels_;
    const auto run = static_cast<int>(shape_.run);
    auto all = RegisterTile<T>::filled(tile_columns, static_cast<int>(shape_.depth), 0);
    for (int tap = 0; tap < window_.down.taps; ++tap) {
      const Pointer<T> line =
          input_.unchecked().pointer(row * window_.down.stride + tap * window_.down.dilation, 0);
      const auto pair_at = [&](const Value<i32>& pixel, const Value<i32>& k) {
        const Pointer<T> from = line + (pixel * pixel_pitch + k);
        const Line<T, 2> pair = pixel_pitch % 2 == 0 ? from.template load<2>()
                                                     : Line<T, 2>{from.load(), (from + 1).load()};
        // What pads K belongs to other windows, and may be NaN.
        const Value<i32> left = window_.across.taps * channels_ - k;
        return bit_cast<Line<T, 2>>(bit_cast<u32>(pair) &
                                    select(left > 1, 0xffffffffU, select(left == 1, 0xffffU, 0U)));
      };
      const auto layout = TileLayout::fragment(tile_columns, run, threads / warp_size);
      all = all.with_columns(tap * run, generate_lines<2>(layout, pair_at));
    }
    return all;
  }

 private:
  ConvWindow window_;
  int channels_;
  HaloShape shape_;
  InOut<T, 2> input_;
};

template <Scalar T, Scalar Result>
void convolve(Scope& s, const Conv2dProblem& problem, const HaloConfig& config, const In<T, 4>& x,
              const In<T, 4>& weight, const OutMatrices<Result>& out, const Epilogue<>& epilogue) {
  const int height = problem.window.down.outputs();
  const i64 shares = std::max<i64>(ceil_div(problem.filters(), 64), 1);
  const auto count =
      static_cast<int>(std::max<i64>(ceil_div(problem.filters(), shares * 8), 1) * 8);
  const i64 tiles_across = ceil_div(problem.window.across.outputs(), tile_columns);
  const i64 tiles_down = ceil_div(height, config.rows);
  const Size tiles = x.extent(0) * tiles_down * tiles_across;
  const Size blocks = min(tiles, ceil_div(s.sm_count() * config.blocks_per_sm, shares));
  s.set_blocks_per_sm(config.blocks_per_sm);
  s.grid({shares, blocks}, threads);
  s.wait_for_previous_kernel();
  s.release_next_kernel();

  const Halo<T> halo{s, problem, config.rows};
  const Value<i32> first_filter = s.block_index(0) * count;
  const SharedTile<T> filters = halo.load_filters(s, weight, first_filter, count);
  proxy_fence();
  const std::vector<Chunk> chunks = detail::chunks_of(count, 128 / sizeof(Result));
  auto sum = accumulator<f32>(tile_columns, count);
  for (const auto tile : s.range(s.block_index(1), tiles, max(blocks, 1))) {
    const Value<i32> image = tile / (tiles_down * tiles_across);
    const Value<i32> top = tile / tiles_across % tiles_down * config.rows;
    const Value<i32> left = tile % tiles_across * tile_columns;
    halo.load_input(s, x, image, top, left);
    for (const auto row : s.range(min(height - top, config.rows))) {
      mma(sum, halo.patches(row), filters.transposed(), {.accumulate = false});
      const TilePosition corner{
          .batch = image * height + top + row, .row = left, .column = first_filter};
      const detail::ProductTile<f32> product{.corner = corner,
                                             .halves = {sum.read()},
                                             .output_columns = out.extent(-1),
                                             .output_rows = out.extent(-2)};
      detail::finish_tile<f32>(
          product, epilogue, chunks, [&](int i, const RegisterTile<f32>& result) {
            copy(out.at(image, top + row, left, first_filter + chunks[i].first),
                 cast<Result>(result), {.is_final = true});
          });
    }
  }
}

}  // namespace

void add_kernels(Scope& s, const Conv2dProblem& problem, const HaloConfig& config,
                 const Staged& staged, const fused::StagedTerms& terms) {
  with_narrow_precision(problem, [&]<MatmulPrecision MP>(MP /*precision*/) {
    using Input = MP::Input;
    convolve(s, problem, config, staged.x.as<Input, 4>(), staged.weight.as<Input, 4>(),
             staged.out.as<typename MP::Output>(), terms.chain());
  });
}

}  // namespace cubist::conv
