cubist_add_kernel_module(tuning
  INTERFACES tuning.cppm SOURCES tuning.cpp
  IMPORTS cubist::conv cubist::dispatch cubist::matmul)
