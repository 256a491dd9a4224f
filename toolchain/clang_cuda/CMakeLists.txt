# Any Clang can compile device code, whichever compiler builds Cubist itself.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  set(CUBIST_CLANG "${CMAKE_CXX_COMPILER}" CACHE FILEPATH "The Clang that compiles kernels")
endif()
find_program(CUBIST_CLANG clang++ REQUIRED)
find_file(CUBIST_LIBDEVICE libdevice.10.bc HINTS "${CUBIST_CUDA_ROOT}/nvvm/libdevice" REQUIRED)

cubist_add_module(clang_cuda
  INTERFACES clang_cuda.cppm
  SOURCES clang_cuda.cpp
  IMPORTS cubist::ir
  USES cubist::process)
set_source_files_properties(clang_cuda.cpp PROPERTIES COMPILE_DEFINITIONS
  "CUBIST_CLANG=\"${CUBIST_CLANG}\";CUBIST_LIBDEVICE=\"${CUBIST_LIBDEVICE}\";CUBIST_PTXAS=\"${CUBIST_PTXAS}\"")
