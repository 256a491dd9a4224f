// The element types that a C++ caller's pointers and DLPack tensors give a call.
#include <dlpack/dlpack.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <cstdint>
#include <string>

#include "fake_driver.h"
#include "plans.h"

namespace {

using Catch::Matchers::ContainsSubstring;

template <class Element>
cubist_tensor matrix_of() {
  return cubist_matrix(reinterpret_cast<Element*>(4096), 10, 64);
}

/// Why a function that takes a matrix of bf16 refuses this one; empty if it does not.
std::string objection(const cubist_tensor& x) {
  fake_driver() = {};
  std::size_t bytes = 0;
  either_workspace(x, 1, cubist_matrix(reinterpret_cast<void*>(1 << 30), 10, 64), &bytes);
  return plans_last_error();
}

}  // namespace

TEST_CASE("a call refuses a pointer to another type") {
  CHECK(objection(matrix_of<float>()) ==
        "argument 'x' must have elements of bf16, but has f32; convert them, or if only the "
        "pointer's type is wrong, cast it to void*");
  CHECK_THAT(objection(matrix_of<const __half>()), ContainsSubstring("but has f16"));
  CHECK_THAT(objection(matrix_of<std::int16_t>()), ContainsSubstring("but has i16"));
  CHECK_THAT(objection(matrix_of<std::uint8_t>()), ContainsSubstring("but has u8"));
  CHECK_THAT(objection(cubist_typed(matrix_of<void>(), CUBIST_F16)),
             ContainsSubstring("but has f16"));
}

TEST_CASE("a call takes its own type, that type's bits, and memory of no stated type") {
  CHECK(objection(matrix_of<__nv_bfloat16>()).empty());
  CHECK(objection(matrix_of<const std::uint16_t>()).empty());
  CHECK(objection(matrix_of<void>()).empty());
  CHECK(objection(matrix_of<char>()).empty());
  CHECK(objection(cubist_typed(matrix_of<float>(), CUBIST_BF16)).empty());
  CHECK(objection({reinterpret_cast<void*>(4096), 2, {10, 64}, {64, 1}}).empty());

  cubist_tensor moved = matrix_of<float>();
  moved.data = reinterpret_cast<void*>(4098);
  CHECK(objection(moved).empty());
}

TEST_CASE("a tensor of rank 8 keeps its last stride") {
  const std::array<std::int64_t, 8> extents{1, 1, 1, 1, 1, 1, 2, 3};
  const cubist_tensor tensor = cubist_dense(reinterpret_cast<float*>(4096), 8, extents.data());
  CHECK(tensor.strides[7] == 1);
  CHECK(cubist_type_of(&tensor) == CUBIST_UNTYPED);
}

TEST_CASE("a DLPack tensor brings its offset, strides and type") {
  std::array<std::int64_t, 2> shape{10, 64};
  std::array<std::int64_t, 2> strides{80, 1};
  DLTensor source{.data = reinterpret_cast<void*>(4096),
                  .device = {kDLCUDA, 0},
                  .ndim = 2,
                  .dtype = {kDLBfloat, 16, 1},
                  .shape = shape.data(),
                  .strides = strides.data(),
                  .byte_offset = 32};
  const cubist_tensor tensor = cubist_from_dlpack(&source);
  CHECK(tensor.data == reinterpret_cast<void*>(4128));
  CHECK(tensor.extents[0] == 10);
  CHECK(tensor.strides[0] == 80);
  CHECK(objection(tensor).empty());

  source.dtype = {kDLFloat8_e4m3fn, 8, 1};
  CHECK_THAT(objection(cubist_from_dlpack(&source)), ContainsSubstring("but has e4m3"));
  source.dtype = {kDLComplex, 64, 1};
  CHECK_THAT(objection(cubist_from_dlpack(&source)), ContainsSubstring("a type that Cubist lacks"));
}
