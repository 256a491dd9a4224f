cubist_add_module(bench_harness
  INTERFACES harness.cppm cublas.cppm
  SOURCES cublas.cpp files.cpp measure.cpp pytorch.cpp table.cpp
  IMPORTS cubist::runtime
  USES cubist::files nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

cubist_add_module(bench_toolbox
  INTERFACES toolbox.cppm SOURCES toolbox.cpp
  IMPORTS cubist::bench_harness cubist::cubist)

cubist_add_kernel_module(bench_library
  INTERFACES library.cppm SOURCES library.cpp
  IMPORTS cubist::bench_toolbox cubist::operation USES cubist::kernels)

cubist_add_kernels(built_gemms SOURCES built_gemms.cpp ARCHITECTURES 90a IMPORTS cubist::matmul
                   WARNINGS_AS_ERRORS)

cubist_add_kernel_module(bench_operations
  INTERFACES gemm.cppm gemm_peers.cppm SOURCES gemm.cpp gemm_peers.cpp
  IMPORTS cubist::bench_library cubist::matmul cubist::sample_gemm
  USES built_gemms)

cubist_add_kernel_module(bench_attention
  INTERFACES attention.cppm SOURCES attention.cpp
  IMPORTS cubist::bench_library)

cubist_add_kernel_module(bench_memory
  INTERFACES memory.cppm SOURCES memory.cpp
  IMPORTS cubist::bench_library cubist::memory_kernels)

cubist_add_kernel_module(bench_conv
  INTERFACES conv.cppm SOURCES conv.cpp
  IMPORTS cubist::bench_library)

cubist_add_program(cubist-bench SOURCES main.cpp
                   IMPORTS cubist::bench_attention
                           cubist::bench_conv cubist::bench_memory cubist::bench_operations CLI11::CLI11)
cubist_add_program(cubist-launch-cost SOURCES launch_cost.cpp
                   IMPORTS cubist::cuda cubist::matmul cubist_cuda_headers ${CMAKE_DL_LIBS})
cubist_add_program(cubist-simulator-cost SOURCES simulator_cost.cpp
                   IMPORTS cubist::matmul cubist::reference)
cubist_add_program(cubist-dispatch-cost SOURCES dispatch_cost.cpp
                   IMPORTS cubist::bench_picks cubist::kernels CLI11::CLI11
                           nlohmann_json::nlohmann_json)
set_source_files_properties(dispatch_cost.cpp PROPERTIES COMPILE_OPTIONS -O1)
cubist_add_program(cubist-layer-cost SOURCES layer_cost.cpp
                   IMPORTS cubist::bench_toolbox cubist::files cubist::kernels CLI11::CLI11
                           nlohmann_json::nlohmann_json)
set_source_files_properties(layer_cost.cpp PROPERTIES COMPILE_OPTIONS -O1)

cubist_add_program(cubist-expansion-cost SOURCES expansion_cost.cpp IMPORTS cubist::cubist)
cubist_add_program(cubist-adaptive-conv SOURCES adaptive_conv.cpp
                   IMPORTS cubist::conv cubist::lowering cubist::reference)
set_source_files_properties(adaptive_conv.cpp PROPERTIES COMPILE_OPTIONS -O0)
add_subdirectory(picks)
add_subdirectory(race)
