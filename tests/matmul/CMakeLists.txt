cubist_add_kernel_module(matmul_harness
  INTERFACES harness.cppm SOURCES harness.cpp
  IMPORTS Catch2::Catch2 cubist::matmul cubist::reference cubist::testing)

cubist_add_test(matmul
  SOURCES any_m_test.cpp
          candidates_test.cpp code_test.cpp components_test.cpp epilogue_test.cpp matmul_test.cpp
          size_class_test.cpp store_executor_test.cpp user_epilogue_test.cpp
  IMPORTS cubist::clang_cuda cubist::cuda cubist::matmul_harness cubist::sample_gemm)
