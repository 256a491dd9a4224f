cubist_add_kernel_module(conv
  INTERFACES conv.cppm signature.cppm sources.cppm
  SOURCES call.cpp candidates.cpp direct.cpp gathered.cpp halo.cpp pipelined.cpp problem.cpp
  IMPORTS cubist::components cubist::kernels_common)
