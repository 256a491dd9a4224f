// Probes of TMA, ldmatrix and stmatrix. Shared memory goes in and comes out as raw words.
module;
#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module fidelity.probes;

namespace fidelity {
namespace {

using detail::concat;
using Corner = std::vector<int>;

constexpr int threads = 128;
constexpr int shared_words = 1024;
constexpr u32 untouched = 0xA5A5A5A5;

Coordinates<any_rank> coordinates(const Corner& corner) {
  Coordinates<any_rank> result;
  for (const int index : corner) {
    result.indices.emplace_back(index);
  }
  return result;
}

InOut<u32> filled_shared(Scope& s, const std::function<Value<u32>(const Value<i32>&)>& word) {
  const auto words = s.aligned_shared<u32>("words", 1024, shared_words);
  for (const auto i : s.range(s.thread_index(), shared_words, s.block_size())) {
    words(i) = word(i);
  }
  proxy_fence();
  s.sync_block();
  return words;
}

InOut<u32> blank_shared(Scope& s) {
  return filled_shared(s, [](const Value<i32>& /*i*/) { return Value<u32>{untouched}; });
}

void dump(Scope& s, const InOut<u32>& words, const InOut<u32>& out) {
  for (const auto i : s.range(s.thread_index(), shared_words, s.block_size())) {
    out(i) = words(i);
  }
}

void load_and_dump(Scope& s, int bytes, const InOut<u32>& out,
                   const std::function<void(const Address&, const MBarrier&)>& load) {
  s.grid(1, threads);
  const MBarrier landed = s.mbarrier("landed", 1);
  const auto words = blank_shared(s);
  s.if_(s.thread_index() == 0, [&] {
    landed.arrive_and_expect(bytes);
    load(words.pointer(0), landed);
  });
  landed.wait(0);
  dump(s, words, out);
}

template <class Kernel>
Probe probe_of(const std::string& family, const std::string& variant, const Array& input,
               const Array& output, const Kernel& kernel) {
  return {.family = family,
          .variant = variant,
          .input = input,
          .output = output,
          .expand = [=](const TensorSpec& in, const TensorSpec& out) {
            return expand(sm_90a, kernel, in, out);
          }};
}

struct Box {
  Extents tensor;
  std::vector<int> extents;
  Corner corner;
  TensorMapOptions options;
  int shared_offset = 0;
};

template <class T>
Probe load(const std::string& variant, const Box& box) {
  const auto kernel = [=](Scope& s, In<T, any_rank> in, InOut<u32> out) {
    const TensorMap map{in, box.extents, box.options};
    load_and_dump(s, map.box_bytes(), out, [&](const Address& to, const MBarrier& landed) {
      map.load(to.plus_bytes(box.shared_offset), coordinates(box.corner), landed);
    });
  };
  return probe_of("TMA load", variant, Random{variant}.noise(dtype_of<T>, box.tensor),
                  {DType::u32, {shared_words}}, kernel);
}

template <class T>
Probe store(const std::string& variant, const Box& box, std::optional<AtomicOp> reduction = {}) {
  const auto kernel = [=](Scope& s, In<u32> in, InOut<T, any_rank> out) {
    s.grid(1, threads);
    const TensorMap map{out, box.extents, box.options};
    const auto words = filled_shared(s, [&](const Value<i32>& i) { return in(i); });
    s.if_(s.thread_index() == 0, [&] {
      if (reduction) {
        map.reduce(*reduction, coordinates(box.corner), words.pointer(0));
      } else {
        map.store(coordinates(box.corner), words.pointer(0));
      }
      bulk_commit();
      bulk_wait();
    });
  };
  Random random{variant};
  const Array input = random.noise(DType::u32, {shared_words});
  return probe_of(reduction ? "TMA reduction" : "TMA store", variant, input,
                  random.noise(dtype_of<T>, box.tensor), kernel);
}

/// The hardware ignores this stride, which is why `TensorMap` refuses it.
Probe with_last_stride(Probe probe) {
  probe.expand = [plain = probe.expand](const TensorSpec& in, const TensorSpec& out) {
    Program program = plain(in, out);
    program.plan.launches[0].tensor_maps[0].element_strides[0] = 2;
    return program;
  };
  return probe;
}

/// Clears the exponents' high bits, so that many sums are subnormal and many round.
Probe with_tiny_floats(Probe probe) {
  const int size = size_of(probe.output.type);
  for (Array* array : {&probe.input, &probe.output}) {
    for (int top = size - 1; top < std::ssize(array->bytes); top += size) {
      array->bytes[top] &= std::byte{probe.output.type == DType::f16 ? u8{0x8F} : u8{0x81}};
    }
  }
  return probe;
}

/// Puts every other f32 exactly between two tf32, and gives half of all an extreme exponent.
Probe with_tf32_edges(Probe probe) {
  constexpr std::array<u32, 4> specials{0x7F800000, 0xFF800000, 0x7F7FFFFF, 0x7F800001};
  Random random{probe.variant};
  for (i64 index = 0; index < probe.input.size(); ++index) {
    u32 bits = static_cast<u32>(random.bits());
    bits = index % 2 == 0 ? (bits & ~0x1FFFU) | 0x1000U : bits;
    bits = index % 8 < 2 ? bits & 0x807FFFFFU : bits;
    bits = index % 8 >= 6 ? bits | 0x7F800000U : bits;
    probe.input.put(index * 4, 4, index < std::ssize(specials) ? specials[index] : bits);
  }
  return probe;
}

struct Patch {
  Extents tensor;
  Im2colWindow window;
  Corner origin;
  std::vector<int> tap;
  SwizzleWidth swizzle = SwizzleWidth::none;
};

Probe im2col(const std::string& variant, const Patch& patch) {
  const auto kernel = [=](Scope& s, In<f16, any_rank> in, InOut<u32> out) {
    const Im2colMap map{in, patch.window, patch.swizzle};
    load_and_dump(s, map.box_bytes(), out, [&](const Address& to, const MBarrier& landed) {
      map.load(to, coordinates(patch.origin), {patch.tap.begin(), patch.tap.end()}, landed);
    });
  };
  return probe_of("TMA im2col", variant, Random{variant}.noise(DType::f16, patch.tensor),
                  {DType::u32, {shared_words}}, kernel);
}

/// Each lane names a different row, in a scrambled order.
Address scrambled_row(Scope& s, const InOut<u32>& words) {
  return words.pointer((s.thread_index() * 37 + 11) % (shared_words / 4) * 4);
}

template <int N>
void add_matrix_moves(std::vector<Probe>& probes, bool transposed) {
  const auto load_kernel = [=](Scope& s, In<u32> in, InOut<u32> out) {
    s.grid(1, threads);
    const auto words = filled_shared(s, [&](const Value<i32>& i) { return in(i); });
    out.store(s.thread_index() * N, load_matrix<N>(scrambled_row(s, words), transposed));
  };
  const auto store_kernel = [=](Scope& s, In<u32> in, InOut<u32> out) {
    s.grid(1, threads);
    const auto words = blank_shared(s);
    store_matrix(scrambled_row(s, words), in.load<N>(s.thread_index() * N), transposed);
    s.sync_block();
    dump(s, words, out);
  };
  const std::string variant = concat("x", N, transposed ? ", transposed" : "");
  const Array input = Random{variant}.noise(DType::u32, {shared_words});
  probes.push_back(probe_of("ldmatrix", variant, input, {DType::u32, {threads * N}}, load_kernel));
  probes.push_back(
      probe_of("stmatrix", variant, input, {DType::u32, {shared_words}}, store_kernel));
}

void add_swizzles(std::vector<Probe>& probes) {
  for (const int width : {16, 32, 64, 128}) {
    const TensorMapOptions options{.swizzle = static_cast<SwizzleWidth>(width)};
    const std::string name = width == 16 ? "no swizzle" : concat("swizzle ", width);
    const Box box{{32, 80}, {24, width / 2}, {3, 8}, options};
    probes.push_back(load<bf16>(name, box));
    probes.push_back(store<bf16>(name, box));
    probes.push_back(load<bf16>(name + ", 384 bytes into the pattern",
                                {box.tensor, box.extents, box.corner, options, 384}));
    if (width > 16) {
      const Box narrow{{32, 80}, {24, width / 4}, {3, 8}, options};
      probes.push_back(load<bf16>(name + ", rows of half its width", narrow));
    }
  }
}

void add_edges(std::vector<Probe>& probes) {
  const TensorMapOptions nan{.fills_nan = true};
  const TensorMapOptions swizzled{.swizzle = SwizzleWidth::b128};
  probes.insert(
      probes.end(),
      {load<f16>("negative corner", {{20, 48}, {16, 32}, {-5, -8}}),
       load<f16>("overhanging corner", {{20, 48}, {16, 32}, {11, 32}}),
       load<f16>("wholly outside", {{20, 48}, {16, 32}, {40, -64}}),
       load<u8>("box larger than the tensor, swizzled", {{5, 48}, {16, 128}, {-2, -16}, swizzled}),
       load<f16>("NaN fill, f16", {{6, 16}, {8, 32}, {-1, -8}, nan}),
       load<bf16>("NaN fill, bf16", {{6, 16}, {8, 32}, {-1, -8}, nan}),
       load<f32>("NaN fill, f32", {{6, 8}, {8, 16}, {-1, -4}, nan}),
       load<f64>("NaN fill, f64", {{6, 4}, {8, 8}, {-1, -2}, nan}),
       load<tf32>("tf32 keeps its low bits", {{16, 16}, {16, 16}, {0, 0}}),
       load<f32>("rounding to tf32", {{16, 64}, {16, 64}, {0, 0}, {.rounds_to_tf32 = true}}),
       with_tf32_edges(load<f32>("rounding to tf32: ties, infinities and subnormals",
                                 {{16, 64}, {16, 64}, {0, 0}, {.rounds_to_tf32 = true}})),
       load<f32>("rank 1", {{50}, {64}, {-4}}),
       load<u8>("rank 3", {{4, 6, 48}, {3, 5, 32}, {2, -1, 32}}),
       load<f16>("rank 5", {{3, 3, 4, 5, 16}, {2, 2, 3, 4, 16}, {-1, 2, 2, -1, 8}}),
       load<f16>("element stride 3", {{20, 32}, {16, 32}, {-2, 0}, {.element_strides = {3, 1}}}),
       load<f16>("element strides 2 and 4",
                 {{7, 12, 16}, {7, 9, 16}, {1, 5, 0}, {.element_strides = {2, 4, 1}}}),
       with_last_stride(load<f16>("element stride on the last axis", {{8, 64}, {8, 32}, {0, 0}})),
       store<f16>("clipped", {{20, 48}, {16, 32}, {11, 32}}),
       store<u8>("clipped, swizzled", {{12, 160}, {16, 128}, {3, 64}, swizzled}),
       store<f16>("wholly outside", {{8, 16}, {8, 16}, {8, 0}}),
       store<f16>("rank 3, element stride 2",
                  {{4, 12, 16}, {3, 8, 16}, {2, 6, 0}, {.element_strides = {1, 2, 1}}})});
}

void add_reductions(std::vector<Probe>& probes) {
  const Box box{{32, 32}, {32, 32}, {1, 0}};
  probes.insert(
      probes.end(),
      {store<f32>("add, f32", box, AtomicOp::add), store<f16>("add, f16", box, AtomicOp::add),
       store<bf16>("add, bf16", box, AtomicOp::add),
       with_tiny_floats(store<f32>("add, tiny f32", box, AtomicOp::add)),
       with_tiny_floats(store<f16>("add, tiny f16", box, AtomicOp::add)),
       with_tiny_floats(store<bf16>("add, tiny bf16", box, AtomicOp::add)),
       store<u32>("add, u32", box, AtomicOp::add), store<i32>("min, i32", box, AtomicOp::min),
       store<u32>("max, u32", box, AtomicOp::max)});
}

void add_im2col(std::vector<Probe>& probes) {
  const Extents images{3, 5, 6, 16};
  const Im2colWindow padded{{-1, -1}, {-1, -1}, {1, 1}, 64, 16};
  probes.insert(
      probes.end(),
      {im2col("1 x 1", {images, {{0, 0}, {0, 0}, {1, 1}, 24, 16}, {0, 0, 0, 0}, {0, 0}}),
       im2col("padding, first tap", {images, padded, {0, -1, -1, 0}, {0, 0}}),
       im2col("padding, last tap", {images, padded, {0, -1, -1, 0}, {2, 2}}),
       im2col("from the middle into the next image", {images, padded, {0, 2, 3, 0}, {1, 2}}),
       im2col("past the last image", {images, padded, {2, 1, 0, 0}, {1, 1}}),
       im2col("no padding", {images, {{0, 0}, {-2, -2}, {1, 1}, 32, 16}, {0, 1, 2, 0}, {2, 1}}),
       im2col("unequal corners",
              {images, {{-2, 0}, {1, -3}, {1, 1}, 64, 16}, {0, -2, 0, 0}, {1, 3}}),
       im2col("stride 2", {images, {{-1, -1}, {-1, -1}, {2, 2}, 32, 16}, {0, -1, 1, 0}, {1, 0}}),
       im2col("strides 2 and 3",
              {{3, 9, 11, 16}, {{-1, -2}, {-1, -2}, {2, 3}, 48, 16}, {0, 1, 1, 0}, {2, 3}}),
       im2col("dilation 2", {images, {{-2, -2}, {-2, -2}, {1, 1}, 64, 16}, {0, -2, -2, 0}, {4, 2}}),
       im2col("overhanging channels", {images, padded, {0, -1, -1, 8}, {1, 1}}),
       im2col("swizzle 128", {{2, 4, 5, 72},
                              {{-1, -1}, {-1, -1}, {1, 1}, 32, 64},
                              {0, 0, 1, 8},
                              {0, 1},
                              SwizzleWidth::b128}),
       im2col("rank 3", {{4, 13, 16}, {{-2}, {-2}, {2}, 24, 16}, {0, 2, 0}, {3}}),
       im2col("rank 5", {{2, 3, 4, 5, 8},
                         {{-1, 0, -1}, {-1, -1, 0}, {1, 1, 2}, 64, 8},
                         {0, 0, 1, 1, 0},
                         {2, 1, 0}})});
}

}  // namespace

void add_copy_probes(std::vector<Probe>& probes) {
  add_swizzles(probes);
  add_edges(probes);
  add_reductions(probes);
  add_im2col(probes);
  for (const bool transposed : {false, true}) {
    add_matrix_moves<1>(probes, transposed);
    add_matrix_moves<2>(probes, transposed);
    add_matrix_moves<4>(probes, transposed);
  }
}

}  // namespace fidelity
