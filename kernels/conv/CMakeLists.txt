cubist_add_kernel_module(conv
  INTERFACES conv.cppm description.cppm internal.cppm packing.cppm sources.cppm
  SOURCES call.cpp candidates.cpp check.cpp command.cpp direct.cpp gathered.cpp halo.cpp kernel.cpp
          key.cpp pipelined.cpp reference.cpp
  IMPORTS cubist::components cubist::gemm_model cubist::kernels_common cubist::operation
  USES cubist::kernels_fused cubist::reference)

# The first runs at every call, the next two at the first call with each shape, and the last over
# every term of a result.
set_source_files_properties(call.cpp PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(check.cpp key.cpp reference.cpp PROPERTIES COMPILE_OPTIONS -O1)
