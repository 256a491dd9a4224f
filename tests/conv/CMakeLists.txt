cubist_add_test(conv
  SOURCES code_test.cpp conv_test.cpp
  IMPORTS cubist::clang_cuda cubist::conv cubist::cuda cubist::memory_harness cubist::reference_conv)
