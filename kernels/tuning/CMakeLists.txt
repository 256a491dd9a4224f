cubist_add_kernel_module(tuning
  INTERFACES tuning.cppm SOURCES tuning.cpp
  IMPORTS cubist::attention cubist::conv cubist::dispatch cubist::matmul)
