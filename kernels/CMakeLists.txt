# A library of kernels. Its code runs once for each kernel that it expands, so optimising it would
# slow the build and gain nothing. Set on the target, the option would make CMake build every
# imported interface a second time.
function(cubist_add_kernel_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INTERFACES;SOURCES;IMPORTS;USES")
  cubist_add_module(${ARGV})
  set_source_files_properties(${arg_SOURCES} PROPERTIES COMPILE_OPTIONS -O0)
endfunction()

cubist_add_module(kernels_common
  INTERFACES common/common.cppm IMPORTS cubist::operation)

cubist_add_kernel_module(kernels_fused
  INTERFACES common/fused.cppm
  SOURCES common/fused.cpp common/fused_probe.cpp common/fused_reference.cpp common/fused_staged.cpp
  IMPORTS cubist::components cubist::operation
  USES cubist::dispatch cubist::reference)

# Checks run at the first call with each shape, and the reference on every element that is compared.
set_source_files_properties(common/fused.cpp common/fused_reference.cpp
  PROPERTIES COMPILE_OPTIONS -O1)

add_subdirectory(attention)
add_subdirectory(components)
add_subdirectory(gemm_model)
add_subdirectory(matmul)
add_subdirectory(memory)
add_subdirectory(add_rms_norm)
add_subdirectory(conv)
add_subdirectory(tuning)
add_subdirectory(lowering)

cubist_add_kernel_module(kernels INTERFACES kernels.cppm SOURCES kernels.cpp
  IMPORTS cubist::add_rms_norm cubist::attention cubist::conv cubist::matmul cubist::memory_kernels)
