cubist_add_module(runtime
  INTERFACES compile.cppm device.cppm executable.cppm runtime.cppm tensor.cppm
  SOURCES
    allocations.cpp device.cpp executable.cpp simulator.cpp streams.cpp tensor.cpp
    gpu/driver.cpp gpu/gpu.cpp gpu/program.cpp gpu/reach.cpp gpu/residency.cpp
    gpu/tensor_map.cpp gpu/workspaces.cpp
    nvrtc/cache.cpp nvrtc/compile.cpp nvrtc/nvrtc.cpp
  IMPORTS cubist::ir cubist::cuda cubist::sim
  USES cubist::files cubist_cuda_headers)

# No interface imports these partitions, so a consumer needs neither them nor cuda.h.
target_sources(cubist_runtime PRIVATE FILE_SET internal TYPE CXX_MODULES
               FILES allocations.cppm backend.cppm library.cppm streams.cppm gpu/driver.cppm
                     gpu/workspaces.cppm nvrtc/compiler.cppm)
target_link_libraries(cubist_runtime PRIVATE ${CMAKE_DL_LIBS} pthread)
set_property(SOURCE nvrtc/nvrtc.cpp APPEND PROPERTY COMPILE_DEFINITIONS
             "CUBIST_CUDA_ROOT=\"${CUBIST_CUDA_ROOT}\"")

cubist_add_module(dlpack
  INTERFACES dlpack/dlpack.cppm SOURCES dlpack/dlpack.cpp
  IMPORTS cubist::runtime USES dlpack::dlpack)
