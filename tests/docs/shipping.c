/* The C example of shipping.md. */
#include <stdint.h>
#include <stdio.h>

#include "sums.h"

void sum_twice(float* device_x, int64_t n, float* device_total, void* workspace,
               cubist_stream stream) {
  size_t bytes = 0;
  const cubist_tensor x = cubist_vector(device_x, n);
  const cubist_tensor total = cubist_vector(device_total, 1);
  if (scaled_sum_workspace(x, 2, total, &bytes) != CUBIST_OK) {
    puts(sums_last_error());
  }
  if (scaled_sum(x, 2, total, workspace, bytes, stream) != CUBIST_OK) {
    puts(sums_last_error());
  }
}
