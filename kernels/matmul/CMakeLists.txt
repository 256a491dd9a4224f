cubist_add_kernel_module(matmul
  INTERFACES matmul.cppm cost_model.cppm problem.cppm signature.cppm
  SOURCES any_m.cpp buffered.cpp call.cpp candidates.cpp cost_model.cpp layouts.cpp pick.cpp
          pipelined.cpp problem.cpp
  IMPORTS cubist::kernels_common cubist::components cubist::dispatch_key
  USES cubist::dispatch cubist::gemm_model range-v3::range-v3)

# It runs at every call.
set_source_files_properties(call.cpp PROPERTIES COMPILE_OPTIONS -O2)
