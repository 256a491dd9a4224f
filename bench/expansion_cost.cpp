// How expansion time grows with a kernel's size, and how soon a kernel past a limit is refused.
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <limits>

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
}
