cubist_add_kernel_module(conv_harness
  INTERFACES harness.cppm SOURCES harness.cpp
  IMPORTS cubist::conv cubist::memory_harness Catch2::Catch2)

cubist_add_test(conv
  SOURCES batch_test.cpp code_test.cpp conv_test.cpp epilogue_test.cpp table_test.cpp
  IMPORTS cubist::clang_cuda cubist::conv_harness cubist::cuda cubist::tuning)
