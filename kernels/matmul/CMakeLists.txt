cubist_add_kernel_module(matmul
  INTERFACES matmul.cppm signature.cppm
  SOURCES buffered.cpp call.cpp candidates.cpp cost_model.cpp layouts.cpp pipelined.cpp problem.cpp
  IMPORTS cubist::kernels_common cubist::components
  USES range-v3::range-v3)

# These run at every call.
set_source_files_properties(call.cpp problem.cpp PROPERTIES COMPILE_OPTIONS -O2)
