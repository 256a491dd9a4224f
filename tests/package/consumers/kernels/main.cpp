// Calls two libraries on made-up addresses. The test runs it with a driver that launches nothing.
#include <cstdio>

#include "rows.h"
#include "sums.h"

int main() {
  char* const memory = reinterpret_cast<char*>(1 << 20);
  for (int columns = 64; columns <= 65; ++columns) {
    const cubist_status status = scale(cubist_matrix(memory, 5, columns), nullptr, 0, nullptr);
    std::printf("%d columns: status %d %s\n", columns, status, rows_last_error());
  }
  size_t bytes = 0;
  scaled_sum_workspace(cubist_vector(memory, 8), 1, cubist_vector(memory + 256, 1), &bytes);
  std::printf("a workspace of %zu bytes %s\n", bytes, sums_last_error());
}
