#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

using Numbers = std::vector<int>;

int product(const Numbers& numbers) {
  return std::reduce(numbers.begin(), numbers.end(), 1, std::multiplies{});
}

Coordinates<any_rank> coordinates(const Numbers& numbers) {
  Coordinates<any_rank> result;
  result.indices.assign(numbers.begin(), numbers.end());
  return result;
}

Numbers last(const Numbers& numbers, int count) {
  return {numbers.end() - count, numbers.end()};
}

/// Where element `i` of a box at `corner` lies in a dense tensor; -1 if it is out of range.
int position_of(int i, const Numbers& box, const Numbers& corner, const Numbers& extents) {
  int position = 0;
  int stride = 1;
  for (auto axis = box.size(); axis-- > 0;) {
    const int index = corner[axis] + i % box[axis];
    if (index < 0 || index >= extents[axis]) {
      return -1;
    }
    position += index * stride;
    stride *= extents[axis];
    i /= box[axis];
  }
  return position;
}

/// Has one thread `issue(destination, barrier)` a load of `bytes`, and copies what lands to `out`.
template <class T, class Issue>
void load_into(Scope& s, const Out<T>& out, int bytes, const Issue& issue) {
  const int count = bytes / static_cast<int>(sizeof(T));
  const auto stage = s.aligned_shared<T>("stage", 1024, count);
  const MBarrier landed = s.mbarrier("landed", 1);
  s.if_(s.thread_index() == 0, [&] {
    landed.arrive_and_expect(bytes);
    issue(stage.pointer(0), landed);
  });
  landed.wait(0);
  for (const auto i : s.range(s.thread_index(), count, s.block_size())) {
    out(i) = stage(i);
  }
}

/// Fills a buffer with `first`, `first + 1`, ... and has one thread `issue(source)` stores of it.
template <class T, class Issue>
void store_from(Scope& s, int count, const Value<i32>& first, const Issue& issue) {
  const auto stage = s.shared<T>("source", count);
  for (const auto i : s.range(s.thread_index(), count, s.block_size())) {
    stage(i) = cast<T>(first + i);
  }
  proxy_fence();
  s.sync_block();
  s.if_(s.thread_index() == 0, [&] {
    issue(stage.pointer(0));
    bulk_commit();
    bulk_wait();
  });
}

}  // namespace

TEST_CASE("TMA loads, stores and adds boxes of 1 to 5 axes that overhang the tensor") {
  const int rank = GENERATE(1, 2, 3, 4, 5);
  CAPTURE(rank);
  const Numbers extents = last({3, 2, 4, 5, 24}, rank);
  const Numbers box = last({2, 2, 3, 4, 16}, rank);
  const Numbers load_corner = last({2, -1, 1, 3, -4}, rank);
  const Numbers store_corner = last({1, 0, 2, 2, 12}, rank);
  const auto kernel = [&](Scope& s, In<i32, any_rank> x, Out<i32, any_rank> stored,
                          InOut<i32, any_rank> added, Out<i32> loaded) {
    s.grid(1, 64);
    const TensorMap source{x, box};
    load_into(s, loaded, source.box_bytes(), [&](const Address& to, const MBarrier& landed) {
      source.prefetch(coordinates(store_corner));
      source.load(to, coordinates(load_corner), landed);
    });
    store_from<i32>(s, product(box), 1000, [&](const Address& from) {
      TensorMap{stored, box}.store(coordinates(store_corner), from);
      TensorMap{added, box}.reduce(AtomicOp::add, coordinates(store_corner), from);
    });
  };
  const Extents shape = std::vector<i64>(extents.begin(), extents.end());
  const Tensor x = counting(shape);
  const Tensor stored = zeros(DType::i32, shape);
  const Tensor added = counting(shape);
  const Tensor loaded = blank(DType::i32, {product(box)});
  build({Feature::tma}, kernel, x, stored, added)(x, stored, added, loaded);

  check_elements(loaded, [&](int i) { return position_of(i, box, load_corner, extents) + 1; });
  Numbers expected(product(extents));
  for (int i = 0; i < product(box); ++i) {
    if (const int position = position_of(i, box, store_corner, extents); position >= 0) {
      expected[position] = 1000 + i;
    }
  }
  check_elements(stored, [&](int i) { return expected[i]; });
  check_elements(added, [&](int i) { return expected[i] + i + 1; });
}

TEST_CASE("TMA swizzles the 16-byte chunks of each row") {
  const int width = GENERATE(32, 64, 128);
  const int columns = width / 4;
  const auto kernel = [&](Scope& s, TmaIn<i32> x, Out<i32> loaded) {
    s.grid(1, 32);
    const TensorMap map{x, {16, columns}, {.swizzle = static_cast<SwizzleWidth>(width)}};
    load_into(s, loaded, map.box_bytes(),
              [&](const Address& to, const MBarrier& landed) { map.load(to, {2, 4}, landed); });
  };
  const Tensor loaded = blank(DType::i32, {16 * columns});
  build({Feature::tma}, kernel)(counting({20, 40}), loaded);
  check_elements(loaded, [&](int i) {
    const int plain = i ^ (i / 32 % (width / 16) * 4);
    return (plain / columns + 2) * 40 + plain % columns + 4 + 1;
  });
}

TEST_CASE("TMA follows a view, takes every nth row, and can fill with NaN") {
  const auto kernel = [](Scope& s, TmaIn<f32, 3> x, Value<i32> batch, Out<f32> loaded) {
    s.grid(1, 32);
    const TensorMap map{x.select(0, batch).slice(1, 4, 8).with_cache_hint(CacheHint::evict_first),
                        {6, 8},
                        {.element_strides = {2, 1}, .fills_nan = true}};
    load_into(s, loaded, map.box_bytes(),
              [&](const Address& to, const MBarrier& landed) { map.load(to, {1, 4}, landed); });
  };
  const Tensor x = device().upload(tabulate<f32>(3 * 5 * 16, std::identity{}), {3, 5, 16});
  const Tensor loaded = blank(DType::f32, {24});
  build({Feature::tma}, kernel)(x, 1, loaded);

  const std::vector<f32> actual = device().download<f32>(loaded);
  CHECK(tabulate<f32>(24, [&](int i) { return std::isnan(actual[i]) ? -1 : actual[i]; }) ==
        tabulate<f32>(24, [](int i) {
          return i >= 16 || i % 8 >= 4 ? -1 : 80 + (1 + i / 8 * 2) * 16 + 8 + i % 8;
        }));
}

TEST_CASE("TMA reductions from several blocks combine") {
  const auto kernel = [](Scope& s, InOut<i32, 2> integers, InOut<f32> floats) {
    s.grid(3, 32);
    const TensorMap rows{integers, {1, 8}};
    store_from<i32>(s, 8, s.block_index() * 5 - 4, [&](const Address& from) {
      int row = 0;
      for (const AtomicOp op :
           {AtomicOp::min, AtomicOp::max, AtomicOp::bit_and, AtomicOp::bit_or, AtomicOp::bit_xor}) {
        rows.reduce(op, {row++, 0}, from);
      }
    });
    store_from<f32>(s, 8, s.block_index(), [&](const Address& from) {
      TensorMap{floats, {8}}.reduce(AtomicOp::add, {0}, from);
    });
  };
  const Tensor integers = device().upload(Numbers(40, 7), {5, 8});
  const Tensor floats = zeros(DType::f32, {8});
  build({Feature::tma}, kernel, integers, floats)(integers, floats);
  check_elements(integers, [](int i) {
    const int a = i % 8 - 4;
    const int b = a + 5;
    const int c = a + 10;
    return Numbers{std::min(7, a), std::max(7, c), 7 & a & b & c, 7 | a | b | c,
                   7 ^ a ^ b ^ c}[i / 8];
  });
  CHECK(device().download<f32>(floats) == tabulate<f32>(8, [](int i) { return 3 * i + 3; }));
}

TEST_CASE("each block of a cluster multicasts its half of a tile to both") {
  const auto kernel = [](Scope& s, TmaIn<i32> x, Out<i32, 3> out) {
    s.grid(4, 32);
    s.set_cluster_size(2);
    const auto stage = s.shared<i32>("stage", 8, 32);
    const MBarrier landed = s.mbarrier("landed", 1);
    const TensorMap half{x, {4, 32}};
    s.if_(elect(), [&] {
      landed.arrive_and_expect(2 * half.box_bytes());
      half.multicast(stage.pointer(s.cluster_rank() * 4, 0), {s.block_index() * 4, 0}, landed,
                     0b11);
    });
    landed.wait(0);
    for (const auto row : s.range(8)) {
      out(s.block_index(), row, s.lane()) = stage(row, s.lane());
    }
    s.sync_cluster();
  };
  const Tensor out = blank(DType::i32, {4, 8, 32});
  build({Feature::tma, Feature::clusters}, kernel)(counting({16, 32}), out);
  check_elements(out, [](int i) { return i / 512 * 256 + i % 256 + 1; });
}

TEST_CASE("im2col loads the patch matrix of a padded, strided convolution") {
  // A 3 x 3 filter over 2 images of 5 x 6, with a padding of 1 and strides of 2 and 1.
  constexpr int output_rows = 3;
  constexpr int output_columns = 6;
  constexpr int first_pixel = 8;
  constexpr int pixels = 24;
  const auto kernel = [](Scope& s, In<i32, 4> x, Out<i32, 3> patches) {
    s.grid({3, 3}, 32);
    const Im2colMap map{x,
                        {.lower_corner = {-1, -1},
                         .upper_corner = {-1, -1},
                         .strides = {2, 1},
                         .pixels = pixels,
                         .channels = 4}};
    const auto r = s.block_index(1);
    const auto c = s.block_index(0);
    load_into(s, patches.select(0, r).select(0, c), map.box_bytes(),
              [&](const Address& to, const MBarrier& landed) {
                const int row = first_pixel / output_columns * 2 - 1;
                map.load(to, {0, row, first_pixel % output_columns - 1, 4}, {r, c}, landed);
              });
  };
  const Tensor x = counting({2, 5, 6, 8});
  const Tensor patches = blank(DType::i32, {3, 3, pixels * 4});
  build({Feature::tma}, kernel, x)(x, patches);
  check_elements(patches, [](int i) {
    const int tap = i / (pixels * 4);
    const int pixel = first_pixel + i / 4 % pixels;
    const int image = pixel / (output_rows * output_columns);
    const int row = pixel / output_columns % output_rows * 2 - 1 + tap / 3;
    const int column = pixel % output_columns - 1 + tap % 3;
    return position_of(i % 4, {1, 1, 1, 4}, {image, row, column, 4}, {2, 5, 6, 8}) + 1;
  });
}
