cubist_add_kernel_module(conv
  INTERFACES conv.cppm description.cppm internal.cppm packing.cppm sources.cppm
  SOURCES call.cpp candidates.cpp check.cpp command.cpp direct.cpp gathered.cpp halo.cpp kernel.cpp
          key.cpp pipelined.cpp reference.cpp
  IMPORTS cubist::components cubist::gemm_model cubist::kernels_common cubist::kernels_fused
          cubist::operation
  USES cubist::reference)

# These run on a call's own path, or over every term of a result.
set_source_files_properties(call.cpp check.cpp key.cpp reference.cpp PROPERTIES COMPILE_OPTIONS -O1)
