cubist_add_kernel_module(tuning
  INTERFACES tuning.cppm SOURCES tuning.cpp
  IMPORTS cubist::conv cubist::dispatch cubist::matmul)

# Its reference multiplies on the host.
set_source_files_properties(tuning.cpp PROPERTIES COMPILE_OPTIONS -O1)
