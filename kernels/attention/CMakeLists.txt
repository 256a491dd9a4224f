cubist_add_kernel_module(attention
  INTERFACES attention.cppm merge.cppm parts.cppm problem.cppm
  SOURCES call.cpp decode.cpp merge.cpp prefill.cpp problem.cpp schedule.cpp softmax.cpp tiling.cpp
  IMPORTS cubist::kernels_common)

cubist_add_module(reference_attention
  INTERFACES reference.cppm SOURCES reference.cpp IMPORTS cubist::reference)
