// Random numbers from Philox4x32-10.
module;
#include <concepts>
#include <type_traits>

export module cubist.tile:random;

import cubist.thread;
import :register_tile;

export namespace cubist {

/// The four words of a counter.
Line<u32, 4> philox(const Value<u64>& seed, const Value<u64>& sequence, const Value<u64>& counter);

/// Where a tile lies in the endless matrix of a seed's numbers. Element (r, c) of that comes from
/// `philox(seed, r, offset + c / 4)`, so no tiling, layout or device changes it.
struct RandomCorner {
  Value<u64> seed;
  Index row = 0;
  Index column = 0;
  Value<u64> offset = 0;
};

RegisterTile<u32> random_bits(const RandomCorner& corner, TileExtent rows, TileExtent columns,
                              Here here = {});

/// On [0, 1), in steps of 2^-24.
RegisterTile<f32> random_uniform(const RandomCorner& corner, TileExtent rows, TileExtent columns,
                                 Here here = {});

/// With mean 0 and variance 1.
RegisterTile<f32> random_normal(const RandomCorner& corner, TileExtent rows, TileExtent columns,
                                Here here = {});

namespace fast {

/// With an approximate logarithm, for results of 16 bits.
RegisterTile<f32> random_normal(const RandomCorner& corner, TileExtent rows, TileExtent columns,
                                Here here = {});

}  // namespace fast
}  // namespace cubist
