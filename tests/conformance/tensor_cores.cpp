#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

/// Small whole numbers, which every input type holds and every accumulator sums exactly.
template <class T>
int element(int outer, int k, int salt) {
  const int number = (outer * (5 + salt) + k * 3 + outer * k % 5) % 7;
  return std::is_unsigned_v<T> ? number * 40 : number - 3;
}

/// The elements along K that one instruction takes, and that one register holds.
template <class T>
constexpr int step = 32 / sizeof(T);
template <class T>
constexpr int per_word = 4 / sizeof(T);

template <class A, class B>
int product(int row, int column, int depth) {
  int total = 0;
  for (int k = 0; k < depth; ++k) {
    total += element<A>(row, k, 0) * element<B>(column, k, 1);
  }
  return total;
}

/// Where element `n` of a thread's accumulator lies.
int accumulator_row(int thread, int n) {
  return thread / 32 * 16 + thread % 32 / 4 + n / 2 % 2 * 8;
}
int accumulator_column(int thread, int n) {
  return n / 4 * 8 + thread % 4 * 2 + n % 2;
}

/// One register of a fragment: consecutive elements along K.
template <class T>
u64 word_at(int outer, int first_k, int salt) {
  u64 word = 0;
  for (int n = 0; n < per_word<T>; ++n) {
    word |= to_bits(static_cast<T>(element<T>(outer, first_k + n, salt))) << (8 * sizeof(T) * n);
  }
  return word;
}

template <class T>
Line<u32, 4> a_fragment(Sheet& t, int first_k) {
  return Line<u32, 4>::generate([&](int j) {
    return t.input(tabulate<u32>(128, [&](int i) {
      return word_at<T>(accumulator_row(i, j % 2 * 2), first_k + (j / 2 * 4 + i % 4) * per_word<T>,
                        0);
    }));
  });
}

template <class A, class B>
void check_mma_sync(Sheet& t) {
  const auto b = Line<u32, 2>::generate([&](int j) {
    return t.input(tabulate<u32>(
        32, [&](int i) { return word_at<B>(i / 4, (j * 4 + i % 4) * per_word<B>, 1); }));
  });
  t.expect(mma_sync<A, B>(a_fragment<A>(t, 0), b, {1, 2, 3, 4}), [](int i, int n) {
    return product<A, B>(accumulator_row(i, n), accumulator_column(i, n), step<A>) + n + 1;
  });
}

/// An operand of 64 rows, two instructions deep, in shared memory.
template <class T>
class Operand {
 public:
  Operand(Scope& s, Sheet& t, Major major, SwizzleWidth swizzle, int salt)
      : major_(major), width_(static_cast<int>(swizzle)) {
    std::vector<u8> image(bytes);
    for (int row = 0; row < 64; ++row) {
      for (int k = 0; k < 2 * step<T>; ++k) {
        const int plain = offset(row, k);
        const int swizzled = plain ^ (plain / 128 % (width_ / 16) * 16);
        const u64 bits = to_bits(static_cast<T>(element<T>(row, k, salt)));
        for (int byte = 0; byte < size; ++byte) {
          image[swizzled + byte] = static_cast<u8>(bits >> (8 * byte));
        }
      }
    }
    const auto words = s.aligned_shared<u64>("operand", 1024, bytes / 8);
    for (int first = 0; first < bytes / 8; first += 128) {
      words(s.thread_index() + first) = t.input(tabulate<u64>(128, [&](int i) {
        u64 word = 0;
        std::memcpy(&word, &image[8 * (first + i)], 8);
        return word;
      }));
    }
    start_ = matrix_descriptor(words.pointer(0), strides(swizzle));
  }

  [[nodiscard]] MatrixDescriptor at_step(int number) const {
    return start_.advanced(offset(0, number * step<T>));
  }

 private:
  static constexpr int size = sizeof(T);
  static constexpr int bytes = 64 * 64;

  /// The contiguous axis is cut into slabs as wide as the swizzle, which lie one after another.
  [[nodiscard]] int offset(int row, int k) const {
    const int inner = (major_ == Major::k ? k : row) * size;
    return inner / width_ * slab_bytes() + (major_ == Major::k ? row : k) * width_ + inner % width_;
  }

  [[nodiscard]] int slab_bytes() const { return (major_ == Major::k ? 64 : 2 * step<T>)*width_; }

  [[nodiscard]] MatrixStrides strides(SwizzleWidth swizzle) const {
    if (major_ == Major::mn && swizzle == SwizzleWidth::none) {
      return {.leading_bytes = 8 * width_, .stride_bytes = slab_bytes()};
    }
    return {.swizzle = swizzle, .leading_bytes = slab_bytes(), .stride_bytes = 8 * width_};
  }

  Major major_;
  int width_;
  MatrixDescriptor start_{0};
};

struct Arrangement {
  Major a_major;
  Major b_major;
  SwizzleWidth swizzle;
};

/// Multiplies with A from shared memory, discarding the accumulator, then with A from registers,
/// adding to it.
template <class A, class B, int N>
void check_wgmma(Scope& s, Sheet& t, const Arrangement& how) {
  const Operand<A> a{s, t, how.a_major, how.swizzle, 0};
  const Operand<B> b{s, t, how.b_major, how.swizzle, 1};
  proxy_fence();
  s.sync_block();

  using Sums = Line<AccumulatorOf<A>, N / 2>;
  Var from_shared = Sums{5};
  Var from_registers = Sums{5};
  const Var first = a_fragment<A>(t, 0);
  const Var second = a_fragment<A>(t, step<A>);
  wgmma_fence();
  for (const auto k : s.range(2).unrolled()) {
    wgmma<A, B>(from_shared, a.at_step(*k.known()), b.at_step(*k.known()),
                {.a_major = how.a_major, .b_major = how.b_major, .accumulate = k > 0});
  }
  wgmma_commit();
  wgmma<A, B>(from_registers, first, b.at_step(0), {.b_major = how.b_major});
  wgmma<A, B>(from_registers, second, b.at_step(1), {.b_major = how.b_major});
  wgmma_commit();
  wgmma_wait();

  const auto expected = [](int i, int n) {
    return product<A, B>(accumulator_row(i, n), accumulator_column(i, n), 2 * step<A>);
  };
  t.expect(from_shared.read(), expected);
  t.expect(from_registers.read(), [&](int i, int n) { return expected(i, n) + 5; });
}

using F16 = std::pair<f16, f16>;
using Bf16 = std::pair<bf16, bf16>;
using Tf32 = std::pair<tf32, tf32>;
using E4m3E5m2 = std::pair<e4m3, e5m2>;
using E5m2E4m3 = std::pair<e5m2, e4m3>;
using I8U8 = std::pair<i8, u8>;
using U8I8 = std::pair<u8, i8>;

}  // namespace

TEST_CASE("ldmatrix gives each lane two elements of each matrix, straight or transposed") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const auto rows = s.shared<u16>("rows", 32, 8);
    rows.store({s.lane(), 0},
               Line<u16, 8>::generate([&](int n) { return cast<u16>(s.lane() * 8 + n); }));
    s.sync_warp();
    const auto straight = [](int i, int n) { return n / 2 * 64 + i * 2 + n % 2; };
    const auto transposed = [](int i, int n) {
      return n / 2 * 64 + (i % 4 * 2 + n % 2) * 8 + i / 4;
    };
    const auto row = rows.pointer(s.lane(), 0);
    t.expect(bit_cast<Line<u16, 2>>(load_matrix<1>(row)), straight);
    t.expect(bit_cast<Line<u16, 4>>(load_matrix<2>(row, true)), transposed);
    t.expect(bit_cast<Line<u16, 8>>(load_matrix<4>(row)), straight);
    t.expect(bit_cast<Line<u16, 8>>(load_matrix<4>(row, true)), transposed);
  });
}

TEST_CASE("stmatrix writes rows from each lane's two elements, straight or transposed") {
  Sheet::run({Feature::stmatrix}, {}, [](Scope& s, Sheet& t) {
    const auto rows = s.shared<u16>("rows", 2, 32, 8);
    const auto words = bit_cast<Line<u32, 4>>(Line<u16, 8>::generate(
        [&](int n) { return cast<u16>(s.lane() * 2 + (n / 2 * 64 + n % 2)); }));
    store_matrix(rows.pointer(0, s.lane(), 0), words);
    store_matrix(rows.pointer(1, s.lane(), 0), Line<u32, 2>{words[0], words[1]}, true);
    store_matrix(rows.pointer(1, 16 + s.lane() % 8, 0), Line<u32, 1>{words[2]}, true);
    store_matrix(rows.pointer(1, 24 + s.lane() % 8, 0), Line<u32, 1>{words[3]}, true);
    s.sync_warp();
    t.expect(rows.load<8>({0, s.lane(), 0}), [](int i, int n) { return i * 8 + n; });
    t.expect(rows.load<8>({1, s.lane(), 0}),
             [](int i, int n) { return i / 8 * 64 + n * 8 + i % 8; });
  });
}

TEST_CASE("mma.sync multiplies 16-bit floats, tf32 and 8-bit integers") {
  Sheet::run({}, {}, [](Scope&, Sheet& t) {
    check_mma_sync<f16, f16>(t);
    check_mma_sync<bf16, bf16>(t);
    check_mma_sync<tf32, tf32>(t);
    check_mma_sync<i8, u8>(t);
    check_mma_sync<u8, i8>(t);
  });
}

TEST_CASE("mma.sync multiplies fp8") {
  Sheet::run({Feature::fp8_mma}, {}, [](Scope&, Sheet& t) {
    check_mma_sync<e4m3, e5m2>(t);
    check_mma_sync<e5m2, e4m3>(t);
  });
}

TEMPLATE_TEST_CASE("wgmma multiplies every input type, with A in shared memory or in registers", "",
                   F16, Bf16, Tf32, E4m3E5m2, E5m2E4m3, I8U8, U8I8) {
  using A = TestType::first_type;
  using B = TestType::second_type;
  Sheet::run({Feature::wgmma}, {.threads = 128}, [](Scope& s, Sheet& t) {
    check_wgmma<A, B, 24>(s, t, {Major::k, Major::k, SwizzleWidth::none});
    check_wgmma<A, B, 24>(s, t, {Major::k, Major::k, SwizzleWidth::b64});
  });
}

TEST_CASE("wgmma reads 16-bit operands along either axis, under every swizzle") {
  Sheet::run({Feature::wgmma}, {.threads = 128}, [](Scope& s, Sheet& t) {
    check_wgmma<bf16, bf16, 64>(s, t, {Major::mn, Major::mn, SwizzleWidth::b128});
    check_wgmma<bf16, bf16, 64>(s, t, {Major::k, Major::mn, SwizzleWidth::b32});
    check_wgmma<f16, f16, 24>(s, t, {Major::mn, Major::k, SwizzleWidth::b64});
    check_wgmma<f16, f16, 24>(s, t, {Major::mn, Major::mn, SwizzleWidth::none});
  });
}
