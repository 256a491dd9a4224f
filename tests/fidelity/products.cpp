// Probes of wgmma and mma.sync. The input holds an image of shared memory, then the accumulator's
// first values in row-major order.
module;
#include <array>
#include <functional>
#include <string>
#include <utility>
#include <vector>

module fidelity.probes;

namespace fidelity {
namespace {

using detail::concat;

constexpr int threads = 128;
constexpr int rows = 64;
constexpr int k_bytes = 32;
constexpr int image_words = 12 * 1024;
constexpr int b_start = 16 * 1024;

/// Unswizzled and K-major, with steps one after the other. The rounding probes all use it.
constexpr MatrixStrides plain_strides{.leading_bytes = 128, .stride_bytes = 256};
constexpr int plain_step = rows * k_bytes;

template <class Row, class Byte>
auto plain_offset(int step, const Row& row, const Byte& byte) {
  return row / 8 * 256 + row % 8 * 16 + byte / 16 * 128 + byte % 16 + step * plain_step;
}

struct Operand {
  MatrixStrides strides = plain_strides;
  Major major = Major::k;
  int step_bytes = plain_step;
  int skipped_bytes = 0;
  u64 base_offset = 0;

  [[nodiscard]] MatrixDescriptor descriptor(const Address& start, int step) const {
    const MatrixDescriptor first = matrix_descriptor(start.plus_bytes(skipped_bytes), strides);
    return {first.advanced(step * step_bytes).bits | (base_offset << 49U)};
  }
};

struct Product {
  Numbers numbers = Numbers::integers;
  int steps = 1;
  bool accumulates = true;
  bool a_in_registers = false;
  Operand a;
  Operand b;
};

/// Where element `i` of this thread's accumulator lies in a row-major matrix.
Value<i32> accumulator_index(Scope& s, int i, int columns) {
  const Value<i32> row = s.warp() * 16 + s.lane() / 4 + 8 * (i / 2 % 2);
  return row * columns + s.lane() % 4 * 2 + (8 * (i / 4) + i % 2);
}

Line<u32, 4> a_fragment(Scope& s, const In<u32>& in, int step) {
  return Line<u32, 4>::generate([&](int j) {
    const Value<i32> row = s.warp() * 16 + s.lane() / 4 + 8 * (j % 2);
    return in(plain_offset(step, row, s.lane() % 4 * 4 + 16 * (j / 2)) / 4);
  });
}

Line<u32, 2> b_fragment(Scope& s, const In<u32>& in, int step, int first_column) {
  return Line<u32, 2>::generate([&](int j) {
    const Value<i32> column = s.lane() / 4 + first_column;
    return in((plain_offset(step, column, s.lane() % 4 * 4 + 16 * j) + b_start) / 4);
  });
}

template <class A, class B, int Columns>
void wgmma_kernel(Scope& s, In<u32> in, InOut<AccumulatorOf<A>> out, Product product) {
  using Sums = Line<AccumulatorOf<A>, Columns / 2>;
  s.grid(1, threads);
  const auto image = s.aligned_shared<u32>("image", 1024, image_words);
  for (const auto i : s.range(s.thread_index(), image_words, threads)) {
    image(i) = in(i);
  }
  proxy_fence();
  s.sync_block();

  Var<Sums> sums{Sums::generate([&](int i) {
    return bit_cast<AccumulatorOf<A>>(in(accumulator_index(s, i, Columns) + image_words));
  })};
  const Var<Line<u32, 4>> registers{a_fragment(s, in, 0)};
  wgmma_fence();
  for (int step = 0; step < product.steps; ++step) {
    const MatrixDescriptor b = product.b.descriptor(image.pointer(b_start / 4), step);
    const WgmmaOptions options{.a_major = product.a.major,
                               .b_major = product.b.major,
                               .accumulate = product.accumulates || step > 0};
    if (product.a_in_registers) {
      wgmma<A, B>(sums, registers, b, options);
    } else {
      wgmma<A, B>(sums, product.a.descriptor(image.pointer(0), step), b, options);
    }
  }
  wgmma_commit();
  wgmma_wait();

  const Sums result = sums.read();
  for (int i = 0; i < Sums::size; ++i) {
    out(accumulator_index(s, i, Columns)) = result[i];
  }
}

template <class A, class B, int Columns>
void mma_sync_kernel(Scope& s, In<u32> in, InOut<AccumulatorOf<A>> out, Product product) {
  using Sums = Line<AccumulatorOf<A>, 4>;
  s.grid(1, threads);
  for (int column = 0; column < Columns; column += 8) {
    const auto index = [&](int i) { return accumulator_index(s, i, Columns) + column; };
    Sums sums = Sums::generate([&](int i) {
      return bit_cast<AccumulatorOf<A>>(product.accumulates ? in(index(i) + image_words)
                                                            : Value<u32>{0});
    });
    for (int step = 0; step < product.steps; ++step) {
      sums = mma_sync<A, B>(a_fragment(s, in, step), b_fragment(s, in, step, column), sums);
    }
    for (int i = 0; i < 4; ++i) {
      out(index(i)) = sums[i];
    }
  }
}

/// Fills one operand's part of the image, so that any descriptor finds numbers there.
void draw_image(Array& input, Random& random, Numbers numbers, DType type, Side side) {
  const int start = side == Side::a ? 0 : b_start;
  const int end = side == Side::a ? b_start : 4 * image_words;
  const int size = size_of(type);
  for (int row = 0; row < (end - start) / k_bytes; ++row) {
    int byte = 0;
    for (const u64 bits : draw_operand(random, numbers, type, side, k_bytes / size)) {
      input.put(start + plain_offset(0, row, byte), size, bits);
      byte += size;
    }
  }
}

Array draw_input(const std::string& seed, Numbers numbers, DType a, DType b, int columns) {
  Random random{seed};
  Array input{DType::u32, {image_words + rows * columns}};
  draw_image(input, random, numbers, a, Side::a);
  draw_image(input, random, numbers, b, Side::b);
  for (i64 word = image_words; word < input.size(); ++word) {
    input.put(4 * word, 4, draw_accumulator(random, numbers, a, b));
  }
  return input;
}

enum class Instruction : u8 { wgmma, mma_sync };

template <class A, class B = A, int Columns = 32>
Probe probe_of(Instruction instruction, const std::string& variant, const Product& product) {
  const DType a = dtype_of<A>;
  const DType b = dtype_of<B>;
  const std::string types = a == b ? concat(name_of(a)) : concat(name_of(a), " x ", name_of(b));
  const bool is_wgmma = instruction == Instruction::wgmma;
  const auto kernel = is_wgmma ? wgmma_kernel<A, B, Columns> : mma_sync_kernel<A, B, Columns>;
  return {.family = (is_wgmma ? "wgmma " : "mma.sync ") + types,
          .variant = variant,
          .input = draw_input(types + variant, product.numbers, a, b, Columns),
          .output = {dtype_of<AccumulatorOf<A>>, {rows * Columns}},
          .expand = [=](const TensorSpec& in, const TensorSpec& out) {
            return expand(sm_90a, kernel, in, out, product);
          }};
}

/// The strides leave gaps, so that no two of them can be mistaken for each other.
Operand laid_out(int width, Major major) {
  const auto swizzle = static_cast<SwizzleWidth>(width);
  if (swizzle == SwizzleWidth::none) {
    return {.strides = {swizzle, 384, 1024}, .major = major, .step_bytes = 128};
  }
  if (major == Major::k) {
    return {.strides = {swizzle, 16, 16 * width}, .step_bytes = width == 32 ? 256 : k_bytes};
  }
  return {.strides = {swizzle, 40 * width, 16 * width}, .major = major, .step_bytes = 8 * width};
}

void add_layouts(std::vector<Probe>& probes) {
  using enum Instruction;
  for (const int width : {16, 32, 64, 128}) {
    const std::string name = width == 16 ? "no swizzle" : concat("swizzle ", width);
    const Operand k = laid_out(width, Major::k);
    const Operand mn = laid_out(width, Major::mn);
    const Product both_mn{.steps = 2, .a = mn, .b = mn};
    probes.push_back(probe_of<bf16>(wgmma, name + ", K-major", {.steps = 2, .a = k, .b = k}));
    // At the widest swizzle it takes 128 columns to reach a second slab.
    probes.push_back(width == 128 ? probe_of<bf16, bf16, 128>(wgmma, name + ", MN-major", both_mn)
                                  : probe_of<bf16>(wgmma, name + ", MN-major", both_mn));
  }
  const Operand k = laid_out(128, Major::k);
  const Operand mn = laid_out(64, Major::mn);
  Operand shifted = k;
  shifted.skipped_bytes = 384;
  Operand rebased = shifted;
  rebased.base_offset = 3;
  probes.insert(probes.end(),
                {probe_of<f16>(wgmma, "only A is MN-major", {.a = mn, .b = k}),
                 probe_of<f16>(wgmma, "only B is MN-major", {.a = k, .b = mn}),
                 probe_of<f16>(wgmma, "start inside the pattern", {.a = shifted, .b = k}),
                 probe_of<f16>(wgmma, "base offset", {.a = rebased, .b = k}),
                 probe_of<f16, f16, 8>(wgmma, "8 columns", {}),
                 probe_of<f16, f16, 256>(wgmma, "256 columns", {})});
}

template <class A, class B = A>
void add_type(std::vector<Probe>& probes) {
  using enum Instruction;
  const Operand swizzled = laid_out(128, Major::k);
  probes.insert(probes.end(),
                {probe_of<A, B>(wgmma, "four steps", {.steps = 4, .a = swizzled, .b = swizzled}),
                 probe_of<A, B>(wgmma, "A in registers", {.a_in_registers = true}),
                 probe_of<A, B>(mma_sync, "small integers", {})});
}

template <class A, class B = A>
void add_float_type(std::vector<Probe>& probes) {
  add_type<A, B>(probes);
  const std::array<std::pair<const char*, Product>, 9> cases{{
      {"normal", {.numbers = Numbers::normal, .accumulates = false}},
      {"normal, accumulating", {.numbers = Numbers::normal}},
      {"normal, chained", {.numbers = Numbers::normal, .steps = 8, .accumulates = false}},
      {"wide exponents", {.numbers = Numbers::wide}},
      {"sparse", {.numbers = Numbers::sparse}},
      {"cancelling", {.numbers = Numbers::cancelling}},
      {"subnormal", {.numbers = Numbers::subnormal}},
      {"tiny", {.numbers = Numbers::tiny}},
      {"extreme", {.numbers = Numbers::extreme}},
  }};
  for (const auto& [variant, product] : cases) {
    probes.push_back(probe_of<A, B>(Instruction::wgmma, variant, product));
    probes.push_back(probe_of<A, B, 16>(Instruction::mma_sync, variant, product));
  }
}

}  // namespace

void add_product_probes(std::vector<Probe>& probes) {
  add_layouts(probes);
  add_float_type<f16>(probes);
  add_float_type<bf16>(probes);
  add_float_type<tf32>(probes);
  add_float_type<e4m3>(probes);
  add_float_type<e5m2>(probes);
  add_float_type<e4m3, e5m2>(probes);
  add_type<i8>(probes);
  add_type<u8>(probes);
  add_type<i8, u8>(probes);
}

}  // namespace fidelity
