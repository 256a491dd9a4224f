cmake_minimum_required(VERSION 3.28...4.4)
project(cubist VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "GPU kernels as C++ functions, with a simulator that finds their races")

option(CUBIST_BUILD_TESTS "Build the tests, samples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(CUBIST_WARNINGS_AS_ERRORS "Fail on a compiler warning in Cubist's own code" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/toolchain/cmake")
include(CubistTargets)
include(CubistDependencies)
include(CubistKernels)

add_subdirectory(modules/ir)
add_subdirectory(modules/cuda)
add_subdirectory(modules/sim)
add_subdirectory(modules/runtime)
add_subdirectory(dsl)
add_subdirectory(kernels)
add_subdirectory(modules/runtime/safetensors)
add_subdirectory(toolchain/reference)
add_subdirectory(toolchain/clang_cuda)
add_subdirectory(toolchain/generator)

if(PROJECT_IS_TOP_LEVEL OR CUBIST_BUILD_TESTS)
  add_subdirectory(toolchain/cli)
endif()

if(CUBIST_BUILD_TESTS)
  enable_testing()
  add_subdirectory(samples)
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
