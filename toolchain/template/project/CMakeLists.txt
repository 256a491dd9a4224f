cmake_minimum_required(VERSION 3.28...4.4)
project(kernels LANGUAGES C CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)  # for clangd
find_package(cubist REQUIRED COMPONENTS modules)

add_library(kernels STATIC)
target_sources(kernels PUBLIC FILE_SET CXX_MODULES FILES kernels.cppm)
target_link_libraries(kernels PUBLIC cubist::cubist)

add_executable(test_kernels test.cpp)
target_link_libraries(test_kernels PRIVATE kernels)

enable_testing()
add_test(NAME values COMMAND test_kernels)

# Looks for races, deadlocks and bad accesses in every kernel, at many sizes.
find_program(CUBIST_COMMAND cubist HINTS "${cubist_DIR}/../../../bin" REQUIRED)
add_test(NAME check COMMAND "${CUBIST_COMMAND}" check "${PROJECT_SOURCE_DIR}/kernels.cppm")
