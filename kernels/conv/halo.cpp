// For images of a few channels, such as RGB, whose pixels are too small for TMA. A block keeps its
// filters in shared memory, and brings there the input under each tile. One row of a patch is then
// a run of neighbouring elements, which threads read straight into the MMA's left operand.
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

import :signature;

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
  [[nodiscard]] RegisterTile<T> patches(Scope& s, const Value<i32>& row) const {
    const int pixel_pitch = window_.across.stride * channels_;
    const int used = window_.across.taps * channels_;
    const Value<i32> pixel = s.thread_index() / warp_size * 16 + s.lane() / 4;
    const Value<i32> pair = s.lane() % 4 * 2;
    const Pointer<T> corner =
        input_.unchecked().pointer(row * window_.down.stride, pixel * pixel_pitch + pair);

    // In the order of `fragment_layout`. What pads K belongs to other windows, and may be NaN.
    std::vector<Value<T>> elements;
    for (i64 k = 0; k < shape_.depth; k += 8) {
      const i64 tap_row = k / shape_.run;
      for (const int further : {0, 8}) {
        Value<u32> word = 0;
        if (tap_row < window_.down.taps) {
          const Pointer<T> from = corner + (tap_row * window_.down.dilation * shape_.pitch +
                                            further * pixel_pitch + k % shape_.run);
          const Value<i32> left = used - k % shape_.run - pair;
          word = bit_cast<u32>(pixel_pitch % 2 == 0 ? from.template load<2>()
                                                    : Line<T, 2>{from.load(), (from + 1).load()}) &
                 select(left > 1, 0xffffffffU, select(left == 1, 0xffffU, 0U));
        }
        const auto both = bit_cast<Line<T, 2>>(word);
        elements.push_back(both[0]);
        elements.push_back(both[1]);
      }
    }
    return RegisterTile<T>::from_elements(tile_columns, static_cast<int>(shape_.depth), elements);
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
  const std::vector<Chunk> chunks = chunks_of(count, 128 / sizeof(Result));
  auto sum = accumulator<f32>(tile_columns, count);
  for (const auto tile : s.range(s.block_index(1), tiles, max(blocks, 1))) {
    const Value<i32> image = tile / (tiles_down * tiles_across);
    const Value<i32> top = tile / tiles_across % tiles_down * config.rows;
    const Value<i32> left = tile % tiles_across * tile_columns;
    halo.load_input(s, x, image, top, left);
    for (const auto row : s.range(min(height - top, config.rows))) {
      mma(sum, halo.patches(s, row), filters.transposed(), {.accumulate = false});
      const TilePosition corner{
          .batch = image * height + top + row, .row = left, .column = first_filter};
      const ProductTile<f32> product{.corner = corner,
                                     .halves = {sum.read()},
                                     .output_columns = out.extent(-1),
                                     .output_rows = out.extent(-2)};
      finish_tile<f32>(product, epilogue, chunks, [&](int i, const RegisterTile<f32>& result) {
        copy(out.at(image, top + row, left, first_filter + chunks[i].first), cast<Result>(result),
             {.is_final = true});
      });
    }
  }
}

}  // namespace

Program program_for(const Target& target, const Conv2dProblem& problem, const HaloConfig& config) {
  return with_narrow_precision(problem, [&]<MatmulPrecision MP>(MP /*precision*/) {
    using Input = In<typename MP::Input, 4>;
    const auto kernel = [&](Scope& s, Input x, Input weight, OutMatrices<typename MP::Output> out,
                            const Finishing<typename MP::Output>& finishing) {
      convolve(s, problem, config, x, weight, out, finishing.epilogue());
    };
    return expand_conv2d(target, problem, kernel);
  });
}

}  // namespace cubist::conv
