cubist_add_kernel_module(matmul_harness
  INTERFACES harness.cppm SOURCES harness.cpp
  IMPORTS Catch2::Catch2 cubist::matmul cubist::reference cubist::testing)

cubist_add_test(matmul
  SOURCES any_m_test.cpp
          candidates_test.cpp code_test.cpp components_test.cpp epilogue_test.cpp matmul_test.cpp
          picks_test.cpp size_class_test.cpp store_executor_test.cpp user_epilogue_test.cpp
  IMPORTS cubist::clang_cuda cubist::cuda cubist::gemm_model cubist::matmul_harness
          cubist::sample_gemm)

# It fails if the analytic model has changed and the network has not been fitted again.
add_test(NAME "matmul: the model picks well in its rankings"
         COMMAND cubist-rank score bench/results/rankings/h200-1.jsonl --least 0.98
         WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties("matmul: the model picks well in its rankings" PROPERTIES LABELS matmul)
