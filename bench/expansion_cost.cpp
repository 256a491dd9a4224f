// How expansion time grows with a kernel's size, how soon a kernel past a limit is refused, and how
// NVRTC's time grows with the number of products.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <limits>
#include <string>

import cubist;

using namespace cubist;

namespace {

// Each step records ten operations.

void arithmetic(Scope& s, int steps, InOut<u32> x) {
  s.grid(1, 32);
  Value<u32> state = x(s.thread_index());
  for (int step = 0; step < steps; ++step) {
    const auto mixed = (state ^ (state >> 7)) * 31 + step;
    state = select(mixed > state, mixed - (state << 3), mixed ^ (state | 5));
  }
  x(s.thread_index()) = state;
}

void branches(Scope& s, int steps, InOut<u32> x) {
  s.grid(1, 32);
  Var state = x(s.thread_index());
  for (int step = 0; step < steps; ++step) {
    s.if_(state % 7 < 3, [&] { state = ((state * 3) ^ 1) + step + 2; });
  }
  x(s.thread_index()) = state;
}

void stores(Scope& s, int steps, InOut<u32> x) {
  s.grid(1, 32);
  const auto thread = s.thread_index();
  for (int step = 0; step < steps; ++step) {
    x.store({thread * 3 + step}, step);
  }
}

void endless_recursion(Scope& s) {
  s.if_(s.thread_index() > 0, [&] { endless_recursion(s); });
}

/// Each product has an accumulator of its own.
template <class Left>
RegisterTile<f32> product(const Left& a, const SharedTile<bf16>& b) {
  auto sum = accumulator(64, b.columns());
  mma(sum, a, b);
  return sum;
}

void chain(Scope& s, int products, In<bf16, 2> x, Out<f32, 2> y) {
  s.grid(1, 128);
  const SharedTile b{s, "b", tile_of(x, 64, 64)};
  copy(b, x.at(0, 0));
  RegisterTile<f32> power = product(b, b);
  for (int i = 1; i < products; ++i) {
    power = product(cast<bf16>(power), b);
  }
  copy(y.at(0, 0), power);
}

/// The delta rule in chunks of 64, with 17 products in its loop. It spills, which ptxas finds hard.
void delta_rule(Scope& s, In<bf16, 2> q, In<bf16, 2> k, In<bf16, 2> v, Out<bf16, 2> out) {
  s.grid(1, 128);
  const SharedTile queries{s, "queries", tile_of(q, 64, 128)};
  const SharedTile keys{s, "keys", tile_of(k, 64, 128)};
  const SharedTile values{s, "values", tile_of(v, 64, 128)};
  const SharedTile square{s, "square", TileSpec<bf16>{64, 64}};
  const SharedTile state{s, "state", TileSpec<bf16>{128, 128}};
  auto upper = accumulator(64, 128);
  auto lower = accumulator(64, 128);
  for (const auto first : s.range(0, q.extent(0), 64)) {
    copy(queries, q.at(first, 0));
    copy(keys, k.at(first, 0));
    copy(values, v.at(first, 0));
    copy(state.rows(0, 64), cast<bf16>(upper));
    copy(state.rows(64, 64), cast<bf16>(lower));
    RegisterTile<f32> power = product(keys, keys.transposed());
    const auto distance = power.row_index() - power.column_index();
    power = select(distance > 0, -power, 0);
    RegisterTile<f32> inverse = power + cast<f32>(distance == 0);
    copy(square, cast<bf16>(power));
    for (int i = 0; i < 4; ++i) {
      power = product(cast<bf16>(power), square);
      copy(square, cast<bf16>(power));
      inverse = inverse + product(cast<bf16>(inverse), square);
    }
    const auto known = product(cast<bf16>(product(cast<bf16>(inverse), keys)), state);
    copy(values, cast<bf16>(product(cast<bf16>(inverse), values) - known));
    const auto scores = select(distance >= 0, product(queries, keys.transposed()), 0);
    const auto within = product(cast<bf16>(scores), values);
    copy(out.at(first, 0), cast<bf16>(product(queries, state) + within));
    mma(upper, keys.columns(0, 64).transposed(), values);
    mma(lower, keys.columns(64, 64).transposed(), values);
  }
}

/// The least of five runs, in processor time.
double milliseconds(FunctionRef<void()> work) {
  double least = std::numeric_limits<double>::infinity();
  for (int run = 0; run < 5; ++run) {
    const std::clock_t start = std::clock();
    work();
    least = std::min(least, 1000.0 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  return least;
}

template <class Kernel>
void print_growth(const char* name, const Kernel& kernel) {
  std::printf("%-12s", name);
  for (const int operations : {1'000, 10'000, 100'000}) {
    std::printf("%12.1f", milliseconds([&] { expand(sm_90a, kernel, operations / 10); }));
  }
  std::printf("\n");
}

void print_refusal(const char* name, FunctionRef<void()> expansion) {
  const double time = milliseconds([&] {
    try {
      expansion();
    } catch (const ExpansionError&) {
      return;
    }
    throw InternalError("a kernel past the limit was not refused");
  });
  std::printf("%-36s%12.1f\n", name, time);
}

void print_compile_time(const std::string& name, const Program& program) {
  std::string cache = std::filesystem::temp_directory_path() / "cubist-XXXXXX";
  if (mkdtemp(cache.data()) == nullptr) {
    throw InputError("cannot make a temporary folder; check TMPDIR");
  }
  setenv("CUBIST_CACHE_DIR", cache.c_str(), 1);
  const double time = milliseconds([&] {
    static_cast<void>(compile_to_cubin(program));
    std::filesystem::remove_all(cache);
  });
  std::printf("%-36s%12.0f\n", name.c_str(), time);
}

}  // namespace

int main() {
  std::printf("Milliseconds to record, verify and simplify\n");
  std::printf("%-12s%12d%12d%12d\n", "operations", 1'000, 10'000, 100'000);
  print_growth("arithmetic", arithmetic);
  print_growth("branches", branches);
  print_growth("stores", stores);

  std::printf("\nMilliseconds to refuse\n");
  print_refusal("a C++ loop of 2^31 steps",
                [] { expand(sm_90a, arithmetic, std::numeric_limits<int>::max()); });
  print_refusal("an endless recursion", [] { expand(sm_90a, endless_recursion); });

  std::printf("\nMilliseconds in NVRTC\n");
  for (const int products : {8, 16, 32, 64}) {
    print_compile_time("a chain of " + std::to_string(products) + " products",
                       expand(sm_90a, chain, products, shape(64, 64), shape(64, 64)));
  }
  const auto rows = shape(dynamic, 128);
  print_compile_time("a delta rule of 17 products",
                     expand(sm_90a, delta_rule, rows, rows, rows, rows));
}
