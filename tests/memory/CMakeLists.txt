cubist_add_kernel_module(memory_harness
  INTERFACES harness.cppm SOURCES harness.cpp
  IMPORTS cubist::memory_kernels cubist::reference_memory cubist::testing Catch2::Catch2)

cubist_add_test(memory
  SOURCES code_test.cpp map_test.cpp norms_test.cpp operations_test.cpp pool_test.cpp
          random_test.cpp reduce_test.cpp size_classes_test.cpp untyped_test.cpp
          window_test.cpp
  IMPORTS cubist::clang_cuda cubist::cuda cubist::memory_harness)
