/* A C program that calls a generated library, and needs neither CUDA's headers nor C++.
 * Usage: test-package [refusals | result]. It exits with 4 if the result needs a GPU and there is
 * none. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sums.h"

enum { length = 100000, skipped = 4 };

static void expect(bool condition, const char* claim) {
  if (!condition) {
    printf("FAILED: %s (the last error is \"%s\")\n", claim, sums_last_error());
    exit(1);
  }
}

static void expect_refusal(cubist_tensor x, cubist_tensor total, const char* words) {
  expect(scaled_sum(x, 1, total, NULL, 0, NULL) == CUBIST_BAD_ARGUMENT, words);
  expect(strstr(sums_last_error(), words) != NULL, words);
}

static void check_refusals(void) {
  static float memory[16]; /* refused before anything is read */
  const cubist_tensor x = cubist_vector(memory, 8);
  const cubist_tensor total = cubist_vector(memory + 8, 1);
  expect_refusal(cubist_matrix(memory, 2, 4), total, "must have rank 1, but has rank 2");
  expect_refusal(cubist_vector(NULL, 8), total, "its address is null");
  expect_refusal(cubist_vector(memory, -8), total, "has extent -8");
  expect_refusal(cubist_vector((char*)memory + 1, 4), total, "must start at a multiple of 4 bytes");
  static const double doubles[2];
  static int integers[8];
  expect_refusal(cubist_vector(doubles, 2), total, "of f32, but has f64");
  expect_refusal(cubist_dense(integers, 1, (int64_t[]){8, 0}), total, "but has i32");
  expect_refusal(cubist_typed(x, CUBIST_BF16), total, "but has bf16");
  expect_refusal(x, cubist_vector(memory + 7, 1), "is written, but overlaps");
  expect_refusal(x, cubist_vector(memory + 8, 3), "total must have 1 element, but has 3");

  if (dlopen("libcuda.so.1", RTLD_NOW) == NULL) {
    expect(scaled_sum(x, 1, total, NULL, 0, NULL) == CUBIST_NO_DRIVER, "there is no driver");
    expect(strstr(sums_last_error(), "install one for CUDA 13.0") != NULL, "it names the remedy");
  }
}

/* Every driver function used here takes up to four words. */
static void driver(const char* name, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) {
  int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t) = NULL;
  void* address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  expect(address != NULL, name);
  memcpy((void*)&function, (const void*)&address, sizeof address);
  expect(function(a, b, c, d) == 0, name);
}

static void* allocate(size_t bytes) {
  void* memory = NULL;
  driver("cuMemAlloc_v2", (uintptr_t)&memory, bytes, 0, 0);
  driver("cuMemsetD8_v2", (uintptr_t)memory, 0xff, bytes, 0);
  return memory;
}

static float download(cubist_tensor total) {
  float value = 0;
  driver("cuCtxSynchronize", 0, 0, 0, 0);
  driver("cuMemcpyDtoH_v2", (uintptr_t)&value, (uintptr_t)total.data, sizeof value, 0);
  return value;
}

static int check_result(void) {
  static float values[length];
  float sum = 0;
  size_t bytes = 0;
  const cubist_status status =
      scaled_sum_workspace(cubist_vector(values, length), 1, cubist_vector(&sum, 1), &bytes);
  if (status != CUBIST_OK && status != CUBIST_BAD_ARGUMENT &&
      getenv("CUBIST_TEST_DEVICE") == NULL) {
    printf("SKIPPED: %s\n", sums_last_error());
    return skipped;
  }
  expect(status == CUBIST_OK && bytes > 0, "the workspace has a size");

  for (int i = 0; i < length; ++i) {
    values[i] = (float)(i % 7);
    sum += values[i];
  }
  void* context = NULL;
  driver("cuDevicePrimaryCtxRetain", (uintptr_t)&context, 0, 0, 0);
  driver("cuCtxSetCurrent", (uintptr_t)context, 0, 0, 0);
  const cubist_tensor x = cubist_vector(allocate(sizeof values), length);
  const cubist_tensor total = cubist_vector(allocate(sizeof(float)), 1);
  void* workspace = allocate(bytes);
  driver("cuMemcpyHtoD_v2", (uintptr_t)x.data, (uintptr_t)values, sizeof values, 0);

  /* The first call, which loads the kernels, is captured. */
  cubist_stream stream = NULL;
  void* graph = NULL;
  void* replay = NULL;
  driver("cuStreamCreate", (uintptr_t)&stream, 0, 0, 0);
  driver("cuStreamBeginCapture_v2", (uintptr_t)stream, 0, 0, 0);
  expect(scaled_sum(x, 2, total, workspace, bytes, stream) == CUBIST_OK, "a call is captured");
  driver("cuStreamEndCapture", (uintptr_t)stream, (uintptr_t)&graph, 0, 0);
  driver("cuGraphInstantiateWithFlags", (uintptr_t)&replay, (uintptr_t)graph, 0, 0);
  for (int round = 0; round < 2; ++round) {
    driver("cuGraphLaunch", (uintptr_t)replay, (uintptr_t)stream, 0, 0);
    expect(download(total) == 2 * sum, "a replay gives the sum");
  }

  driver("cuCtxSetCurrent", 0, 0, 0, 0);
  expect(scaled_sum(x, -1, total, workspace, bytes, NULL) == CUBIST_OK, "a call needs no context");
  driver("cuCtxSetCurrent", (uintptr_t)context, 0, 0, 0);
  expect(download(total) == -sum, "a plain call gives the sum");
  return 0;
}

int main(int argc, char** argv) {
  const char* part = argc > 1 ? argv[1] : "";
  if (strcmp(part, "result") != 0) {
    check_refusals();
  }
  if (strcmp(part, "refusals") != 0 && check_result() == skipped) {
    return skipped;
  }
  puts("All tests passed");
  return 0;
}
