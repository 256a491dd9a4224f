# Third-party libraries. All but Catch2 are headers only.

find_package(range-v3 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(dlpack CONFIG REQUIRED)

# Boost's header-only packages ship no CMake config.
find_path(CUBIST_HANA_INCLUDE_DIR boost/hana.hpp REQUIRED)
add_library(cubist_hana INTERFACE)
target_include_directories(cubist_hana SYSTEM INTERFACE "$<BUILD_INTERFACE:${CUBIST_HANA_INCLUDE_DIR}>")

# The driver and NVRTC are loaded at run time, so only their headers are needed here.
find_program(CUBIST_PTXAS ptxas HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin REQUIRED)
cmake_path(GET CUBIST_PTXAS PARENT_PATH CUBIST_CUDA_ROOT)
cmake_path(GET CUBIST_CUDA_ROOT PARENT_PATH CUBIST_CUDA_ROOT)
find_path(CUBIST_CUDA_INCLUDE_DIR nvrtc.h HINTS "${CUBIST_CUDA_ROOT}"
          PATH_SUFFIXES include targets/x86_64-linux/include REQUIRED)
add_library(cubist_cuda_headers INTERFACE)
target_include_directories(cubist_cuda_headers SYSTEM INTERFACE "${CUBIST_CUDA_INCLUDE_DIR}")

if(CUBIST_BUILD_TESTS)
  find_package(Catch2 3 CONFIG REQUIRED)
  include(Catch)
endif()
