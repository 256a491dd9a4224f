# A project that knows nothing of modules, and uses only cubist_add_kernels.
cmake_minimum_required(VERSION 3.25)
project(app LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)

find_package(cubist REQUIRED)
set(ROW_SHAPES dynamic,64 8,64 CACHE STRING "")
cubist_add_kernels(sums SOURCES sums.cpp ARCHITECTURES 80 90a)
add_subdirectory(rows)

add_executable(app main.cpp)
target_link_libraries(app PRIVATE sums rows)
