cubist_add_kernel_module(matmul
  INTERFACES matmul.cppm cost_model.cppm problem.cppm signature.cppm terms.cppm
  SOURCES buffered.cpp call.cpp check.cpp command.cpp dynamic.cpp kernel.cpp key.cpp layouts.cpp
          pipelined.cpp reference.cpp size_class.cpp small.cpp
          candidates.cpp cost_model.cpp
  IMPORTS cubist::kernels_common cubist::components cubist::dispatch cubist::operation
  USES cubist::gemm_model cubist::kernels_fused cubist::reference range-v3::range-v3)

# The first runs at every call, and the others at the first call with each shape.
set_source_files_properties(call.cpp PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(check.cpp dynamic.cpp key.cpp layouts.cpp PROPERTIES COMPILE_OPTIONS -O1)
# range-v3 uses libstdc++'s internals.
set_property(SOURCE candidates.cpp APPEND PROPERTY COMPILE_DEFINITIONS CUBIST_TEXTUAL_STD)
