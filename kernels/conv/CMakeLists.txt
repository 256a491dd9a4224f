cubist_add_kernel_module(conv
  INTERFACES conv.cppm problem.cppm signature.cppm sources.cppm
  SOURCES call.cpp candidates.cpp direct.cpp gathered.cpp halo.cpp pick.cpp pipelined.cpp
          problem.cpp
  IMPORTS cubist::components cubist::dispatch_key cubist::kernels_common
  USES cubist::dispatch)

cubist_add_module(reference_conv
  INTERFACES reference.cppm SOURCES reference.cpp IMPORTS cubist::reference)
