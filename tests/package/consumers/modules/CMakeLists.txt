# A project that imports Cubist's modules: from its package, or with -DREPOSITORY from its sources.
cmake_minimum_required(VERSION 3.25...4.4)
project(app LANGUAGES C CXX)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(cubist GIT_REPOSITORY "${REPOSITORY}" GIT_TAG "${COMMIT}" EXCLUDE_FROM_ALL)
  FetchContent_MakeAvailable(cubist)
else()
  find_package(cubist 0.1 REQUIRED COMPONENTS modules)
endif()

add_library(my_gemm STATIC)
target_sources(my_gemm PUBLIC FILE_SET CXX_MODULES FILES gemm_kernel.cppm)
target_link_libraries(my_gemm PUBLIC cubist::cubist)

# The same kernel runs through the runtime, and is shipped.
cubist_add_kernels(shipped SOURCES exports.cpp IMPORTS my_gemm ARCHITECTURES 90a)
add_executable(app main.cpp)
target_link_libraries(app PRIVATE my_gemm shipped)

# An operation of the project's own gets the command.
add_executable(tool command.cpp)
target_sources(tool PRIVATE FILE_SET CXX_MODULES FILES quantise.cppm)
target_link_libraries(tool PRIVATE cubist::command cubist::operation)

# Cubist inside a shared library, whose source includes no header.
add_library(squares SHARED squares.cpp)
target_link_libraries(squares PRIVATE cubist::cubist)
add_executable(host host.c)
target_link_libraries(host PRIVATE squares)

# It has a staging mistake.
add_library(unbuilt OBJECT EXCLUDE_FROM_ALL unbuilt.cpp)
target_link_libraries(unbuilt PRIVATE cubist::cubist)
