module;
#include <numeric>
#include <vector>

module cubist.kernels.components;

namespace cubist {

void for_each_run(int outer, int inner, int run, int down,
                  FunctionRef<void(const Value<i32>&, const Value<i32>&, int)> visit) {
  Scope& s = Scope::current();
  const int runs_per_row = inner / run;
  const int across = std::gcd(runs_per_row, s.block_size() / down);
  const int rows_at_once = s.block_size() / across;
  const Value<i32> thread = s.thread_index();
  const Value<i32> band = thread / (down * across) * down;
  const Value<i32> row = band + thread % down;
  for (int further = 0; further < outer; further += rows_at_once) {
    s.if_(further + rows_at_once <= outer ? Value<bool>{true} : row < outer - further, [&] {
      for (int first = 0; first < runs_per_row; first += across) {
        visit(row, (thread / down % across + first) * run, further);
      }
    });
  }
}

}  // namespace cubist
