// The file that test_load.py loads.
#include <cassert>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

import cubist;
import cubist.untyped;

using namespace cubist;

namespace {

enum class Sign : i8 { minus = -1, plus = 1 };

struct Tiling {
  int threads = 32;
  int each;
};

struct Operands {
  In<f32> x;
  Value<f32> factor;
  static constexpr auto fields = field_list(&Operands::x, &Operands::factor);
};

/// Writes numbers that were settled at expansion.
void put(Scope& s, const Out<i64>& out, const std::vector<i64>& values) {
  s.grid(1, 32);
  s.if_(s.thread_index() == 0, [&] {
    for (int i = 0; i < std::ssize(values); ++i) {
      out(i) = values[i];
    }
  });
}

void add(Scope& s, In<f32> x, In<f32> y, Out<f32> sum) {
  const Size count = sum.extent(0);
  s.require((x.extent(0) == count) & (y.extent(0) == count), "x and y must have {} elements",
            count);
  s.grid(ceil_div(count, 64), 64);
  const auto i = s.global_index();
  s.if_(i < count, [&] { sum(i) = x(i) + y(i); });
}

void affine(Scope& s, In<f32> in, Out<f32> out, Value<f32> factor = 2.5F,
            const std::optional<In<f32>>& bias = std::nullopt, Here /*here*/ = {}) {
  s.grid(1, 64);
  const auto i = s.thread_index();
  s.if_(i < out.extent(0), [&] { out(i) = in(i)*factor + (bias ? (*bias)(i) : Value<f32>{0}); });
}

void constants(Scope& s, Out<i64> out, u8 small, bool flag = true, f32 real = -1.5F,
               Sign sign = Sign::minus, DType type = DType::bf16, std::string_view text = "a\"c",
               std::optional<int> limit = {}) {
  put(s, out,
      {small, flag ? 1 : 0, static_cast<i64>(real * 2), static_cast<i64>(sign), size_of(type),
       std::ssize(text), limit.value_or(-1)});
}

void structs(Scope& s, Operands operands, Out<f32> y, Tiling tiling = {.each = 2}) {
  s.grid(1, tiling.threads);
  for (int each = 0; each < tiling.each; ++each) {
    const auto i = s.thread_index() * tiling.each + each;
    s.if_(i < y.extent(0), [&] { y(i) = operands.x(i) * operands.factor; });
  }
}

/// Writes what the expansion knows of `x`, and the number of expansions so far.
void knowledge(Scope& s, UntypedIn x, Out<i64> out, Size unused, bool needs_width = false) {
  static i64 expansions = 0;
  static_cast<void>(unused);
  const detail::Axis& last = x.any().axes.back();
  put(s, out,
      {++expansions, size_of(x.dtype()), x.rank(), x.any().alignment,
       x.extent(0).known().value_or(-1), needs_width ? last.extent.fixed() : last.extent.divisor(),
       last.stride.known().value_or(-last.stride.divisor())});
}

void reverse(Scope& s, In<i32> x, Out<i32> y, bool has_bug) {
  s.grid(1, 64);
  const auto buffer = s.shared<i32>("buffer", 64);
  const auto i = s.thread_index();
  buffer(i) = x(i);
  s.sync_block();
  y(i) = buffer(63 - i);  // the read
  if (!has_bug) {
    s.sync_block();
  }
  buffer(i) = 0;  // the write
}

void throws(Scope& /*s*/, Out<f32> /*y*/, bool is_standard) {
  if (is_standard) {
    throw std::out_of_range("no such width");
  }
  throw 7;  // NOLINT(hicpp-exception-baseclass)
}

void shares(Scope& s, Out<i32> y, int parts = 4) {
  assert(parts >= 0);
  s.grid(1, 32);
  for (const auto i : s.range(y.extent(0))) {
    s.if_(s.thread_index() == 0, [&] { y(i) = 100 / parts; });
  }
}

template <class T>
void fill(Scope& s, Out<T> y, Value<T> value) {
  s.grid(1, 32);
  s.if_(s.thread_index() < y.extent(0), [&] { y(s.thread_index()) = value; });
}

constexpr auto fill_u64 = fill<u64>;
constexpr auto fill_ones = [](Scope& s, Out<f32> y) { fill<f32>(s, y, 1); };

[[maybe_unused]] Value<f32> twice(Scope& /*s*/, const Value<f32>& x) {
  return x + x;
}

[[maybe_unused]] void clear(Scope& /*s*/, Value<f32>& total) {
  total = 0.0F;
}

void overloaded(Scope& s, Out<f32> y) {
  fill<f32>(s, y, 1);
}

void overloaded(Scope& s, Out<i32> y) {
  fill<i32>(s, y, 1);
}

void square(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(1, 64);
  const auto i = s.thread_index();
  s.if_(i < y.extent(0), [&] { y(i) = x(i) * x(i); });
}

void square_backward(Scope& s, In<f32> x, In<f32> grad_y, Out<f32> grad_x) {
  s.grid(1, 64);
  const auto i = s.thread_index();
  s.if_(i < grad_x.extent(0), [&] { grad_x(i) = 2.0F * x(i) * grad_y(i); });
}

const std::vector<i64> numbers{1, 2};  // which has an initialiser to run

/// It shares its name with an export, which wins.
void mark(Scope& s, Out<i64> marks, int which) {
  put(s, marks, {numbers.at(which)});
}

}  // namespace

namespace first {
void which(Scope& s, Out<i64> out) {
  put(s, out, {1});
}
}  // namespace first

struct Second {
  static void which(Scope& s, Out<i64> out) { put(s, out, {2}); }
};

void cubist_exports(Exports& exports) {
  exports.add("mark", mark, shape(4), 0);
  exports.add("mark", mark, shape(dynamic.multiple_of(2)), 1);
}

int main() {
  std::puts("main must not run");
  return 1;
}
